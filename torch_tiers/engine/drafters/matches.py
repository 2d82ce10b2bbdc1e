"""Guesses that the text goes on as it did after the longest earlier match."""

from __future__ import annotations

from array import array

import numpy as np

from torch_tiers.engine.drafters import Drafter, Guesses, Node
from torch_tiers.engine.sequence import Sequence

_MOST_REMEMBERED, _LONGEST_MATCH, _MOST_MATCHES = 1 << 16, 32, 6
_BETWEEN_TEXTS = -1

_Match = tuple[int, int]
"""Where in the text a match goes on, and how long it is."""


class Matches(Drafter):
    """It looks in the sequence itself, and in the remembered texts of the same owner."""

    name = "matches"

    def __init__(self, remembered: array[int] | None) -> None:
        self._remembered = remembered
        self._texts: dict[Sequence, np.ndarray] = {}

    def begin(self, roots: list[Node]) -> None:
        earlier = self._remembered or array("q")
        self._texts = {root.sequence: np.array(earlier + root.sequence.tokens) for root in roots}

    def guess(self, node: Node) -> Guesses:
        text, matches = self._texts[node.sequence], []
        if node.parent is not None:
            before = node.parent.marks[self.name]
            matches = [
                (at + 1, n + 1) for at, n in before if at + 1 < len(text) and text[at] == node.token
            ]
        node.marks[self.name] = matches = matches or _search(text, node)
        weights: Guesses = {}
        for at, length in matches:
            if (token := int(text[at])) != _BETWEEN_TEXTS:
                weights[token] = weights.get(token, 0) + min(length, _LONGEST_MATCH) ** 2
        longest = max((length for _, length in matches), default=0)
        share = min(longest / (longest + 4), 0.95) / (sum(weights.values()) or 1)
        return {token: weight * share for token, weight in weights.items()}

    def forget(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)
        if (remembered := self._remembered) is not None:
            remembered += sequence.tokens + array("q", [_BETWEEN_TEXTS])
            del remembered[:-_MOST_REMEMBERED]


def _search(text: np.ndarray, node: Node) -> list[_Match]:
    """The longest earlier matches of the text up to `node`, and of those the latest."""
    ending, each = [], node
    while each.parent is not None:
        ending.append(each.token)
        each = each.parent
    ending += text[: -_LONGEST_MATCH - 1 : -1].tolist()
    places = np.flatnonzero(text[:-1] == node.token)
    found: dict[int, int] = {}
    for length, token in enumerate(ending[1:_LONGEST_MATCH], start=1):
        if not len(places):
            break
        found.update(dict.fromkeys(places[-_MOST_MATCHES:].tolist(), length))
        places = places[(places >= length) & (text.take(places - length, mode="clip") == token)]
    best = sorted(found, key=lambda place: (found[place], place))[-_MOST_MATCHES:]
    return [(place + 1, found[place]) for place in best]
