"""Products of packed weights with activations that are rounded to int8, on the tensor cores.

Importing this module imports Triton. triton_rounding.py writes the activations as records.

A tensor in the product has one element for each thread. A line of a tile is then already an operand
of the `mma` instruction, so weights go from memory to the tensor cores without passing through
shared memory, as they would under `tl.dot`. Thread `4 * g + t` of a warp holds word `t` of the rows
`2 * g` and `2 * g + 1`, and word `t` of input `g`. It gets back those rows' dot products with the
inputs `2 * t` and `2 * t + 1`.

E4M3 codes are no integers, so they meet the activations as float16s, which hold both exactly.

The columns are split into 16 chains, which take pairs of tiles in turn. Each chain is summed in
order, and then the chains as a tree. So an output's bits do not depend on the other tokens or rows.
"""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tiers.kernels.triton_codebooks import book_levels
from torch_tiers.kernels.triton_rounding import ORIGIN, ORIGIN_BITS, RECORD_BYTES
from torch_tiers.kernels.triton_tiles import (
    e4m3_halves,
    e4m3_value,
    kernel,
    load_codes,
    load_numbers,
    panel_start,
    tile_offsets,
)

CHAINS = tl.constexpr(16)
_STEP_TILES = tl.constexpr(2 * CHAINS)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_MMA = tl.constexpr(
    "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {$0,$1,$2,$3},{$4,$5},{$6},{$7,$8,$9,$10};"
)
_TURING_MMA = tl.constexpr(
    "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {$0,$1},{$4},{$6},{$7,$8};"
    "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {$2,$3},{$5},{$6},{$9,$10};"
)
# Two inputs come as the float16s that exceed them by 1152.
_HALF_MMA = tl.constexpr(
    "{.reg .b32 b; mov.b32 b,0x64806480; sub.f16x2 b,$6,b;"
    "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {$0,$1,$2,$3},{$4,$5},{b},{$7,$8,$9,$10};}"
)


@triton.jit
def _load_two(address: tl.tensor, inside: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    both = tl.load(address.to(tl.pointer_type(tl.int64)), mask=inside, other=0)
    low, high = both.to(tl.int32), (both >> 32).to(tl.int32)
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)


@triton.jit
def _interpreted_dots(weights: tl.tensor, inputs: tl.tensor, IS_FLOAT: tl.constexpr) -> tl.tuple:
    WARPS: tl.constexpr = weights.shape[0] // 32
    up = 24 - 8 * tl.arange(0, 4)[None, :]
    left = tl.reshape((weights[:, None] << up) >> 24, (WARPS, 8, 1, 16))
    if IS_FLOAT:
        left = e4m3_value(left) / 256
    right = tl.reshape((inputs[:, None] << up) >> 24, (WARPS, 1, 8, 16))
    return tl.split(tl.reshape(tl.sum(left * right, 3), (WARPS * 32, 2)))


@triton.jit
def _add_dots(
    dots: tl.tuple, rows: tl.tuple, inputs: tl.tensor, IS_TURING: tl.constexpr
) -> tl.tuple:
    """One `mma` over 16 columns. `dots` are the even row's with two inputs, then the odd row's."""
    if _IS_INTERPRETED:
        a, b = _interpreted_dots(rows[0], inputs, False)
        c, d = _interpreted_dots(rows[1], inputs, False)
        return dots[0] + a, dots[1] + b, dots[2] + c, dots[3] + d
    else:
        return tl.inline_asm_elementwise(
            _TURING_MMA if IS_TURING else _MMA,
            "=&r,=&r,=&r,=&r,r,r,r,r,r,r,r",
            [rows[0], rows[1], inputs, dots[0], dots[1], dots[2], dots[3]],
            (tl.int32, tl.int32, tl.int32, tl.int32),
            True,
            1,
        )


@triton.jit
def _add_float_dots(dots: tl.tuple, rows: tl.tuple, inputs: tl.tensor) -> tl.tuple:
    """As `_add_dots`, for E4M3 codes. `dots` are float32s, and a 256th of the true ones."""
    if _IS_INTERPRETED:
        a, b = _interpreted_dots(rows[0], inputs, True)
        c, d = _interpreted_dots(rows[1], inputs, True)
        dots = dots[0] + a, dots[1] + b, dots[2] + c, dots[3] + d
    else:
        for byte in tl.static_range(2):
            even, odd = e4m3_halves(rows[0] >> (8 * byte)), e4m3_halves(rows[1] >> (8 * byte))
            raised = ((inputs >> (8 * byte)) & 0x00FF00FF) ^ 0x64806480
            dots = tl.inline_asm_elementwise(
                _HALF_MMA,
                "=&f,=&f,=&f,=&f,r,r,r,f,f,f,f",
                [even, odd, raised, dots[0], dots[1], dots[2], dots[3]],
                (tl.float32, tl.float32, tl.float32, tl.float32),
                True,
                1,
            )
    return dots


@triton.jit
def _pick_bytes(low: tl.tensor, high: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """Byte `i` is the one of the eight in `low` and `high` that nibble `i` counts to."""
    if _IS_INTERPRETED:
        found = tl.zeros_like(nibbles)
        for byte in tl.static_range(4):
            at = (nibbles >> (4 * byte)) & 7
            found |= ((tl.where(at < 4, low, high) >> (at % 4 * 8)) & 0xFF) << (8 * byte)
        return found
    else:
        arguments = [low, high, nibbles]
        return tl.inline_asm_elementwise(
            "prmt.b32 $0,$1,$2,$3;", "=r,r,r,r", arguments, tl.int32, True, 1
        )


@triton.jit
def _load_levels(
    tile: tl.tensor,
    book: tl.tensor,
    lane: tl.tensor,
    HALF: tl.constexpr,
    ODD: tl.constexpr,
    inside: tl.tensor,
    GRID: tl.constexpr,
) -> tl.tensor:
    """Four levels as signed bytes. Where codes have an offset, the levels fill the top bits."""
    SHIFT: tl.constexpr = (8 - GRID.low_bits - GRID.high_bits) * (GRID.code_offset > 0)
    if book is None:
        codes = load_codes(tile, lane % 4, HALF, lane // 4, ODD, inside, GRID, SHIFT)
    else:
        codes = book_levels(tile, book, HALF * 16 + lane % 4 * 4, lane // 4 * 2 + ODD, inside, GRID)
    if GRID.code_offset > 0:
        tl.static_assert(GRID.code_offset << SHIFT == 128 and not GRID.has_minimum)
        codes ^= 0x80808080
    codes = codes.to(tl.int32)
    if GRID.has_table:
        zero = tl.zeros_like(codes)
        nibbles = codes | (codes >> 4)
        nibbles = _pick_bytes(nibbles, zero, zero + 0x20)
        codes = _pick_bytes(zero + GRID.table_0, zero + GRID.table_1, nibbles & 0x7777)
        if GRID.low_bits > 3:
            high = _pick_bytes(zero + GRID.table_2, zero + GRID.table_3, nibbles & 0x7777)
            codes = _pick_bytes(codes, high, ((nibbles >> 1) & 0x4444) | 0x3210)
    return codes


@triton.jit
def _add_tile(
    dots: tl.tuple,
    tile: tl.tensor,
    book: tl.tensor,
    inputs: tl.tuple,
    lane: tl.tensor,
    inside: tl.tensor,
    GRID: tl.constexpr,
    IS_TURING: tl.constexpr,
) -> tl.tuple:
    """Adds to the dot products of the tile's first block and, if it has one, of its second."""
    first, second = dots
    for half in tl.static_range(2):
        even = _load_levels(tile, book, lane, half, 0, inside, GRID)
        odd = _load_levels(tile, book, lane, half, 1, inside, GRID)
        if GRID.float_codes:
            first = _add_float_dots(first, (even, odd), inputs[half])
        elif half * 16 < GRID.block:
            first = _add_dots(first, (even, odd), inputs[half], IS_TURING)
        else:
            second = _add_dots(second, (even, odd), inputs[half], IS_TURING)
    return first, second


@triton.jit
def _no_dots(lane: tl.tensor, GRID: tl.constexpr) -> tl.tuple:
    if GRID.float_codes:
        origin = tl.zeros(lane.shape, tl.float32)
    else:
        origin = tl.zeros_like(lane) + ORIGIN_BITS
    return (origin, origin, origin, origin), (origin, origin, origin, origin)


@triton.jit
def _add_scaled(
    total: tl.tensor,
    dots: tl.tuple,
    ODD: tl.constexpr,
    INPUT: tl.constexpr,
    header: tl.tensor,
    tile: tl.tensor,
    record: tl.tensor,
    lane: tl.tensor,
    inside: tl.tensor,
    has_header: tl.tensor,
    GRID: tl.constexpr,
) -> tl.tensor:
    """Adds one tile of one row and token to a chain."""
    input_scale, both = _load_two(record + 32, inside, tl.float32)
    sums = (both, both) if GRID.block == 32 else _load_two(record + 40, inside, tl.float32)
    for block in tl.static_range(32 // GRID.block):
        scale, minimum = load_numbers(header, tile, block, lane // 4, ODD, inside, has_header, GRID)
        dot = dots[block][2 * ODD + INPUT].to(tl.float32, bitcast=True)
        if GRID.float_codes:
            dot = dot * 256 * scale
        elif _IS_INTERPRETED or GRID.wide_scales:  # The interpreter's `fma` rounds twice.
            dot = (dot - ORIGIN) * scale
        else:  # The same bits, as a scale is short enough to multiply the origin exactly.
            dot = tl.fma(dot, scale, scale * -ORIGIN)
        total = tl.fma(dot, input_scale, total)
        if GRID.has_minimum:
            total = tl.fma(minimum, sums[block], total)
    return total


@triton.jit
def _is_inside(tile: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    COUNT: tl.constexpr = (COLS + 31) // 32
    return tile < COUNT if COUNT % _STEP_TILES.value else tl.full(tile.shape, True, tl.int1)


@triton.jit
def _sum_chains(chains: tl.tensor, GRID: tl.constexpr) -> tl.tensor:
    """From [outputs, CHAINS], in an order that no layout of the compiler's can change."""
    for _ in tl.static_range(4):
        even, odd = tl.split(tl.reshape(chains, (chains.shape[0], chains.shape[1] // 2, 2)))
        chains = even + odd
    total = tl.reshape(chains, (chains.shape[0],))
    return total * (GRID.code_offset / 128) if GRID.code_offset > 0 else total


@triton.jit
def _one_token(
    start: tl.tensor,
    book: tl.tensor,
    records: tl.tensor,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
    TERMS: tl.constexpr,
    UNROLL: tl.constexpr,
    IS_TURING: tl.constexpr,
) -> tl.tensor:
    """The 16 outputs of a panel. A warp takes eight tiles, and each thread carries a chain.

    Input `i` is the token for tile `i` and zero for the others, so no thread is left without work.
    """
    STEP_BYTES: tl.constexpr = _STEP_TILES // 8 * GRID.eight_tiles_bytes
    SHARED: tl.constexpr = GRID.span_tiles > 1
    thread = tl.arange(0, 8 * CHAINS)
    lane, first = thread % 32, thread // 32 * 8
    given, taken = first + lane // 4, first + lane % 4 * 2
    tiles = start + tile_offsets(first, GRID)[1]
    header, tile = tile_offsets(taken, GRID)
    header, tile = start + header, start + tile
    codes = records + given * (TERMS * RECORD_BYTES) + lane % 4 * 8
    numbers = records + taken * (TERMS * RECORD_BYTES)
    even, odd = tl.zeros(thread.shape, tl.float32), tl.zeros(thread.shape, tl.float32)
    for step in tl.range(0, (COLS + 31) // 32, _STEP_TILES, loop_unroll_factor=UNROLL):
        dots: tl.tuple = ()
        for term in tl.static_range(TERMS):
            at = codes + term * RECORD_BYTES
            low, high = _load_two(at, _is_inside(step + given, COLS), tl.int32)
            found = _no_dots(lane, GRID)
            for i in tl.static_range(8):
                inputs = tl.where(lane // 4 == i, low, 0), tl.where(lane // 4 == i, high, 0)
                inside = _is_inside(step + first + i, COLS)
                here = tiles + (i * GRID.tile_bytes + i // GRID.span_tiles * GRID.header_bytes)
                found = _add_tile(found, here, book, inputs, lane, inside, GRID, IS_TURING)
            dots += (found,)
        for i in tl.static_range(2):
            inside, here = _is_inside(step + taken + i, COLS), tile + i * GRID.tile_stride
            span = header if SHARED else header + i * GRID.tile_stride
            has_span = _is_inside(step + taken, COLS) if SHARED else inside
            for term in tl.static_range(TERMS):
                record = numbers + (i * TERMS + term) * RECORD_BYTES
                even = _add_scaled(
                    even, dots[term], 0, i, span, here, record, lane, inside, has_span, GRID
                )
                odd = _add_scaled(
                    odd, dots[term], 1, i, span, here, record, lane, inside, has_span, GRID
                )
        tiles, header, tile = tiles + STEP_BYTES, header + STEP_BYTES, tile + STEP_BYTES
        codes += _STEP_TILES * TERMS * RECORD_BYTES
        numbers += _STEP_TILES * TERMS * RECORD_BYTES
    chains = tl.reshape(tl.join(even, odd), (CHAINS // 4, 8, 4, 2))
    return _sum_chains(tl.reshape(tl.permute(chains, (1, 3, 0, 2)), (16, CHAINS)), GRID)


@kernel
def token_kernel(
    data: tl.tensor,
    book: tl.tensor,
    records: tl.tensor,
    bias: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
    TERMS: tl.constexpr,
    UNROLL: tl.constexpr,
    MOST_COUNT: tl.constexpr,
    IS_TURING: tl.constexpr,
) -> None:
    """One program multiplies one token by one panel, and its neighbours share that panel.

    With `ends`, `data` is a stack of `count` matrices, of which `i` multiplies the tokens
    `ends[i - 1]:ends[i]`. Those may begin within a panel.
    """
    token, panel = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    row = panel * 16 + tl.arange(0, 16)
    if ends is not None:
        places = tl.arange(0, MOST_COUNT)
        found = tl.load(ends + places, mask=places < count, other=tokens)
        index = tl.sum((found <= token).to(tl.int32), 0)
        first = tl.minimum(index, count - 1) * rows
        panel = tl.minimum(first // 16 + panel, (first + rows - 1) // 16)
        row -= first % 16
    records += token * ((COLS + 31) // 32 * TERMS * RECORD_BYTES)
    start = panel_start(data, panel, COLS, GRID)
    result = _one_token(start, book, records, COLS, GRID, TERMS, UNROLL, IS_TURING)
    if ends is not None:
        result = tl.where(index < count, result, 0.0)
    _store(out, bias, result, token + tl.zeros_like(row), row, rows, tokens, out_stride)


@triton.jit
def _store(
    out: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    token: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    out_stride: tl.tensor,
) -> None:
    inside = (row >= 0) & (row < rows)
    if bias is not None:
        result += tl.load(bias + row, mask=inside, other=0).to(tl.float32)
    target = out + token * out_stride + row
    tl.store(target, result.to(out.dtype.element_ty), mask=inside & (token < tokens))


@triton.jit
def _add_eight(
    totals: tl.tuple,
    AT: tl.constexpr,
    places: tl.tuple,
    book: tl.tensor,
    lane: tl.tensor,
    inside: tl.tensor,
    has_header: tl.tensor,
    GRID: tl.constexpr,
    IS_TURING: tl.constexpr,
) -> tl.tuple:
    """The four totals from `4 * AT` on, plus one tile's products with eight tokens."""
    header, tile, codes, numbers = places
    inputs = _load_two(codes, inside, tl.int32)
    dots = _add_tile(_no_dots(lane, GRID), tile, book, inputs, lane, inside, GRID, IS_TURING)
    added: tl.tuple = ()
    for j in tl.static_range(4):
        total, record = totals[4 * AT + j], numbers + j % 2 * RECORD_BYTES
        total = _add_scaled(
            total, dots, j // 2, j % 2, header, tile, record, lane, inside, has_header, GRID
        )
        added += (total,)
    return added


@kernel
def tokens_kernel(
    data: tl.tensor,
    book: tl.tensor,
    records: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    out_stride: tl.tensor,
    COLS: tl.constexpr,
    GRID: tl.constexpr,
    TERMS: tl.constexpr,
    UNROLL: tl.constexpr,
    TOKENS: tl.constexpr,
    IS_TURING: tl.constexpr,
) -> None:
    """One program multiplies `TOKENS` tokens by one panel. Each warp carries a chain."""
    STEP_BYTES: tl.constexpr = _STEP_TILES // 8 * GRID.eight_tiles_bytes
    SHARED: tl.constexpr = GRID.span_tiles > 1
    TERM_BYTES: tl.constexpr = TOKENS * RECORD_BYTES
    EIGHTS: tl.constexpr = TOKENS // 8
    groups = tl.cdiv(tokens, TOKENS)
    group, panel = tl.program_id(0) % groups, tl.program_id(0) // groups
    thread = tl.arange(0, 32 * CHAINS)
    lane, first = thread % 32, thread // 32 * 2
    records += (group * ((COLS + 31) // 32) + first) * (TERMS * TERM_BYTES)
    codes = records + lane // 4 * RECORD_BYTES + lane % 4 * 8
    numbers = records + lane % 4 * (2 * RECORD_BYTES)
    start = panel_start(data, panel, COLS, GRID)
    header, tile = tile_offsets(first, GRID)
    header, tile = start + header, start + tile
    totals: tl.tuple = ()
    for _ in tl.static_range(4 * EIGHTS):
        totals += (tl.zeros(thread.shape, tl.float32),)
    for step in tl.range(0, (COLS + 31) // 32, _STEP_TILES, loop_unroll_factor=UNROLL):
        for i in tl.static_range(2):
            inside, here = _is_inside(step + first + i, COLS), tile + i * GRID.tile_stride
            span = header if SHARED else header + i * GRID.tile_stride
            has_span = _is_inside(step + first, COLS) if SHARED else inside
            for term in tl.static_range(TERMS):
                added: tl.tuple = ()
                for eight in tl.static_range(EIGHTS):
                    offset = (i * TERMS + term) * TERM_BYTES + eight * 8 * RECORD_BYTES
                    places = span, here, codes + offset, numbers + offset
                    added += _add_eight(
                        totals, eight, places, book, lane, inside, has_span, GRID, IS_TURING
                    )
                totals = added
        header, tile = header + STEP_BYTES, tile + STEP_BYTES
        codes += _STEP_TILES * TERMS * TERM_BYTES
        numbers += _STEP_TILES * TERMS * TERM_BYTES
    output = tl.arange(0, 128)
    for at in tl.static_range(EIGHTS):
        even = tl.join(totals[4 * at], totals[4 * at + 1])
        odd = tl.join(totals[4 * at + 2], totals[4 * at + 3])
        chains = tl.reshape(tl.join(even, odd), (CHAINS, 8, 8, 2))
        result = _sum_chains(tl.reshape(tl.permute(chains, (2, 1, 3, 0)), (128, CHAINS)), GRID)
        token, row = group * TOKENS + at * 8 + output // 16, panel * 16 + output % 16
        _store(out, bias, result, token, row, rows, tokens, out_stride)
