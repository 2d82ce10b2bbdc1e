"""How the next token is chosen from logits."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import Tensor

from torch_tiers._base.code_reach import foreign_in

if TYPE_CHECKING:
    from torch_tiers.engine.grammar.matcher import GrammarState

# After a cut to the likeliest tokens, these give the same over those alone.
_NARROW = (
    *(transformers.TemperatureLogitsWarper, transformers.TopKLogitsWarper),
    *(transformers.TopPLogitsWarper, transformers.MinPLogitsWarper),
)


def is_stock(step: object, *classes: type) -> bool:
    """Whether a processor or criterion is one of these, as transformers ships it."""
    return type(step) in classes and not foreign_in(type(step).__call__, "__call__")


class Sampler:
    """Chooses as `generate` does, with the same draws from `generator` or else from torch's own."""

    def __init__(
        self,
        processors: Sequence[Any],
        is_random: bool,
        generator: torch.Generator | None = None,
        *,
        shows_scores: bool = False,
    ) -> None:
        self._is_random, self._generator = is_random, generator
        self.grammar: GrammarState | None = None
        """Unless None, it serves one sequence, and chooses only what this allows."""
        self.scores: Tensor | None = None
        """With `shows_scores`, what the processors made of the last logits."""
        steps, self._shows_scores = list(processors), shows_scores
        self._bans: list[tuple[int, list[int]]] = []
        """Up to a length, some tokens are not chosen."""
        self._warpers: list[Any] = []
        self._count = 0
        if not shows_scores:
            while steps and (ban := _ban_of(steps[0])):
                self._bans.append(ban)
                del steps[0]
            start = next((i for i in range(len(steps)) if _can_narrow(steps[i:])), len(steps))
            steps, self._warpers = steps[:start], steps[start:]
            self._count = next((each.top_k for each in self._warpers if hasattr(each, "top_k")), 0)
        self._processors = transformers.LogitsProcessorList(steps)
        self._plain = [each for each in steps if _takes_two(each)] == steps

    def choose(self, logits: Tensor, length: int, history: Callable[[], Tensor]) -> list[int]:
        """`logits` are [batch, vocabulary] in float32, and may be written to.

        `history` gives the `length` tokens of each sample so far.
        """
        if self.grammar is None:
            return self._choose(logits, length, history)
        self.grammar.mask(logits.numpy()[0])
        (token,) = self._choose(logits, length, history)
        self.grammar.add(token)
        return [token]

    def _choose(self, logits: Tensor, length: int, history: Callable[[], Tensor]) -> list[int]:
        for end, tokens in self._bans:
            if length < end:
                known = [each for each in tokens if 0 <= each < logits.shape[1]]
                logits.numpy()[:, known] = -np.inf
        scores: Any = logits
        if self._processors:
            ids: Any = history()
            for step in self._processors if self._plain else [self._processors]:
                scores = step(ids, scores)
        if self._shows_scores:
            self.scores = scores
        is_usual = scores.dtype is torch.float32 and not scores.requires_grad
        if not self._is_random:
            return (scores.numpy() if is_usual else scores).argmax(1).tolist()
        if (
            self._count
            and is_usual
            and _draws_as_torch()
            and (drawn := self._draw_narrowly(scores))
        ):
            return drawn
        for warper in self._warpers:
            scores = warper(None, scores)
        return torch.multinomial(scores.softmax(-1), 1, generator=self._generator)[:, 0].tolist()

    def _draw_narrowly(self, scores: Tensor) -> list[int] | None:
        """torch's draw is a race of exponential times, which only the likeliest tokens can win."""
        chances = []
        for row in scores.numpy():
            place = max(len(row) - self._count, 0)
            best = np.partition(row, place)[place:]
            if not np.isfinite(best.max()):
                return None  # torch has the error for it.
            # A grammar may leave fewer tokens than the cut would keep.
            tokens = np.flatnonzero(row >= max(best[0], np.finfo(np.float32).min))
            narrow = torch.from_numpy(row[tokens][None])
            for warper in self._warpers:
                narrow = warper(None, narrow)
            is_kept, own = narrow.numpy()[0] > -np.inf, row[tokens]
            if own[is_kept].min() in own[~is_kept]:
                return None  # Which of two equal tokens a cut keeps, only the whole sort can tell.
            chances.append((tokens, narrow.softmax(-1).numpy()[0]))
        draws = _draws(scores.shape, self._generator)
        pairs = zip(chances, draws, strict=True)
        return [int(tokens[(own / _times(row[tokens])).argmax()]) for (tokens, own), row in pairs]

    @property
    def temperature(self) -> float:
        """0 if it takes the likeliest token."""
        steps = *self._processors, *self._warpers
        own = (step for step in steps if type(step) is transformers.TemperatureLogitsWarper)
        return math.prod(step.temperature for step in own) if self._is_random else 0.0

    def coming_times(self, vocabulary: int) -> Iterator[Callable[[list[int]], np.ndarray]]:
        """For each token to come, the times of any tokens in its race. It uses up no draw."""
        copy = torch.Generator().set_state((self._generator or torch.default_generator).get_state())
        while _draws_as_torch():
            (row,) = _draws((1, vocabulary), copy)
            yield lambda tokens, row=row: _times(row[tokens])  # type: ignore[misc]


def biasing(biases: Mapping[int, float]) -> Callable[[Tensor, Tensor], Tensor]:
    """A logits processor that adds to the logits of these tokens."""
    tokens, values = torch.tensor([*biases]), torch.tensor([*biases.values()], dtype=torch.float32)
    return lambda _, scores: scores.index_add(1, tokens, values[None])


def _draws(shape: Sequence[int], generator: torch.Generator | None) -> np.ndarray:
    return (
        torch.empty(shape, dtype=torch.float64, device="cpu").uniform_(generator=generator).numpy()
    )


def _times(draws: np.ndarray) -> np.ndarray:
    return -np.log1p(-draws).astype(np.float32)


@functools.cache
def _draws_as_torch() -> bool:
    """Whether torch's times are these, which spare the logarithms of tokens that cannot win."""
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    expected = torch.empty(100, dtype=torch.float32, device="cpu").exponential_(generator=theirs)
    return np.allclose(_times(_draws([100], ours)), expected) and ours.get_state().equal(
        theirs.get_state()
    )


def _takes_two(step: Any) -> bool:
    """transformers' list looks this up at every call, which takes longer than most processors."""
    return len(inspect.signature(step.__call__).parameters) <= 2


def _ban_of(step: Any) -> tuple[int, list[int]] | None:
    if is_stock(step, transformers.MinLengthLogitsProcessor):
        return step.min_length, step.eos_token_id.tolist()
    if is_stock(step, transformers.MinNewTokensLengthLogitsProcessor):
        return step.prompt_length_to_skip + step.min_new_tokens, step.eos_token_id.tolist()
    return None


def _can_narrow(steps: list[Any]) -> bool:
    cuts = [step for step in steps if type(step) is not transformers.TemperatureLogitsWarper]
    return (
        all(is_stock(step, *_NARROW) for step in steps)
        and all(step.filter_value == -np.inf for step in cuts)
        and any(type(step) is transformers.TopKLogitsWarper for step in cuts[:1])
    )
