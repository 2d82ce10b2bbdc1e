"""The native decoder program. csrc/program/abi.h declares the other side, and says what ops do.

The library checks that sizes agree with one another. Callers vouch for the addresses.
"""

from __future__ import annotations

import ctypes
import enum
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiers.kernels.layout import DTYPE_NUMBERS
from torch_tiers.kernels.native import MatrixFields, Native

MOST_HEAD_WIDTH = 512
MOST_TAPS = 4
NONE = -1

Buffer = enum.IntEnum("Buffer", "X OUT EXTRA ROW WIDE", start=0)
Code = enum.IntEnum(
    "Code",
    "NORM ACTIVATE ADD SCALE ROTATE STORE ROUTE "
    "ROUND PRODUCT LOW_RANK ATTEND CONVOLVE DELTA_RULE EXPERTS",
    start=0,
)
Function = enum.IntEnum("Function", "IDENTITY SILU SIGMOID GELU GELU_TANH RELU RELU2", start=0)
Rotation = enum.IntEnum("Rotation", "HALVES HALVES_ONCE NEIGHBOURS NEIGHBOURS_ONCE", start=0)
Softmax = enum.IntEnum("Softmax", "OVER_PICKED OVER_ALL", start=0)
Observer = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
MaskKind = enum.IntEnum("MaskKind", "SEE_ALL SEE_EARLIER SEE_WHERE_TRUE ADD_TO_SCORES", start=0)


class Span(NamedTuple):
    """`groups` runs of `cols` floats in each token's row, each `stride` after the last."""

    buffer: int = NONE
    col: int = 0
    groups: int = 1
    cols: int = 0
    stride: int = 0

    def part(self, start: int, cols: int) -> Span:
        """The same columns of each group."""
        return self._replace(col=self.col + start, cols=cols)

    def split(self, groups: int) -> Span:
        """A span of one group as several, such as heads."""
        cols = self.cols // groups
        return self._replace(groups=groups, cols=cols, stride=cols)


ABSENT = Span()


@dataclass(frozen=True)
class Op:
    code: Code
    out: Span = ABSENT
    x: Span = ABSENT
    other: Span = ABSENT
    third: Span = ABSENT
    kind: int = 0
    count: int = 0
    weight: int = NONE
    second: int = NONE
    scale: float = 1.0
    limit: float = 0.0

    def __bytes__(self) -> bytes:
        spans = *self.out, *self.x, *self.other, *self.third
        numbers = self.weight, self.second, self.scale, self.limit
        return struct.pack("25q2d", self.code, self.kind, self.count, *spans, *numbers)


class _Program(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_int64),
        ("ops", ctypes.c_char_p),
        ("op_count", ctypes.c_int64),
        ("weights", ctypes.c_char_p),
        ("chunks", ctypes.c_char_p),
        ("weight_count", ctypes.c_int64),
        ("cols", ctypes.c_int64 * len(Buffer)),
    )


def pack_ops(ops: Sequence[Op]) -> bytes:
    return b"".join(map(bytes, ops))


class NativeProgram:
    """A `tt_program`: packed ops, the addresses of their weights, and each buffer's width."""

    def __init__(
        self,
        native: Native,
        ops: bytes,
        weights: Sequence[MatrixFields],
        cols: Sequence[int],
        chunks: Sequence[int] = (),
    ) -> None:
        """`chunks` is empty, or for each weight the address of its `tt_chunks`, or 0."""
        self.native, self.op_count = native, len(ops) // _OP_BYTES
        table = b"".join(_FIVE(*weight) for weight in weights)
        tables = struct.pack(f"{len(weights)}q", *chunks) if chunks else None
        self._struct = _Program(
            native.number, ops, self.op_count, table, tables, len(weights), (*cols,)
        )
        self.address = struct.pack("q", ctypes.addressof(self._struct))
        """What a `tt_pass` of this program begins with."""

    def workspace_bytes(self, dtype: torch.dtype, tokens: int) -> int:
        """Negative if the library does not take the program, or so many tokens."""
        return self.native.workspace_bytes(bytes(self._struct), DTYPE_NUMBERS[dtype], tokens)


_CACHE = struct.Struct("12q").pack
_OP_BYTES = len(bytes(Op(Code.ADD)))
_TWO, _FOUR, _FIVE, _SEVEN = (struct.Struct(f"{n}q").pack for n in (2, 4, 5, 7))


def pack_tokens(x: Tensor, out: Tensor, workspace: int, workspace_bytes: int) -> bytes:
    """`out` is [batch, tokens, width]. Both tensors are contiguous."""
    batch, tokens, _ = out.shape
    addresses = x.data_ptr(), out.data_ptr(), workspace
    return _SEVEN(DTYPE_NUMBERS[out.dtype], batch, tokens, *addresses, workspace_bytes)


def pack_extra(rows: Tensor) -> bytes:
    return _FOUR(rows.data_ptr(), DTYPE_NUMBERS[rows.dtype], rows.stride(0), 1)


def pack_angles(cos: Tensor, sin: Tensor) -> bytes:
    """Both are contiguous and [batch or 1, tokens, count]."""
    batch, tokens, count = cos.shape
    batch_stride = tokens * count * (batch > 1)
    return _FOUR(cos.data_ptr(), sin.data_ptr(), DTYPE_NUMBERS[cos.dtype], batch_stride)


def pack_mask(kind: MaskKind, mask: Tensor | None = None) -> bytes:
    """`mask` is [batch, heads, tokens, length]."""
    if mask is None:
        return _FIVE(kind, 0, 0, 0, 0)
    return _FIVE(kind, mask.data_ptr(), *mask.stride()[:3])


def pack_cache(keys: int, values: int, capacity: int, past: int, length: int) -> bytes:
    return _CACHE(keys, values, capacity, past, length, 0, 0, 0, 0, 0, 0, 0)


def pack_pages(
    table: int,
    count: int,
    format: int,
    page_tokens: int,
    first: int,
    past: int,
    length: int,
    spilled: int,
    exact: tuple[int, int],
) -> bytes:
    """A `tt_cache` over the `count` addresses at `table`, and the `tt_chunk`s at `spilled`.

    `exact` is the address of the numbers of the keys' exact features, and their count.
    """
    return _CACHE(0, 0, page_tokens, past, length, table, count, format, first, spilled, *exact)


def pack_recurrence(window: Tensor, memory: Tensor) -> bytes:
    return _TWO(window.data_ptr(), memory.data_ptr())


class Inputs:
    """The rest of a `tt_pass`, each field from its `pack_` function. Those not set are zeros."""

    extra, angles, mask, cache, recurrence = (bytes(8 * count) for count in (4, 4, 5, 12, 2))

    def pack_pass(self, program: NativeProgram, tokens: bytes) -> bytes:
        return b"".join(
            (
                program.address,
                tokens,
                self.extra,
                self.angles,
                self.mask,
                self.cache,
                self.recurrence,
            )
        )
