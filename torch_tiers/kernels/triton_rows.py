"""The ops that work on one token's row, many in one launch. Importing this module imports Triton.

They pass their results through memory, as on the CPU, and compute in float32. A barrier stands
between an op's loads and its stores, since it may work in place, and after its stores.
"""

from __future__ import annotations

import triton
import triton.language as tl

from torch_tiers.kernels.decoder import Form, Function, Rotation, Softmax
from torch_tiers.kernels.gpu_ops import MOST_ROWS, Field, RowCode
from torch_tiers.kernels.triton_attention import join_splits
from torch_tiers.kernels.triton_pages import store_head
from torch_tiers.kernels.triton_rounding import store_rounded
from torch_tiers.kernels.triton_tiles import kernel

_NORM, _ADD, _SCALE, _ROTATE, _STORE, _ROUTE, _PICK = (
    tl.constexpr(int(RowCode[name]))
    for name in ("NORM", "ADD", "SCALE", "ROTATE", "STORE", "ROUTE", "PICK")
)
_GATHER, _ROUND, _JOIN, _CLAMPED, _MIX = (
    tl.constexpr(int(RowCode[name])) for name in ("GATHER", "ROUND", "JOIN", "CLAMPED_GATE", "MIX")
)
_SILU, _SIGMOID, _GELU, _GELU_TANH, _RELU, _RELU2 = (
    tl.constexpr(int(Function[name]))
    for name in ("SILU", "SIGMOID", "GELU", "GELU_TANH", "RELU", "RELU2")
)
_HALVES, _HALVES_ONCE, _NEIGHBOURS_ONCE, _PARTED = (
    tl.constexpr(int(Rotation[name]))
    for name in ("HALVES", "HALVES_ONCE", "NEIGHBOURS_ONCE", "PARTED")
)
_OVER_ALL, _SOFTMAX = tl.constexpr(int(Softmax.OVER_ALL)), tl.constexpr(int(Form.SOFTMAX))
_WANTED, _ANGLES = (tl.constexpr(each * MOST_ROWS) for each in (Field.PICK, Field.ANGLES))


@triton.jit
def _floats(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=inside, other=0).to(tl.float32)


@triton.jit
def _activated(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == _SILU:
        x = x * tl.sigmoid(x)
    elif FUNCTION == _SIGMOID:
        x = tl.sigmoid(x)
    elif FUNCTION == _GELU:
        x = x * (0.5 + 0.5 * tl.erf(x * 0.70710678))
    elif FUNCTION == _GELU_TANH:
        x = x * tl.sigmoid(x * (x * x * 0.0713548163 + 1.59576912))
    elif FUNCTION == _RELU:
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == _RELU2:
        x = tl.where(x < 0, 0.0, x * x)
    return x


@triton.jit
def _normalized(x: tl.tensor, vectors: tl.tuple, OP: tl.constexpr) -> tl.tensor:
    col = tl.arange(0, OP.block)
    inside = col < OP.cols
    y = _floats(x + col, inside)
    if OP.kind:
        y = tl.where(inside, y - tl.sum(y, 0) / OP.cols, 0.0)
    y /= tl.sqrt(tl.sum(y * y, 0) / OP.cols + OP.limit)
    if OP.weight >= 0:
        y *= _floats(vectors[OP.weight] + col, inside) + OP.scale
    if OP.second >= 0:
        y += _floats(vectors[OP.second] + col, inside)
    return y


@triton.jit
def _rotated(x: tl.tensor, angles: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    HALF: tl.constexpr = OP.cols // 2
    own = tl.arange(0, OP.block)
    col, inside = own, own < OP.cols
    if OP.kind == _PARTED:
        is_first, angle = own < HALF, own % HALF
        col = 2 * angle + own // HALF
        partner = col ^ 1
    elif OP.kind == _HALVES or OP.kind == _HALVES_ONCE:
        is_first = col < HALF
        partner = tl.where(is_first, col + HALF, col - HALF)
        angle = col if OP.kind == _HALVES else col % HALF
    else:
        is_first, partner = col % 2 == 0, col ^ 1
        angle = col // 2 if OP.kind == _NEIGHBOURS_ONCE else col
    cosines = angles + OP.offset + angle
    turned = _floats(x + partner, inside) * _floats(cosines + OP.number, inside)
    return _floats(x + col, inside) * _floats(cosines, inside) + tl.where(is_first, -turned, turned)


@triton.jit
def _ranks(scores: tl.tensor, is_left: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Numbers the `COUNT` best along the last axis from 0, and the others -1.

    Of two scores that tie, the first wins. A NaN wins, and so spreads.
    """
    SIZE: tl.constexpr = scores.shape[len(scores.shape) - 1]
    order, place = tl.where(scores == scores, scores, float("inf")), tl.arange(0, SIZE)
    rank = tl.full(scores.shape, -1, tl.int32)
    for pick in range(COUNT):
        top = tl.max(tl.where(is_left, order, -float("inf")), -1, keep_dims=True)
        first = tl.min(tl.where(is_left & (order == top), place, SIZE), -1, keep_dims=True)
        rank, is_left = tl.where(place == first, pick, rank), is_left & (place != first)
    return rank


@triton.jit
def _store_route(
    out: tl.tensor, experts: tl.tensor, shares: tl.tensor, rank: tl.tensor, OP: tl.constexpr
) -> None:
    tl.store(out + rank, experts.to(tl.float32), mask=rank >= 0)
    tl.store(out + OP.number + rank, shares, mask=rank >= 0)


@triton.jit
def _route(x: tl.tensor, out: tl.tensor, vectors: tl.tuple, OP: tl.constexpr) -> None:
    col = tl.arange(0, OP.block)
    scores = tl.load(x + col, mask=col < OP.cols, other=-float("inf"))
    rank = _ranks(scores, col < OP.cols, OP.number)
    shares = tl.exp(scores - tl.max(scores, 0))
    shares /= tl.sum(shares if OP.kind == _OVER_ALL else tl.where(rank >= 0, shares, 0.0), 0)
    if OP.weight >= 0:
        shares *= _floats(vectors[OP.weight] + col, rank >= 0)
    _store_route(out, col, shares, rank, OP)


@triton.jit
def _pick(x: tl.tensor, out: tl.tensor, vectors: tl.tuple, OP: tl.constexpr) -> None:
    """A run of scores is ranked by the sum of its `kind` best, with their biases."""
    SIZE: tl.constexpr = OP.cols // OP.offset
    RUNS: tl.constexpr = triton.next_power_of_2(OP.offset)
    BLOCK: tl.constexpr = triton.next_power_of_2(SIZE)
    run, place = tl.arange(0, RUNS), tl.arange(0, BLOCK)[None, :]
    col, inside = run[:, None] * SIZE + place, (run[:, None] < OP.offset) & (place < SIZE)
    scores = tl.load(x + col, mask=inside, other=-float("inf"))
    if OP.form == _SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    order = scores
    if OP.weight >= 0:
        order += _floats(vectors[OP.weight] + col, inside)
    if OP.kept < OP.offset:
        sums = tl.sum(tl.where(_ranks(order, inside, OP.kind) >= 0, order, 0.0), 1)
        is_kept = _ranks(sums, run < OP.offset, OP.kept) >= 0
        order = tl.where(is_kept[:, None], order, -float("inf"))
    rank = _ranks(tl.ravel(order), tl.ravel(inside), OP.number)
    shares = tl.where(rank >= 0, tl.ravel(scores), 0.0)
    if OP.limit != 0:
        shares /= tl.sum(shares, 0) + OP.limit
    _store_route(out, tl.ravel(col), shares * OP.scale, rank, OP)


@triton.jit
def _round(x: tl.tensor, place: tl.tuple, OP: tl.constexpr, TERMS: tl.constexpr) -> None:
    records, token, group, together = place
    TILES: tl.constexpr = (OP.block + 31) // 32
    tile = tl.arange(0, TILES)[:, None]
    col = tile * 32 + tl.arange(0, 32)[None, :]
    left, inside = _floats(x + col, col < OP.cols), tile * 32 < OP.cols
    if OP.kind:
        first = ((token * OP.groups + group) * OP.number + tile) * TERMS
        store_rounded(left, records, first, 1, inside, TERMS)
    else:
        tile += group * (OP.cols // 32)
        first = (token // together * OP.number + tile) * TERMS * together + token % together
        store_rounded(left, records, first, together, inside, TERMS)


@triton.jit
def _result(x: tl.tensor, other: tl.tensor, vectors: tl.tuple, OP: tl.constexpr) -> tl.tensor:
    """Of the ops that take each column by itself."""
    col = tl.arange(0, OP.block)
    inside = col < OP.cols
    if OP.code == _CLAMPED:
        gates, ups = _floats(x + 2 * col, inside), _floats(x + 2 * col + 1, inside)
        gates = tl.where(gates > OP.limit, OP.limit, gates)
        ups = tl.where(ups > OP.limit, OP.limit, tl.where(ups < -OP.limit, -OP.limit, ups))
        y = _activated(gates * OP.scale, OP.kind) / OP.scale * (ups + 1)
    elif OP.code == _MIX:
        y = tl.zeros(col.shape, tl.float32)
        PICKS: tl.constexpr = OP.number
        for pick in tl.static_range(PICKS):
            y += _floats(x + pick * OP.offset + col, inside) * tl.load(other + pick)
    elif OP.code == _ADD:
        y = _floats(x + col, inside) + _floats(other + col, inside) * OP.scale
    elif OP.code == _SCALE:
        y = _floats(x + col, inside) * OP.scale
        if OP.weight >= 0:
            y *= tl.load(vectors[OP.weight]).to(tl.float32)
        if OP.other >= 0:
            y *= tl.load(other).to(tl.float32)
    else:
        y = _activated(_floats(x + col, inside), OP.kind)
        if OP.other >= 0:
            y *= _floats(other + col, inside)
    return y


@triton.jit
def _start(
    areas: tl.tuple,
    token: tl.tensor,
    AREA: tl.constexpr,
    COL: tl.constexpr,
    STRIDE: tl.constexpr,
    COLS: tl.constexpr,
) -> tl.tensor:
    """Of this program's group. What is absent gets an address that is never used."""
    INDEX: tl.constexpr = AREA if AREA >= 0 else 0
    return areas[INDEX] + token * COLS[INDEX] + COL + tl.program_id(0) * STRIDE


@triton.jit
def _apply(
    areas: tl.tuple,
    vectors: tl.tuple,
    cache: tl.tuple,
    others: tl.tuple,
    OP: tl.constexpr,
    COLS: tl.constexpr,
    PAGES: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    group, token, inputs = tl.program_id(0), tl.program_id(1), cache[0]
    partials, records, together = others
    source = tl.load(inputs + _WANTED + token) if OP.code == _GATHER else token
    x = _start(areas, source, OP.x, OP.x_col, OP.x_stride, COLS)
    other = _start(areas, token, OP.other, OP.other_col, OP.other_stride, COLS)
    out = _start(areas, token, OP.out, OP.out_col, OP.out_stride, COLS)
    if OP.code == _STORE:
        store_head(x, other, group, token, cache, PAGES, areas[0].dtype.element_ty)
    elif OP.code == _ROUTE:
        _route(x, out, vectors, OP)
    elif OP.code == _PICK:
        _pick(x, out, vectors, OP)
    elif OP.code == _ROUND:
        _round(x, (records, token, group, together), OP, TERMS)
    else:
        if OP.code == _NORM:
            y = _normalized(x, vectors, OP)
        elif OP.code == _ROTATE:
            y = _rotated(out, tl.load(inputs + _ANGLES + token).to(tl.pointer_type(tl.float32)), OP)
        elif OP.code == _JOIN:
            if OP.weight >= 0:
                sink = tl.load(vectors[OP.weight] + group).to(tl.float32)
            else:
                sink = tl.full((), -float("inf"), tl.float32)
            own = partials + (token * OP.groups + group) * (PAGES.splits * (PAGES.block + 2))
            y = join_splits(own, sink, PAGES)
        else:
            y = _result(x, other, vectors, OP)
        col = tl.arange(0, y.shape[0])
        tl.debug_barrier()
        tl.store(out + col, y.to(out.dtype.element_ty), mask=col < OP.cols)


@triton.jit
def _step(
    memory: tl.tuple, OP: tl.constexpr, COLS: tl.constexpr, PAGES: tl.constexpr, TERMS: tl.constexpr
) -> None:
    if OP is not None:
        if tl.program_id(0) < OP.groups:
            _apply(memory[0], memory[1], memory[2], memory[3], OP, COLS, PAGES, TERMS)
        tl.debug_barrier()


@kernel
def row_kernel(
    hidden: tl.tensor,
    row: tl.tensor,
    wide: tl.tensor,
    exchange: tl.tensor,
    partials: tl.tensor,
    records: tl.tensor,
    inputs: tl.tensor,
    exact: tl.tensor,
    v0: tl.tensor,
    v1: tl.tensor,
    v2: tl.tensor,
    v3: tl.tensor,
    v4: tl.tensor,
    v5: tl.tensor,
    v6: tl.tensor,
    v7: tl.tensor,
    layer: tl.tensor,
    panel_bytes: tl.tensor,
    together: tl.tensor,
    OP_0: tl.constexpr,
    OP_1: tl.constexpr,
    OP_2: tl.constexpr,
    OP_3: tl.constexpr,
    OP_4: tl.constexpr,
    OP_5: tl.constexpr,
    OP_6: tl.constexpr,
    OP_7: tl.constexpr,
    COLS: tl.constexpr,
    PAGES: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """One program takes one group of one token through all ops, and needs no other's results.

    `COLS` are the areas' widths. The records of `together` tokens lie side by side.
    """
    areas, vectors = (hidden, row, wide, exchange), (v0, v1, v2, v3, v4, v5, v6, v7)
    cache, others = (inputs, exact, layer, panel_bytes), (partials, records, together)
    memory = areas, vectors, cache, others
    # In Triton 3.6, the members of a constant tuple lose the names of their fields.
    _step(memory, OP_0, COLS, PAGES, TERMS)
    _step(memory, OP_1, COLS, PAGES, TERMS)
    _step(memory, OP_2, COLS, PAGES, TERMS)
    _step(memory, OP_3, COLS, PAGES, TERMS)
    _step(memory, OP_4, COLS, PAGES, TERMS)
    _step(memory, OP_5, COLS, PAGES, TERMS)
    _step(memory, OP_6, COLS, PAGES, TERMS)
    _step(memory, OP_7, COLS, PAGES, TERMS)
