"""Rounding with error feedback (GPTQ), into the same bytes that plain rounding gives.

Columns are rounded from the most active input to the least, and each takes up the errors of those
before it as far as their inputs are correlated. That order cuts across blocks, so the scales are
fixed first.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers.kernels import reference
from torch_tiers.kernels.layout import BLOCK, GRIDS, PANEL, Grid
from torch_tiers.quality.hessian import BAND, Factor
from torch_tiers.quant.codecs import Loss
from torch_tiers.quant.layout import Layout

# It is fixed, whatever the budget, since the size of a product decides how its sums round.
_TILE_ELEMENTS = 1 << 20
_TILES_HELD = 8

# (steps, shift): the level of a block's extent, and how far below its minimum the grid starts.
# An outlier in a quiet column is worth clipping, so these reach further than the plain search.
_TRIALS = {
    "q4": tuple((-6.8 - 0.4 * i, 0.0) for i in range(9)),
    "q4_min": tuple((steps, (steps - 15) * s) for steps in (14.5, 16, 17.5) for s in (0, 0.5, 1)),
}


def tile_rows(cols: int) -> int:
    """Every column costs some calls for each tile, so a wide matrix gets a larger one."""
    return max(_TILE_ELEMENTS // cols // PANEL, 8) * PANEL


def workspace_bytes(layout: Layout) -> int:
    return _TILES_HELD * 4 * min(tile_rows(layout.cols), layout.rows) * layout.cols


def encode(values: Tensor, layout: Layout, factor: Factor, loss: Loss) -> tuple[Tensor, Tensor]:
    """The bytes of whole panels, and the squared error that each row adds to its outputs."""
    grid, (rows, cols) = GRIDS[layout.format.name], values.shape
    values = values.to("cpu", torch.float32)
    scales, minimums = _fix_scales(values, layout, factor)
    weights = values.t()[factor.order]
    levels, errors, cost = _feed_back(weights, scales, minimums, factor, grid)
    loss.squared_error += float(torch.linalg.vector_norm(errors)) ** 2
    loss.squared_norm += float(torch.linalg.vector_norm(weights)) ** 2
    del weights, errors
    padded = values.new_zeros(len(scales), scales.shape[1] * BLOCK)
    padded[:rows, :cols] = levels[factor.order.argsort()].t()
    fields = padded.unflatten(1, (-1, BLOCK)), scales, minimums
    return reference.pack(fields, grid), cost * factor.unit


def _fix_scales(values: Tensor, layout: Layout, factor: Factor) -> tuple[Tensor, Tensor]:
    """Each block's scale and minimum. A column's pivot is the price of its squared error."""
    name, cols = layout.format.name, layout.cols
    grid = GRIDS[name]
    prices = F.pad(factor.pivots[factor.order.argsort()], (0, -cols % BLOCK)).view(-1, BLOCK)
    chosen = []
    for start, stop in reference.runs(len(values), cols, values.device):
        part = values[start:stop]
        # Plain rounding refuses what the format cannot hold, and is the candidate to beat.
        _, scale, minimum = reference.unpack(layout.encode(part, Loss()), grid, cols)
        x = F.pad(part, (0, -cols % BLOCK, 0, -len(part) % PANEL)).unflatten(1, (-1, BLOCK))
        best = _priced_error(x, scale, minimum, prices, grid)
        low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
        extent = high - low if grid.has_minimum else high.where(high > -low, low)
        for steps, shift in _TRIALS.get(name, ()):
            rival = (extent / steps).half().float()
            origin = (low + rival * shift).half().float() if grid.has_minimum else minimum
            error = _priced_error(x, rival, origin, prices, grid)
            better = error < best  # False where fp16 has overflowed, since the error is then NaN.
            best, scale = error.where(better, best), rival.where(better, scale)
            minimum = origin.where(better, minimum)
        chosen.append((scale, minimum))
    scales, minimums = zip(*chosen, strict=True)
    return torch.cat(scales), torch.cat(minimums)


def _priced_error(x: Tensor, scale: Tensor, minimum: Tensor, prices: Tensor, grid: Grid) -> Tensor:
    x = x - minimum if grid.has_minimum else x
    levels = (x * _reciprocal(scale)).round_().clamp_(grid.lowest, grid.highest)
    return levels.mul_(scale).sub_(x).square_().mul_(prices).sum(-1, keepdim=True)


def _feed_back(
    weights: Tensor, scales: Tensor, minimums: Tensor, factor: Factor, grid: Grid
) -> tuple[Tensor, Tensor, Tensor]:
    """Levels and errors, as `weights` is: a row for each column, in the factor's order."""
    rows = weights.shape[1]
    scales, minimums = (x[:rows, :, 0].t().contiguous() for x in (scales, minimums))
    levels, errors = torch.empty_like(weights), torch.empty_like(weights)
    cost = weights.new_zeros(rows)
    for index, band in reversed(list(enumerate(factor.bands))):
        size = len(band)
        here = slice(index * BAND, index * BAND + size)
        blocks = factor.order[here] // BLOCK
        scale, exact = scales[blocks], weights[here] - minimums[blocks]
        aims = torch.addmm(exact, band[:, size:], errors[here.stop :])
        within = band[:, :size].triu(1).t().contiguous()
        parts = aims, _reciprocal(scale), scale, exact, levels[here], errors[here], within
        for aim, inverse, step, value, level, error, shares in reversed(
            list(zip(*parts, strict=True))
        ):
            torch.mul(aim, inverse, out=level).round_().clamp_(grid.lowest, grid.highest)
            torch.addcmul(value, level, step, value=-1, out=error)
            aims.addr_(shares, error)
        cost += factor.pivots[here] @ aims.addcmul_(levels[here], scale, value=-1).square_()
    return levels, errors, cost


def _reciprocal(scale: Tensor) -> Tensor:
    return scale.reciprocal().masked_fill_(scale == 0, 0)
