"""Triton reads the formats that have no quantizer. Importing this module imports Triton.

docs/kernels.md gives their layout. Bytes are loaded one by one, so nothing needs to be aligned.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from torch_tiers.kernels import codebooks
from torch_tiers.kernels.layout import TILE, CodebookGrid, Grid, Signs

_EACH = tl.constexpr(Signs.EACH.value)
_EVEN = tl.constexpr(Signs.EVEN.value)
_BY_ENTRY = tl.constexpr(Signs.BY_ENTRY.value)
_BY_TILE = tl.constexpr(Signs.BY_TILE.value)


class ImportedConstants(NamedTuple):
    """Such a grid as the integers that a kernel is compiled for."""

    span_tiles: int
    header_bytes: int
    tile_bytes: int
    block: int
    sub_bits: int
    # Of a grid whose codes are in one plane.
    bits: int = 0
    # Of a grid with a codebook.
    width: int = 0
    high_bits: int = 0
    signs: int = 0
    field_bits: int = 0
    subs_bit: int = 0
    divisor: int = 1


def constants_of(grid: Grid | CodebookGrid) -> ImportedConstants:
    sizes = grid.span // TILE, grid.header_bytes, grid.tile_bytes, grid.block, grid.sub_bits
    if isinstance(grid, Grid):
        return ImportedConstants(*sizes, bits=grid.bits)
    subs_bit = sum(count * bits for count, bits in grid.rest[:2])
    book = grid.width, grid.index_bits - 8, grid.signs.value, grid.field_bits, subs_bit
    return ImportedConstants(*sizes, 0, *book, grid.divisor)


@functools.cache
def table_on(grid: Grid | CodebookGrid, device: torch.device) -> torch.Tensor:
    """The float32 level of each code, or of each entry, column and sign bit of a codebook."""
    if isinstance(grid, CodebookGrid):
        return codebooks.signed_levels(grid).flatten().to(device)
    return grid.levels_of(torch.arange(1 << grid.bits, device="cpu").to(torch.uint8)).to(device)


@triton.jit
def _number(at: tl.tensor, inside: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    found = tl.load(at, mask=inside, other=0).to(tl.int32)
    for byte in tl.static_range(1, BYTES):
        found |= tl.load(at + byte, mask=inside, other=0).to(tl.int32) << (8 * byte)
    return found


@triton.jit
def _in_plane(
    tile: tl.tensor,
    table: tl.tensor,
    lane: tl.tensor,
    col: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,
    GRID: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Levels, and what their span's scale is multiplied by."""
    word = col // 4
    lines = tile + GRID.sub_bits * 4
    codes = _number(lines + word % GRID.bits * 64 + 4 * lane + col % 4, inside, 1)
    levels = tl.load(table + ((codes >> (word // GRID.bits * GRID.bits)) & ((1 << GRID.bits) - 1)))
    if GRID.sub_bits > 0:  # An E4M3 float without its sign, where NaN counts as zero.
        code = _number(tile + HALF * 16 + lane, inside, 1)
        size = code & 0x7F
        normal = ((size << 20) + (120 << 23)).to(tl.float32, bitcast=True)
        subs = tl.where(code == 0x7F, 0.0, tl.where(size < 8, size.to(tl.float32) / 512, normal))
    else:
        subs = tl.full(lane.shape, 1.0, tl.float32)
    return levels, subs


@triton.jit
def _in_codebook(
    tile: tl.tensor,
    table: tl.tensor,
    lane: tl.tensor,
    col: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,
    GRID: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    INDICES: tl.constexpr = 32 // GRID.width
    FIELDS: tl.constexpr = GRID.field_bits
    rest = tl.zeros_like(lane)
    if FIELDS & 4:
        rest |= ((_number(tile + lane // 2, inside, 1) >> (lane % 2 * 4)) & 15) << (FIELDS - 4)
    if FIELDS & 8:
        rest |= _number(tile + 2 * (FIELDS & 4) + lane, inside, 1) << (FIELDS & 16)
    if FIELDS & 16:
        rest |= _number(tile + 2 * (FIELDS & 12) + 2 * lane, inside, 2)

    lines, entry = tile + 2 * FIELDS + 4 * lane, col // GRID.width
    signs = tl.zeros_like(col)
    if GRID.signs == _EACH or GRID.signs == _EVEN:
        line = _number(lines + 16 * INDICES, inside, 4)
        if GRID.signs == _EVEN:
            rest |= ((line >> 28) & 15) << FIELDS
            line = (line & 0x0FFFFFFF) ^ (line << 4)
        signs = (line >> (col % 4 * 8 + (col & 4) + col // 8)) & 1
    if GRID.signs == _BY_ENTRY:
        signs = (rest >> (INDICES * GRID.high_bits + entry)) & 1
    if GRID.signs == _BY_TILE:
        signs = (rest >> (INDICES * GRID.high_bits)) & 1

    index = _number(lines + entry // 4 * 64 + entry % 2 * 2 + entry % 4 // 2, inside, 1)
    index |= ((rest >> (entry * GRID.high_bits)) & ((1 << GRID.high_bits) - 1)) << 8
    levels = tl.load(table + (index * GRID.width + col % GRID.width) * 2 + signs)
    SUB_BIT: tl.constexpr = GRID.subs_bit + HALF * 16 // GRID.block * GRID.sub_bits
    subs = (rest >> SUB_BIT) & ((1 << GRID.sub_bits) - 1)
    return levels, (2 * subs + 1).to(tl.float32) * (1 / GRID.divisor)


@triton.jit
def imported_values(
    header: tl.tensor,
    tile: tl.tensor,
    table: tl.tensor,
    lane: tl.tensor,
    col: tl.tensor,
    inside: tl.tensor,
    HALF: tl.constexpr,
    GRID: tl.constexpr,
) -> tl.tensor:
    """float32 weights at row `lane` and column `col` of a tile, in its first or second half."""
    if GRID.header_bytes == 64:
        scales = _number(header + 4 * lane, inside, 4).to(tl.float32, bitcast=True)
    else:
        halves = _number(header + 2 * lane, inside, 2).to(tl.int16)
        scales = halves.to(tl.float16, bitcast=True).to(tl.float32)
    if GRID.width > 0:
        levels, subs = _in_codebook(tile, table, lane, col, inside, HALF, GRID)
    else:
        levels, subs = _in_plane(tile, table, lane, col, inside, HALF, GRID)
    return levels * (scales * subs)
