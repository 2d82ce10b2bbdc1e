"""Triton kernels on the packed layout. Importing this module imports Triton.

docs/kernels.md gives the layout. Codes lie in words of 4 bytes that take a panel's rows in turn, so
a warp reads neighbouring words. A byte of the low plane holds several codes: a tile is cut into as
many parts, and the byte has column `i` of each, the first part in its low bits.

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
    table = struct.unpack("<4i", struct.pack("16b", *grid.table or [0] * 16))
    return GridConstants._make((*codes, *scales, *sizes, bool(grid.table), *table))


def _kernel(function: Callable[..., None]) -> Any:
    """Constants have names in capitals, and nothing is assumed of the other arguments."""
    names = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=names, do_not_specialize_on_alignment=names)


@triton.jit
def _load_part(
    data: tl.tensor,
    row: tl.tensor,
    tiles: tl.tensor,
    PART: tl.constexpr,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Words of four codes [tiles, lines, rows], then scales and minimums [tiles, 1, rows].

    Every row has to be stored, if only as padding. Past the last tile the numbers are zeros.
    """
    LOW: tl.constexpr = GRID.low_bits
    HIGH: tl.constexpr = GRID.high_bits
    COUNT: tl.constexpr = (COLS + 31) // 32
    SPANS: tl.constexpr = (COUNT + GRID.span_tiles - 1) // GRID.span_tiles
    tiles, line = tiles[:, None, None], tl.arange(0, LOW)[None, :, None]
    panel, lane = (row // 16)[None, None, :], (row % 16)[None, None, :]
    inside = tiles < COUNT
    start = data + panel.to(tl.int64) * (SPANS * GRID.header_bytes + COUNT * GRID.tile_bytes)
    span_bytes = GRID.header_bytes + GRID.span_tiles * GRID.tile_bytes
    header = start + tiles // GRID.span_tiles * span_bytes
    tile = header + GRID.header_bytes + tiles % GRID.span_tiles * GRID.tile_bytes

    lines = (tile + GRID.sub_bytes).to(tl.pointer_type(tl.int32)) + lane
    words = tl.load(lines + line * 16, mask=inside, other=0)
    if LOW < 8:
        words = (words >> (PART * LOW)) & (((1 << LOW) - 1) * 0x01010101)
    if HIGH > 0:
        high = tl.load(lines + (LOW + line % HIGH) * 16, mask=inside, other=0)
        high = (high >> ((PART * LOW + line) // HIGH * HIGH)) & (((1 << HIGH) - 1) * 0x01010101)
        words |= high << LOW

    halves = header.to(tl.pointer_type(tl.float16)) + lane
    if GRID.exponent_scales:
        exponents = tl.load(header + lane, mask=inside, other=0).to(tl.int32)
        scales = tl.maximum((exponents - 1) << 23, (exponents + 1) << 21)
        scales = tl.where(inside, scales.to(tl.float32, bitcast=True), 0.0)
    else:
        scales = tl.load(halves, mask=inside, other=0).to(tl.float32)
    if GRID.has_minimum:
        minimums = tl.load(halves + 16, mask=inside, other=0).to(tl.float32)
    else:
        minimums = tl.zeros_like(scales)
    if GRID.sub_bits > 0:
        field = tile + PART * LOW * 4 // GRID.block * 2 * GRID.sub_bits
        scales *= _load_field(field, lane, inside, GRID)
        if GRID.has_minimum:
            minimums *= _load_field(field + GRID.sub_bytes // 2, lane, inside, GRID)
    return words, scales, minimums


@triton.jit
def _load_field(
    field: tl.tensor, lane: tl.tensor, inside: tl.tensor, GRID: tl.constexpr
) -> tl.tensor:
    """Each row's sub-scale or sub-minimum."""
    bit = lane * GRID.sub_bits
    pair = tl.load(field + bit // 8, mask=inside, other=0).to(tl.int32)
    if 8 % GRID.sub_bits:
        pair |= tl.load(field + bit // 8 + 1, mask=inside, other=0).to(tl.int32) << 8
    return (((pair >> (bit % 8)) & ((1 << GRID.sub_bits) - 1)) + GRID.sub_lowest).to(tl.float32)


@triton.jit
def _levels(words: tl.tensor, byte: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    codes = (words << (24 - 8 * byte)) >> 24
    if GRID.has_table:
        first = tl.where(codes < 4, GRID.table_0, GRID.table_1)
        second = tl.where(codes < 12, GRID.table_2, GRID.table_3)
        codes = (tl.where(codes < 8, first, second) << (24 - 8 * (codes & 3))) >> 24
    return (codes - GRID.code_offset).to(tl.float32)


@triton.jit
def _values(
    data: tl.tensor,
    row: tl.tensor,
    tiles: tl.tensor,
    PART: tl.constexpr,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Weights [tiles, lines, rows, 4], and their columns [tiles, lines, 1, 4]."""
    LOW: tl.constexpr = GRID.low_bits
    words, scales, minimums = _load_part(data, row, tiles, PART, COLS, GRID)
    byte = tl.arange(0, 4)[None, None, None, :]
    levels = _levels(words[:, :, :, None], byte, GRID)
    values = levels * scales[:, :, :, None] + minimums[:, :, :, None]
    if DTYPE == tl.float16:  # noqa: SIM300
        values = tl.minimum(tl.maximum(values, -65504.0), 65504.0)
    line = PART * LOW + tl.arange(0, LOW)[None, :, None, None]
    return values.to(DTYPE), tiles[:, None, None, None] * 32 + line * 4 + byte


@_kernel
def unpack_kernel(
    data: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Fills `count` rows of `out`: those at `indices`, or the first if that is None.

    One program writes `TILES` tiles of 16 rows. An index outside `rows` reads the nearest row.
    """
    GROUPS: tl.constexpr = (COLS + 32 * TILES - 1) // (32 * TILES)
    tiles = tl.program_id(0) % GROUPS * TILES + tl.arange(0, TILES)
    row = tl.program_id(0) // GROUPS * 16 + tl.arange(0, 16)
    target = row.to(tl.int64)[None, None, :, None]
    if indices is not None:
        row = tl.load(indices + row, mask=row < count, other=0)
        row = tl.minimum(tl.maximum(row, 0), rows - 1).to(tl.int32)
    for part in tl.static_range(8 // GRID.low_bits):
        values, col = _values(data, row, tiles, part, COLS, GRID, out.dtype.element_ty)
        tl.store(out + target * COLS + col, values, mask=(target < count) & (col < COLS))


@triton.jit
def _dots(
    data: tl.tensor,
    row: tl.tensor,
    x: tl.tensor,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """The products of one token with 16 rows, in fp32."""
    LOW: tl.constexpr = GRID.low_bits
    total = tl.zeros((TILES, LOW, 16), tl.float32)
    for start in range(0, (COLS + 31) // 32, TILES):
        tiles = start + tl.arange(0, TILES)
        first = tiles[:, None, None] * 32 + tl.arange(0, LOW)[None, :, None] * 4
        for part in tl.static_range(8 // LOW):
            words, scales, minimums = _load_part(data, row, tiles, part, COLS, GRID)
            dots = tl.zeros((TILES, LOW, 16), tl.float32)
            sums = tl.zeros((TILES, LOW, 1), tl.float32)
            for byte in tl.static_range(4):
                col = first + 4 * LOW * part + byte
                inputs = tl.load(x + col, mask=col < COLS, other=0).to(tl.float32)
                dots += _levels(words, byte, GRID) * inputs
                sums += inputs
            total += dots * scales
            if GRID.has_minimum:
                total += sums * minimums
    return tl.sum(tl.sum(total, 0), 0)


@_kernel
def product_kernel(
    data: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
    TILES: tl.constexpr,
    MOST_COUNT: tl.constexpr,
) -> None:
    """One program multiplies one token by 16 rows, and its neighbours share those rows.

    With `ends`, `data` is a stack of `count` matrices, as in `grouped_kernel`.
    """
    token = tl.program_id(0) % tokens
    row = tl.program_id(0) // tokens * 16 + tl.arange(0, 16)
    stored = row
    if ends is not None:
        places = tl.arange(0, MOST_COUNT)
        found = tl.load(ends + places, mask=places < count, other=tokens)
        index = tl.sum((found <= token).to(tl.int32), 0)
        stored = tl.minimum(index, count - 1) * rows + tl.minimum(row, rows - 1)
    result = _dots(data, stored, x + token * COLS, COLS, GRID, TILES)
    if ends is not None:
        result = tl.where(index < count, result, 0.0)
    if bias is not None:
        result += tl.load(bias + row, mask=row < rows, other=0).to(tl.float32)
    tl.store(out + token * out_stride + row, result.to(out.dtype.element_ty), mask=row < rows)


@_kernel
def grouped_kernel(
    data: tl.tensor,
    x: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
    TILES: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Matrix `i` of a stack multiplies the tokens `ends[i - 1]:ends[i]`.

    One program has `ROWS` rows of one matrix, and takes its tokens `TOKENS` at a time.
    """
    DEPTH: tl.constexpr = TILES * GRID.low_bits * 4
    # TF32 holds any bfloat16 exactly, and Triton's interpreter cannot multiply the latter.
    IS_BF16: tl.constexpr = x.dtype.element_ty == tl.bfloat16
    DTYPE: tl.constexpr = tl.float32 if IS_BF16 else x.dtype.element_ty
    groups = tl.cdiv(rows, ROWS)
    index = tl.program_id(0) // groups
    row = tl.program_id(0) % groups * ROWS + tl.arange(0, ROWS)
    stored = index * rows + tl.minimum(row, rows - 1)
    first = tl.maximum(tl.load(ends + index - 1, mask=index > 0, other=0), 0)
    stop = tl.minimum(tl.load(ends + index), tokens)
    while first < stop:
        token = (first + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        total = tl.zeros((TOKENS, ROWS), tl.float32)
        for start in range(0, (COLS + 31) // 32, TILES):
            tiles = start + tl.arange(0, TILES)
            for part in tl.static_range(8 // GRID.low_bits):
                values, col = _values(data, stored, tiles, part, COLS, GRID, DTYPE)
                values = tl.reshape(tl.permute(values, (0, 1, 3, 2)), (DEPTH, ROWS))
                col = tl.reshape(col, (1, DEPTH))
                inputs = tl.load(
                    x + token * COLS + col, mask=(token < stop) & (col < COLS), other=0
                )
                if IS_BF16:
                    total = tl.dot(inputs.to(DTYPE), values, total)
                else:
                    total = tl.dot(inputs, values, total, input_precision="ieee")
        inside = (token < stop) & (row[None, :] < rows)
        tl.store(out + token * rows + row[None, :], total.to(out.dtype.element_ty), mask=inside)
        first += TOKENS
