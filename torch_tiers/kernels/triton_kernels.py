"""Triton kernels that turn packed weights into floats. Importing this module imports Triton."""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tiers.kernels.triton_codebooks import book_levels
from torch_tiers.kernels.triton_tiles import (
    e4m3_value,
    kernel,
    load_codes,
    load_numbers,
    panel_start,
    tile_offsets,
)


@triton.jit
def _levels(words: tl.tensor, byte: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    codes = (words << (24 - 8 * byte)) >> 24
    if GRID.has_table:
        first = tl.where(codes < 4, GRID.table_0, GRID.table_1)
        second = tl.where(codes < 12, GRID.table_2, GRID.table_3)
        codes = (tl.where(codes < 8, first, second) << (24 - 8 * (codes & 3))) >> 24
    return e4m3_value(codes) if GRID.float_codes else (codes - GRID.code_offset).to(tl.float32)


@triton.jit
def half_tiles(
    data: tl.tensor,
    book: tl.tensor,
    row: tl.tensor,
    tiles: tl.tensor,
    HALF: tl.constexpr,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Weights [tiles, 4, rows, 4] of one half of each tile, and their columns [tiles, 4, 1, 4].

    Every row has to be stored, if only as padding. Past the last tile the weights are finite.
    `book` is None, unless the grid has a codebook.
    """
    row, tiles, word = row[None, None, :], tiles[:, None, None], tl.arange(0, 4)[None, :, None]
    start, pair, odd = panel_start(data, row // 16, COLS, GRID), row % 16 // 2, row % 2
    header, tile = tile_offsets(tiles, GRID)
    header, tile, inside = start + header, start + tile, tiles < (COLS + 31) // 32
    byte = tl.arange(0, 4)[None, None, None, :]
    if book is None:
        words = load_codes(tile, word, HALF, pair, odd, inside, GRID, 0).to(tl.int32)
    else:
        words = book_levels(tile, book, HALF * 16 + word * 4, row % 16, inside, GRID)
    BLOCK: tl.constexpr = HALF * 16 // GRID.block
    scales, minimums = load_numbers(header, tile, BLOCK, pair, odd, inside, inside, GRID)
    levels = _levels(words[:, :, :, None], byte, GRID)
    values = levels * scales[:, :, :, None] + minimums[:, :, :, None]
    if DTYPE == tl.float16:  # noqa: SIM300
        values = tl.minimum(tl.maximum(values, -65504.0), 65504.0)
    return values.to(DTYPE), (tiles * 32 + HALF * 16 + word * 4)[:, :, :, None] + byte


@kernel
def unpack_kernel(
    data: tl.tensor,
    book: tl.tensor,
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
    for half in tl.static_range(2):
        values, col = half_tiles(data, book, row, tiles, half, COLS, GRID, out.dtype.element_ty)
        tl.store(out + target * COLS + col, values, mask=(target < count) & (col < COLS))


@kernel
def grouped_kernel(
    data: tl.tensor,
    book: tl.tensor,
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
    DEPTH: tl.constexpr = TILES * 16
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
            for half in tl.static_range(2):
                values, col = half_tiles(data, book, stored, tiles, half, COLS, GRID, DTYPE)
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
