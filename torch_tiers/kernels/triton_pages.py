"""Writes to a KV cache's pages on a GPU. Importing this module imports Triton.

csrc/program/kv_layout.h describes a panel. Addresses are int64s until they are used.
"""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tiers.kernels.gpu_ops import MOST_ROWS, Field, PageFormat
from torch_tiers.kernels.triton_tiles import kernel

ROWS = tl.constexpr(MOST_ROWS)
PLAIN, FP16, INT8, Q4 = (tl.constexpr(int(each)) for each in PageFormat)
_SLOT, _PAGE_TABLE, _LAYER_PAGES = (
    tl.constexpr(each * MOST_ROWS) for each in (Field.SLOT, Field.PAGE_TABLE, Field.LAYER_PAGES)
)


@triton.jit
def layer_table(inputs: tl.tensor, token: tl.tensor, layer: tl.tensor) -> tl.tensor:
    table = tl.load(inputs + _PAGE_TABLE + token).to(tl.pointer_type(tl.int64))
    return table + layer * tl.load(inputs + _LAYER_PAGES + token)


@triton.jit
def panel_at(
    page: tl.tensor, head: tl.tensor, slot: tl.tensor, panel_bytes: tl.tensor, PAGES: tl.constexpr
) -> tl.tensor:
    return page + (head * PAGES.tokens + slot % PAGES.tokens) // 16 * panel_bytes


@triton.jit
def hadamard(x: tl.tensor, PAGES: tl.constexpr) -> tl.tensor:
    """As `kv_layout.hadamard`, on [rows, block]."""
    TURNS: tl.constexpr = PAGES.turns
    SIZE: tl.constexpr = 1 << TURNS
    RUNS: tl.constexpr = x.shape[0] * PAGES.block // SIZE
    runs = tl.reshape(x, (RUNS, SIZE))
    for _ in tl.static_range(TURNS):
        first, second = tl.split(tl.permute(tl.reshape(runs, (RUNS, 2, SIZE // 2)), (0, 2, 1)))
        runs = tl.reshape(tl.join(first + second, first - second), (RUNS, SIZE))
    return tl.reshape(runs, x.shape) * (1 << PAGES.turns) ** -0.5


@triton.jit
def q4_levels(codes: tl.tensor, PAGES: tl.constexpr) -> tl.tensor:
    first = tl.where(codes < 4, PAGES.table_0, PAGES.table_1)
    second = tl.where(codes < 12, PAGES.table_2, PAGES.table_3)
    return ((tl.where(codes < 8, first, second) << (24 - 8 * (codes & 3))) >> 24).to(tl.float32)


@triton.jit
def _q4_codes(positions: tl.tensor, PAGES: tl.constexpr) -> tl.tensor:
    code = tl.arange(0, 16)
    middles = (q4_levels(code, PAGES) + q4_levels(tl.minimum(code + 1, 15), PAGES)) / 2
    above = (positions[:, :, None] > middles[None, None, :]).to(tl.int32)
    return tl.minimum(tl.sum(above, 2), 15)


@triton.jit
def _q4_scales(blocks: tl.tensor, peaks: tl.tensor, PAGES: tl.constexpr) -> tl.tensor:
    """As `kv_layout._q4_scales`."""
    best, scales, safe = tl.zeros_like(peaks), peaks / 127, tl.where(peaks > 0, peaks, 1.0)
    for trial in tl.static_range(6):
        level = -136.0 + 12 * (trial % 3) + 248 * (trial // 3)
        levels = q4_levels(_q4_codes(blocks * (level / safe), PAGES), PAGES)
        products = tl.sum(levels * blocks, 1, keep_dims=True)
        fitted = products / tl.sum(levels * levels, 1, keep_dims=True)
        fit = fitted * (products / safe)
        scales, best = tl.where(fit > best, fitted, scales), tl.maximum(fit, best)
    return scales


@triton.jit
def _as_scales(x: tl.tensor) -> tl.tensor:
    """The nearest bfloat16, as the top half of a float's bits."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000) & -0x10000


@triton.jit
def _store_half(
    x: tl.tensor,
    panel: tl.tensor,
    lane: tl.tensor,
    HALF: tl.constexpr,
    PAGES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """`x` is a key or a value, as [1, block] with zeros beyond its width."""
    elements = panel + HALF * 16 * PAGES.row_bytes
    col, count = tl.arange(0, PAGES.block)[None, :], PAGES.padded
    if PAGES.format == PLAIN:
        stored = x.to(DTYPE)
    else:
        if PAGES.format != FP16:
            x = hadamard(x, PAGES)
        x = tl.reshape(x, (PAGES.scale_block, PAGES.block // PAGES.scale_block))
        # As integers, NaNs are greater than every other magnitude.
        peaks = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
        if PAGES.format == FP16:
            bits = (tl.maximum(peaks >> 23, 15) - 14) << 23
        elif PAGES.format == INT8:
            bits = _as_scales(peaks.to(tl.float32, bitcast=True) / 127)
        else:
            bits = _as_scales(_q4_scales(x, peaks.to(tl.float32, bitcast=True), PAGES))
        block = tl.arange(0, PAGES.scale_block)[:, None]
        scales = panel + 32 * PAGES.row_bytes + HALF * 32 * PAGES.scales
        scales = scales.to(tl.pointer_type(tl.int16)) + block * 16 + lane
        tl.store(scales, (bits >> 16).to(tl.int16), mask=block < PAGES.scales)
        x = x / tl.where(bits == 0, 1.0, bits.to(tl.float32, bitcast=True))
        if PAGES.format == FP16:
            stored = x.to(tl.float16)
        elif PAGES.format == INT8:
            x = tl.minimum(tl.maximum(tl.floor(x + 0.5), -127.0), 127.0)
            stored = tl.reshape(x, (1, PAGES.block)).to(tl.int8)
        else:
            codes = tl.reshape(_q4_codes(x, PAGES), (PAGES.scale_block, 2, 16))
            low, high = tl.split(tl.permute(codes, (0, 2, 1)))
            stored = tl.reshape(low | (high << 4), (1, PAGES.block // 2)).to(tl.int8)
            col, count = tl.arange(0, PAGES.block // 2)[None, :], PAGES.padded // 2
    at = col * 16 + lane if HALF == 0 else lane * count + col
    tl.store(elements.to(tl.pointer_type(stored.dtype)) + at, stored, mask=col < count)


@triton.jit
def store_head(
    key: tl.tensor,
    value: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    cache: tl.tuple,
    PAGES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """`key` and `value` point at one head's. `exact` has each feature's place among the exact."""
    inputs, exact, layer, panel_bytes = cache
    slot = tl.load(inputs + _SLOT + token).to(tl.int32)
    page = tl.load(layer_table(inputs, token, layer) + slot // PAGES.tokens)
    panel, lane = panel_at(page, head, slot, panel_bytes, PAGES), slot % 16
    col = tl.arange(0, PAGES.block)[None, :]
    keys = tl.load(key + col, mask=col < PAGES.width, other=0).to(tl.float32)
    if PAGES.has_exact:
        place = tl.load(exact + col, mask=col < PAGES.width, other=-1)
        kept = (panel + 32 * PAGES.row_bytes + 64 * PAGES.scales).to(tl.pointer_type(DTYPE))
        tl.store(kept + place * 16 + lane, keys.to(DTYPE), mask=place >= 0)
        keys = tl.where(place >= 0, 0.0, keys)
    _store_half(keys, panel, lane, 0, PAGES, DTYPE)
    if PAGES.beside > 0:
        PADDED: tl.constexpr = (PAGES.beside + 15) // 16 * 16
        BLOCK: tl.constexpr = triton.next_power_of_2(PADDED)
        own = tl.arange(0, BLOCK)
        rest = (panel + 16 * PAGES.row_bytes).to(tl.pointer_type(DTYPE)) + lane * PADDED + own
        tl.store(rest, tl.load(value + own, mask=own < PAGES.beside, other=0), mask=own < PADDED)
    else:
        values = tl.load(value + col, mask=col < PAGES.width, other=0).to(tl.float32)
        _store_half(values, panel, lane, 1, PAGES, DTYPE)


@kernel
def move_kernel(
    table: tl.tensor,
    layers: tl.tensor,
    places: tl.tensor,
    path: tl.tensor,
    layer_pages: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    panel_bytes: tl.tensor,
    token_bytes: tl.tensor,
    PAGES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Moves the tokens of a tree's path to the positions from `start` on, in one layer and head.

    No token lies before its position, so none is overwritten before it has moved.
    """
    head, byte = tl.program_id(0), tl.arange(0, BLOCK)
    table += tl.load(layers + tl.program_id(1)) * layer_pages
    inside, done = byte < token_bytes, count * 0
    first = tl.load(places + byte, mask=inside, other=0)
    step = tl.load(places + token_bytes + byte, mask=inside, other=0)
    while done < count:
        source, target = start + tl.load(path + done), start + done
        old = panel_at(tl.load(table + source // PAGES.tokens), head, source, panel_bytes, PAGES)
        new = panel_at(tl.load(table + target // PAGES.tokens), head, target, panel_bytes, PAGES)
        data = tl.load(old.to(tl.pointer_type(tl.int8)) + first + source % 16 * step, mask=inside)
        tl.debug_barrier()
        tl.store(new.to(tl.pointer_type(tl.int8)) + first + target % 16 * step, data, mask=inside)
        done += 1
