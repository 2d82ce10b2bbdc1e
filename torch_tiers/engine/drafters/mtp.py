"""The model's own head for multi-token prediction (MTP) guesses.

The head is a model of one block. Its input is a token's embedding joined with the hidden state
from which that token came: the model's for a real token, and its own for a guess.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from torch_tiers.engine.drafters import Node
from torch_tiers.engine.drafters.small_model import Pace, SmallModel
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.room import Room
from torch_tiers.engine.rotation import Rotation
from torch_tiers.engine.runners.native import NativeRunner
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.kernels.decoder import MOST_TREE_ROWS
from torch_tiers.tiers.runtime.pages import PageSpace

KEPT_STATES = 512
"""Of a sequence's hidden states, the last so many are kept for the head to start from."""
# The head attends to so many tokens at most, and then starts again.
_LONGEST_CONTEXT = 2048
_STATE = "mtp_state"


def sequence_bytes(head: Any, context: int = _LONGEST_CONTEXT) -> int:
    """What following a sequence of this length takes: hidden states, and the head's cache."""
    config = head.config
    if latent := getattr(config, "kv_lora_rank", None):
        token_values = latent + config.qk_rope_head_dim
    else:
        size = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        token_values = 2 * config.num_key_value_heads * size
    values = (min(context, _LONGEST_CONTEXT) + 2 * MOST_TREE_ROWS) * token_values
    values += 2 * min(context, KEPT_STATES) * config.hidden_size  # They are copied as they grow.
    return int(values * head.dtype.itemsize)


class _HeadRoom(Room):
    """The model's budget, which has set the head's cache aside, and is reviewed by its passes."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.batch = self.plan.costs.batch if self.plan else 1
        self.plan, self.space = None, PageSpace()

    @contextlib.contextmanager
    def reviewing(self, activation_bytes: int, new_tokens: int, rows: int) -> Iterator[None]:
        yield


@dataclass
class _Trail:
    """The model's hidden states of a sequence's last tokens."""

    states: Tensor
    end: int
    """The place of the token that came from the last of them."""
    unseen: int
    """How many of them the head has yet to compute."""


class MtpHead(SmallModel):
    """Making one raises `NotFusable` unless the head runs natively."""

    name = "mtp"

    def __init__(self, head: Any, model: Any, vocabulary: int, pace: Pace) -> None:
        super().__init__(min(vocabulary, len(head.get_input_embeddings().weight)), pace)
        self._head, self._room, self._rotation = head, _HeadRoom(model), Rotation.of(head)
        self._runner = NativeRunner(Engine.of(head).whole_model(), self._room, self._rotation)
        self._runner.kept_states = MOST_TREE_ROWS
        self._longest = min(_LONGEST_CONTEXT, self._rotation.usual_length or _LONGEST_CONTEXT)
        self._sequence_bytes = sequence_bytes(head)
        self._trails: dict[Sequence, _Trail] = {}

    def is_current(self) -> bool:
        """Whether the head, which shares the model's two ends, has stayed as it was."""
        return self._runner.is_current()

    def follow(self, sequence: Sequence, states: Tensor | None, count: int) -> None:
        """It has `count` more computed tokens. `states` are those of the last, if any are known."""
        trail = self._trails.get(sequence)
        if (
            states is None
            or len(states) < count
            or (trail and trail.end + count != sequence.computed)
        ):
            self.forget(sequence)
            trail = None
        if states is None:
            return
        if trail is not None:
            trail.states = torch.cat([trail.states, states])[-KEPT_STATES:]
            trail.end, trail.unseen = sequence.computed, trail.unseen + count
        elif self._takes_another():
            self._room.make_room(self._sequence_bytes)
            self._trails[sequence] = _Trail(states, sequence.computed, len(states))

    def can_look_past(self, node: Node) -> bool:
        sequence = node.sequence
        if node.parent is None:
            return sequence in self._trails and self._trails[sequence].end == sequence.computed
        is_near = self._shadows[sequence].computed + node.depth <= self._longest
        return is_near and self._has_room(sequence)

    def forget(self, sequence: Sequence) -> None:
        self._trails.pop(sequence, None)
        self._drop_shadow(sequence)

    def _takes_another(self) -> bool:
        """The plan has room for its batch. Further sequences share what prompts may borrow."""
        more = self._room.pass_bytes() // 2 // self._sequence_bytes
        return len(self._trails) < self._room.batch + more

    def _drop_shadow(self, sequence: Sequence) -> None:
        if (shadow := self._shadows.pop(sequence, None)) is not None:
            self._runner.settle(shadow)
            shadow.cache = None  # The runner remembers the sequences of its last pass.

    def _rows_behind(self, sequence: Sequence) -> int:
        return min(self._trails[sequence].unseen, KEPT_STATES)

    def _catch_up(self, roots: list[Node]) -> Tensor:
        """In passes no wider than the model's trees, so that the same room does for them."""
        most_rows = max(self._runner.most_scored_rows // len(roots), 1)
        trails = {root.sequence: self._ready(root.sequence) for root in roots}
        # All take their last rows in the last pass, which alone goes through the output layer.
        while True:
            longest = max(trail.unseen for trail in trails.values())
            left = (longest - 1) // most_rows * most_rows
            parts, states = [], []
            for sequence, trail in trails.items():
                if (count := trail.unseen - left) > 0:
                    first = trail.end - trail.unseen + 1
                    tokens = [*map(self._known, sequence.tokens[first : first + count])]
                    self._shadows[sequence].tokens.extend(tokens)
                    parts.append(Rows(self._shadows[sequence], tokens, wanted=not left))
                    states.append(trail.states[-trail.unseen :][:count])
                    trail.unseen = left
            logits = self._pass(parts, torch.cat(states))
            for part in parts:
                part.sequence.computed += len(part.tokens)
            if not left:
                break
        for root, part in zip(roots, parts, strict=True):
            root.marks[_STATE] = self._runner.states[part.sequence][-1]
        return logits

    def _ready(self, sequence: Sequence) -> _Trail:
        """Gives it a shadow with room for its unseen states. A shadow's positions start at 0."""
        trail, shadow = self._trails[sequence], self._shadows.get(sequence)
        if (
            shadow is None
            or not 0 < trail.unseen <= len(trail.states)
            or shadow.computed + trail.unseen > self._longest
        ):
            self._drop_shadow(sequence)
            shadow = self._shadows[sequence] = Sequence((), self._longest + MOST_TREE_ROWS)
            shadow.cache = DynamicCache(config=self._head.config)
            trail.unseen = min(len(trail.states), max(self._longest // 2, 1))
        return trail

    def _run(self, parts: list[Rows], nodes: list[Node]) -> Tensor:
        before = [node.parent.marks[_STATE] for node in nodes if node.parent is not None]
        logits = self._pass(parts, torch.stack(before))
        after = torch.cat([self._runner.states[part.sequence] for part in parts])
        for node, state in zip(nodes, after, strict=True):
            node.marks[_STATE] = state
        return logits

    def _pass(self, parts: list[Rows], states: Tensor) -> Tensor:
        stack = self._head.model
        ids = torch.tensor([token for part in parts for token in part.tokens], device="cpu")
        embedded = stack.enorm(stack.embed_tokens(ids))
        joined = torch.cat([embedded, stack.hnorm(states.to(embedded.dtype))], dim=1)
        return self._runner.run(parts, stack.eh_proj(joined))
