"""Modules and budgets that need all three tiers."""

import copy
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from twins import values

import torch_tiers as tt
from torch_tiers._base.units import MiB

_NEEDS_IT = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
NF4 = pytest.param("nf4", marks=[pytest.mark.slow, _NEEDS_IT])
WIDTH = 512
BUDGET = {"gpu": 14 * MiB, "ram": 6 * MiB}
"""For `stack`, whose layers take 1 MiB each in fp32."""


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)
        self.register_buffer("gain", torch.full((width,), 0.5))

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh() * self.gain


def stack(layers=20, width=WIDTH):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(layers)))


def inputs(tokens, width=WIDTH):
    return torch.randn(tokens, width, generator=torch.Generator().manual_seed(tokens))


def offloaded(module, format=None, **options):
    """The module on the tiers, and a plain twin in RAM that has its values."""
    twin = copy.deepcopy(module)
    if format is not None:
        tt.quantize(module, format)
        with torch.no_grad():
            for ours, theirs in zip(module.parameters(), twin.parameters(), strict=True):
                theirs.copy_(values(ours))
    return tt.offload(module, **BUDGET | options), twin


def tier_bytes(report):
    return report.gpu_bytes, report.ram_bytes, report.disk_bytes


def store_of(module):
    return next(p._weight.blob.store for p in module.parameters() if hasattr(p, "_weight"))


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = (values(each).detach().cpu().double() for each in (actual, expected))
    assert (actual - expected).norm() <= tolerance * expected.norm()
