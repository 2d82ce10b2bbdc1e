"""A second model with the same vocabulary guesses."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torch_tiers.engine.drafters import Node
from torch_tiers.engine.drafters.small_model import Pace, SmallModel
from torch_tiers.engine.engine import Engine, longest_context
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.kernels.decoder import MOST_TREE_ROWS
from torch_tiers.kv import snapshot


class DraftModel(SmallModel):
    name = "draft_model"

    def __init__(self, model: Any, vocabulary: int, pace: Pace) -> None:
        # Either model may pad its table with rows that no token has.
        super().__init__(min(vocabulary, len(model.get_input_embeddings().weight)), pace)
        self._model, self._scheduler = model, Scheduler(Engine.of(model), most_running=1 << 30)
        self._longest = longest_context(model) or 1 << 60

    def begin(self, roots: list[Node]) -> None:
        for sequence, parents in self._parents.items():
            shadow = self._shadows[sequence]
            for layer in (
                shadow.cache.layers if parents and not self._scheduler.runners.native else ()
            ):
                snapshot.cut(layer, shadow.computed)
        super().begin(roots)

    def can_look_past(self, node: Node) -> bool:
        sequence, runners = node.sequence, self._scheduler.runners
        if node.parent is None:
            return len(sequence.tokens) <= self._longest
        if not runners.can_guess(self._known(node.token)):
            return False
        shadow, parents = self._shadows[sequence], self._parents[sequence]
        end = min(self._longest, runners.rotation.limit(shadow) or self._longest)
        if not self._has_room(sequence) or len(shadow.tokens) + node.depth > end:
            return False
        is_chain = node.parent.marks[self.name] == len(parents) - 1 and node.is_best_child
        return runners.native is not None or (is_chain and runners.takes_chains(shadow))

    def forget(self, sequence: Sequence) -> None:
        self.begin([])
        if (shadow := self._shadows.pop(sequence, None)) is not None:
            shadow.is_done = True
            self._scheduler.tidy()

    def _rows_behind(self, sequence: Sequence) -> int:
        if (shadow := self._shadows.get(sequence)) is not None:
            return len(sequence.tokens) - len(shadow.tokens)
        # A draft that keeps prefixes has most likely seen what the model has.
        return len(sequence.tokens) - sequence.reused * (self._scheduler.engine.pool is not None)

    def _catch_up(self, roots: list[Node]) -> Tensor:
        shadows = []
        for root in roots:
            sequence = root.sequence
            if (shadow := self._shadows.get(sequence)) is None:
                shadow = Sequence((), sequence.most_tokens + MOST_TREE_ROWS, owner=sequence.owner)
                self._scheduler.waiting.append(self._shadows.setdefault(sequence, shadow))
            if new := sequence.tokens[len(shadow.tokens) :]:
                shadow.tokens.extend(map(self._known, new))
                shadow.drop_logits()
            shadows.append(shadow)
        logits = self._scheduler.logits(shadows)
        self._scheduler.tidy()
        return logits

    def _run(self, parts: list[Rows], nodes: list[Node]) -> Tensor:
        return self._scheduler.runners.run(parts)
