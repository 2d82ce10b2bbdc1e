"""Convolutions by packed filters, against torch's by the same values."""

import copy

import pytest
import torch
from torch import nn

import torch_tiers as tt

CASES = {
    "3 by 3": (nn.Conv2d, (8, 20, 3), {"padding": 1}, (2, 8, 9, 11)),
    "1 by 1, strided": (nn.Conv2d, (40, 16, 1), {"stride": 2, "bias": False}, (3, 40, 7, 6)),
    "1 by 1, padded": (nn.Conv2d, (32, 16, 1), {"padding": 3}, (1, 32, 2, 3)),
    "patches": (nn.Conv2d, (3, 32, 8), {"stride": 8}, (1, 3, 24, 33)),
    "uneven": (
        nn.Conv2d,
        (12, 16, (2, 3)),
        {"stride": (3, 1), "padding": (4, 0), "dilation": (1, 2)},
        (2, 12, 5, 13),
    ),
    "same": (nn.Conv2d, (8, 16, 3), {"padding": "same", "padding_mode": "reflect"}, (8, 6, 7)),
    "transposed": (nn.ConvTranspose2d, (32, 16, 3), {"stride": 2}, (1, 32, 4, 5)),
    "sound": (nn.Conv1d, (16, 24, 3), {"stride": 2, "padding": 1}, (2, 16, 41)),
    "video": (nn.Conv3d, (32, 16, 3), {"padding": (0, 1, 1)}, (1, 32, 4, 5, 6)),
}


def packed(case, format="int8"):
    torch.manual_seed(0)
    kind, sizes, options, shape = CASES[case]
    ours = tt.quantize(kind(*sizes, **options), format)
    return ours, tt.materialize(copy.deepcopy(ours)), shape


@pytest.mark.parametrize("case", CASES)
def test_it_is_torchs_convolution_and_does_not_round_its_input(case):
    ours, plain, shape = packed(case)
    x = torch.randn(shape)
    inputs = [x, x.movedim(1, -1).contiguous().movedim(-1, 1)] if len(shape) == 4 else [x]
    with torch.inference_mode():
        for each in inputs:
            found, expected = ours(each), plain(each)
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
            assert found.is_contiguous() == expected.is_contiguous()


def test_a_streamed_filter_gives_the_bits_of_a_resident_one():
    ours = tt.quantize(nn.Conv2d(256, 1024, 3), "int8")
    x = torch.randn(1, 256, 4, 4)
    expected = ours(x)
    assert tt.report(tt.offload(ours, ram="12MiB")).disk_bytes
    assert torch.equal(ours(x), expected)


def test_gradients_pass_through_it():
    ours, plain, shape = packed("3 by 3", "q4")
    x, grads = torch.randn(shape, requires_grad=True), []
    for conv in ours, plain:
        out = conv(x).relu_()
        grads.append(torch.autograd.grad(out.square().sum(), (x, conv.bias)))
    for found, expected in zip(*grads, strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()


def test_a_misfit_gets_torchs_error():
    ours, _, _ = packed("3 by 3")
    with pytest.raises(RuntimeError, match="to have 8 channels"):
        ours(torch.zeros(1, 9, 5, 5))


def tower(ram):
    torch.manual_seed(0)
    net = tt.quantize(nn.Sequential(*(nn.Conv2d(128, 128, 3, padding=1) for _ in range(4))), "int8")
    return tt.offload(net, ram=ram), torch.randn(1, 128, 4, 4)


def unpackings(net, x):
    """How many filters one call unpacks."""
    before = tt.report(net).fallbacks.get("convolution", 0)
    net(x)
    return tt.report(net).fallbacks["convolution"] - before


@torch.no_grad()
def test_a_budget_with_room_keeps_filters_unpacked_until_a_larger_input_comes():
    net, x = tower("1GiB")
    first = net(x)
    assert [unpackings(net, x) for _ in range(2)] == [4, 0]
    assert torch.equal(net(x), first)
    assert [unpackings(net, x.repeat(2, 1, 1, 1)) for _ in range(3)] == [4, 4, 0]
    with torch.enable_grad():
        assert unpackings(net, x) == 4


@torch.no_grad()
@pytest.mark.parametrize("change", ["load", "write", "cast"])
def test_a_kept_filter_follows_its_weight(change):
    net, x = tower("1GiB")
    assert [unpackings(net, x) for _ in range(3)] == [4, 4, 0]
    if change == "load":
        net[1].load_state_dict(net[2].state_dict())
    elif change == "write":
        net[1].weight.mul_(2)
    else:
        net, x = net.double(), x.double()
    torch.testing.assert_close(net(x), tt.materialize(copy.deepcopy(net))(x))
