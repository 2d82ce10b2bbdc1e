"""Takes the next tokens, the trees and the short prompts of a model on a GPU."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_tiers._base.torch_private import tensor_version
from torch_tiers.engine.room import Room
from torch_tiers.engine.rotation import Rotation
from torch_tiers.engine.runners.gpu import stages
from torch_tiers.engine.runners.gpu.buffers import Buffers, buffer_bytes, capacity_for
from torch_tiers.engine.runners.gpu.call import GpuCall
from torch_tiers.engine.runners.gpu.inputs import inputs_of, send
from torch_tiers.engine.runners.gpu.lowering import Lowering
from torch_tiers.engine.runners.gpu.table import GpuTable
from torch_tiers.engine.runners.module import ModuleRunner
from torch_tiers.engine.runners.tabled import TabledRunner
from torch_tiers.engine.sequence import Rows
from torch_tiers.errors import TiersError
from torch_tiers.fusion.gpu_model import GpuModel
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import require
from torch_tiers.fusion.stamp import Values
from torch_tiers.kernels import gpu
from torch_tiers.kernels.decoder import MOST_TREE_ROWS
from torch_tiers.kernels.gpu_ops import MOST_ROWS, Area, Field
from torch_tiers.memory.device import open_device
from torch_tiers.quant import products
from torch_tiers.quant.codecs.base import FEW_TOKENS
from torch_tiers.quant.geometry import Run
from torch_tiers.quant.holds import Hold
from torch_tiers.quant.tensor import whole_weight

# The logits of a tree that is wider than on the CPU may take this part of the budget of RAM.
_LOGITS_SHARE = 1 / 128


@dataclass
class _Bound:
    """All that points at the weights. It is let go of as soon as one moves."""

    lowering: Lowering
    addresses: list[int]
    call: GpuCall | None = None


class GpuRunner(TabledRunner[GpuTable]):
    """Making one raises `NotFusable`, with the reason, if the kernels cannot run the model."""

    def __init__(
        self, whole: GpuModel, room: Room, rotation: Rotation, module: ModuleRunner
    ) -> None:
        super().__init__(whole, room, rotation)
        self._model, self._module = whole, module
        table: Any = whole.embedding.module.weight
        self._device = device = table.device
        require(not torch.is_autocast_enabled(device.type), "autocast is on")
        if (kernels := gpu.program_kernels(device)) is None:
            raise NotFusable(f"Triton does not run on {device}")
        self._kernels = kernels
        self._gpu, self._hold = open_device(device), Hold()
        self._has_misses = self.crosses_bus = False
        lowering = self._bound().lowering
        self._has_large_floats = lowering.has_large_floats
        self._vocabulary, self._logits_bytes = len(table), 4 * lowering.cols[Area.LOGITS]
        self._dtype, self._angle_layers = lowering.dtype, [*lowering.angle_cols]
        self._row_bytes = buffer_bytes(lowering, MOST_ROWS, self._kernels) // MOST_ROWS
        self._row_bytes += 8 * lowering.cols[Area.LOGITS] * whole.head.adjusts  # Two temporaries.
        self._net = net = lowering.net
        if net is not None:  # Each recurrent block keeps notes of a row.
            nets = sum(isinstance(stage, stages.Convolve) for stage in lowering.body)
            self._row_bytes += 8 * nets * (net.cols + net.heads)
        self._rotary_writes = self._count_rotary_writes()
        self._unnoted_rows = 0

    def is_current(self) -> bool:
        return self._is_as_stamped() and self._count_rotary_writes() == self._rotary_writes

    def has_held_weights(self) -> bool:
        return self._held() is not None

    def plain_values(self) -> Values:
        """Reading them would wait for the GPU."""
        values = Values(())
        values.are_too_many = True
        return values

    @property
    def is_exact(self) -> bool:
        """The CPU and the GPU agree only to rounding, and experts change places between them."""
        return not (self._has_misses or self._model.why_inexact)

    @property
    def most_scored_rows(self) -> int:
        """While a pass waits for the bus, many more rows cost little."""
        most, store = MOST_TREE_ROWS, self._room.store
        if self._has_large_floats or self._has_misses:
            most = FEW_TOKENS
        elif self.crosses_bus and store is not None:
            fitting = store.split.budget.ram_bytes * _LOGITS_SHARE / self._logits_bytes
            while 2 * most <= min(fitting, MOST_ROWS):
                most *= 2
        room_bytes = self._room.pass_bytes()
        while most > 1 and most * self._row_bytes > room_bytes:
            most = most // 2 if most > 8 else 1
        return most

    def why_slower(self, rows: int) -> str:
        is_slower = rows > 1 and rows > self.most_scored_rows
        return "torch is faster at so many tokens, or they have no room" if is_slower else ""

    def why_not(self, parts: list[Rows]) -> str:
        if reason := self._why_not_text(parts):
            return reason
        if not (own := self._own(parts)):
            return "the model's own code takes this prompt"
        if len(own) == 1 or any(part.parents for part in own):
            return ""
        return self.why_slower(sum(len(part.tokens) for part in own))

    def prompt_rows(self, wanted: int, past: int) -> int:
        return wanted

    def plan(self, wanted: int) -> tuple[int, int, int]:
        """The rows of a pass and of a chunk, and the bytes that hold one block's weights."""
        return wanted, wanted, 0

    def run(self, parts: list[Rows]) -> Tensor:
        own = self._own(parts)
        if len(own) == len(parts):
            return self._run_or_recover(parts)
        logits = self._run_or_recover(own).split([part.wanted for part in own]) if own else ()
        found = {part.sequence: each for part, each in zip(own, logits, strict=True)}
        for part in parts:
            if part.sequence not in found:
                self.settle(part.sequence)
                found[part.sequence] = self._module.run([part])
        return torch.cat([found[part.sequence] for part in parts])

    def accept(self, trees: list[Rows]) -> None:
        with _refusing_failures():
            for tree in trees:
                self._tables[tree.sequence].accept(tree, self._net, self._kernels)

    def _own(self, parts: list[Rows]) -> list[Rows]:
        """The module runner starts recurrent states, and takes the prompts that do not fit."""
        parts = [part for part in parts if part.sequence.computed] if self._net else parts
        if not self.why_slower(sum([len(part.tokens) for part in parts])):
            return parts
        return [part for part in parts if part.parents or len(part.tokens) == 1]

    def _has_table(self, part: Rows) -> bool:
        return self._has_room(part) and part.room <= self._tables[part.sequence].rows

    def _count_rotary_writes(self) -> list[int]:
        return [*map(tensor_version, self._rotary_buffers)]

    def _held(self) -> _Bound | None:
        if not (memory := self._hold.memory):
            return None
        (bound,) = memory
        return bound if bound.addresses == [*map(Tensor.data_ptr, bound.lowering.plain)] else None

    def _bound(self) -> _Bound:
        if (bound := self._held()) is None:
            self._hold = hold = Hold()  # First, so that it hears of a move in the meantime.
            lowering = Lowering(self._model, self._device)
            self._has_misses, self.crosses_bus = lowering.has_misses, lowering.loads is not None
            bound = _Bound(lowering, [*map(Tensor.data_ptr, lowering.plain)])
            if (memory := hold.memory) is not None:
                memory.append(bound)
        return bound

    def _call_for(self, rows: int, table: GpuTable) -> GpuCall:
        bound = self._bound()
        call = bound.call
        if call is None or call.buffers.rows < rows or call.shapes != table.shapes:
            bound.call = call = None
            buffers = Buffers(bound.lowering, capacity_for(rows), self._kernels, self._device)
            parts = self._model, bound.lowering, buffers, table.shapes, self._kernels, self._gpu
            bound.call = call = GpuCall(*parts)
        return call

    def _run_or_recover(self, parts: list[Rows]) -> Tensor:
        """Nothing that a pass changes counts before its last launch, so it can be made again."""
        try:
            return self._run_reviewed(parts)
        except torch.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)  # They hold the weights' memory.
            if self._room.store is None or not self._room.store.recover():
                raise
        return self._run_reviewed(parts)

    def _run_reviewed(self, parts: list[Rows]) -> Tensor:
        rows = sum([len(part.tokens) for part in parts])
        require(rows <= MOST_ROWS, f"a pass of guesses has more than {MOST_ROWS} rows")
        for part in parts:  # A kernel would take the nearest row, or end the CUDA context.
            if not 0 <= min(part.tokens) <= max(part.tokens) < self._vocabulary:
                raise IndexError(
                    f"A token is out of range for the embedding, which has {self._vocabulary} rows."
                )
        self._model.note["fused_calls"] += len(self._model.blocks)
        self._unnoted_rows += rows
        stale, bound = [part for part in parts if not self._has_table(part)], self._held()
        has_buffers = bound and bound.call and bound.call.buffers.rows >= rows
        if bound and has_buffers and not stale and not bound.lowering.is_streamed:
            return self._run_held(parts, rows)
        del bound
        for part in stale:
            self.settle(part.sequence)
        nbytes = (
            capacity_for(max(rows, *(part.room for part in parts if self._net), 1))
            * self._row_bytes
        )
        with self._room.reviewing(nbytes, sum(map(self._table_tokens, stale)), rows):
            if not has_buffers or (stale and self._net):
                self._room.make_room(nbytes)
            for part in stale:
                self._tables[part.sequence] = self._new_table(part)
            self._note_experts()
            return self._run_held(parts, rows)

    def _new_table(self, part: Rows) -> GpuTable:
        sequence, tokens = part.sequence, self._table_tokens(part)
        rows = capacity_for(part.room) if self._net else MOST_ROWS
        table = GpuTable(self._model, self._room, sequence, tokens, rows)
        rotaries: list[Any] = [self._inputs[layer].rotary for layer in self._angle_layers]
        table.add_angles(rotaries, self._length_limit(sequence))
        return table

    def _note_experts(self) -> None:
        """Only the GPU knows which experts of a whole stack were picked."""
        rows, self._unnoted_rows = self._unnoted_rows, 0
        for stage in self._bound().lowering.body:
            if type(stage) is stages.PickedExperts and stage.is_whole and stage.stack.weight:
                stage.stack.weight.blob.note_even_use(rows * stage.picks / stage.experts)

    def _run_held(self, parts: list[Rows], rows: int) -> Tensor:
        tables = [self._tables[part.sequence] for part in parts]
        memory = [table.hold() for table in tables]
        for table in tables[1:]:
            require(table.shapes == tables[0].shapes, "the caches differ in their formats")
        call, wanted = self._call_for(rows, tables[0]), sum([part.wanted for part in parts])
        send(call.buffers.inputs, inputs_of(parts, tables))
        if not call.embeds:
            call.buffers.areas[Area.HIDDEN][:rows] = self._embed(parts, call.buffers, rows)
        with _refusing_failures():
            call.run(rows, wanted)
        logits, head = call.buffers.areas[Area.LOGITS][:wanted], self._model.head
        logits = head.adjust(logits) if head.adjusts else logits
        call.commit_states(rows)
        del memory
        return logits.cpu()

    def _embed(self, parts: list[Rows], buffers: Buffers, rows: int) -> Tensor:
        embedding: Any = self._model.embedding
        weight = whole_weight(embedding.module.weight)
        if embedding.table_scale is None or weight is None or weight.blob.resident is not None:
            given = buffers.inputs.view(-1, MOST_ROWS)[:, None, :rows]
            return embedding(given[Field.TOKEN], given[Field.PLACE])[0]
        # The table is in RAM, where the tokens are too.
        ids = torch.tensor([token for part in parts for token in part.tokens], device="cpu")
        found = products.gather(weight, Run(0, weight.layout.rows, False), ids, self._dtype)
        return found if embedding.table_scale == 1 else found * embedding.table_scale


@contextmanager
def _refusing_failures() -> Iterator[None]:
    """A kernel that does not compile or launch leaves the pass to the model's own code."""
    try:
        yield
    except (TiersError, torch.OutOfMemoryError, NotFusable):
        raise
    except Exception as error:
        raise NotFusable(f"a kernel failed ({type(error).__name__}: {error})") from error
