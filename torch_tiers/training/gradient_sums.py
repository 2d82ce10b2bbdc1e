"""Where a weight's gradient is added up from the terms of several runs of tokens."""

from __future__ import annotations

import torch

from torch_tiers.quant.functions import make_room_for_gradient


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed."""
    return torch.promote_types(dtype, torch.float32)


def zero_gradient(weight: torch.Tensor) -> torch.Tensor:
    """The start of such a sum, for which the weight's budget has made room."""
    make_room_for_gradient(weight, wide_dtype(weight.dtype))
    return torch.zeros(weight.shape, dtype=wide_dtype(weight.dtype), device=weight.device)
