"""A drafter guesses which tokens follow a node of a tree. It never changes a result."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_tiers.engine.sequence import Sequence

Guesses = dict[int, float]
"""By token, the chance that it comes next."""

MOST_GUESSES = 8
# A token whose logit lies further below the best is no runner-up.
_LOGIT_REACH = 5.0
# The likeliest token is taken more often than its probability says.
_GREEDY_TEMPERATURE = 0.6


@dataclass(eq=False, slots=True)
class Node:
    """A token that may come. A root is its sequence's last token.

    It does not know its children: a cycle would keep the sequence's cache alive after its end.
    """

    sequence: Sequence
    token: int
    parent: Node | None = None
    depth: int = 0
    chance: float = 1.0
    """That all tokens from the root to it come."""
    guesses: dict[str, Guesses] = field(default_factory=dict)
    """By drafter, for the token after it."""
    marks: dict[str, Any] = field(default_factory=dict)
    """What a drafter wants to remember of it."""
    ranked: list[tuple[float, int]] | None = None
    """The chances of its children, from all guesses. None until they are weighed."""

    @property
    def is_best_child(self) -> bool:
        ranked = self.parent.ranked if self.parent else None
        return bool(ranked and ranked[0][1] == self.token)

    @property
    def token_before(self) -> int:
        if self.parent is not None:
            return self.parent.token
        return self.sequence.tokens[-2] if len(self.sequence.tokens) > 1 else 0


class Drafter:
    """One that answers at once overrides `guess`. One that needs a pass of its own, `look_past`."""

    name: str

    @property
    def seconds(self) -> float:
        """What a call of `look_past` takes, or 0 without one."""
        return 0.0

    def seconds_behind(self, sequence: Sequence) -> float:
        """What looking past its root would take besides, for tokens that were not followed."""
        return 0.0

    def guess(self, node: Node) -> Guesses:
        return {}

    def look_past(self, nodes: list[Node]) -> None:
        """Gives each its `guesses`. They are all roots, or it has looked past their parents."""

    def can_look_past(self, node: Node) -> bool:
        return False

    def begin(self, roots: list[Node]) -> None:
        """New trees are about to grow."""

    def learn(
        self, sequence: Sequence, pair: tuple[int, int], seen: Guesses, is_real: bool
    ) -> None:
        """What the model expects after two tokens, which are real or a wrong guess."""

    def forget(self, sequence: Sequence) -> None:
        """It has ended."""


def likeliest(logits: np.ndarray, temperature: float) -> Guesses:
    """The best tokens of one row, with their chances at this temperature."""
    top = logits.max()
    if not np.isfinite(top):
        return {}
    tokens = np.flatnonzero(logits >= top - _LOGIT_REACH)
    weights = np.exp((logits[tokens] - top) / max(temperature, _GREEDY_TEMPERATURE))
    best = np.argsort(-weights)[:MOST_GUESSES]
    return dict(zip(tokens[best].tolist(), (weights[best] / weights.sum()).tolist(), strict=True))


def temperature_of(sequence: Sequence) -> float:
    return 0.0 if sequence.sampler is None else sequence.sampler.temperature
