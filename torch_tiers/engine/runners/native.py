"""Runs a whole model in the native library. A row's bits depend on its own sequence alone."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from torch_tiers._base.units import round_up
from torch_tiers.engine.room import Room
from torch_tiers.engine.rotation import Rotation
from torch_tiers.engine.runners.native_call import HeadPass, NativeBatch, OneCall
from torch_tiers.engine.runners.page_table import PageTable
from torch_tiers.engine.runners.tabled import TabledRunner
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.fusion.ends import layer_inputs
from torch_tiers.fusion.execute import execute
from torch_tiers.fusion.executor import why_slower
from torch_tiers.fusion.stamp import Values
from torch_tiers.fusion.whole_model import WholeModel
from torch_tiers.kernels.decoder import MOST_TREE_ROWS, Floats, Pass
from torch_tiers.storage import pages
from torch_tiers.tiers.plan.chunking import chunk_range

ONE_CALL_ROWS = 128
"""A pass of more rows goes block by block."""
# The products gain nothing from more rows at once. A streamed pass does, by its reads.
_CHUNK_ROWS = 576
# Weights that gave way to a prompt come back within so many reviews.
_SETTLING_REVIEWS = 4
# A norm makes copies in float32, so it is given so many rows at a time.
_NORMED_ROWS = 32


class NativeRunner(TabledRunner[PageTable]):
    def __init__(self, whole: WholeModel, room: Room, rotation: Rotation) -> None:
        super().__init__(whole, room, rotation)
        self._call: OneCall | None = None
        self.kept_states = 0
        self.states: dict[Sequence, Tensor] = {}
        """What the output layer would take, for the last `kept_states` rows of the last parts."""
        self._reviews_left = _SETTLING_REVIEWS
        self._modules = [*whole.blocks, whole.head.module]
        self._binding = whole.programs.bind(self._modules)[1]
        self._rotaries = Values(self._rotary_buffers)
        self._has_floats = bool(whole.matches[0].executor.bind(whole.blocks[:1])[1].float_dtypes)
        self._dtype, self._width = self._binding.dtype, whole.head.width
        self._logit_bytes = len(whole.head.module.weight) * (self._dtype.itemsize + 4)
        self._scored_row_bytes = self._logit_bytes + self._binding.workspace_bytes(8) // 8
        widths = [getattr(each.pattern.layer_input, "cols", 0) for each in whole.matches[:-1]]  # type: ignore[attr-defined]
        self._has_layer_inputs = any(widths)
        # Embedding a row makes a copy or two on the way.
        self._row_bytes = (2 * self._width + 4 * sum(widths)) * self._dtype.itemsize
        picks = (each.sparse.width for each in whole.mixers if getattr(each, "sparse", None))
        self._row_bytes += max(picks, default=0) * torch.int32.itemsize

    def is_current(self) -> bool:
        return self._is_as_stamped() and self._rotaries.are_unchanged()

    def has_held_weights(self) -> bool:
        """Whether no weight has moved or been written since the last pass."""
        return self._call is not None and self._call.hold() is not None

    def plain_values(self) -> Values:
        """Those of the weights that are ordinary tensors, as they are now."""
        return Values(self._whole.plain_weights())

    @property
    def is_exact(self) -> bool:
        """Whether a row's bits are the same among any others."""
        return self._whole.is_native_throughout

    @property
    def most_scored_rows(self) -> int:
        """How many rows may have logits at once."""
        return max(min(self._room.pass_bytes() // 2 // self._scored_row_bytes, MOST_TREE_ROWS), 1)

    def why_slower(self, rows: int) -> str:
        return why_slower(self._binding, rows) if self._has_floats else ""

    def why_not(self, parts: list[Rows]) -> str:
        """Why this pass is better left to the model's own code, if it is."""
        if self.placeholders and (reason := self._why_not_text(parts)):
            return reason
        for part in parts if self._has_floats else ():
            if not part.parents and (reason := self.why_slower(len(part.tokens))):
                return reason
        return ""

    def prompt_rows(self, wanted: int, past: int) -> int:
        return wanted if wanted <= ONE_CALL_ROWS else self.plan(wanted)[0]

    def run(self, parts: list[Rows], inputs: Tensor | None = None) -> Tensor:
        """`inputs` take the place of the tokens' embeddings, in a pass of one call."""
        rows = sum([len(part.tokens) for part in parts])
        assert inputs is None or rows <= ONE_CALL_ROWS
        self._whole.note["fused_calls"] += len(self._whole.blocks)
        stale = [part for part in parts if not self._has_table(part)]
        is_settling = self._reviews_left > 0 and self._call is not None and self._call.is_streamed
        if rows <= ONE_CALL_ROWS and not stale and not is_settling:
            return self._run_in_one_call(parts, rows, inputs)
        self._reviews_left -= 1
        if rows > ONE_CALL_ROWS:
            self._call, self._reviews_left = None, _SETTLING_REVIEWS
        for part in stale:
            self.settle(part.sequence)
        _, chunk_rows, block_bytes = self.plan(rows) if rows > ONE_CALL_ROWS else (0, rows, 0)
        nbytes = self._binding.workspace_bytes(min(chunk_rows, rows)) + rows * self._row_bytes
        nbytes += block_bytes + sum(part.wanted for part in parts) * self._logit_bytes
        with self._room.reviewing(nbytes, sum(map(self._table_tokens, stale)), rows):
            for part in stale:
                if rows <= ONE_CALL_ROWS or len(part.tokens) <= MOST_TREE_ROWS:
                    self._open_table(part)
            self._room.make_room(nbytes)
            if rows <= ONE_CALL_ROWS:
                return self._run_in_one_call(parts, rows, inputs)
            return self._run_by_blocks(parts, chunk_rows, block_bytes)

    def accept(self, trees: list[Rows]) -> None:
        assert self._call is not None
        self._call.accept()

    def _has_table(self, part: Rows) -> bool:
        return self._has_room(part) and (
            not part.parents or part.room <= self._tables[part.sequence].tree_rows
        )

    def _open_table(self, part: Rows) -> None:
        sequence, tree_rows = part.sequence, round_up(part.room, 8) if part.parents else 0
        extent = (
            sequence.computed,
            self._table_tokens(part),
            tree_rows,
            self._length_limit(sequence),
        )
        table = PageTable(self._whole, self._inputs, self._room, sequence, *extent)
        table.open(range(len(self._whole.blocks)), self._dtype)
        self._tables[sequence] = table

    def plan(self, wanted: int) -> tuple[int, int, int]:
        """The rows of a pass and of a chunk, and the bytes that hold one block's weights."""
        is_streamed, binding = self._room.is_streamed, self._binding
        longest = chunk_range(1)[-1]
        room_bytes = self._room.pass_bytes(min(wanted, longest))
        chunk_bytes = binding.workspace_bytes(ONE_CALL_ROWS) // ONE_CALL_ROWS
        most = longest if is_streamed else min(_CHUNK_ROWS, longest)
        rows = min(max(room_bytes // (chunk_bytes + self._row_bytes), ONE_CALL_ROWS), most)
        if rows >= wanted or not is_streamed:
            return min(rows, wanted), rows, 0
        block_bytes = self._whole.largest_block_bytes
        chunk = min(max((room_bytes - block_bytes) // 3 // chunk_bytes, ONE_CALL_ROWS), _CHUNK_ROWS)
        held = (room_bytes - block_bytes - chunk * chunk_bytes) // self._row_bytes
        return (min(held, wanted), chunk, block_bytes) if held > rows else (rows, rows, 0)

    def _run_in_one_call(self, parts: list[Rows], rows: int, inputs: Tensor | None) -> Tensor:
        tables = [self._tables[part.sequence] for part in parts]
        memory = [table.hold() for table in tables]
        call = self._call
        while call is None or rows > call.x.shape[0] or (held := call.hold()) is None:
            self._call = call = None
            may_embed = inputs is None and not self._has_layer_inputs
            self._call = call = OneCall(self._whole, self._modules, rows, may_embed)
        extras = None
        if inputs is not None:
            assert not call.embeds
            call.x[:rows] = inputs
        elif not call.embeds:
            x, extras = self._embed(parts)
            call.x[:rows] = x
        logits = call.run(parts, tables, extras, held[0])
        del memory
        self._keep_states(parts, call.x)
        return self._finish(logits)

    def _run_by_blocks(self, parts: list[Rows], chunk_rows: int, block_bytes: int) -> Tensor:
        """Every chunk goes through one block before the next, which reads each weight once."""
        whole, (x, extras) = self._whole, self._embed(parts)
        batch = NativeBatch(x.dtype, pages(self._binding.workspace_bytes(min(chunk_rows, len(x)))))
        block_room = pages(block_bytes) if len(x) > chunk_rows and block_bytes else None
        chunks = self._cut(parts, chunk_rows)
        for layer, (block, match) in enumerate(zip(whole.blocks, whole.matches, strict=False)):
            for part in parts:
                part.sequence.is_torn |= part.sequence.is_cancelled
            if not (runs := [run for chunk in chunks for run in _live_runs(chunk)]):
                break
            self._room.space.next_call()  # The pages of earlier layers spill first.
            weights = match.executor.bind([block])[0]
            loaded = None if block_room is None else weights.bind(block_room)
            for run in runs:
                passing = [(piece, table) for _, piece, table in run if self._is_own(piece, table)]
                for _, table in passing:
                    table.open([layer], self._dtype)
                memory, first = [table.hold() for _, _, table in run], run[0][0]
                binding, held = loaded or weights.bind()
                spilled = batch.take([each[1] for each in run], [each[2] for each in run])
                address = x[first].data_ptr()
                one = Pass(binding.programs[0].address, batch.address, layer, address, address)
                one.extra = Floats() if extras is None else Floats.of(extras[first:, layer])
                execute(binding, (Pass * 1)(one), held, spilled)
                del memory, held
                for piece, table in passing:
                    table.commit(len(piece.tokens))
        del block_room, batch
        for part in parts:
            self._room.adopt(part.sequence.cache)
        _, binding, held = whole.head_program.bind([whole.head.module])
        head = HeadPass(whole, binding, x, sum(part.wanted for part in parts))
        if len(out := head.aim(head.fields, parts)):
            execute(binding, (Pass * 1)(head.fields), held, ())
        self._keep_states(parts, x)
        return self._finish(out)

    def _keep_states(self, parts: list[Rows], x: Tensor) -> None:
        self.states, end = {}, 0
        for part in parts if self.kept_states else ():
            end += len(part.tokens)
            start = end - min(len(part.tokens), self.kept_states)
            pieces = x[None, start:end].split(_NORMED_ROWS, dim=1)
            self.states[part.sequence] = torch.cat([*map(self._whole.head.normed, pieces)], dim=1)[
                0
            ]

    def _is_own(self, piece: Rows, table: PageTable) -> bool:
        """Whether the table is for this pass alone, and so is written a layer at a time."""
        return self._tables.get(piece.sequence) is not table

    def _cut(self, parts: list[Rows], chunk_rows: int) -> list[list[_Piece]]:
        total = sum(len(part.tokens) for part in parts)
        size = -(-total // -(-total // chunk_rows))
        chunks: list[list[_Piece]] = [[]]
        row = filled = 0
        for part in parts:
            sequence, done = part.sequence, 0
            while left := len(part.tokens) - done:
                table = self._tables.get(sequence)
                if filled >= size or (table is not None and filled + left > chunk_rows):
                    chunks, filled = [*chunks, []], 0
                count = left if table is not None else min(left, size - filled)
                extent = sequence.computed + done, count, 0
                table = table or PageTable(self._whole, self._inputs, self._room, sequence, *extent)
                chunks[-1].append((row, Rows(sequence, part.tokens[done : done + count]), table))
                row, done, filled = row + count, done + count, filled + count
        return chunks

    def _embed(self, parts: list[Rows]) -> tuple[Tensor, Tensor | None]:
        ids = torch.tensor([[token for part in parts for token in part.tokens]], device="cpu")
        positions = torch.tensor(
            [[each for part in parts for each in _positions(part)]], device="cpu"
        )
        x = self._whole.embedding(ids, positions).contiguous()
        extras = layer_inputs(self._whole.stack, ids, x)[0] if self._has_layer_inputs else None
        return x[0], extras

    def _finish(self, out: Tensor) -> Tensor:
        head = self._whole.head
        if not head.is_native:
            out = head.module(out)
        return (head.adjust(out) if head.adjusts else out).float()


_Piece = tuple[int, Rows, PageTable]
"""Its first row in the pass, its tokens, and their table."""


def _live_runs(chunk: list[_Piece]) -> list[list[_Piece]]:
    """The stretches of a chunk between the pieces of cancelled sequences."""
    groups = itertools.groupby(chunk, lambda piece: piece[1].sequence.is_torn)
    return [list(run) for is_torn, run in groups if not is_torn]


def _positions(part: Rows) -> list[int]:
    start, rows = part.sequence.computed + part.sequence.position_offset, range(len(part.tokens))
    return [start + (len(part.path(part.known + row)) - 1 if part.parents else row) for row in rows]
