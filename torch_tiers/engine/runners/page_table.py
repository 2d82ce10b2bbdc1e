"""Where the native library finds one sequence's state, in each layer."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from torch_tiers.engine.room import Room
from torch_tiers.engine.rotation import angle_positions
from torch_tiers.engine.sequence import Sequence
from torch_tiers.fusion.ends import BlockInputs, Rotary
from torch_tiers.fusion.positions import QueryScale
from torch_tiers.fusion.step import Step
from torch_tiers.fusion.whole_model import WholeModel
from torch_tiers.kernels.decoder import Angles, Context, Mask, MaskKind, Scales
from torch_tiers.tiers.runtime.native_reads import PageCopy
from torch_tiers.tiers.runtime.pages import Page

_data = attrgetter("data")


class PageTable:
    """It has room for `tokens` from `start` on, so that many passes need only count them.

    The cache's layers learn of those tokens when they are committed.
    """

    def __init__(
        self,
        whole: WholeModel,
        inputs: list[BlockInputs],
        room: Room,
        sequence: Sequence,
        start: int,
        tokens: int,
        rows: int,
        length_limit: int | None = None,
    ) -> None:
        """`rows` is the most that a tree will have. The angles hold up to `length_limit`."""
        self._length_limit = length_limit
        self.start, self.end, self.tree_rows = start, start + tokens, rows
        self._whole, self._room, self._sequence = whole, room, sequence
        self._inputs = inputs
        self._contexts = (Context * len(whole.blocks))()
        self.contexts = ctypes.addressof(self._contexts), len(self._contexts)
        self._steps: dict[int, Step] = {}
        self._shared: dict[str, Any] = {}
        self._angles: dict[Rotary, tuple[Tensor, Tensor]] = {}
        self._scales: dict[QueryScale, Tensor] = {}
        self._pages: list[Page] = []
        self.spilled: list[PageCopy] = []
        self._moves = room.space.moves

    def open(self, layers: Iterable[int], dtype: torch.dtype) -> None:
        for layer in layers:
            step = Step(1, self.end - self.start, dtype, self._room.make_room)
            step.tree_rows, inputs = self.tree_rows, self._inputs[layer]
            step.recurrent = self._steps[layer].recurrent if layer in self._steps else None
            self._whole.mixers[layer].open_state(self._sequence.cache, self._shared, step)
            step.context.mask = Mask(MaskKind.SEE_EARLIER, window=inputs.window)
            if inputs.chunk:
                step.context.mask.chunk = inputs.chunk
                step.context.mask.origin = self.start - step.context.cache.past
            if inputs.query_scale is not None:
                step.context.scales = Scales.of(self._scales_of(inputs.query_scale))
            if inputs.rotary is not None:
                step.context.angles = Angles.of(*self._angles_of(inputs.rotary, dtype))
            for page in step.pages:
                page.tick = self._room.space.tick
            step.page_memory.clear()  # Between passes, pages are free to spill.
            self._steps[layer], self._contexts[layer] = step, step.context
        self._list_pages()

    def hold(self) -> list[Any]:
        """The memory of its pages, which the table points to for as long as that is held."""
        held = [*map(_data, self._pages)]
        while self._moves != (moves := self._room.space.moves):
            self._moves = moves
            for layer, step in list(self._steps.items()):
                if step.pages:
                    self.open([layer], step.dtype)
            held = [*map(_data, self._pages)]
        return held

    def commit(self, tokens: int) -> None:
        steps, self._steps = self._steps, {}
        self._list_pages()
        for step in steps.values():
            step.commit(tokens)

    def _list_pages(self) -> None:
        self._pages = [page for step in self._steps.values() for page in step.pages]
        self.spilled = [copy for step in self._steps.values() for copy in step.spilled]

    def _scales_of(self, scale: QueryScale) -> Tensor:
        if scale not in self._scales:
            offset = 0 if scale.counts_tokens else self._sequence.position_offset
            positions = torch.arange(self.start, self.end, device="cpu")[None] + offset
            self._scales[scale] = scale.factors(positions)
        return self._scales[scale]

    def _angles_of(self, rotary: Rotary, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if rotary not in self._angles:
            positions = angle_positions(self._sequence, self.start, self.end, self._length_limit)
            self._angles[rotary] = rotary.angles(positions, dtype)
        return self._angles[rotary]
