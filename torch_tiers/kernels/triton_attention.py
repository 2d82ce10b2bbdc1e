"""Attention on a KV cache's packed pages. Importing this module imports Triton.

The tiles of a head's keys go to its splits in turn, by their positions alone. A row of a tree finds
its ancestors at the positions that they would have. So a row's bits depend on no other row.
"""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tiers.kernels.gpu_ops import MOST_ROWS, Field
from torch_tiers.kernels.triton_pages import (
    FP16,
    PLAIN,
    Q4,
    ROWS,
    hadamard,
    layer_table,
    panel_at,
    q4_levels,
)
from torch_tiers.kernels.triton_tiles import kernel

_POSITION, _TREE_START, _PATHS = (
    tl.constexpr(each * MOST_ROWS) for each in (Field.POSITION, Field.TREE_START, Field.PATHS)
)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    # The interpreter cannot multiply bfloat16.
    if _IS_INTERPRETED or DTYPE == tl.float32:  # noqa: SIM300
        result = tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="ieee")
    else:
        result = tl.dot(a.to(DTYPE), b.to(DTYPE))
    return result


@triton.jit
def _element_of(col: tl.tensor, PAGES: tl.constexpr) -> tl.tensor:
    return col // 32 * 16 + col % 16 if PAGES.format == Q4 else col


@triton.jit
def _elements(address: tl.tensor, PAGES: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if PAGES.format == PLAIN:
        pointer = address.to(tl.pointer_type(DTYPE))
    elif PAGES.format == FP16:
        pointer = address.to(tl.pointer_type(tl.float16))
    else:
        pointer = address.to(tl.pointer_type(tl.int8))
    return tl.multiple_of(pointer, 16)


@triton.jit
def _levels(stored: tl.tensor, col: tl.tensor, PAGES: tl.constexpr) -> tl.tensor:
    if PAGES.format == Q4:
        levels = q4_levels((stored.to(tl.int32) >> (col // 16 % 2 * 4)) & 15, PAGES)
    else:
        levels = stored.to(tl.float32)
    return levels


@triton.jit
def _scales(
    panels: tl.tensor, lane: tl.tensor, seen: tl.tensor, HALF: tl.constexpr, PAGES: tl.constexpr
) -> tl.tensor:
    """[keys, blocks]."""
    block = tl.arange(0, PAGES.scale_block)[None, :]
    first = panels + 32 * PAGES.row_bytes + HALF * 32 * PAGES.scales
    at = (first.to(tl.pointer_type(tl.int16)) + lane)[:, None] + block * 16
    bits = tl.load(at, mask=seen[:, None] & (block < PAGES.scales), other=0)
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def last_position(inputs: tl.tensor, token: tl.tensor) -> tl.tensor:
    return tl.load(inputs + _POSITION + token).to(tl.int32)


@triton.jit
def places_apart(
    inputs: tl.tensor,
    table: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    position: tl.tensor,
    seen: tl.tensor,
    panel_bytes: tl.tensor,
    PAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The panels and lanes of the keys that a token has at these positions, also in a tree."""
    tree_start = tl.load(inputs + _TREE_START + token).to(tl.int32)
    path = inputs + _PATHS + token * ROWS + (position - tree_start)
    is_guess = seen & (position >= tree_start)
    slot = tl.where(is_guess, tl.load(path, mask=is_guess, other=0).to(tl.int32), position)
    pages = tl.load(table + slot // PAGES.tokens, mask=seen, other=0)
    return panel_at(pages, head, slot, panel_bytes, PAGES), slot % 16


@triton.jit
def add_keys(
    state: tl.tuple,
    scores: tl.tensor,
    seen: tl.tensor,
    values: tl.tensor,
    QUERIES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """`state` is each query's output so far, its peak and its total."""
    out, peak, total = state
    scores *= QUERIES.scale
    if QUERIES.cap > 0:
        scores = (2 * tl.sigmoid(scores * (2 / QUERIES.cap)) - 1) * QUERIES.cap
    scores = tl.where(seen[None, :], scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    shares, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    total = total * fading + tl.sum(shares, 1)
    return out * fading[:, None] + dot(shares, values, DTYPE), higher, total


@triton.jit
def store_split(
    partials: tl.tensor,
    state: tl.tuple,
    heads: tl.tensor,
    inside: tl.tensor,
    split: tl.tensor,
    QUERIES: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    target = (tl.program_id(1) * QUERIES.heads + heads) * PAGES.splits + split
    target = partials + target * (PAGES.block + 2)
    tl.store(target[:, None] + tl.arange(0, PAGES.block)[None, :], state[0], mask=inside[:, None])
    tl.store(target + PAGES.block, state[1], mask=inside)
    tl.store(target + PAGES.block + 1, state[2], mask=inside)


@kernel
def attend_kernel(
    row: tl.tensor,
    partials: tl.tensor,
    inputs: tl.tensor,
    exact: tl.tensor,
    layer: tl.tensor,
    panel_bytes: tl.tensor,
    exact_count: tl.tensor,
    ROW_COLS: tl.constexpr,
    QUERIES: tl.constexpr,
    PAGES: tl.constexpr,
    MEMBERS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program has one split of one key head, for the queries of one token that share it.

    It fills `partials` [tokens, heads, splits, block + 2] with an output, its peak and its total.
    `exact` has each feature's place among the exact ones, and then those features.
    """
    DTYPE: tl.constexpr = row.dtype.element_ty
    GROUP: tl.constexpr = QUERIES.heads // PAGES.heads
    BLOCK: tl.constexpr = PAGES.block
    SPLITS: tl.constexpr = PAGES.splits
    SCALED: tl.constexpr = BLOCK // PAGES.scale_block
    ROW_ELEMENTS: tl.constexpr = PAGES.padded // 2 if PAGES.format == Q4 else PAGES.padded
    split, head, token = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS, tl.program_id(1)
    member, col, key = tl.arange(0, MEMBERS), tl.arange(0, BLOCK), tl.arange(0, KEYS)
    is_member, is_stored = member < GROUP, col < PAGES.padded
    own = row + token * ROW_COLS + QUERIES.col + (head * GROUP + member) * QUERIES.stride
    inside = is_member[:, None] & (col < PAGES.width)[None, :]
    queries = tl.load(own[:, None] + col[None, :], mask=inside, other=0)
    if PAGES.has_exact:
        is_rounded = tl.load(exact + col, mask=col < PAGES.width, other=-1) < 0
        queries = tl.where(is_rounded[None, :], queries.to(tl.float32), 0.0)
    if PAGES.turns > 0:
        queries = hadamard(queries.to(tl.float32), PAGES)
    table, element = layer_table(inputs, token, layer), _element_of(col, PAGES)
    last = last_position(inputs, token)
    tree_start = tl.load(inputs + _TREE_START + token).to(tl.int32)
    first = tl.maximum(last - QUERIES.window + 1, 0) if QUERIES.window > 0 else last * 0
    tile = first // KEYS + (split + SPLITS - first // KEYS % SPLITS) % SPLITS
    peak = tl.full((MEMBERS,), -float("inf"), tl.float32)
    total, out = tl.zeros((MEMBERS,), tl.float32), tl.zeros((MEMBERS, BLOCK), tl.float32)
    while tile * KEYS <= last:
        start = tile * KEYS
        position = start + key
        seen = (position >= first) & (position <= last)
        if start + KEYS <= tree_start:  # Neighbours lie together, and are loaded together.
            page = tl.load(table + start // PAGES.tokens)
            panel = panel_at(page, head, start, panel_bytes, PAGES)
            panels, lane = panel + key // 16 * panel_bytes, key % 16
            base = _elements(panel, PAGES, DTYPE)
            PER_16_BYTES: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
            near = base + (key // 16 * (panel_bytes // 16 * PER_16_BYTES) + lane)
            keys = tl.load(near[None, :] + element[:, None] * 16, mask=is_stored[:, None], other=0)
        else:
            panels, lane = places_apart(
                inputs, table, token, head, position, seen, panel_bytes, PAGES
            )
            apart, is_key = (
                _elements(panels, PAGES, DTYPE) + lane,
                is_stored[:, None] & seen[None, :],
            )
            keys = tl.load(apart[None, :] + element[:, None] * 16, mask=is_key, other=0)
        rows = _elements(panels + 16 * PAGES.row_bytes, PAGES, DTYPE) + lane * ROW_ELEMENTS
        is_value = seen[:, None] & is_stored[None, :]
        values = tl.load(rows[:, None] + element[None, :], mask=is_value, other=0)
        if PAGES.format != PLAIN:
            turned = tl.reshape(_levels(keys, col[:, None], PAGES), (BLOCK // SCALED, SCALED, KEYS))
            turned *= tl.trans(_scales(panels, lane, seen, 0, PAGES))[:, None, :]
            keys = tl.reshape(turned, (BLOCK, KEYS))
            mixed = tl.reshape(
                _levels(values, col[None, :], PAGES), (KEYS, BLOCK // SCALED, SCALED)
            )
            values = tl.reshape(
                mixed * _scales(panels, lane, seen, 1, PAGES)[:, :, None], (KEYS, BLOCK)
            )
        scores = dot(queries, keys, DTYPE)
        if PAGES.has_exact:
            kept = (panels + 32 * PAGES.row_bytes + 64 * PAGES.scales).to(tl.pointer_type(DTYPE))
            place = exact_count * 0
            while place < exact_count:
                feature = tl.load(exact + PAGES.width + place)
                asked = tl.load(own + feature, mask=is_member, other=0).to(tl.float32)
                found = tl.load(kept + place * 16 + lane, mask=seen, other=0).to(tl.float32)
                scores += asked[:, None] * found[None, :]
                place += 1
        out, peak, total = add_keys((out, peak, total), scores, seen, values, QUERIES, DTYPE)
        tile += SPLITS
    state = out, peak, total
    store_split(partials, state, head * GROUP + member, is_member, split, QUERIES, PAGES)


@triton.jit
def join_splits(partials: tl.tensor, sink: tl.tensor, PAGES: tl.constexpr) -> tl.tensor:
    """One head's output from its splits. A sink is a score that has no value."""
    first = partials + tl.arange(0, PAGES.splits) * (PAGES.block + 2)
    outs = tl.load(first[:, None] + tl.arange(0, PAGES.block)[None, :])
    peaks, totals = tl.load(first + PAGES.block), tl.load(first + PAGES.block + 1)
    peak = tl.maximum(tl.max(peaks, 0), sink)
    shares = tl.exp(peaks - peak)
    total = tl.sum(shares * totals, 0) + tl.exp(sink - peak)
    out = tl.sum(outs * shares[:, None], 0, keep_dims=True) / total
    if PAGES.turns > 0:
        out = hadamard(out, PAGES)
    return tl.reshape(out, (outs.shape[1],))
