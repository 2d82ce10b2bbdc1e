"""Products with a stack of experts, which may have a low-rank update that is never added up."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.nn.functional as F

from torch_tiers._base.torch_private import (
    is_transformed,
    without_subclass_functions,
    wrapper_tensor,
)
from torch_tiers.errors import TiersError
from torch_tiers.quant.tensor import WeightTensor, call_converted, overrides, weight_of

_Tensor = torch.Tensor
_GETTERS = tuple(getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim"))


class AdaptedStack(_Tensor):
    """`base + scale * left @ right`, as peft makes it of a stack in every forward.

    `grouped_mm` multiplies by the parts. Any other use adds them up, which unpacks the base.
    """

    parts: tuple[WeightTensor, _Tensor, _Tensor, float]

    @staticmethod
    def __new__(
        cls: type[AdaptedStack], base: WeightTensor, left: _Tensor, right: _Tensor, scale: float
    ) -> AdaptedStack:
        self = wrapper_tensor(cls, *base._geometry, base._dtype, base.device)
        assert isinstance(self, AdaptedStack)
        self.parts = base, left, right, scale
        return self

    def __init__(self, *args: object) -> None:
        """Takes the arguments that `__new__` has used."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_functions():
            if func in _GETTERS:
                return func(*args)
            return call_converted(func, _added_up, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise TiersError(
            f"{func} was given experts with an adapter behind torch's back, and would lose the "
            "adapter's gradient. Merge the adapter, or call materialize first."
        )


def _added_up(value: Any) -> Any:
    if not isinstance(value, AdaptedStack):
        return value
    base, left, right, scale = value.parts
    with torch.autocast(base.device.type, enabled=False):
        return torch.baddbmm(base, left, right, alpha=scale)


@overrides(torch.baddbmm)
def _adapt(func: Any, base: Any, *factors: Any, alpha: Any = 1, **options: Any) -> Any:
    if weight_of(base) is None or base.requires_grad or base.ndim != 3 or is_transformed():
        return NotImplemented
    if options or len(factors) != 2 or not all(type(factor) is _Tensor for factor in factors):
        return NotImplemented
    left, right = factors
    (count, rows, cols), rank = base.shape, left.shape[-1:]
    if (left.shape, right.shape) != ((count, rows, *rank), (count, *rank, cols)):
        return NotImplemented
    if any((factor.dtype, factor.device) != (base.dtype, base.device) for factor in factors):
        return NotImplemented
    # Copies, since a later write to a factor must not change the sum. And no graph may hold the
    # parameter itself: torch would refuse to parametrize it again, as peft does in each forward.
    return AdaptedStack(base.detach(), left.clone(), right.clone(), alpha)


def is_stored(stack: _Tensor) -> bool:
    """Whether `grouped_mm` computes on stored bytes for this stack."""
    return isinstance(stack, AdaptedStack) or weight_of(stack) is not None


def grouped_mm(x: _Tensor, stack: _Tensor, ends: _Tensor, *, inputs_first: bool) -> _Tensor:
    """Multiplies tokens `ends[i - 1]:ends[i]` by slice i. A slice without tokens is not read.

    A slice is [inputs, outputs] if `inputs_first`, and otherwise as in a linear layer.
    """
    if not isinstance(stack, AdaptedStack):
        return F.grouped_mm(x, stack if inputs_first else stack.mT, offs=ends)
    base, left, right, scale = stack.parts
    first, second = (left, right) if inputs_first else (right.mT, left.mT)
    counts = [stop - start for start, stop in itertools.pairwise([0, *ends.tolist()])]
    groups = zip(x.split(counts), first.unbind(), second.unbind(), strict=True)
    changes = [tokens @ down @ up for tokens, down, up in groups if len(tokens)]
    product = grouped_mm(x, base, ends, inputs_first=inputs_first)
    return product.add(torch.cat(changes), alpha=scale) if changes else product
