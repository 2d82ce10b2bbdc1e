"""Where a Triton kernel finds the levels of a codebook. Importing this module imports Triton.

docs/internals/kernels.md gives the layout. `lane` is a row of a panel.
"""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl

from torch_tiers.kernels import codebooks
from torch_tiers.kernels.layout import WORD, CodebookGrid, Signs

_EACH, _EVEN, _BY_ENTRY, _BY_TILE = (
    tl.constexpr(each.value) for each in (Signs.EACH, Signs.EVEN, Signs.BY_ENTRY, Signs.BY_TILE)
)


@functools.cache
def book_on(grid: CodebookGrid, device: torch.device) -> torch.Tensor:
    """For each four columns of an entry, their levels as signed bytes: without signs, and with."""
    levels = codebooks.signed_levels(grid).to(torch.int8).view(-1, WORD, 2)
    return levels.transpose(1, 2).flatten().view(torch.int64).to(device)


@triton.jit
def _number(at: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(DTYPE)), mask=inside, other=0).to(tl.int32)


@triton.jit
def _sign_line(
    tile: tl.tensor, lane: tl.tensor, inside: tl.tensor, GRID: tl.constexpr
) -> tl.tensor:
    return _number(tile + 2 * GRID.field_bits + 512 // GRID.width + 4 * lane, inside, tl.int32)


@triton.jit
def _rest(tile: tl.tensor, lane: tl.tensor, inside: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    FIELDS: tl.constexpr = GRID.field_bits
    rest = tl.zeros_like(lane)
    if FIELDS & 4:
        nibble = (_number(tile + lane // 2, inside, tl.uint8) >> (lane % 2 * 4)) & 15
        rest |= nibble << (FIELDS - 4)
    if FIELDS & 8:
        rest |= _number(tile + 2 * (FIELDS & 4) + lane, inside, tl.uint8) << (FIELDS & 16)
    if FIELDS & 16:
        rest |= _number(tile + 2 * (FIELDS & 12) + 2 * lane, inside, tl.uint16)
    if GRID.signs == _EVEN:
        rest |= ((_sign_line(tile, lane, inside, GRID) >> 28) & 15) << FIELDS
    return rest


@triton.jit
def book_levels(
    tile: tl.tensor,
    book: tl.tensor,
    col: tl.tensor,
    lane: tl.tensor,
    inside: tl.tensor,
    GRID: tl.constexpr,
) -> tl.tensor:
    """The four levels from `col` on, as the signed bytes of an int32."""
    SIGNS_BIT: tl.constexpr = 32 // GRID.width * GRID.high_bits
    rest, entry = _rest(tile, lane, inside, GRID), col // GRID.width
    line = _number(tile + 2 * GRID.field_bits + entry // 4 * 64 + 4 * lane, inside, tl.int32)
    index = (line >> (entry % 2 * 16 + entry % 4 // 2 * 8)) & 0xFF
    index |= ((rest >> (entry * GRID.high_bits)) & ((1 << GRID.high_bits) - 1)) << 8
    both = tl.load(book + index * (GRID.width // 4) + col % GRID.width // 4)
    levels, signed = both.to(tl.int32), (both >> 32).to(tl.int32)
    if GRID.signs == _EACH or GRID.signs == _EVEN:
        signs = _sign_line(tile, lane, inside, GRID)
        if GRID.signs == _EVEN:
            signs = (signs & 0x0FFFFFFF) ^ (signs << 4)
        levels ^= (levels ^ signed) & ((signs >> ((col & 4) + col // 8)) & 0x01010101) * 0xFF
    elif GRID.signs == _BY_ENTRY:
        levels = tl.where((rest >> (SIGNS_BIT + entry)) & 1 != 0, signed, levels)
    elif GRID.signs == _BY_TILE:
        levels = tl.where((rest >> SIGNS_BIT) & 1 != 0, signed, levels)
    return levels


@triton.jit
def book_sub_scale(
    tile: tl.tensor, BLOCK: tl.constexpr, lane: tl.tensor, inside: tl.tensor, GRID: tl.constexpr
) -> tl.tensor:
    subs = _rest(tile, lane, inside, GRID) >> (GRID.subs_bit + BLOCK * GRID.sub_bits)
    return (2 * (subs & ((1 << GRID.sub_bits) - 1)) + 1).to(tl.float32) * (1 / GRID.divisor)
