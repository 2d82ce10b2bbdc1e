"""Activation functions, which are told apart by their values."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_tiers.fusion import probe
from torch_tiers.fusion.matchers.parts import expect
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.twin import bare_copy
from torch_tiers.kernels.decoder import Function

FORMULAS: dict[Function, Callable[[Tensor], Tensor]] = {
    Function.SILU: F.silu,
    Function.GELU_TANH: functools.partial(F.gelu, approximate="tanh"),
    Function.GELU: F.gelu,
    Function.RELU: F.relu,
    Function.RELU2: lambda x: F.relu(x).square(),
    Function.SIGMOID: F.sigmoid,
    Function.ROOT_SOFTPLUS: lambda x: F.softplus(x).sqrt(),
}


def limit_of(module: nn.Module) -> float:
    """What a gated product's two factors may be clamped to, or 0."""
    return float(getattr(module, "limit", None) or getattr(module, "swiglu_limit", None) or 0)


def measure(module: nn.Module) -> Function:
    expect(module, ())
    with probe.foreign_code():
        x = torch.linspace(-8, 8, 128, dtype=torch.float32, device="cpu").sinh()
        seen = bare_copy(module)(x.clone())
        for function, formula in FORMULAS.items():
            if torch.allclose(formula(x), seen, atol=1e-5):
                return function
    raise NotFusable(f"the activation {type(module).__name__} is not a native one")
