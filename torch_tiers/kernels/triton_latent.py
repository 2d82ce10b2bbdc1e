"""Latent attention, on pages that are not rounded. Importing this module imports Triton.

One matrix takes each head's query into the latent's space, and its result out again. In between,
the pages' keys serve as the values too, and the values' place has the rest of the keys.
"""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tiers.kernels.triton_attention import (
    add_keys,
    dot,
    last_position,
    places_apart,
    store_split,
)
from torch_tiers.kernels.triton_kernels import half_tiles
from torch_tiers.kernels.triton_pages import layer_table
from torch_tiers.kernels.triton_tiles import kernel

MEMBERS = tl.constexpr(16)
TILES = tl.constexpr(4)


@triton.jit
def _weights(
    data: tl.tensor,
    book: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    HALF: tl.constexpr,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `half_tiles`, of `TILES` tiles from this one on. Without a grid they are floats."""
    tiles = tile + tl.arange(0, TILES)
    if GRID is None:
        words = tiles[:, None] * 32 + HALF * 16 + tl.arange(0, 4)[None, :] * 4
        col = words[:, :, None, None] + tl.arange(0, 4)[None, None, None, :]
        values = tl.load(data + row[None, None, :, None] * COLS + col, mask=col < COLS, other=0)
    else:
        values, col = half_tiles(data, book, row, tiles, HALF, COLS, GRID, tl.float32)
    return values.to(tl.float32), col


@kernel
def absorb_kernel(
    data: tl.tensor,
    book: tl.tensor,
    row: tl.tensor,
    wide: tl.tensor,
    HEADS: tl.constexpr,
    GRID: tl.constexpr,
    ROW_COLS: tl.constexpr,
    WIDE_COLS: tl.constexpr,
) -> None:
    """One program makes `TILES` tiles of one head's latent query, for one token."""
    PARTS: tl.constexpr = (HEADS.rank + 32 * TILES - 1) // (32 * TILES)
    head, tile = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * TILES
    row += tl.program_id(1) * ROW_COLS + HEADS.col + head * HEADS.stride
    wide += tl.program_id(1) * WIDE_COLS + HEADS.latent_col + head * HEADS.rank
    for half in tl.static_range(2):
        total, col = tl.zeros((TILES, 4, 16, 4), tl.float32), tl.zeros((TILES, 4, 1, 4), tl.int32)
        for start in range(0, HEADS.cols, 16):
            own = start + tl.arange(0, 16)
            values, col = _weights(
                data, book, head * HEADS.rows + own, tile, half, HEADS.rank, GRID
            )
            total += values * tl.load(row + own).to(tl.float32)[None, None, :, None]
        tl.store(wide + col, tl.sum(total, 2, keep_dims=True), mask=col < HEADS.rank)


@kernel
def expand_kernel(
    data: tl.tensor,
    book: tl.tensor,
    row: tl.tensor,
    wide: tl.tensor,
    HEADS: tl.constexpr,
    GRID: tl.constexpr,
    ROW_COLS: tl.constexpr,
    WIDE_COLS: tl.constexpr,
) -> None:
    """One program makes 16 features of one head's result, for one token."""
    PARTS: tl.constexpr = HEADS.cols // 16
    head, own = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * 16 + tl.arange(0, 16)
    row += tl.program_id(1) * ROW_COLS + HEADS.col + head * HEADS.stride
    wide += tl.program_id(1) * WIDE_COLS + HEADS.latent_col + head * HEADS.rank
    stored = (head + 1) * HEADS.rows - HEADS.cols + own
    total = tl.zeros((TILES, 4, 16, 4), tl.float32)
    for tile in range(0, (HEADS.rank + 31) // 32, TILES):
        for half in tl.static_range(2):
            values, col = _weights(data, book, stored, tile, half, HEADS.rank, GRID)
            total += values * tl.load(wide + col, mask=col < HEADS.rank, other=0)
    tl.store(row + own, tl.sum(tl.sum(tl.sum(total, 3), 1), 0).to(row.dtype.element_ty))


@kernel
def latent_kernel(
    row: tl.tensor,
    wide: tl.tensor,
    partials: tl.tensor,
    inputs: tl.tensor,
    layer: tl.tensor,
    panel_bytes: tl.tensor,
    ROW_COLS: tl.constexpr,
    WIDE_COLS: tl.constexpr,
    QUERIES: tl.constexpr,
    PAGES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """As `attend_kernel`. One program has one split of the keys, for `MEMBERS` heads of a token."""
    DTYPE: tl.constexpr = row.dtype.element_ty
    RUN: tl.constexpr = min(PAGES.block, 64)
    WIDTH: tl.constexpr = PAGES.beside if PAGES.beside > 0 else PAGES.width
    BESIDE: tl.constexpr = (WIDTH + 15) // 16 * 16
    split, token = tl.program_id(0) % PAGES.splits, tl.program_id(1)
    head = tl.program_id(0) // PAGES.splits * MEMBERS + tl.arange(0, MEMBERS)
    own = tl.minimum(head, QUERIES.heads - 1)[:, None]
    latent = wide + token * WIDE_COLS + QUERIES.latent_col + own * PAGES.width
    beside = row + token * ROW_COLS + QUERIES.col + own * QUERIES.stride
    table, last = layer_table(inputs, token, layer), last_position(inputs, token)
    peak = tl.full((MEMBERS,), -float("inf"), tl.float32)
    total, out = tl.zeros((MEMBERS,), tl.float32), tl.zeros((MEMBERS, PAGES.block), tl.float32)
    tile, every = split, tl.arange(0, PAGES.block)[:, None]
    while tile * KEYS <= last:
        position = tile * KEYS + tl.arange(0, KEYS)
        seen = position <= last
        panels, lane = places_apart(inputs, table, token, 0, position, seen, panel_bytes, PAGES)
        keys = (panels.to(tl.pointer_type(DTYPE)) + lane)[None, :]
        rest = (panels + 16 * PAGES.row_bytes).to(tl.pointer_type(DTYPE)) + lane * BESIDE
        scores = tl.zeros((MEMBERS, KEYS), tl.float32)
        for start in range(0, PAGES.width, RUN):
            col = start + tl.arange(0, RUN)
            inside = col < PAGES.width
            asked = tl.load(latent + col[None, :], mask=inside[None, :], other=0)
            is_key = inside[:, None] & seen[None, :]
            scores += dot(asked, tl.load(keys + col[:, None] * 16, mask=is_key, other=0), DTYPE)
        for start in range(0, WIDTH, 16):
            col = start + tl.arange(0, 16)
            inside = col < WIDTH
            asked = tl.load(beside + col[None, :], mask=inside[None, :], other=0)
            is_key = inside[:, None] & seen[None, :]
            scores += dot(asked, tl.load(rest[None, :] + col[:, None], mask=is_key, other=0), DTYPE)
        values = tl.load(keys + every * 16, mask=(every < PAGES.width) & seen[None, :], other=0)
        state = out, peak, total
        out, peak, total = add_keys(state, scores, seen, tl.trans(values), QUERIES, DTYPE)
        tile += PAGES.splits
    store_split(partials, (out, peak, total), head, head < QUERIES.heads, split, QUERIES, PAGES)
