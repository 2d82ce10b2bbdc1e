"""Turns what several drafters say into the chances that have really come true."""

from __future__ import annotations

from torch_tiers.engine.drafters import Guesses

_Kind = tuple[tuple[str, int], ...]
_LEVELS, _FADING, _SUREST = 5, 0.995, 0.98
# A kind of guess that has not been seen counts as this much of a hit, where as much was expected.
_PRIOR = 1.0
_FAINTEST = 0.004
# A drafter's record at first and at best, and how far each answer of its own moves that. While it
# is not asked, its record creeps back, which is how it comes to be asked again.
_BEST_RECORD, _RECORD_STEP, _IDLE_STEP = 0.7, 0.2, 0.002


class Acceptance:
    """Guesses are of one kind if each drafter gives them about the same chance."""

    def __init__(self) -> None:
        self._counts: dict[_Kind, tuple[float, float]] = {}
        """The hits, and the hits that the drafters expected."""
        self._overall = _PRIOR, _PRIOR
        self._records: dict[str, float] = {}

    def record(self, name: str) -> float:
        """The chance that the token is among this drafter's guesses, lately."""
        return min(self._records.get(name, _BEST_RECORD), _BEST_RECORD)

    def chances(self, guesses: dict[str, Guesses]) -> Guesses:
        chances, overall = {}, min(self._overall[0] / self._overall[1], 1.0)
        for token, kind, claimed in _claims(guesses):
            hits, expected = self._counts.get(kind, (0.0, 0.0))
            chances[token] = min(claimed * (hits + _PRIOR * overall) / (expected + _PRIOR), _SUREST)
        total = max(sum(chances.values()) / _SUREST, 1.0)
        return {token: chance / total for token, chance in chances.items()}

    def add(self, guesses: dict[str, Guesses], taken: int) -> None:
        for name in self._records.keys() | guesses.keys():
            record, own = self._records.get(name, _BEST_RECORD), guesses.get(name)
            aim, step = (_BEST_RECORD, _IDLE_STEP) if own is None else (taken in own, _RECORD_STEP)
            self._records[name] = record + (aim - record) * step
        for token, kind, claimed in _claims(guesses):
            fading, is_hit = _FADING ** (20 * claimed), token == taken
            hits, expected = self._counts.get(kind, (0.0, 0.0))
            self._counts[kind] = hits * fading + is_hit, expected * fading + claimed
            self._overall = self._overall[0] * fading + is_hit, self._overall[1] * fading + claimed


def _claims(guesses: dict[str, Guesses]) -> list[tuple[int, _Kind, float]]:
    claims = []
    for token in {token for each in guesses.values() for token in each}:
        missed, kind = 1.0, []
        for name, own in guesses.items():
            missed *= 1 - (chance := own.get(token, 0.0))
            kind.append((name, int(chance**0.5 * _LEVELS) if chance else -1))
        if 1 - missed >= _FAINTEST:
            claims.append((token, tuple(kind), 1 - missed))
    return claims
