"""What the drafters have in common that run a small model, a few nodes at a time."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from torch_tiers.engine.drafters import Drafter, Node, likeliest, temperature_of
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.kernels.decoder import MOST_TREE_ROWS

_TRUST = 0.9
_FADING, _LEAST_S = 0.995, 1e-5
# So many tokens of a prompt take about as long as a pass over a few nodes.
_PROMPT_ROWS_A_LOOK = 8


@dataclass
class Pace:
    """What a pass of the small model over a few nodes takes. It lasts from call to call."""

    seconds: float = 1e-3

    def add(self, seconds: float) -> None:
        self.seconds += (min(seconds, 2 * self.seconds) - self.seconds) / 4

    def fade(self) -> None:
        """A model that was slow on a busy machine is tried again in time."""
        self.seconds = max(self.seconds * _FADING, _LEAST_S)


class SmallModel(Drafter, ABC):
    """It follows each sequence with a shadow of its own, whose cache never keeps a guess."""

    def __init__(self, vocabulary: int, pace: Pace) -> None:
        self._vocabulary, self._pace = vocabulary, pace
        self._shadows: dict[Sequence, Sequence] = {}
        self._parents: dict[Sequence, list[int]] = {}
        """Of the rows that each shadow has run since `begin`."""

    @property
    def seconds(self) -> float:
        return self._pace.seconds

    def seconds_behind(self, sequence: Sequence) -> float:
        return self._rows_behind(sequence) // _PROMPT_ROWS_A_LOOK * self.seconds

    def begin(self, roots: list[Node]) -> None:
        self._parents = {}
        self._pace.fade()

    def look_past(self, nodes: list[Node]) -> None:
        start_s, roots = time.perf_counter(), [node for node in nodes if node.parent is None]
        looks = 1 + sum(self._rows_behind(root.sequence) for root in roots) // _PROMPT_ROWS_A_LOOK
        for root in roots:
            root.marks[self.name], self._parents[root.sequence] = -1, []
        asked, logits = (roots, self._catch_up(roots)) if roots else self._run_guesses(nodes)
        for node, row in zip(asked, logits.numpy(), strict=True):
            found = likeliest(row[: self._vocabulary], temperature_of(node.sequence))
            node.guesses[self.name] = {token: _TRUST * chance for token, chance in found.items()}
        self._pace.add((time.perf_counter() - start_s) / looks)

    @abstractmethod
    def _rows_behind(self, sequence: Sequence) -> int:
        """How many rows its shadow has still to compute."""

    @abstractmethod
    def _catch_up(self, roots: list[Node]) -> Tensor:
        """Brings their shadows up to date, and gives the logits after each."""

    @abstractmethod
    def _run(self, parts: list[Rows], nodes: list[Node]) -> Tensor:
        """The logits after nodes that are guesses. They are the rows of `parts`."""

    def _has_room(self, sequence: Sequence) -> bool:
        """Whether the shadow's tree can take the nodes of another pass."""
        return len(self._parents[sequence]) < MOST_TREE_ROWS - 8

    def _run_guesses(self, nodes: list[Node]) -> tuple[list[Node], Tensor]:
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
        return asked, self._run(parts, asked)

    def _known(self, token: int) -> int:
        return min(token, self._vocabulary - 1)
