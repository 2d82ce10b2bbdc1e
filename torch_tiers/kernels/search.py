"""The quantizer in plain torch: from each block's best line to numbers that the grid can store.

csrc/generic/search.h is its twin.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers.kernels import reference, tiles
from torch_tiers.kernels.block_search import Blocks, Effort, reciprocal, total
from torch_tiers.kernels.layout import GRIDS, Grid
from torch_tiers.kernels.reference import FP16_MAX
from torch_tiers.kernels.tiles import Scales

_HALF_OF_LEAST_SCALE = 2.0**-25
_LEAST_POWER = 2.0**-126

Line = tuple[Tensor, Tensor]
"""A scale and a minimum for each block, or their multiples."""
Encoding = tuple[Tensor, Scales]
"""Codes and numbers, as `tiles` packs them."""


@torch.no_grad()
def quantize(
    values: Tensor,
    format: str,
    effort: Effort,
    prices: Tensor | None,
    data: Tensor,
) -> tuple[float, float]:
    """Fills `data`. Returns the squared error and norm: NaN if the format cannot hold `values`."""
    grid, (rows, cols) = GRIDS[format], values.shape
    error = norm = 0.0
    for start, stop in reference.runs(rows, cols, values.device):
        where = reference.byte_range(format, cols, start, stop)
        blocks = Blocks(values[start:stop], grid, effort, prices)
        if not blocks.fit_the_format():
            return math.nan, math.nan
        scales = _multiples(blocks) if grid.sub_bits else _own_numbers(blocks)
        codes = grid.codes_of(blocks.levels(*scales.of_blocks(grid)))
        encoding = codes.masked_fill(~blocks.real, grid.code_offset).flatten(1), scales
        data[where] = tiles.pack(*encoding, grid)
        error += float(_errors(_decoded(encoding, grid), blocks).sum())
        norm += float(blocks.x.square().sum())
    return error, norm


def _own_numbers(blocks: Blocks) -> Scales:
    """For a grid in which each block stores its own scale."""
    scale, origin = blocks.ggml_scale, blocks.origin
    if blocks.grid.exponent_scales:
        # The powers of two on both sides of the scale that just reaches the block's extreme.
        below = tiles.powers_of(tiles.exponents_of(scale)).clamp(min=_LEAST_POWER)
        lines = [(below, origin), (2 * below, origin)]
    else:
        lines = [(scale, origin), (_nudged(scale), origin), blocks.least_squares()]
        lines = [(_as_fp16(scale), _as_fp16(minimum)) for scale, minimum in lines]
    return Scales(*_best((line, blocks.priced_error(*line)) for line in lines))


def _multiples(blocks: Blocks) -> Scales:
    """The largest of the blocks' numbers sets the shared one, and each tries multiples of that."""
    grid, ideal, reach = blocks.grid, blocks.least_squares(), blocks.effort.reach
    shared, units = [], []
    for numbers in ideal:
        spans = _by_span(numbers, grid)
        peaks = spans.gather(-1, spans.abs().argmax(-1, keepdim=True))[..., 0]
        shared.append(_as_fp16(_nudged(peaks / (grid.sub_lowest or grid.sub_highest))))
        units.append(_by_block(shared[-1], numbers, grid)[..., None])
    own = [numbers * reciprocal(unit) for numbers, unit in zip(ideal, units, strict=True)]

    def tried(offsets: tuple[int, int]) -> tuple[Line, Tensor]:
        moved = (x + offset for x, offset in zip(own, offsets, strict=True))
        scale, minimum = (x.clamp(grid.sub_lowest, grid.sub_highest).round() for x in moved)
        return (scale, minimum), blocks.priced_error(scale * units[0], minimum * units[1])

    around = range(-reach, reach + 1)
    offsets = itertools.product(around, around if grid.has_minimum else [0])
    return Scales(shared[0], shared[1], *_best(map(tried, offsets)))


def _best(rivals: Iterable[tuple[Line, Tensor]]) -> Line:
    """For each block the first line of the least error, as [rows, blocks]."""
    rivals = iter(rivals)
    (scale, minimum), least = next(rivals)
    for line, error in rivals:
        better = error < least
        scale, minimum = line[0].where(better, scale), line[1].where(better, minimum)
        least = error.where(better, least)
    return scale[..., 0], minimum[..., 0]


def _decoded(encoding: Encoding, grid: Grid) -> Tensor:
    scale, minimum = encoding[1].of_blocks(grid)
    return grid.levels_of(encoding[0]).unflatten(1, (-1, grid.block)) * scale + minimum


def _errors(values: Tensor, blocks: Blocks) -> Tensor:
    return total((values - blocks.x).square() * blocks.real)


def _by_span(numbers: Tensor, grid: Grid) -> Tensor:
    """From [rows, blocks, 1] to [rows, spans, blocks of a span]."""
    count = grid.span // grid.block
    return F.pad(numbers[..., 0], (0, -numbers.shape[1] % count)).unflatten(1, (-1, count))


def _by_block(spans: Tensor, like: Tensor, grid: Grid) -> Tensor:
    return spans.repeat_interleave(grid.span // grid.block, 1)[:, : like.shape[1]]


def _nudged(scales: Tensor) -> Tensor:
    """Among fp16's subnormals, rounding a scale down clips the block or flushes it to zero."""
    return scales + scales.sign() * _HALF_OF_LEAST_SCALE


def _as_fp16(numbers: Tensor) -> Tensor:
    return numbers.clamp(-FP16_MAX, FP16_MAX).half().float()
