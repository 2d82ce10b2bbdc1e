"""Guesses what the model itself has expected after the same one or two tokens.

The idea is Token Recycling's (Luo et al., 2024).
"""

from __future__ import annotations

import numpy as np

from torch_tiers.engine.drafters import MOST_GUESSES, Drafter, Guesses, Node
from torch_tiers.engine.sequence import Sequence

_SLOTS = 32749  # A prime. A key takes the slot of whichever had it before.
_ANY = 1 << 30  # Stands for any token in a key.
# How far each kind of entry is trusted, and how much of it the next sample replaces.
_TRUST = {"pair": 0.65, "token": 0.4, "any": 0.25}
_RENEWAL, _RENEWAL_OF_ANY, _WRONG_GUESS_WEIGHT = 0.5, 0.02, 0.3


class Table:
    """It takes 2.4 MiB once it is full."""

    def __init__(self) -> None:
        self._keys = np.zeros(_SLOTS, np.int64)
        self._tokens = np.zeros((_SLOTS, MOST_GUESSES), np.int32)
        self._chances = np.zeros((_SLOTS, MOST_GUESSES), np.float32)
        self._weights = np.zeros(_SLOTS, np.float32)

    def read(self, before: int, token: int) -> Guesses:
        slot = (key := _key(before, token)) % _SLOTS
        if self._keys[slot] != key:
            return {}
        pairs = zip(self._tokens[slot].tolist(), self._chances[slot].tolist(), strict=True)
        return {token: chance for token, chance in pairs if chance}

    def add(self, before: int, token: int, seen: Guesses, weight: float, renewal: float) -> None:
        """A mean of the samples, in which the latest count for more."""
        slot, merged = (key := _key(before, token)) % _SLOTS, self.read(before, token)
        total = weight + float(self._weights[slot]) * (1 - renewal * weight) * bool(merged)
        merged = {each: chance * (1 - weight / total) for each, chance in merged.items()}
        for each, chance in seen.items():
            merged[each] = merged.get(each, 0) + chance * weight / total
        best = sorted(merged, key=merged.__getitem__, reverse=True)[:MOST_GUESSES]
        blanks = [0] * (MOST_GUESSES - len(best))
        self._keys[slot], self._weights[slot], self._tokens[slot] = key, total, best + blanks
        self._chances[slot] = [*map(merged.__getitem__, best), *blanks]


def _key(before: int, token: int) -> int:
    return (before << 31) + token + 1


class RunnersUp(Drafter):
    name = "runners_up"

    def __init__(self, table: Table) -> None:
        self._table = table

    def guess(self, node: Node) -> Guesses:
        keys = {
            "pair": (node.token_before, node.token),
            "token": (_ANY, node.token),
            "any": (_ANY, _ANY),
        }
        guesses: Guesses = {}
        left = 1.0
        for kind, key in keys.items():
            for token, chance in (found := self._table.read(*key)).items():
                guesses[token] = guesses.get(token, 0) + left * _TRUST[kind] * chance
            left *= 1 - _TRUST[kind] * bool(found)
        return guesses

    def learn(
        self, sequence: Sequence, pair: tuple[int, int], seen: Guesses, is_real: bool
    ) -> None:
        weight = 1.0 if is_real else _WRONG_GUESS_WEIGHT
        self._table.add(*pair, seen, weight, _RENEWAL)
        self._table.add(_ANY, pair[1], seen, weight, _RENEWAL / 2)
        if is_real:
            self._table.add(_ANY, _ANY, seen, weight, _RENEWAL_OF_ANY)
