"""Backward through a packed weight runs on its bytes, unless it has to be exact."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from twins import KERNEL_TOLERANCE, relative_error, to_disk

import torch_tiers as tt
from torch_tiers import kernels
from torch_tiers.quant.blob import MemoryBlob
from torch_tiers.quant.codecs import GridCodec

EXACT = 1e-5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gradient(function, width, dtype=torch.float32, **options):
    """That of the input, and the seed that it was taken for."""
    random = torch.Generator().manual_seed(1)
    x = torch.randn(40, width, dtype=dtype, generator=random, requires_grad=True)
    y = function(x)
    seed = torch.randn(y.shape, dtype=dtype, generator=random)
    return torch.autograd.grad(y, x, seed, **options)[0], seed


def refuse_to_unpack(monkeypatch):
    monkeypatch.setattr(GridCodec, "decode", lambda *_: pytest.fail("a weight was unpacked"))


@pytest.mark.parametrize("format", kernels.PACKED_FORMATS)
def test_every_format_gives_the_same_gradient_resident_and_streamed(format, monkeypatch):
    layer = tt.quantize(nn.Linear(300, 200), format)
    dense, streamed = layer.weight.dequantize(), to_disk(copy.deepcopy(layer))
    refuse_to_unpack(monkeypatch)
    found, seed = gradient(layer, 300)
    assert relative_error(found, seed @ dense) < KERNEL_TOLERANCE
    assert torch.equal(gradient(streamed, 300)[0], found)


@pytest.mark.parametrize("panels", [1, 2, 3])
def test_the_gradient_does_not_depend_on_how_the_bytes_arrive(panels, monkeypatch):
    layer = tt.quantize(nn.Linear(64, 150), "q4")
    whole = gradient(layer, 64)[0]

    def pieces(blob, start, stop, use):
        # As a reader does, it lends each piece only until the next.
        buffer = torch.empty(panels * blob.granule_bytes, dtype=torch.uint8)
        for at in range(start, stop, len(buffer)):
            yield at, buffer[: stop - at].copy_(blob.resident[at:stop][: len(buffer)])

    monkeypatch.setattr(MemoryBlob, "pieces", pieces)
    assert torch.equal(gradient(layer, 64)[0], whole)


def test_an_expert_that_starts_inside_a_panel_gets_its_own_rows(monkeypatch):
    experts = nn.Module()
    experts.stack = nn.Parameter(torch.randn(3, 72, 96))
    stack = tt.quantize(experts, "q4_k").stack
    dense = stack.dequantize()
    refuse_to_unpack(monkeypatch)
    found, seed = gradient(lambda x: F.linear(x, stack[1]), 96)
    assert relative_error(found, seed @ dense[1]) < KERNEL_TOLERANCE


def test_a_graph_of_the_gradient_and_float_formats_are_exact():
    for format, options in ("q4", {"create_graph": True}), ("fp32", {}), ("bf16", {}):
        layer = tt.quantize(nn.Linear(96, 80), format)
        found, seed = gradient(layer, 96, **options)
        assert relative_error(found, seed @ layer.weight.dequantize()) < EXACT


@pytest.mark.parametrize("labelled", [slice(None), slice(37, 38), slice(0)])
def test_the_gradient_of_a_cross_entropy_is_exact(labelled):
    head, x = tt.quantize(nn.Linear(64, 256), "q4"), torch.randn(100, 64, requires_grad=True)
    labels = torch.full((100,), -100)
    labels[labelled] = 7
    logits = head(x)
    found, seed = torch.autograd.grad(F.cross_entropy(logits, labels, reduction="sum"), [x, logits])
    assert relative_error(found, seed @ head.weight.dequantize()) < EXACT


def test_gradcheck_passes_in_float64():
    layer = tt.quantize(nn.Linear(64, 64), "q4_k").double()
    x = torch.randn(1, 64, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: layer(x).square(), x, fast_mode=True)


@pytest.mark.parametrize("product", [torch.matmul, lambda x, weight: F.linear(x, weight.t())])
def test_a_recomputed_product_with_the_rows_is_no_gradient(product):
    weight = tt.quantize(nn.Linear(64, 64), "q4").weight

    def block(x):
        return product(x, weight).square()

    def recomputed(x):
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)

    assert torch.equal(gradient(recomputed, 64)[0], gradient(block, 64)[0])
