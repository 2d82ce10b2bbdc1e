"""The native decoder program. csrc/program/abi.h declares the other side, and says what ops do.

The library checks that sizes agree with one another. Callers vouch for the addresses.
"""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiers.kernels.layout import DTYPE_NUMBERS
from torch_tiers.kernels.native import MatrixFields, Native

MOST_HEAD_WIDTH = 512
MOST_TAPS = 4
MOST_TREE_ROWS = 64
MOST_GROUPS = 64
MOST_BESIDE_LATENT = 128
MOST_STREAMS = 8
MOST_POOLED = 128
SCORED_KEYS = 1024
NONE = -1

Buffer = enum.IntEnum("Buffer", "X OUT EXTRA ROW WIDE", start=0)
Code = enum.IntEnum(
    "Code",
    "NORM ACTIVATE ADD SCALE SCALE_BY_POSITION ROTATE ANGLES STORE ROUTE PICK "
    "COLLAPSE SPREAD BALANCE ROUND PRODUCT LOW_RANK ATTEND POOL INDEX "
    "ABSORB EXPAND CONVOLVE DELTA_RULE SCAN EXPERTS GATHER",
    start=0,
)
Function = enum.IntEnum(
    "Function", "IDENTITY SILU SIGMOID GELU GELU_TANH RELU RELU2 ROOT_SOFTPLUS", start=0
)
Form = enum.IntEnum(
    "Form",
    "USUAL CLAMPED CAPPED UNGATED SCALES_INPUT BY_FEATURE LINEAR SOFTMAX PICKED GIVEN_ANGLES",
    start=0,
)
Rotation = enum.IntEnum("Rotation", "HALVES HALVES_ONCE NEIGHBOURS NEIGHBOURS_ONCE PARTED", start=0)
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
_SPANS = "out", "x", "other", "third"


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
    form: int = Form.USUAL
    bound: float = 0.0

    def __bytes__(self) -> bytes:
        return bytes(_Op(**vars(self) | {name: (*getattr(self, name),) for name in _SPANS}))


def _fields(names: str, kind: Any = ctypes.c_int64) -> list[tuple[str, Any]]:
    """Addresses are integers too. Whoever writes one keeps its memory alive."""
    return [(name, kind) for name in names.split()]


class _Span(ctypes.Structure):
    _fields_ = _fields("buffer col groups cols stride")


class _Op(ctypes.Structure):
    _fields_ = (
        *_fields("code kind count"),
        *_fields(" ".join(_SPANS), _Span),
        *_fields("weight second"),
        *_fields("scale limit", ctypes.c_double),
        *_fields("form"),
        *_fields("bound", ctypes.c_double),
    )


class _Matrix(ctypes.Structure):
    _fields_ = _fields("data nbytes format rows cols")


class _Program(ctypes.Structure):
    _fields_ = (
        *_fields("kernel"),
        *_fields("ops", ctypes.c_char_p),
        *_fields("op_count"),
        *_fields("weights", ctypes.POINTER(_Matrix)),
        *_fields("chunks", ctypes.POINTER(ctypes.c_int64)),
        *_fields("weight_count"),
        *_fields("cols", ctypes.c_int64 * len(Buffer)),
    )


class Floats(ctypes.Structure):
    _fields_ = _fields("data dtype row_stride col_stride")

    @classmethod
    def of(cls, rows: Tensor) -> Floats:
        return cls(rows.data_ptr(), DTYPE_NUMBERS[rows.dtype], rows.stride(0), 1)


class Angles(ctypes.Structure):
    _fields_ = _fields("cos sin dtype batch_stride positions")

    @classmethod
    def of(cls, cos: Tensor, sin: Tensor) -> Angles:
        """Both are contiguous and [batch or 1, positions, count]."""
        batch, positions, count = cos.shape
        stride = positions * count * (batch > 1)
        return cls(cos.data_ptr(), sin.data_ptr(), DTYPE_NUMBERS[cos.dtype], stride, positions)


class Scales(ctypes.Structure):
    _fields_ = _fields("data batch_stride positions")

    @classmethod
    def of(cls, scales: Tensor) -> Scales:
        """They are contiguous, in fp32, and [batch or 1, positions]."""
        batch, positions = scales.shape
        return cls(scales.data_ptr(), positions * (batch > 1), positions)


class Mask(ctypes.Structure):
    _fields_ = _fields("kind data batch_stride head_stride token_stride window chunk origin")

    @classmethod
    def of(cls, mask: Tensor) -> Mask:
        """`mask` is [batch, heads, tokens, length], of flags or of terms for the scores."""
        kind = MaskKind.SEE_WHERE_TRUE if mask.dtype is torch.bool else MaskKind.ADD_TO_SCORES
        return cls(kind, mask.data_ptr(), *mask.stride()[:3])


class Cache(ctypes.Structure):
    _fields_ = _fields(
        "keys values capacity past length pages page_count format first spilled exact exact_count"
    )


class Recurrence(ctypes.Structure):
    _fields_ = _fields("window memory noted_inputs noted_changes noted_rows")


class Index(ctypes.Structure):
    _fields_ = (("keys", Cache), *_fields("tail noted noted_rows picks pick_rows"))


class Context(ctypes.Structure):
    _fields_ = (
        *(("angles", Angles), ("mask", Mask), ("cache", Cache)),
        *(("recurrence", Recurrence), ("scales", Scales), ("index", Index)),
    )


class SequenceRows(ctypes.Structure):
    _fields_ = _fields("batch tokens advanced parents known accepted contexts context_count")


class Batch(ctypes.Structure):
    _fields_ = _fields("dtype sequences sequence_count workspace workspace_bytes")


class Pass(ctypes.Structure):
    _fields_ = (
        *_fields("program batch layer x out"),
        ("extra", Floats),
        *_fields("picks x_rows"),
    )


class NativeProgram:
    """A `tt_program`: packed ops, the addresses of their weights, and each buffer's width."""

    def __init__(
        self,
        native: Native,
        ops: Sequence[bytes],
        weights: Sequence[MatrixFields],
        cols: Sequence[int],
        chunks: Sequence[int] = (),
    ) -> None:
        """`chunks` is empty, or for each weight the address of its `tt_chunks`, or 0."""
        self.native, count = native, len(weights)
        matrices = (_Matrix(*weight) for weight in weights)
        tables = (_Matrix * count)(*matrices), (ctypes.c_int64 * count)(*chunks)
        self._struct = _Program(native.number, b"".join(ops), len(ops), *tables, count, (*cols,))
        self.address = ctypes.addressof(self._struct)

    def workspace_bytes(self, dtype: torch.dtype, tokens: int) -> int:
        """Negative if the library does not take the program, or so many tokens."""
        return self.native.workspace_bytes(self.address, DTYPE_NUMBERS[dtype], tokens)

    def over_rectangle(self, x: Tensor, out: Tensor, context: Context, workspace: Tensor) -> Any:
        """The one pass for contiguous [batch, tokens, width] tensors, whose samples share pages."""
        rows = SequenceRows(*out.shape[:2], contexts=ctypes.addressof(context), context_count=1)
        memory = workspace.data_ptr(), workspace.nbytes
        batch = Batch(DTYPE_NUMBERS[out.dtype], ctypes.addressof(rows), 1, *memory)
        fields = self.address, ctypes.addressof(batch), 0, x.data_ptr(), out.data_ptr()
        passes: Any = (Pass * 1)(Pass(*fields))
        passes.parts = self, batch, rows, context, workspace
        return passes
