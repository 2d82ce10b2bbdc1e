"""`AdamW(state_format="int8")`."""

import copy
import io
import math
from pathlib import Path

import pytest
import torch
from adamw_subjects import assert_same, batch, ours, plain, reference, train, values
from safetensors.torch import load_file
from torch import nn

import torch_tiers as tt

SAMPLE = Path(__file__).parents[2] / "samples" / "int8_optimizer"


def int8(net, **options):
    return ours(net, state_format="int8", **options)


def distance(a, b):
    return math.hypot(*(float((a[name] - b[name]).norm()) for name in a))


def formats(optimizer, parameter):
    moments = (t for name, t in optimizer.state[parameter].items() if name != "step")
    return [getattr(moment, "format", None) for moment in moments]


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}])
def test_it_follows_torchs_adamw(options):
    net, twin, start = plain(), plain(), values(plain())
    expected = train(twin, reference(twin, **options), range(20))
    error = distance(train(net, int8(net, **options), range(20)), expected)
    assert 0 < error < 0.05 * distance(expected, start)


def mixed(dtype):
    """A filter, a matrix of many chunks whose rows are no whole blocks, and a small one."""
    torch.manual_seed(0)
    layers = nn.Conv2d(16, 48, 3), nn.Flatten(), nn.Linear(48, 9000), nn.Linear(9000, 3)
    return nn.Sequential(*layers, nn.Linear(3, 3)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_where_the_weights_are_changes_no_bit(tmp_path, dtype):
    options = {"policy": tt.OffloadToDisk(0), "offload_folder": tmp_path}
    nets = mixed(dtype), tt.offload(mixed(dtype), ram="24MiB", **options)
    for net in nets:
        optimizer, generator = int8(net), torch.Generator().manual_seed(0)
        for _ in range(3):
            for parameter in net.parameters():
                parameter.grad = torch.randn(parameter.shape, generator=generator).to(dtype)
            optimizer.step()
        assert formats(optimizer, net[0].weight)[:2] == ["moment8", "square8"]
        assert formats(optimizer, net[2].bias)[:2] == formats(optimizer, net[4].weight)[:2]
    assert_same(*map(values, nets))


def test_a_step_writes_a_little_over_ten_bytes_a_parameter(on_disk):
    net = on_disk(nn.Linear(512, 512, bias=False))
    optimizer, written = int8(net), []
    for _ in range(2):
        net(torch.ones(512)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        written.append(tt.report(net).bytes_written)
    assert (written[1] - written[0]) / 512**2 == 4 + 4 + 2 * (1 + 2 / 32)


@pytest.mark.parametrize("route", ["torch.save", "deepcopy"])
def test_a_copy_of_the_state_goes_on_exactly_and_apart(on_disk, route):
    net, twin = on_disk(plain()), on_disk(plain())
    optimizer = int8(net)
    train(net, optimizer, [0, 1])
    if route == "deepcopy":
        state = copy.deepcopy(optimizer.state_dict())
    else:
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        assert file.tell() < 2.5 * sum(p.numel() for p in net.parameters())
        state = torch.load(io.BytesIO(file.getvalue()))
    twin.load_state_dict(net.state_dict())
    expected = train(net, optimizer, [2, 3])
    (resumed := ours(twin)).load_state_dict(state)
    assert_same(train(twin, resumed, [2, 3]), expected)


def test_float_moments_are_rounded_on_loading_and_a_group_can_go_back(on_disk):
    net, twin = on_disk(plain()), plain()
    theirs, optimizer = reference(twin), int8(net)
    train(twin, theirs, [0])
    optimizer.load_state_dict(theirs.state_dict())
    ours_, exact = (o.state[n.head.weight] for o, n in ((optimizer, net), (theirs, twin)))
    assert 0 < ours_["exp_avg"].error(exact["exp_avg"]) < 2**-4
    optimizer.param_groups[0]["state_format"] = None
    train(net, optimizer, [1])
    assert formats(optimizer, net.head.weight) == ["fp32", "fp32"]


def test_moments_follow_a_weight_that_is_offloaded_midway(on_disk):
    net, twin = plain(), plain()
    optimizers = int8(net), int8(twin)
    for each, optimizer in zip((net, twin), optimizers, strict=True):
        train(each, optimizer, [0])
    on_disk(net)
    twin(batch(1)).backward()
    for parameter, other in zip(net.parameters(), twin.parameters(), strict=True):
        parameter.grad = other.grad
    for optimizer in optimizers:
        optimizer.step()
    assert_same(values(net), values(twin))


def test_another_format_is_refused():
    with pytest.raises(tt.TiersError, match="state_format='q4' must be \"int8\""):
        ours(plain(), state_format="q4")


def test_the_stored_sample_holds_its_moments_and_takes_its_step():
    """The sample is never made again. Its step is that of torch's AdamW on its values."""
    expected, net = load_file(SAMPLE / "expected.safetensors"), nn.Linear(72, 64, bias=False)
    net.load_state_dict({"weight": expected["before"]})
    (optimizer := tt.AdamW(net.parameters())).load(SAMPLE)
    for name in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(optimizer.state[net.weight][name].dequantize(), expected[name])
    net.weight.grad = expected["gradient"]
    optimizer.step()
    torch.testing.assert_close(net.weight.detach(), expected["after"], rtol=0, atol=1e-6)
