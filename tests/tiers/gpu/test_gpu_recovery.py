"""When the GPU runs out of memory, weights give way and the work is tried once more."""

import pytest
import torch
import transformers
from gpu_subjects import assert_close, inputs, offloaded, stack
from tiny_models import build_tiny
from torch import nn

import torch_tiers as tt
from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersWarning

IDS = torch.randint(3, 100, (1, 9), generator=torch.Generator().manual_seed(0))


def gives_way():
    return pytest.warns(TiersWarning, match="ran out of memory")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_a_product_goes_on_and_weights_return_when_the_intruder_has_left(machine, rig):
    layers = nn.Sequential(*(block.linear for block in stack(12)))
    net, twin = offloaded(layers, gpu=32 * MiB, ram=32 * MiB)
    x, placed_bytes = inputs(64).to(rig.device), tt.report(net).gpu_bytes
    capacity_bytes, machine.capacity_bytes = machine.capacity_bytes, machine.used_bytes + 1024
    with gives_way() as caught:
        for _ in range(3):
            assert_close(net(x), twin(inputs(64)))
    assert len(caught) == 1 and 0 < tt.report(net).gpu_bytes < placed_bytes
    machine.capacity_bytes = capacity_bytes
    for _ in range(16):
        net(x[:1])
    assert tt.report(net).gpu_bytes == placed_bytes


def test_a_modules_own_op_fails_once_and_the_callers_next_try_works(machine, rig):
    net, twin = offloaded(stack(8), gpu=32 * MiB, ram=32 * MiB)
    x = inputs(64).to(rig.device)
    machine.capacity_bytes = machine.used_bytes + 1024
    with gives_way(), pytest.raises(torch.OutOfMemoryError):
        net(x)
    assert_close(net(x), twin(inputs(64)))


def test_work_that_does_not_fit_without_weights_raises(machine, rig):
    net, _ = offloaded(nn.Linear(512, 512))
    x = inputs(1024).to(rig.device)
    machine.capacity_bytes = machine.used_bytes
    with gives_way(), pytest.raises(torch.OutOfMemoryError):
        net(x)


@pytest.mark.parametrize("cached", [0, 8])
def test_a_language_model_goes_on_from_its_cache_wherever_it_ran_out(
    machine, rig, cached, tmp_path
):
    plain = build_tiny("llama")[0]
    plain.save_pretrained(tmp_path)
    model = tt.from_pretrained(tmp_path, format=None, gpu="256MiB", ram="1GiB", context=32)
    ids, expected, failures = IDS.to(rig.device), plain(IDS).logits[:, cached:], 0
    with gives_way():
        for place in range(5, 1000, 31):
            cache = model(ids[:, : cached or 1]).past_key_values
            cache = cache if cached else type(cache)(config=model.config)
            model(ids[:, :1])  # The weights come back.
            assert tt.report(model).gpu_bytes == tt.report(model).weight_bytes
            rest, machine.fails_at = ids[:, cached:], place
            logits = model(rest, past_key_values=cache).logits
            if machine.fails_at is not None:
                break
            assert_close(logits, expected)
            assert [layer.get_seq_length() for layer in cache.layers] == [9] * len(cache.layers)
            failures += 1
    machine.fails_at = None
    assert failures >= 3


def test_a_model_goes_on_if_it_ran_out_in_a_part_that_can_be_called_alone(machine, rig, tmp_path):
    def fail_once(*_):
        hook.remove()
        machine.fails_at = 0
        torch.empty(1, device=rig.device)

    plain = transformers.BertModel(build_tiny("bert")[0].config).eval()
    plain.save_pretrained(tmp_path)
    model = tt.from_pretrained(tmp_path, format=None, gpu="256MiB", ram="1GiB", context=32)
    hook = model.encoder.layer[-1].register_forward_pre_hook(fail_once)
    with gives_way():
        assert_close(model(IDS.to(rig.device))[0], plain(IDS)[0])
