"""A small model guesses, a few nodes at a time."""

from __future__ import annotations

import time
from typing import Any

from torch_tiers.engine.drafters import Drafter, Node, likeliest, temperature_of
from torch_tiers.engine.engine import Engine, longest_context
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.kernels.decoder import MOST_TREE_ROWS
from torch_tiers.kv import snapshot

_TRUST = 0.9


class DraftModel(Drafter):
    """It follows each sequence with a shadow of its own, whose cache never keeps a guess."""

    name = "draft_model"

    def __init__(self, model: Any, vocabulary: int) -> None:
        self._model, self._scheduler = model, Scheduler(Engine.of(model), most_running=1 << 30)
        # Either model may pad its table with rows that no token has.
        self._vocabulary = min(vocabulary, len(model.get_input_embeddings().weight))
        self._longest = longest_context(model) or 1 << 60
        self._shadows: dict[Sequence, Sequence] = {}
        self._parents: dict[Sequence, list[int]] = {}
        """Of the rows that each shadow has run since `begin`."""
        self.seconds = 1e-3

    def begin(self, roots: list[Node]) -> None:
        for sequence, parents in self._parents.items():
            shadow = self._shadows[sequence]
            for layer in (
                shadow.cache.layers if parents and not self._scheduler.runners.native else ()
            ):
                snapshot.cut(layer, shadow.computed)
        self._parents = {}

    def can_look_past(self, node: Node) -> bool:
        sequence, runners = node.sequence, self._scheduler.runners
        if node.parent is None:
            return len(sequence.tokens) <= self._longest
        if not runners.can_guess(self._known(node.token)):
            return False
        shadow, parents = self._shadows[sequence], self._parents[sequence]
        end = min(self._longest, runners.rotation.limit(shadow) or self._longest)
        if len(parents) >= MOST_TREE_ROWS - 8 or len(shadow.tokens) + node.depth > end:
            return False
        is_chain = node.parent.marks[self.name] == len(parents) - 1 and node.is_best_child
        return runners.native is not None or (is_chain and runners.takes_chains(shadow))

    def look_past(self, nodes: list[Node]) -> None:
        start_s, is_first = time.perf_counter(), any(node.parent is None for node in nodes)
        roots = [node for node in nodes if node.parent is None]
        asked, logits = (roots, self._catch_up(roots)) if is_first else self._run_guesses(nodes)
        for node, row in zip(asked, logits.numpy(), strict=True):
            found = likeliest(row[: self._vocabulary], temperature_of(node.sequence))
            node.guesses[self.name] = {token: _TRUST * chance for token, chance in found.items()}
        if not is_first:  # The first may have had a whole prompt to compute.
            self.seconds += (
                min(time.perf_counter() - start_s, 2 * self.seconds) - self.seconds
            ) / 4

    def forget(self, sequence: Sequence) -> None:
        self.begin([])
        if (shadow := self._shadows.pop(sequence, None)) is not None:
            shadow.is_done = True
            self._scheduler.tidy()

    def _catch_up(self, roots: list[Node]) -> Any:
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
            root.marks[self.name], self._parents[sequence] = -1, []
        logits = self._scheduler.logits(shadows)
        self._scheduler.tidy()
        return logits

    def _run_guesses(self, nodes: list[Node]) -> tuple[list[Node], Any]:
        asked, parts = [], []
        for sequence in dict.fromkeys(node.sequence for node in nodes):
            own, parents = [n for n in nodes if n.sequence is sequence], self._parents[sequence]
            for node in own:
                assert node.parent is not None
                node.marks[self.name] = len(parents)
                parents.append(node.parent.marks[self.name])
            tokens, known = [self._known(node.token) for node in own], len(parents) - len(own)
            parts.append(
                Rows(self._shadows[sequence], tokens, len(own), parents, known, MOST_TREE_ROWS)
            )
            asked += own
        return asked, self._scheduler.runners.run(parts)

    def _known(self, token: int) -> int:
        return min(token, self._vocabulary - 1)
