"""A list of native ops, as the patterns write it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from torch_tiers._base.torch_private import tensor_tables
from torch_tiers.fusion import linear
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.kernels.decoder import ABSENT, NONE, Buffer, Code, Function, Op, Span


class Slot(NamedTuple):
    """Where a weight is looked up at each call, and the shape that the ops take it to have."""

    table: dict[str, Any]
    name: str
    rows: int
    cols: int
    is_matrix: bool = False
    """Whether it may be packed or streamed. Any other weight is a few floats."""
    is_transposed: bool = False
    slices: int = 0
    """How many experts share the rows, if it is a stack."""
    has_own_dtype: bool = False
    """Whether a matrix may differ in dtype from the hidden states, as a router's does."""


class Program:
    """Ops over numbered weights, and over spans of the row that each token has in each buffer."""

    def __init__(self, width: int, out_width: int = 0) -> None:
        self.ops: list[Op] = []
        self.slots: list[Slot] = []
        self.absent: list[tuple[dict[str, Any], str]] = []
        """Entries, such as biases, that the ops take to be None."""
        self.cols = [0] * len(Buffer)
        self._used = [0] * len(Buffer)
        self.x, self.out = self.span(width, Buffer.X), self.span(out_width or width, Buffer.OUT)

    def span(self, cols: int, buffer: Buffer = Buffer.ROW) -> Span:
        """New columns, right after the last ones."""
        span = Span(buffer, self._used[buffer], 1, cols)
        self._used[buffer] += cols
        self.cols[buffer] = max(self.cols[buffer], self._used[buffer])
        return span

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """The columns that are taken inside are free again afterwards."""
        used = self._used.copy()
        yield
        self._used = used

    def add(self, code: Code, out: Span, x: Span, **fields: Any) -> None:
        self.ops.append(Op(code, out, x, **fields))

    def copy(self, out: Span, x: Span) -> None:
        self.add(Code.ACTIVATE, out, x, kind=Function.IDENTITY)

    def weight(self, module: nn.Module, name: str, cols: int, rows: int = 1, **kind: Any) -> int:
        """The number of a parameter or buffer of the module, or NONE if that is None."""
        parameters, buffers = tensor_tables(module)
        table = buffers if name in buffers and not kind else parameters
        if name not in table:
            raise NotFusable("a weight or a bias is no parameter")
        if table[name] is None:
            self.absent.append((table, name))
            return NONE
        self.slots.append(Slot(table, name, rows, cols, **kind))
        return len(self.slots) - 1

    def project(
        self, x: Span, *layers: nn.Module, out: Span | None = None, **kind: bool
    ) -> list[Span]:
        """Applies linear layers to one input. Their results lie side by side, or in `out`."""
        outs = [out or self.span(linear.shape_of(layer)[0]) for layer in layers]
        self.add(Code.ROUND, ABSENT, x)
        for layer, result in zip(layers, outs, strict=True):
            base, is_transposed = linear.base_of(layer), linear.is_transposed(layer)
            matrix = self.weight(
                base,
                "weight",
                x.cols,
                result.cols,
                is_matrix=True,
                is_transposed=is_transposed,
                **kind,
            )
            bias = self.weight(base, "bias", result.cols)
            self.add(Code.PRODUCT, result, x, weight=matrix, second=bias)
        with self.scope():
            for layer, result in zip(layers, outs, strict=True):
                for adapter in linear.low_ranks(layer):
                    self._add_low_rank(adapter, x, result)
        return outs

    def _add_low_rank(self, adapter: linear.LowRank, x: Span, out: Span) -> None:
        hidden = self.span(linear.shape_of(adapter.down)[0], Buffer.WIDE)
        down = self.weight(adapter.down, "weight", x.cols, hidden.cols)
        up = self.weight(adapter.up, "weight", hidden.cols, out.cols)
        self.add(Code.LOW_RANK, out, x, other=hidden, weight=down, second=up, scale=adapter.scale)
