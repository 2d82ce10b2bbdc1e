"""The quantizer in plain torch: the search for each block's scale.

csrc/generic/search.h is the twin of all but `priced_scales`.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers.kernels import reference, tiles
from torch_tiers.kernels.layout import GRIDS, PANEL, TILE, Grid
from torch_tiers.kernels.reference import FP16_MAX, Fields

_HALF_OF_LEAST_SCALE = 2.0**-25
# Anything smaller is far below the least fp16 scale, and its reciprocal could overflow.
_NEGLIGIBLE = 1e-30


@torch.no_grad()
def quantize(
    values: Tensor, format: str, previous: Tensor | None, data: Tensor
) -> tuple[float, float]:
    """Fills `data`. Returns the squared error and norm: NaN if the format cannot hold `values`."""
    grid, (rows, cols) = GRIDS[format], values.shape
    error = norm = 0.0
    for start, stop in reference.runs(rows, cols, values.device):
        where = reference.byte_range(format, cols, start, stop)
        blocks = _Blocks(values[start:stop], grid)
        if not blocks.fit_the_format():
            return math.nan, math.nan
        earlier = None if previous is None else reference.unpack(previous[where], grid, cols)
        fields = blocks.encode(earlier)
        scales = tiles.Scales.near(*fields[1:], grid)
        if grid.sub_bits or grid.exponent_scales:
            fields = blocks.on_levels(*scales.of_blocks(grid))
        data[where] = tiles.pack(grid.codes_of(fields[0]).flatten(1), scales, grid)
        error += float(blocks.error(fields).sum())
        norm += float(blocks.x.square().sum())
    return error, norm


def priced_scales(
    values: Tensor, prices: Tensor, scale: Tensor, minimum: Tensor, grid: Grid
) -> tuple[Tensor, Tensor]:
    """Improves on each block's numbers, where a column's squared error counts `prices` times."""
    rows, cols = values.shape
    prices = F.pad(prices, (0, -cols % TILE)).view(-1, grid.block)
    x = F.pad(values, (0, -cols % TILE, 0, -rows % PANEL)).unflatten(1, (-1, grid.block))

    def priced_error(scale: Tensor, minimum: Tensor) -> Tensor:
        y = x - minimum if grid.has_minimum else x
        levels = grid.round_(y * _reciprocal(scale))
        return _total(levels.mul_(scale).sub_(y).square_().mul_(prices))

    best = priced_error(scale, minimum)
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    extent = high - low if grid.has_minimum else high.where(high > -low, low)
    for steps, shift in grid.priced_trials:
        rival = (extent / steps).half().float()
        origin = (low + rival * shift).half().float() if grid.has_minimum else minimum
        error = priced_error(rival, origin)
        better = error < best  # False where fp16 has overflowed, since the error is then NaN.
        best, scale = error.where(better, best), rival.where(better, scale)
        minimum = origin.where(better, minimum)
    return scale, minimum


class _Blocks:
    """Whole panels of weights, as [rows, blocks, block]."""

    def __init__(self, values: Tensor, grid: Grid) -> None:
        rows, cols = values.shape
        self.grid, self.dtype = grid, values.dtype
        x = F.pad(values.float(), (0, -cols % TILE, 0, -rows % PANEL))
        self.real = (torch.arange(x.shape[1], device=x.device) < cols).view(-1, grid.block)
        self.x = x = x.unflatten(1, (-1, grid.block))
        if grid.has_minimum:
            self.origin = x.where(self.real, math.inf).amin(-1, keepdim=True)
            self.extent = x.where(self.real, -math.inf).amax(-1, keepdim=True) - self.origin
        else:
            peak = x.gather(-1, x.abs().argmax(-1, keepdim=True))
            self.origin = torch.zeros_like(peak)
            self.extent = peak if grid.steps < 0 else peak.abs()
        # A block of 16 may be all padding.
        empty = ~self.real.any(-1, keepdim=True)
        self.origin, self.extent = (n.masked_fill(empty, 0) for n in (self.origin, self.extent))
        self.ggml_scale = self.extent / grid.steps

    def fit_the_format(self) -> bool:
        parts = self.x, self.ggml_scale.half(), self.origin.half()
        return all(bool(part.isfinite().all()) for part in parts)

    def encode(self, earlier: Fields | None) -> Fields:
        scale, minimum = self.ggml_scale, self.origin
        best = self._nearest(scale, minimum)
        # Among fp16's subnormals, rounding a scale down clips the block or flushes it to zero.
        rivals = [(scale + scale.sign() * _HALF_OF_LEAST_SCALE, minimum), self._least_squares()]
        if earlier is not None:
            rivals.append((earlier[1], earlier[2]))
        for rival in (self._nearest(*numbers) for numbers in rivals):
            best = _choose(self.error(rival) < self.error(best), rival, best)
        if earlier is None:
            return best
        seen = reference.narrow(earlier[0] * earlier[1] + earlier[2], self.dtype)
        unchanged = ((seen == self.x) | ~self.real).all(-1, keepdim=True)
        return _choose(unchanged | (self.error(earlier) <= self.error(best)), earlier, best)

    def error(self, fields: Fields) -> Tensor:
        levels, scale, minimum = fields
        return _total((levels * scale + minimum - self.x).square() * self.real)

    def _nearest(self, scale: Tensor, minimum: Tensor) -> Fields:
        scale, minimum = (n.clamp(-FP16_MAX, FP16_MAX).half().float() for n in (scale, minimum))
        return self.on_levels(scale, minimum)

    def on_levels(self, scale: Tensor, minimum: Tensor) -> Fields:
        return self._levels((self.x - minimum) * _reciprocal(scale)), scale, minimum

    def _levels(self, positions: Tensor) -> Tensor:
        return self.grid.round_(positions) * self.real

    def _least_squares(self) -> tuple[Tensor, Tensor]:
        """The best line through the levels of the best trial."""
        y = (self.x - self.origin) * self.real
        # With no minimum the line passes through zero, so nothing is centred.
        share = 1 / _total(self.real) if self.grid.has_minimum else 0.0
        scale, minimum, best = self.ggml_scale, self.origin, torch.zeros_like(self.origin)
        for steps, shift in self.grid.trials:
            levels = self._levels(y * (_reciprocal(self.extent) * steps) - shift)
            mean = _total(levels) * share
            covariance = _total(y * levels) - mean * _total(y)
            slope = covariance * _reciprocal(_total(levels.square()) - mean * _total(levels))
            better = slope * covariance > best
            best = (slope * covariance).where(better, best)
            scale = slope.where(better, scale)
            minimum = (self.origin + (_total(y) * share - slope * mean)).where(better, minimum)
        return scale, minimum


def _total(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)


def _reciprocal(values: Tensor) -> Tensor:
    return values.reciprocal().where(values.abs() > _NEGLIGIBLE, 0.0)


def _choose(first: Tensor, a: Fields, b: Fields) -> Fields:
    return a[0].where(first, b[0]), a[1].where(first, b[1]), a[2].where(first, b[2])
