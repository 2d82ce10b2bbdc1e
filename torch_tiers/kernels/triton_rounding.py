"""Rounds activations to int8 on a GPU, as the CPU's kernels do. Importing it imports Triton."""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tiers.kernels.triton_tiles import kernel

RECORD_BYTES = tl.constexpr(48)
"""Of one token's 32 columns: the codes, then as floats the scale, the sum, and each half's sum."""
# The bits of this float, plus a small integer, are the bits of their sum.
ORIGIN = tl.constexpr(12582912.0)
ORIGIN_BITS = tl.constexpr(0x4B400000)


@kernel
def round_kernel(
    x: tl.tensor,
    records: tl.tensor,
    tokens: tl.tensor,
    COLS: tl.constexpr,
    TERMS: tl.constexpr,
    TOKENS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Fills records [groups of tokens, tiles, TERMS, TOKENS]. Tokens past the last are zeros."""
    COUNT: tl.constexpr = (COLS + 31) // 32
    RUNS: tl.constexpr = (COUNT + TILES - 1) // TILES
    token = tl.program_id(0) // RUNS
    tile = (tl.program_id(0) % RUNS * TILES + tl.arange(0, TILES))[:, None]
    col = tile * 32 + tl.arange(0, 32)[None, :]
    left = tl.load(x + token * COLS + col, mask=col < tl.where(token < tokens, COLS, 0), other=0)
    first = (token // TOKENS * COUNT + tile) * (TERMS * TOKENS) + token % TOKENS
    store_rounded(left.to(tl.float32), records, first, TOKENS, tile < COUNT, TERMS)


@triton.jit
def store_rounded(
    left: tl.tensor,
    records: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    inside: tl.tensor,
    TERMS: tl.constexpr,
) -> None:
    """Rounds [tiles, 32] into the records at `first`, with a tile's terms `step` apart.

    Each term after the first rounds what the earlier ones have left.
    """
    at = tl.arange(0, 32)[None, :]
    for term in tl.static_range(TERMS):
        # As integers, infinities and NaNs are greater than every finite magnitude.
        peak = tl.max(left.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
        is_usable = (peak >= 7 << 23) & (peak < 255 << 23)  # From 2 ** -120 on.
        peak = peak.to(tl.float32, bitcast=True)
        scale = peak / 127
        codes = tl.where(is_usable, left * (127 / tl.where(is_usable, peak, 1.0)), 0.0)
        codes = (codes + ORIGIN) - ORIGIN
        left -= codes * scale
        record = records + (first + term * step) * RECORD_BYTES
        place = at % 16 // 4 * 8 + at // 16 * 4 + at % 4  # A thread's two words lie together.
        tl.store(record.to(tl.pointer_type(tl.int8)) + place, codes.to(tl.int8), mask=inside)
        numbers = (record + 32).to(tl.pointer_type(tl.float32))
        both = tl.sum(codes, 1, keep_dims=True)
        low = tl.sum(tl.where(at < 16, codes, 0.0), 1, keep_dims=True)
        tl.store(numbers, scale, mask=inside)
        tl.store(numbers + 1, scale * both, mask=inside)
        tl.store(numbers + 2, scale * low, mask=inside)
        tl.store(numbers + 3, scale * (both - low), mask=inside)
