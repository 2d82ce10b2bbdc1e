"""Where the GPU's kernels find one sequence's pages, recurrent states and angles."""

from __future__ import annotations

from operator import attrgetter
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from torch_tiers.engine.room import Room
from torch_tiers.engine.rotation import angle_positions
from torch_tiers.engine.runners.gpu.inputs import inputs_of, send, sent
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.fusion.attention_inputs import paged_layer
from torch_tiers.fusion.ends import Rotary
from torch_tiers.fusion.matchers.recurrent import Recurrent
from torch_tiers.fusion.pattern import require
from torch_tiers.fusion.whole_model import WholeModel
from torch_tiers.kernels.gpu_ops import Field, Pages, Recurrence, token_places
from torch_tiers.kv.page_span import PageSpan

_data = attrgetter("data")
_STATES = 3


class GpuTable:
    """It has room for `tokens` after those computed, and for passes of up to `rows`.

    The cache learns of the tokens at the commit.
    """

    def __init__(
        self, whole: WholeModel, room: Room, sequence: Sequence, tokens: int, rows: int
    ) -> None:
        self.start, self.end, self.rows = sequence.computed, sequence.computed + tokens, rows
        weight: Any = whole.embedding.module.weight
        self._dtype, self._device = weight.dtype, weight.device
        self._room, self._sequence = room, sequence
        self._commits: list[Any] = []
        self._spans: dict[int, PageSpan] = {}
        self._states: dict[int, list[Tensor]] = {}
        """Both are by block."""
        room.adopt(sequence.cache, in_any_case=True)
        for block, mixer in enumerate(whole.mixers):
            if isinstance(mixer, Recurrent):
                self._states[block] = self._open_states(mixer)
            else:
                self._spans[block] = self._open_pages(mixer)
        self.shapes = {block: span.shape for block, span in self._spans.items()}
        self._pages = [page for span in self._spans.values() for page in span.pages]
        counts = (-(-self.end // shape.tokens) for shape in self.shapes.values())
        self.layer_pages = max([_STATES, *counts])
        with torch.inference_mode(False):  # A later pass may write to it outside that mode.
            size = len(whole.mixers), self.layer_pages
            self._table = torch.empty(size, dtype=torch.long, device=self._device)
        self.address, self._moves = self._table.data_ptr(), -1
        self.angles_address = self.angles_stride = 0
        self._movers: list[tuple[Tensor, Tensor, Any]] = []

    def add_angles(self, rotaries: list[Rotary], length_limit: int | None) -> None:
        """Each position gets the cosines and the sines of each. They hold up to `length_limit`."""
        if rotaries:
            places = angle_positions(self._sequence, self.start, self.end, length_limit)
            places = places.to(self._device)
            halves = [half[0] for each in rotaries for half in each.angles(places, self._dtype)]
            self._angles = angles = torch.cat([half.float() for half in halves], 1)
            self.angles_address, self.angles_stride = angles.data_ptr(), angles[0].nbytes

    def hold(self) -> list[Any]:
        """The memory of its pages, which the table points to for as long as that is held."""
        held = [*map(_data, self._pages)]
        while self._moves != (moves := self._room.space.moves):
            held = [*map(_data, self._pages)]
            is_near = all(data is not None and data.device == self._device for data in held)
            require(is_near, "pages of the cache have left the GPU")
            self._write([*map(Tensor.data_ptr, held)])
            self._moves = moves
        return held

    def accept(self, tree: Rows, net: Recurrence | None, kernels: ModuleType) -> None:
        """Keeps the rows that its sequence has accepted. Their pages are open, and so in place."""
        node = self._sequence.accepted
        if node >= len(path := tree.path(node)):
            rows = sent(path, self._device)
            for layers, places, cache in self._movers or self._add_movers(kernels):
                kernels.move(self._table, layers, places, rows, self._sequence.computed, cache)
        if net is not None:
            fields = inputs_of([Rows(self._sequence, [0], 0, tree.parents, node)], [self])
            fields[Field.ENDS, 0] = 1
            inputs, layers = sent(fields, self._device), sent([*self._states], self._device)
            window = next(iter(self._states.values()))[0]
            kernels.delta_rule(window, inputs, layers, 1, net, commits=True)()

    def commit(self, tokens: int) -> None:
        for count in self._commits:
            count(tokens)

    def _open_pages(self, mixer: Any) -> PageSpan:
        room, cache = self._room, self._sequence.cache
        count, width, beside = mixer.cached
        heads, is_latent = (1, count, width, self._dtype), beside is not None
        layer = paged_layer(cache, mixer.layer_index, heads, room.make_room, self._device, beside)
        require(layer.get_seq_length() == self.start, "the cache's layers differ in length")
        span = layer.reserve(self.end - self.start, room.make_room)
        require(not (is_latent and span.shape.layout.is_rounded), "a latent has a kv_format")
        for page in span.pages:
            page.tick = room.space.tick
        self._commits.append(layer.advance)
        return span

    def _open_states(self, net: Recurrent) -> list[Tensor]:
        layer = self._sequence.cache.layers[net.layer_index]
        is_usual = type(layer) is LinearAttentionLayer and layer.has_previous_state[0]
        require(is_usual, "the cache has another kind of layer")
        window, memory = net.shapes.window, net.shapes.memory
        states = [layer.conv_states[0], layer.recurrent_states[0]][: 1 + bool(memory)]
        forms = [(window, self._dtype), (memory, torch.float32)][: len(states)]
        for state, form in zip(states, forms, strict=True):
            fits = (state.shape[1:], state.dtype) == form and state.device == self._device
            require(
                fits and state.is_contiguous(), "the cache holds another shape, dtype or device"
            )
        self._commits.append(layer.cumulative_length_linear.add_)
        size = self.rows, 2 * (window[0] + (memory[0] if memory else 0))
        return [states[0], states[-1], torch.empty(size, dtype=torch.float32, device=self._device)]

    def _add_movers(self, kernels: ModuleType) -> list[tuple[Tensor, Tensor, Any]]:
        for shape in dict.fromkeys(self.shapes.values()):
            layers = [block for block, own in self.shapes.items() if own == shape]
            pages = Pages.of(shape.layout, shape.heads, shape.tokens)
            cache = kernels.Cache(0, pages, shape.layout.panel_bytes, None)
            places = sent(token_places(shape.layout), self._device)
            self._movers.append((sent(layers, self._device), places, cache))
        return self._movers

    def _write(self, addresses: list[int]) -> None:
        table, done = np.zeros(self._table.shape, np.int64), 0
        for block, span in self._spans.items():
            first, count = (self.end - span.end) // span.shape.tokens, len(span.pages)
            table[block, first : first + count] = addresses[done : (done := done + count)]
        for block, states in self._states.items():
            table[block, :_STATES] = [*map(Tensor.data_ptr, states)]
        send(self._table, table)
