"""Triton kernels on the packed layout. Importing this module imports Triton.

A tile is one block of each of a panel's 16 rows: 16 fp16 scales, 16 minimums if the format has
them, and then the codes, in words of 4 bytes that take the rows in turn. So a warp reads
neighbouring words. Where a byte holds several codes, a block is cut into as many parts, and the
byte has column `i` of each, the first part in its low bits.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_tiers.kernels.layout import GRIDS, PANEL, WORD, Grid

_UNPACK_BLOCKS = 4
_PRODUCT_BLOCKS = 16


@triton.jit
def _load_tiles(
    data: tl.tensor,
    panel: tl.tensor,
    blocks: tl.tensor,
    COLS: tl.constexpr,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
    HAS_MINIMUM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Words [blocks, words, 16], then scales and minimums [blocks, 1, 16]. Zeros past the end."""
    COUNT: tl.constexpr = (COLS + BLOCK - 1) // BLOCK
    HEADER_WORDS: tl.constexpr = 8 + 8 * HAS_MINIMUM
    TILE_WORDS: tl.constexpr = HEADER_WORDS + 16 * WORDS
    tile = ((panel.to(tl.int64) * COUNT + blocks) * TILE_WORDS)[:, None, None]
    inside = (blocks < COUNT)[:, None, None]
    lane = tl.arange(0, 16)[None, None, :]
    word = tl.arange(0, WORDS)[None, :, None]
    codes = data.to(tl.pointer_type(tl.int32)) + tile + HEADER_WORDS + word * 16 + lane
    header = data.to(tl.pointer_type(tl.float16)) + tile * 2 + lane
    words = tl.load(codes, mask=inside, other=0)
    scales = tl.load(header, mask=inside, other=0).to(tl.float32)
    if HAS_MINIMUM:
        minimums = tl.load(header + 16, mask=inside, other=0).to(tl.float32)
    else:
        minimums = tl.zeros_like(scales)
    return words, scales, minimums


@triton.jit
def _levels(
    words: tl.tensor,
    byte: tl.tensor,
    part: tl.tensor,
    BITS: tl.constexpr,
    SIGNED: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    if SIGNED:
        levels = (words << (24 - 8 * byte)) >> 24
    else:
        levels = ((words >> (8 * byte + BITS * part)) & ((1 << BITS) - 1)) - OFFSET
    return levels.to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def unpack_kernel(
    data: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    COLS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
    SIGNED: tl.constexpr,
    OFFSET: tl.constexpr,
    HAS_MINIMUM: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """One program writes `BLOCKS` tiles of a panel."""
    GROUPS: tl.constexpr = (COLS + BLOCK * BLOCKS - 1) // (BLOCK * BLOCKS)
    panel = tl.program_id(0) // GROUPS
    blocks = tl.program_id(0) % GROUPS * BLOCKS + tl.arange(0, BLOCKS)
    words, scales, minimums = _load_tiles(data, panel, blocks, COLS, BLOCK, WORDS, HAS_MINIMUM)
    row = panel.to(tl.int64) * 16 + tl.arange(0, 16)[None, None, :, None]
    byte = tl.arange(0, 4)[None, None, None, :]
    first = (
        blocks[:, None, None, None] * BLOCK + tl.arange(0, WORDS)[None, :, None, None] * 4 + byte
    )
    for part in tl.static_range(8 // BITS):
        levels = _levels(words[:, :, :, None], byte, part, BITS, SIGNED, OFFSET)
        values = levels * scales[:, :, :, None] + minimums[:, :, :, None]
        if out.dtype.element_ty == tl.float16:
            values = tl.minimum(tl.maximum(values, -65504.0), 65504.0)
        col = first + 4 * WORDS * part
        inside = (row < rows) & (col < COLS)
        tl.store(out + row * COLS + col, values.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["rows", "tokens", "out_stride"])
def product_kernel(
    data: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    out_stride: tl.tensor,
    COLS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
    SIGNED: tl.constexpr,
    OFFSET: tl.constexpr,
    HAS_MINIMUM: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """One program multiplies one token by one panel, in fp32. Neighbours share the panel."""
    panel, token = tl.program_id(0) // tokens, tl.program_id(0) % tokens
    total = tl.zeros((BLOCKS, WORDS, 16), tl.float32)
    for start in range(0, (COLS + BLOCK - 1) // BLOCK, BLOCKS):
        blocks = start + tl.arange(0, BLOCKS)
        words, scales, minimums = _load_tiles(data, panel, blocks, COLS, BLOCK, WORDS, HAS_MINIMUM)
        first = blocks[:, None, None] * BLOCK + tl.arange(0, WORDS)[None, :, None] * 4
        dots = tl.zeros((BLOCKS, WORDS, 16), tl.float32)
        sums = tl.zeros((BLOCKS, WORDS, 1), tl.float32)
        for part in tl.static_range(8 // BITS):
            for byte in tl.static_range(4):
                col = first + 4 * WORDS * part + byte
                inputs = tl.load(x + token * COLS + col, mask=col < COLS, other=0).to(tl.float32)
                dots += _levels(words, byte, part, BITS, SIGNED, OFFSET) * inputs
                sums += inputs
        total += dots * scales
        if HAS_MINIMUM:
            total += sums * minimums
    row = panel * 16 + tl.arange(0, 16)
    result = tl.sum(tl.sum(total, 0), 0)
    if HAS_BIAS:
        result += tl.load(bias + row, mask=row < rows, other=0).to(tl.float32)
    tl.store(out + token * out_stride + row, result.to(out.dtype.element_ty), mask=row < rows)


def constants(grid: Grid, cols: int, *, product: bool) -> dict[str, int]:
    """What a kernel is compiled for, beside its types."""
    return {
        "COLS": cols,
        "BITS": grid.bits,
        "BLOCK": grid.block,
        "WORDS": grid.block * grid.bits // 8 // WORD,
        "SIGNED": int(grid.signed_codes),
        "OFFSET": grid.code_offset,
        "HAS_MINIMUM": int(grid.has_minimum),
        "BLOCKS": _PRODUCT_BLOCKS if product else _UNPACK_BLOCKS,
    }


def dequantize(data: Tensor, grid: Grid, out: Tensor) -> None:
    """Fills a contiguous [rows, cols] tensor."""
    rows, cols = out.shape
    programs = -(-rows // PANEL) * -(-cols // (grid.block * _UNPACK_BLOCKS))
    with _on(data.device):
        unpack_kernel[(programs,)](data, out, rows, **constants(grid, cols, product=False))


def multiply(data: Tensor, grid: Grid, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """`out = x @ W.T + bias` for a few tokens. `out` has unit column stride."""
    (tokens, cols), rows = x.shape, out.shape[1]
    offsets = x if bias is None else bias.contiguous()
    with _on(data.device):
        product_kernel[(-(-rows // PANEL) * tokens,)](
            *(data, x.contiguous(), offsets, out, rows, tokens, out.stride(0)),
            HAS_BIAS=int(bias is not None),
            **constants(grid, cols, product=True),
        )


def try_out(device: torch.device) -> None:
    """Compiles and launches both kernels, and so raises whatever keeps Triton from running."""
    grid = GRIDS["q4"]
    data = torch.zeros(grid.panel_bytes(grid.block), dtype=torch.uint8, device=device)
    weight = torch.empty(PANEL, grid.block, dtype=torch.float32, device=device)
    dequantize(data, grid, weight)
    multiply(data, grid, weight[:1], None, weight.new_empty(1, PANEL))


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
