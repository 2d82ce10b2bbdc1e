"""Where a Triton kernel finds a tile's codes and scales. Importing this module imports Triton.

docs/internals/kernels.md gives the layout. A row is named by its `pair`, from 0 to 7 within the
panel, and by whether it is the `odd` one. Addresses depend on the pair alone, so two rows share
their loads.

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

from torch_tiers.kernels.layout import TILE, CodebookGrid, Grid
from torch_tiers.kernels.triton_codebooks import book_sub_scale


class GridConstants(NamedTuple):
    """A grid as the integers that a kernel is compiled for."""

    block: int
    sub_bits: int
    span_tiles: int
    header_bytes: int
    tile_bytes: int
    # Within a pair of tiles, and from one run of eight to the next.
    tile_stride: int
    eight_tiles_bytes: int
    low_bits: int = 0
    high_bits: int = 0
    """Of a code, or of a codebook's index."""
    code_offset: int = 0
    has_minimum: bool = False
    exponent_scales: bool = False
    wide_scales: bool = False
    float_codes: bool = False
    sub_lowest: int = 0
    sub_bytes: int = 0
    has_table: bool = False
    # Four levels each, as signed bytes.
    table_0: int = 0
    table_1: int = 0
    table_2: int = 0
    table_3: int = 0
    # Of a grid with a codebook.
    width: int = 0
    signs: int = 0
    field_bits: int = 0
    subs_bit: int = 0
    divisor: int = 1


@functools.cache
def constants_of(grid: Grid | CodebookGrid) -> GridConstants:
    sizes = grid.block, grid.sub_bits, grid.span // TILE, grid.header_bytes, grid.tile_bytes
    strides = grid.tile_bytes + grid.header_bytes * (grid.span == TILE), grid.panel_bytes(8 * TILE)
    common = GridConstants(*sizes, *strides)
    if isinstance(grid, CodebookGrid):
        return common._replace(
            high_bits=grid.index_bits - 8,
            width=grid.width,
            signs=grid.signs.value,
            field_bits=grid.field_bits,
            subs_bit=sum(count * bits for count, bits in grid.rest[:2]),
            divisor=grid.divisor,
        )
    table, offset = grid.table, grid.code_offset
    if offset not in (0, 1 << (grid.bits - 1)):  # No flip of the top bit gives these levels.
        table, offset = (*range(grid.lowest, grid.highest + 1),), 0
    words = struct.unpack("<4i", struct.pack(f"{len(table)}b", *table).ljust(16, b"\0"))
    same = "has_minimum exponent_scales wide_scales float_codes sub_lowest sub_bytes"
    return common._replace(
        low_bits=grid.planes[0],
        high_bits=grid.bits - grid.planes[0],
        code_offset=offset,
        has_table=bool(table),
        **{f"table_{index}": word for index, word in enumerate(words)},
        **{name: getattr(grid, name) for name in same.split()},
    )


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
    elif GRID.wide_scales:
        at = header.to(tl.pointer_type(tl.float32)) + 2 * pair + odd
        scales = tl.load(at, mask=has_header, other=0)
    else:
        scales = _load_half(header, pair, odd, has_header)
    if GRID.has_minimum:
        minimums = _load_half(header + 32, pair, odd, has_header)
    else:
        minimums = tl.zeros_like(scales)
    if GRID.width > 0:
        scales *= book_sub_scale(tile, BLOCK, 2 * pair + odd, inside, GRID)
    elif GRID.sub_bits > 0:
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
    if GRID.wide_scales:  # It has no sign, and NaN counts as zero.
        number = tl.where(found == 0x7F, 0.0, e4m3_value(found & 0x7F))
    else:
        number = (found + GRID.sub_lowest).to(tl.float32)
    return number


@triton.jit
def e4m3_halves(codes: tl.tensor) -> tl.tensor:
    """Bytes 0 and 2 are E4M3 floats. This gives a 256th of each, as the bits of two float16s."""
    return ((codes & 0x007F007F) << 7) | ((codes & 0x00800080) << 8)


@triton.jit
def e4m3_value(code: tl.tensor) -> tl.tensor:
    """Of byte 0."""
    return e4m3_halves(code).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
