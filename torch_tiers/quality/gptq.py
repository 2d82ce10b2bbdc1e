"""Rounding with error feedback (GPTQ), into the same bytes that plain rounding gives.

Columns are rounded from the most active input to the least, and each takes up the errors of those
before it as far as their inputs are correlated. That order cuts across blocks, so the scales are
fixed first.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torch_tiers.kernels import PANEL
from torch_tiers.quality.hessian import BAND, Factor
from torch_tiers.quant.codecs import FixedScales, Loss
from torch_tiers.quant.layout import Layout

# It is fixed, whatever the budget, since the size of a product decides how its sums round.
_TILE_ELEMENTS = 1 << 20
_TILES_HELD = 8


def tile_rows(cols: int) -> int:
    """Every column costs some calls for each tile, so a wide matrix gets a larger one."""
    return max(_TILE_ELEMENTS // cols // PANEL, 8) * PANEL


def workspace_bytes(layout: Layout) -> int:
    return _TILES_HELD * 4 * min(tile_rows(layout.cols), layout.rows) * layout.cols


def encode(values: Tensor, layout: Layout, factor: Factor, loss: Loss) -> Tensor:
    """The bytes of whole panels."""
    values, back = values.to("cpu", torch.float32), factor.order.argsort()
    # A column's pivot is the price of its squared error.
    fixed = layout.format.fix_scales(values, factor.pivots[back])
    weights = values.t()[factor.order]
    levels, errors = _feed_back(weights, fixed, layout.format.block, factor)
    loss.add(errors, weights)
    del weights, errors
    levels = levels[back]
    return fixed.pack(levels.t())


def _feed_back(
    weights: Tensor, fixed: FixedScales, block: int, factor: Factor
) -> tuple[Tensor, Tensor]:
    """Levels and errors, as `weights` is: a row for each column, in the factor's order."""
    round_ = fixed.round_
    scales, minimums = fixed.scales.t().contiguous(), fixed.minimums.t().contiguous()
    levels, errors = torch.empty_like(weights), torch.empty_like(weights)
    for index, band in reversed(list(enumerate(factor.bands))):
        size = len(band)
        here = slice(index * BAND, index * BAND + size)
        blocks = factor.order[here] // block
        scale, exact = scales[blocks], weights[here] - minimums[blocks]
        aims = torch.addmm(exact, band[:, size:], errors[here.stop :])
        within = band[:, :size].triu(1).t().contiguous()
        parts = aims, _reciprocal(scale), scale, exact, levels[here], errors[here], within
        for aim, inverse, step, value, level, error, shares in reversed(
            list(zip(*parts, strict=True))
        ):
            round_(torch.mul(aim, inverse, out=level))
            torch.addcmul(value, level, step, value=-1, out=error)
            aims.addr_(shares, error)
    return levels, errors


def _reciprocal(scale: Tensor) -> Tensor:
    return scale.reciprocal().masked_fill_(scale == 0, 0)
