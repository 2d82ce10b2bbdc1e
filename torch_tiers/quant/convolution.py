"""Convolutions by packed filters, which stay unpacked where a budget has memory to spare."""

from __future__ import annotations

from typing import Any

import torch

from torch_tiers._base.torch_private import is_transformed
from torch_tiers.quant.bound_linear import PLAIN
from torch_tiers.quant.tensor import overrides, unpacked, whole_weight

_KINDS = [f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)]


@overrides(*(getattr(torch, name) for name in _KINDS))
def _convolve(func: Any, input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
    """With gradients on, a graph would keep the floats, so that is left to the dense fallback."""
    if torch.is_grad_enabled() or type(input) not in PLAIN or is_transformed():
        return NotImplemented
    if (stored := whole_weight(weight)) is None or not stored.layout.format.packed:
        return NotImplemented
    blob = stored.blob
    if (values := blob.unpacked) is not None and values.dtype == weight._dtype:
        if input.nbytes > values.nbytes:  # Less than that has the room in which it was unpacked.
            blob.make_room(input.nbytes)
    else:
        stored.record.slow_ops["convolution"] += 1
        blob.offer_unpacked(values := unpacked(weight))
    return func(input, values, *args, **kwargs)
