"""Packs a run of ops on a token's row into as few launches as are safe."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from torch_tiers.fusion.pattern import require
from torch_tiers.kernels.gpu_ops import MOST_OPS, MOST_ROW_COLS, RowCode, RowOp, power_of_two
from torch_tiers.kernels.layout import TILE

_BY_COLUMN = RowCode.ACTIVATE, RowCode.ADD, RowCode.SCALE, RowCode.GATHER, RowCode.MIX
_SHARES = 512, 256, 128, 64, 32
_NOBODY, _SEVERAL = -1, -2


@functools.lru_cache(maxsize=256)
def launches_of(ops: tuple[RowOp, ...], widest: int) -> tuple[tuple[RowOp, ...], ...]:
    """Within a launch, no program touches what another writes. No area is wider than `widest`."""
    found: list[list[RowOp]] = []
    writers = readers = np.empty(0)
    for index in range(len(ops)):
        op = _shared_out(ops, index)
        require(op.cols <= MOST_ROW_COLS, f"an op takes more than {MOST_ROW_COLS} features at once")
        touches = [*_touches(op)]
        is_full = not found or len(found[-1]) == MOST_OPS
        if is_full or any(_clashes(each, writers, readers) for each in touches):
            found.append([])
            writers, readers = np.full((2, 4, widest), _NOBODY)
        for group, where, is_write in touches:
            owners = (writers if is_write else readers)[where]
            owners[:] = np.where((owners == _NOBODY) | (owners == group), group, _SEVERAL)
        found[-1].append(op._replace(block=power_of_two(op.cols)))
    return (*map(tuple, found),)


def _can_split(op: RowOp) -> bool:
    return op.groups == 1 and (op.code in _BY_COLUMN or (op.code == RowCode.ROUND and not op.kind))


def _shared_out(ops: tuple[RowOp, ...], index: int) -> RowOp:
    """An op that takes each column by itself is split as its nearest neighbour must be."""
    if not _can_split(op := ops[index]):
        return op
    near = sorted(range(len(ops)), key=lambda other: abs(other - index))
    fixed = (ops[other] for other in near if not _can_split(ops[other]))
    sizes = (*(each.cols for each in fixed if each.groups * each.cols == op.cols), *_SHARES)
    step = TILE if op.code == RowCode.ROUND else 1
    fitting = (n for n in sizes if n == op.cols or op.cols % n == n % step == 0)
    cols = next(fitting, op.cols)
    other_stride = 0 if op.code in (RowCode.SCALE, RowCode.MIX) else cols
    strides = {"out_stride": cols, "x_stride": cols, "other_stride": other_stride}
    return op._replace(groups=op.cols // cols, cols=cols, **strides)


_Touch = tuple[int, tuple[int, slice], bool]
"""The group, its area and columns, and whether it writes them."""


def _touches(op: RowOp) -> Iterator[_Touch]:
    out_cols = 2 * op.number if op.code in (RowCode.ROUTE, RowCode.PICK) else op.cols
    x_cols = 2 * op.cols if op.code == RowCode.CLAMPED_GATE else op.cols
    other_cols = {RowCode.SCALE: 1, RowCode.MIX: op.number}.get(RowCode(op.code), op.cols)
    terms = range(op.number if op.code == RowCode.MIX else 1)
    spans = [
        (op.out, op.out_col, op.out_stride, out_cols, True),
        (op.other, op.other_col, op.other_stride, other_cols, False),
        *((op.x, op.x_col + term * op.offset, op.x_stride, x_cols, False) for term in terms),
    ]
    for area, col, stride, cols, is_write in spans:
        for group in range(op.groups if area >= 0 else 0):
            start = col + group * stride
            yield group, (area, slice(start, start + cols)), is_write


def _clashes(touch: _Touch, writers: np.ndarray, readers: np.ndarray) -> bool:
    group, where, is_write = touch
    tables = (writers, readers) if is_write else (writers,)
    return any(((each[where] != _NOBODY) & (each[where] != group)).any() for each in tables)
