"""What the runners of a whole model's programs share."""

from __future__ import annotations

import copy
from typing import Any, Generic, Protocol, TypeVar

from torch_tiers.engine.room import Room
from torch_tiers.engine.rotation import Rotation
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.fusion.execute import ctrl_c_held_back
from torch_tiers.fusion.whole_model import WholeModel

# A page table lasts for so many tokens. The budget is reviewed whenever one is written.
_TOKENS_AHEAD = 64


class Table(Protocol):
    start: int
    end: int

    def commit(self, tokens: int) -> None: ...


T = TypeVar("T", bound=Table)


class TabledRunner(Generic[T]):
    """Each sequence has a table of its state, with room for many passes that only count tokens."""

    def __init__(self, whole: WholeModel, room: Room, rotation: Rotation) -> None:
        self._whole, self._room, self._length_limit = whole, room, rotation.limit
        self.placeholders = whole.placeholders
        self._tables: dict[Sequence, T] = {}
        modules = {each.rotary.module for each in whole.inputs if each.rotary}
        # A rotary module may write to itself, which must not count as a change to the model.
        copies = {module: copy.deepcopy(module) for module in modules if rotation.usual_length}
        self._inputs = [each.using(copies) for each in whole.inputs]
        self._rotary_buffers = [buffer for module in modules for buffer in module.buffers()]
        self._stamped = whole.stamp.read()

    def why_unfit(self, cache: Any) -> str:
        windows = {
            mixer.layer_index: each.window
            for mixer, each in zip(self._whole.mixers, self._whole.inputs, strict=True)
        }
        for index, layer in enumerate(cache.layers):
            if getattr(layer, "record_past", False) or getattr(layer, "sliding_window", 0) not in (
                0,
                windows.get(index),
            ):
                return "the cache has another kind of layer"
        return ""

    def settle(self, sequence: Sequence) -> None:
        if sequence in self._tables:
            with ctrl_c_held_back():  # Or some layers would have the tokens, and some not.
                table = self._tables.pop(sequence)
                table.commit(0 if sequence.is_torn else sequence.computed - table.start)

    def settle_all(self) -> None:
        for sequence in list(self._tables):
            self.settle(sequence)

    def _is_as_stamped(self) -> bool:
        return self._whole.stamp.read() == self._stamped

    def _why_not_text(self, parts: list[Rows]) -> str:
        for part in parts if self.placeholders else ():
            if not self.placeholders.isdisjoint(part.tokens):
                return "a token stands for a picture or a sound"
        return ""

    def _has_room(self, part: Rows) -> bool:
        table = self._tables.get(part.sequence)
        return table is not None and part.sequence.computed + part.room <= table.end

    def _table_tokens(self, part: Rows) -> int:
        sequence, count = part.sequence, part.room
        end = min(sequence.computed + count + _TOKENS_AHEAD, sequence.most_tokens)
        end = min(end, self._length_limit(sequence) or end)
        return max(end - sequence.computed, count)
