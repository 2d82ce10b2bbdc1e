"""The model's own probabilities of a sequence's tokens, before any sampling setting or grammar."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


class TokenLogprob(NamedTuple):
    token: int
    logprob: float
    likeliest: list[tuple[int, float]]
    """The best tokens for its place, with their own."""


@dataclass
class Logprobs:
    alternatives: int
    has_prompt: bool = False
    by_place: dict[int, TokenLogprob] = field(default_factory=dict)
    """The first token of a prompt has none."""

    def add(self, place: int, tokens: Iterable[int], logprobs: Tensor) -> None:
        """`logprobs` has a row for each of the tokens, which begin at `place`."""
        best = logprobs.topk(min(self.alternatives, logprobs.shape[1]))
        for row, token in enumerate(tokens):
            likeliest = [*zip(best.indices[row].tolist(), best.values[row].tolist(), strict=True)]
            self.by_place[place + row] = TokenLogprob(token, float(logprobs[row, token]), likeliest)
