"""The structs of the native calls that a pass makes."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers.engine.runners.page_table import PageTable
from torch_tiers.engine.sequence import Rows
from torch_tiers.fusion.execute import execute
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.weights import Binding
from torch_tiers.fusion.whole_model import WholeModel
from torch_tiers.kernels.decoder import NONE, Batch, Floats, Pass, SequenceRows
from torch_tiers.kernels.layout import DTYPE_NUMBERS
from torch_tiers.storage import pages


class NativeBatch:
    """The rows of some parts, each over its page table."""

    def __init__(self, dtype: torch.dtype, workspace: Tensor) -> None:
        self._workspace = workspace
        self._struct = Batch(DTYPE_NUMBERS[dtype], 0, 0, workspace.data_ptr(), workspace.nbytes)
        self.address = ctypes.addressof(self._struct)

    def point_at(self, fields: list[SequenceRows]) -> None:
        self.sequences = sequences = (SequenceRows * len(fields))(*fields)
        self._struct.sequences, self._struct.sequence_count = (
            ctypes.addressof(sequences),
            len(fields),
        )

    def take(self, parts: list[Rows], tables: list[PageTable]) -> list[Any]:
        """Gives the pages that attention will read from disk."""
        fields, spilled = [], []
        self._parents = [array("q", part.parents or ()) for part in parts]
        for part, table, parents in zip(parts, tables, self._parents, strict=True):
            advanced = max(part.sequence.computed - table.start, 0)
            tree = parents.buffer_info()[0] if parents else 0
            fields.append(
                SequenceRows(1, len(part.tokens), advanced, tree, part.known, 0, *table.contexts)
            )
            spilled += table.spilled
        self.point_at(fields)
        return spilled


class HeadPass:
    """From the last hidden states to the logits of the rows that want them."""

    def __init__(self, whole: WholeModel, binding: Binding, x: Tensor, most_rows: int) -> None:
        head, self._dtype = whole.head, x.dtype
        self._cols = len(head.module.weight) if head.is_native else head.norm_pattern.out_width
        program = binding.programs[-1]
        self._batch = NativeBatch(x.dtype, pages(program.workspace_bytes(x.dtype, most_rows or 1)))
        self.fields = Pass(program.address, self._batch.address, NONE, x.data_ptr(), x_rows=len(x))

    def aim(self, fields: Pass, parts: list[Rows]) -> Tensor:
        """Gives the tensor that this pass, or a copy of its `fields`, will fill."""
        self._picks, end = array("q"), 0
        for part in parts:
            end += len(part.tokens)
            self._picks.extend(range(end - part.wanted, end))
        fields.picks, count = self._picks.buffer_info()
        self._batch.point_at([SequenceRows(1, count)])
        out = torch.empty((count, self._cols), dtype=self._dtype, device="cpu")
        fields.out = out.data_ptr()
        return out


class OneCall:
    """The embedding, every block and the head, for up to `rows`, while no weight moves."""

    def __init__(
        self, whole: WholeModel, modules: list[nn.Module], rows: int, may_embed: bool
    ) -> None:
        binding, self._hold = whole.programs.bind(modules)[0].held()
        self._binding, self.is_streamed = binding, bool(binding.streamed)
        self._hold_table: Callable[[], list[Any] | None] = list
        self.x = torch.empty((rows, whole.head.width), dtype=binding.dtype, device="cpu")
        self._batch = NativeBatch(binding.dtype, pages(binding.workspace_bytes(rows)))
        self._head, x = HeadPass(whole, binding, self.x, rows), self.x.data_ptr()
        programs = enumerate(binding.programs[:-1])
        passes = [Pass(each.address, self._batch.address, layer, x, x) for layer, each in programs]
        # A table that is not in memory is read by rows, which only Python does.
        self._table = self._bind_table(whole) if may_embed else None
        self.embeds = self._table is not None
        if self._table is not None:
            passes.insert(0, Pass(self._table.programs[0].address, self._batch.address, NONE, x, x))
        self._passes = (Pass * (len(passes) + 1))(*passes, self._head.fields)
        self._headless = (Pass * len(passes)).from_buffer(self._passes)
        self._first, self._last = self._passes[0], self._passes[-1]

    def hold(self) -> tuple[list[Any], list[Any]] | None:
        """The weights' memory, or None if some has moved."""
        first, second = self._hold(), self._hold_table()
        return None if first is None or second is None else (first, second)

    def run(
        self, parts: list[Rows], tables: list[PageTable], extras: Tensor | None, held: list[Any]
    ) -> Tensor:
        self._parts, spilled = parts, self._batch.take(parts, tables)
        ids = array("q", [token for part in parts for token in part.tokens])
        self._first.picks = ids.buffer_info()[0]
        for layer in range(0 if extras is None else extras.shape[1]):
            self._passes[layer].extra = Floats.of(extras[:, layer])  # type: ignore[index]
        out = self._head.aim(self._last, parts)
        execute(self._binding, self._passes if out.shape[0] else self._headless, held, spilled)
        return out

    def accept(self) -> None:
        for part, fields in zip(self._parts, self._batch.sequences, strict=True):
            fields.accepted = part.sequence.accepted if part.parents else 0
        self._binding.programs[0].native.accept(self._headless)

    def _bind_table(self, whole: WholeModel) -> Binding | None:
        if whole.embedding.table_scale is None:
            return None
        try:
            binding, hold = whole.table_program.bind([whole.embedding.module])[0].held()
        except NotFusable:
            return None  # The module then unpacks its rows itself.
        if binding.streamed:
            return None
        self._hold_table = hold
        return binding
