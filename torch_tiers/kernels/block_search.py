"""The search for one block's scale and minimum. csrc/generic/block_search.h is its twin."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers.kernels.layout import FIRST_FORMATS, GRIDS, PANEL, TILE, Grid

# Anything smaller is far below the least fp16 scale, and its reciprocal could overflow.
_NEGLIGIBLE = 1e-30
# A model suffers more from an error in a large weight than the squared error tells.
_EMPHASIS = 0.5

Trials = tuple[tuple[float, float], ...]

# A stored adapter names its base's format, and expects these very bytes when that is packed again.
_FIRST_TRIALS: dict[str, Trials] = {
    "int8": tuple((127 - i, 0) for i in range(6)),
    "q4": tuple((-7 - 0.4 * i, 0) for i in range(6)),
    "q4_min": ((15, 0), (14.5, -0.5), (14.5, 0), (15.5, 0), (15.5, 0.5), (16, 0.5)),
}


@dataclass(frozen=True)
class Effort:
    """How far a search goes. Both twins are driven by it."""

    trials: Trials
    """For each (steps, shift), it fits a line to `level = round(x / extent * steps - shift)`."""
    reach: int = 0
    """How many sub-scales it tries on each side of that line's."""
    emphasis: float = 0.0
    """Without prices, an error counts `1 + emphasis * x² / mean(x²)` times within its block."""


@functools.cache
def effort_for(format: str, is_priced: bool) -> Effort:
    grid = GRIDS[format]
    if format in FIRST_FORMATS and not is_priced:
        return Effort(_FIRST_TRIALS[format])
    top = abs(grid.steps)
    gap = top / 10 if grid.table else 1
    # With prices it clips further, since a quiet column's outlier is worth little.
    low, high = top - gap * 0.6 - top / 10, top + gap + top / 8 * is_priced
    count = 5 if grid.has_minimum else 7 if grid.table else 12
    sizes = [low + (high - low) * i / (count - 1) for i in range(count)]
    if grid.has_minimum:
        trials = [(n, (n - top) * share) for n in sizes for share in (0, 0.5, 1)]
    elif grid.table:
        trials = [(n * end / top, 0) for n in sizes for end in (grid.lowest, grid.highest)]
    else:
        trials = [(math.copysign(n, grid.steps), 0) for n in sizes]
    return Effort(tuple(trials), 1 if grid.has_minimum else 2, _EMPHASIS)


class Blocks:
    """Whole panels of weights as `x`, [rows, blocks, block]. Numbers are [rows, blocks, 1]."""

    def __init__(self, values: Tensor, grid: Grid, effort: Effort, prices: Tensor | None) -> None:
        rows, cols = values.shape
        self.grid, self.effort = grid, effort
        x = F.pad(values.float(), (0, -cols % TILE, 0, -rows % PANEL))
        self.real = (torch.arange(x.shape[1], device=x.device) < cols).view(-1, grid.block)
        self.x = x = x.unflatten(1, (-1, grid.block))
        if prices is not None:
            self.prices = F.pad(prices, (0, -cols % TILE)).view(-1, grid.block)
        elif effort.emphasis:
            stress = reciprocal(total(x.square())) * total(self.real) * effort.emphasis
            self.prices = (1 + x.square() * stress) * self.real
        else:
            self.prices = self.real.float()
        if grid.has_minimum:
            # The minimums of a super-block have one sign, and a block of 16 may be all padding.
            low = x if grid.sub_bits else x.where(self.real, math.inf)
            self.origin = low.amin(-1, keepdim=True).clamp(max=0 if grid.sub_bits else math.inf)
            self.extent = x.where(self.real, self.origin).amax(-1, keepdim=True) - self.origin
        else:
            peak = x.gather(-1, x.abs().argmax(-1, keepdim=True))
            self.origin = torch.zeros_like(peak)
            self.extent = peak if grid.steps < 0 else peak.abs()
        self.ggml_scale = self.extent / grid.steps

    def fit_the_format(self) -> bool:
        parts = self.x, self.ggml_scale.half(), self.origin.half()
        return all(bool(part.isfinite().all()) for part in parts)

    def levels(self, scale: Tensor, minimum: Tensor) -> Tensor:
        return self.grid.round_((self.x - minimum) * reciprocal(scale))

    def priced_error(self, scale: Tensor, minimum: Tensor) -> Tensor:
        misses = self.levels(scale, minimum) * scale + minimum - self.x
        return total(misses.square() * self.prices)

    def least_squares(self) -> tuple[Tensor, Tensor]:
        """The best line through the levels of the best trial."""
        grid, y = self.grid, self.x - self.origin
        # With no minimum the line passes through zero, so nothing is centred.
        share = reciprocal(total(self.prices)) if grid.has_minimum else 0.0
        scale, minimum, best = self.ggml_scale, self.origin, torch.zeros_like(self.origin)
        y_total = total(y * self.prices)
        for steps, shift in self.effort.trials:
            levels = grid.round_(y * (reciprocal(self.extent) * steps) - shift)
            priced = levels * self.prices
            mean = total(priced) * share
            covariance = total(y * priced) - mean * y_total
            slope = covariance * reciprocal(total(levels * priced) - mean * total(priced))
            start = self.origin + (y_total * share - slope * mean)
            better = slope * covariance > best
            if grid.sub_bits:
                better &= start <= 0
            best = (slope * covariance).where(better, best)
            scale, minimum = slope.where(better, scale), start.where(better, minimum)
        return scale, minimum


def total(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def reciprocal(values: Tensor) -> Tensor:
    return values.reciprocal().where(values.abs() > _NEGLIGIBLE, 0.0)
