"""Where the GPU's kernels find one sequence's pages and angles."""

from __future__ import annotations

from operator import attrgetter
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_tiers.engine.room import Room
from torch_tiers.engine.rotation import angle_positions
from torch_tiers.engine.runners.gpu.misses import send
from torch_tiers.engine.sequence import Sequence
from torch_tiers.fusion.attention_inputs import paged_layer
from torch_tiers.fusion.ends import Rotary
from torch_tiers.fusion.pattern import require
from torch_tiers.fusion.whole_model import WholeModel
from torch_tiers.kernels.gpu_ops import Pages, token_places

_data = attrgetter("data")


class GpuTable:
    """It has room for `tokens` after those computed. The cache learns of them at the commit."""

    def __init__(
        self,
        whole: WholeModel,
        room: Room,
        sequence: Sequence,
        tokens: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.start, self.end = sequence.computed, sequence.computed + tokens
        self._space, self._sequence, self._device = room.space, sequence, device
        room.adopt(sequence.cache, in_any_case=True)
        self._layers, self._spans = [], []
        for mixer in whole.mixers:
            heads = 1, mixer.kv_heads, mixer.head_width, dtype
            layer = paged_layer(sequence.cache, mixer.layer_index, heads, room.make_room, device)
            require(layer.get_seq_length() == self.start, "the cache's layers differ in length")
            self._layers.append(layer)
            self._spans.append(span := layer.reserve(tokens, room.make_room))
            for page in span.pages:
                page.tick = room.space.tick
        self.shapes = (*(span.shape for span in self._spans),)
        self._pages = [page for span in self._spans for page in span.pages]
        self.layer_pages = max(-(-self.end // shape.tokens) for shape in self.shapes)
        with torch.inference_mode(False):  # A later pass may write to it outside that mode.
            size = len(self.shapes), self.layer_pages
            self._table = torch.empty(size, dtype=torch.long, device=device)
        self.address, self._moves = self._table.data_ptr(), -1
        self.angles_address = self.angles_stride = 0
        self._movers: list[tuple[Tensor, Tensor, Any]] = []

    def add_angles(
        self, rotaries: list[Rotary], length_limit: int | None, dtype: torch.dtype
    ) -> None:
        """Each position gets the cosines and the sines of each. They hold up to `length_limit`."""
        if rotaries:
            positions = angle_positions(self._sequence, self.start, self.end, length_limit)
            positions = positions.to(self._device)
            halves = [half[0] for rotary in rotaries for half in rotary.angles(positions, dtype)]
            self._angles = torch.cat([half.float() for half in halves], 1)
            self.angles_address, self.angles_stride = (
                self._angles.data_ptr(),
                self._angles[0].nbytes,
            )

    def hold(self) -> list[Any]:
        """The memory of its pages, which the table points to for as long as that is held."""
        held = [*map(_data, self._pages)]
        while self._moves != (moves := self._space.moves):
            held = [*map(_data, self._pages)]
            is_near = all(data is not None and data.device == self._device for data in held)
            require(is_near, "pages of the cache have left the GPU")
            self._write([*map(Tensor.data_ptr, held)])
            self._moves = moves
        return held

    def accept(self, path: list[int], kernels: ModuleType) -> None:
        """Moves the rows of the last tree to their positions. Their pages are open, so in place."""
        for shape in () if self._movers else dict.fromkeys(self.shapes):
            layers = [layer for layer, own in enumerate(self.shapes) if own == shape]
            pages = Pages.of(shape.layout, shape.heads, shape.tokens)
            cache = kernels.Cache(0, pages, shape.layout.panel_bytes, None)
            self._movers.append((self._sent(layers), self._sent(token_places(shape.layout)), cache))
        rows = self._sent(path)
        for indices, places, cache in self._movers:
            kernels.move(self._table, indices, places, rows, self._sequence.computed, cache)

    def commit(self, tokens: int) -> None:
        for layer in self._layers:
            layer.advance(tokens)

    def _sent(self, numbers: list[int]) -> Tensor:
        target = torch.empty(len(numbers), dtype=torch.long, device=self._device)
        send(target, np.array(numbers, np.int64))
        return target

    def _write(self, addresses: list[int]) -> None:
        table, done = np.zeros(self._table.shape, np.int64), 0
        for row, span in zip(table, self._spans, strict=True):
            first, count = (self.end - span.end) // span.shape.tokens, len(span.pages)
            row[first : first + count] = addresses[done : (done := done + count)]
        send(self._table, table)
