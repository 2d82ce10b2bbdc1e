"""From float weights to packed bytes."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from torch_tiers.errors import FormatError
from torch_tiers.kernels import library, reference, search
from torch_tiers.kernels.block_search import effort_for
from torch_tiers.kernels.layout import (
    DTYPE_NUMBERS,
    GRIDS,
    PANEL,
    grid_of,
    panel_bytes,
)
from torch_tiers.kernels.native import can_address


class Packed(NamedTuple):
    """A packed matrix. Its relative error is `sqrt(squared_error / squared_norm)`."""

    data: torch.Tensor
    squared_error: float
    squared_norm: float


def quantize(
    values: torch.Tensor,
    format: str,
    *,
    prices: torch.Tensor | None = None,
) -> Packed:
    """Packs a 2-D float tensor of any strides, on its own device.

    With `prices`, the scales are chosen as if each column's squared error counted so many times.
    Raises FormatError for a NaN, an infinity or a value too large for an fp16 scale.

    >>> quantize(torch.ones(16, 32), "q4").data.numel()
    288
    """
    grid = grid_of(format)
    if values.dim() != 2 or not (values.dtype in DTYPE_NUMBERS or values.dtype is torch.float64):
        raise FormatError(
            f"{format} packs 2-D tensors of float32, bfloat16, float16 or float64, not "
            f"{values.dtype} of shape {list(values.shape)}."
        )
    rows, cols = values.shape
    if prices is not None:
        prices = prices.to(values.device, torch.float32).reshape(cols).contiguous()
    effort = effort_for(format, prices is not None)
    nbytes = -(-rows // PANEL) * panel_bytes(format, cols)
    data = torch.empty(nbytes, dtype=torch.uint8, device=values.device)
    if nbytes == 0:
        return Packed(data, 0.0, 0.0)
    native = library.load() if can_address(values) else None
    if native is None:
        error, norm = search.quantize(values, format, effort, prices, data)
    else:
        error, norm = native.quantize(values, grid.number, effort, prices, data)
    if math.isnan(error):
        raise FormatError(_explain_refusal(values.detach(), format))
    return Packed(data, error, norm)


def _explain_refusal(values: torch.Tensor, format: str) -> str:
    largest = 0.0
    for start, stop in reference.runs(values.shape[0], values.shape[1], values.device):
        run = values[start:stop]
        if len(faults := (~run.isfinite()).nonzero()):
            row, col = faults[0].tolist()
            return (
                f"{format} cannot hold the {float(run[row, col])} at [{start + row}, {col}]. "
                "Repair the weight, or leave it in a float format."
            )
        largest = max(largest, float(run.abs().max()))
    grid = GRIDS[format]
    limit = reference.FP16_MAX * (1 if grid.has_minimum else abs(grid.steps))
    return (
        f"{format} cannot hold a value of size {largest:.4g}: its scales reach to "
        f"{limit:.0f}. Leave the weight in a float format."
    )
