"""The products of a decoder program. Importing this module imports Triton.

The second axis of a launch picks one of three matrices, or a token and one of its experts.
"""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tiers.kernels.triton_products import token_kernel, tokens_kernel
from torch_tiers.kernels.triton_rounding import RECORD_BYTES
from torch_tiers.kernels.triton_tiles import kernel


@triton.jit
def _own(first: tl.tensor, second: tl.tensor, third: tl.tensor) -> tl.tensor:
    return tl.where(tl.program_id(1) == 0, first, tl.where(tl.program_id(1) == 1, second, third))


@kernel
def packed_kernel(
    data_0: tl.tensor,
    data_1: tl.tensor,
    data_2: tl.tensor,
    bias_0: tl.tensor,
    bias_1: tl.tensor,
    bias_2: tl.tensor,
    rows_0: tl.tensor,
    rows_1: tl.tensor,
    rows_2: tl.tensor,
    out_0: tl.tensor,
    out_1: tl.tensor,
    out_2: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    tokens: tl.tensor,
    records: tl.tensor,
    book: tl.tensor,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
    TERMS: tl.constexpr,
    UNROLL: tl.constexpr,
    TOKENS: tl.constexpr,
    IS_TURING: tl.constexpr,
    HAS_BIAS: tl.constexpr,
) -> None:
    """Multiplies the records by matrix `i`, into the columns from `out_i` on."""
    data, rows = _own(data_0, data_1, data_2), _own(rows_0, rows_1, rows_2)
    bias = _own(bias_0, bias_1, bias_2) if HAS_BIAS else None
    out += _own(out_0, out_1, out_2)
    if tl.program_id(0) // tl.cdiv(tokens, TOKENS) * 16 < rows:
        if TOKENS == 1:
            token_kernel(
                data, book, records, bias, None, out, rows, tokens, out_stride, 0,
                COLS, GRID, TERMS, UNROLL, 1, IS_TURING,
            )  # fmt: skip
        else:
            tokens_kernel(
                data, book, records, bias, out, rows, tokens, out_stride,
                COLS, GRID, TERMS, UNROLL, TOKENS, IS_TURING,
            )  # fmt: skip


@kernel
def floats_kernel(
    data_0: tl.tensor,
    data_1: tl.tensor,
    data_2: tl.tensor,
    bias_0: tl.tensor,
    bias_1: tl.tensor,
    bias_2: tl.tensor,
    rows_0: tl.tensor,
    rows_1: tl.tensor,
    rows_2: tl.tensor,
    out_0: tl.tensor,
    out_1: tl.tensor,
    out_2: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    tokens: tl.tensor,
    x: tl.tensor,
    x_0: tl.tensor,
    x_1: tl.tensor,
    x_2: tl.tensor,
    x_stride: tl.tensor,
    scale: tl.tensor,
    COLS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
    ADDS: tl.constexpr,
    HAS_BIAS: tl.constexpr,
) -> None:
    """One program multiplies one token by `ROWS` rows of floats. If it `ADDS`, with `scale`."""
    data, rows = _own(data_0, data_1, data_2), _own(rows_0, rows_1, rows_2)
    if IS_ALIGNED:
        data = tl.multiple_of(data, 16)
    token, first = tl.program_id(0) % tokens, tl.program_id(0) // tokens * ROWS
    if first < rows:
        row = first + tl.arange(0, ROWS)
        starts = data + tl.minimum(row, rows - 1).to(tl.int64)[:, None] * COLS
        x += token * x_stride + _own(x_0, x_1, x_2)
        totals = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, COLS, BLOCK):
            col = start + tl.arange(0, BLOCK)[None, :]
            weights = tl.load(starts + col, mask=col < COLS, other=0).to(tl.float32)
            totals += weights * tl.load(x + col, mask=col < COLS, other=0).to(tl.float32)
        result, target = tl.sum(totals, 1), out + token * out_stride + _own(out_0, out_1, out_2)
        if HAS_BIAS:
            result += tl.load(_own(bias_0, bias_1, bias_2) + row, mask=row < rows).to(tl.float32)
        if ADDS:
            result = tl.load(target + row, mask=row < rows).to(tl.float32) + result * scale
            tl.debug_barrier()
        tl.store(target + row, result.to(out.dtype.element_ty), mask=row < rows)


@kernel
def experts_kernel(
    stack: tl.tensor,
    bias: tl.tensor,
    records: tl.tensor,
    wide: tl.tensor,
    route_col: tl.tensor,
    out_col: tl.tensor,
    wide_stride: tl.tensor,
    slice_bytes: tl.tensor,
    book: tl.tensor,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
    TERMS: tl.constexpr,
    UNROLL: tl.constexpr,
    ROWS: tl.constexpr,
    PICKS: tl.constexpr,
    SHARES_INPUT: tl.constexpr,
    IS_TURING: tl.constexpr,
) -> None:
    """Multiplies a token by an expert that its route names.

    A stack of int64s has an address for each such pair. Where that is 0, the result is too.
    """
    pair = tl.program_id(1)
    token, pick = pair // PICKS, pair % PICKS
    wide += token * wide_stride
    expert, out = tl.load(wide + route_col + pick).to(tl.int64), wide + out_col + pick * ROWS
    records += (token if SHARES_INPUT else pair) * ((COLS + 31) // 32 * TERMS * RECORD_BYTES)
    if stack.dtype.element_ty == tl.int64:
        address = tl.load(stack + pair)
        data, is_held = address.to(tl.pointer_type(tl.uint8)), address != 0
    else:
        data, is_held = stack + expert * slice_bytes, expert >= 0
    if bias is not None:
        bias += expert * ROWS
    if is_held:
        token_kernel(
            data, book, records, bias, None, out, ROWS, 1, 0, 0,
            COLS, GRID, TERMS, UNROLL, 1, IS_TURING,
        )  # fmt: skip
    else:
        tl.store(out + tl.program_id(0) * 16 + tl.arange(0, 16), tl.zeros((16,), tl.float32))
