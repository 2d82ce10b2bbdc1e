"""Where a Triton kernel finds a tile's codes and scales. Importing this module imports Triton.

docs/kernels.md gives the layout. A row is named by its `pair`, from 0 to 7 within the panel, and by
whether it is the `odd` one. Addresses depend on the pair alone, so two rows share their loads.

No kernel is specialized on the value or alignment of an argument, so one build serves every call
with the same types and constants. triton_launch.py relies on that.
"""

from __future__ import annotations

import functools
import inspect
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from torch_tiers.kernels.layout import TILE, Grid


class GridConstants(NamedTuple):
    """A `Grid` as the integers that a kernel is compiled for."""

    low_bits: int
    high_bits: int
    block: int
    code_offset: int
    has_minimum: bool
    exponent_scales: bool
    sub_bits: int
    sub_lowest: int
    span_tiles: int
    header_bytes: int
    sub_bytes: int
    tile_bytes: int
    # Within a run of eight tiles, and from one such run to the next.
    tile_stride: int
    eight_tiles_bytes: int
    has_table: bool
    # Four levels each, as signed bytes.
    table_0: int
    table_1: int
    table_2: int
    table_3: int


@functools.cache
def constants_of(grid: Grid) -> GridConstants:
    codes = grid.planes[0], grid.bits - grid.planes[0], grid.block, grid.code_offset
    scales = grid.has_minimum, grid.exponent_scales, grid.sub_bits, grid.sub_lowest
    sizes = grid.span // TILE, grid.header_bytes, grid.sub_bytes, grid.tile_bytes
    strides = grid.tile_bytes + grid.header_bytes * (grid.span == TILE), grid.panel_bytes(8 * TILE)
    table = struct.unpack("<4i", struct.pack("16b", *grid.table or [0] * 16))
    return GridConstants._make((*codes, *scales, *sizes, *strides, bool(grid.table), *table))


def kernel(function: Callable[..., None]) -> Any:
    """Constants have names in capitals, and nothing is assumed of the other arguments."""
    names = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


@triton.jit
def panel_start(
    data: tl.tensor, panel: tl.tensor, COLS: tl.constexpr, GRID: tl.constexpr
) -> tl.tensor:
    COUNT: tl.constexpr = (COLS + 31) // 32
    SPANS: tl.constexpr = (COUNT + GRID.span_tiles - 1) // GRID.span_tiles
    return data + panel.to(tl.int64) * (SPANS * GRID.header_bytes + COUNT * GRID.tile_bytes)


@triton.jit
def tile_offsets(tile: tl.tensor, GRID: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of the header of the tile's span, and of the tile itself, from the start of the panel."""
    SPAN_BYTES: tl.constexpr = GRID.header_bytes + GRID.span_tiles * GRID.tile_bytes
    header = tile // GRID.span_tiles * SPAN_BYTES
    return header, header + GRID.header_bytes + tile % GRID.span_tiles * GRID.tile_bytes


@triton.jit
def load_codes(
    tile: tl.tensor,
    word: tl.tensor,
    HALF: tl.constexpr,
    pair: tl.tensor,
    odd: tl.tensor,
    inside: tl.tensor,
    GRID: tl.constexpr,
    SHIFT: tl.constexpr,
) -> tl.tensor:
    """The codes of four columns from `16 * HALF + 4 * word` on, one a byte, times 2**SHIFT."""
    lines = tile + GRID.sub_bytes + pair * 8
    codes = _load_plane(lines, word, HALF, odd, inside, GRID, GRID.low_bits, SHIFT)
    if GRID.high_bits > 0:
        lines += GRID.low_bits * 64
        ABOVE: tl.constexpr = SHIFT + GRID.low_bits
        codes |= _load_plane(lines, word, HALF, odd, inside, GRID, GRID.high_bits, ABOVE)
    return codes


@triton.jit
def _load_plane(
    lines: tl.tensor,
    word: tl.tensor,
    HALF: tl.constexpr,
    odd: tl.tensor,
    inside: tl.tensor,
    GRID: tl.constexpr,
    BITS: tl.constexpr,
    SHIFT: tl.constexpr,
) -> tl.tensor:
    line = lines + word % BITS * 64
    if BITS == 8:
        line += HALF * 256
    if GRID.tile_bytes % 8:
        words = tl.load(line.to(tl.pointer_type(tl.uint32)) + odd, mask=inside, other=0)
    else:
        both = tl.load(line.to(tl.pointer_type(tl.uint64)), mask=inside, other=0)
        words = (both >> (32 * odd)).to(tl.uint32)
    if BITS < 4:
        words >>= (word // BITS * BITS).to(tl.uint32)
    if BITS < 8:
        # No bit that is kept has crossed the edge of its byte.
        if SHIFT >= 4 * HALF:
            words <<= SHIFT - 4 * HALF
        else:
            words >>= 4 * HALF - SHIFT
        words &= (((1 << BITS) - 1) << SHIFT) * 0x01010101
    return words


@triton.jit
def load_numbers(
    header: tl.tensor,
    tile: tl.tensor,
    BLOCK: tl.constexpr,
    pair: tl.tensor,
    odd: tl.tensor,
    inside: tl.tensor,
    has_header: tl.tensor,
    GRID: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scale and minimum of the tile's first or second block."""
    if GRID.exponent_scales:
        both = tl.load(header.to(tl.pointer_type(tl.uint16)) + pair, mask=has_header, other=0)
        exponents = (both.to(tl.int32) >> (8 * odd)) & 0xFF
        scales = tl.maximum((exponents - 1) << 23, (exponents + 1) << 21)
        scales = scales.to(tl.float32, bitcast=True)
    else:
        scales = _load_half(header, pair, odd, has_header)
    if GRID.has_minimum:
        minimums = _load_half(header + 32, pair, odd, has_header)
    else:
        minimums = tl.zeros_like(scales)
    if GRID.sub_bits > 0:
        field = tile + BLOCK * 2 * GRID.sub_bits
        scales *= _load_field(field, pair, odd, inside, GRID)
        if GRID.has_minimum:
            minimums *= _load_field(field + GRID.sub_bytes // 2, pair, odd, inside, GRID)
    return scales, minimums


@triton.jit
def _load_half(halves: tl.tensor, pair: tl.tensor, odd: tl.tensor, inside: tl.tensor) -> tl.tensor:
    both = tl.load(halves.to(tl.pointer_type(tl.int32)) + pair, mask=inside, other=0)
    return (both >> (16 * odd)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _load_field(
    field: tl.tensor, pair: tl.tensor, odd: tl.tensor, inside: tl.tensor, GRID: tl.constexpr
) -> tl.tensor:
    """A row's sub-scale or sub-minimum."""
    bit = pair * (2 * GRID.sub_bits)
    field += bit // 8
    if GRID.sub_bits == 8:
        both = tl.load(field.to(tl.pointer_type(tl.uint16)), mask=inside, other=0).to(tl.int32)
    else:
        both = tl.load(field, mask=inside, other=0).to(tl.int32)
    if GRID.sub_bits == 6:
        both = (both | tl.load(field + 1, mask=inside, other=0).to(tl.int32) << 8) >> (bit % 8)
    found = (both >> (odd * GRID.sub_bits)) & ((1 << GRID.sub_bits) - 1)
    return (found + GRID.sub_lowest).to(tl.float32)
