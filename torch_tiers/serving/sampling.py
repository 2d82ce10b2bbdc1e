"""How the next token is chosen."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Dividing logits by less may overflow, and could not change the choice.
_COLDEST = 1e-5
# What `generate` takes where a model's generation config has nothing.
_USUAL: dict[str, Any] = {"top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Sampling:
    """None leaves a setting to the model's generation config."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @property
    def is_random(self) -> bool:
        return self.temperature >= _COLDEST

    def updated(self, source: object) -> Sampling:
        """With each setting that `source` has as an attribute, unless that is None."""
        given = {name: getattr(source, name, None) for name in vars(self)}
        return dataclasses.replace(self, **{k: v for k, v in given.items() if v is not None})

    def completed(self, generation_config: Any) -> Sampling:
        """With the model's settings in place of None."""
        own = {name: getattr(generation_config, name) for name in _USUAL}
        known = {name: value for name, value in own.items() if value is not None}
        return Sampling(**(_USUAL | known)).updated(self)

    def generate_options(self) -> dict[str, Any]:
        """The keywords of `generate`, which has no presence or frequency penalty."""
        names = ["repetition_penalty"]
        names += ["temperature", "top_k", "top_p", "min_p"] * self.is_random
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        return {"do_sample": self.is_random, **given}


class Sampler:
    """Chooses for one sequence, as `generate` would after `torch.manual_seed(seed)` on the CPU."""

    def __init__(self, sampling: Sampling, seed: int) -> None:
        import transformers

        self._sampling, self._generator = sampling, torch.Generator().manual_seed(seed)
        self._penalty = None
        if (penalty := sampling.repetition_penalty) not in (None, 1):
            self._penalty = transformers.RepetitionPenaltyLogitsProcessor(float(penalty))
        self._warpers: list[Any] = []
        if sampling.is_random:
            self._warpers.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
            if (sampling.top_k or 0) > 0:
                self._warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
            if sampling.top_p not in (None, 1):
                self._warpers.append(transformers.TopPLogitsWarper(sampling.top_p))
            if sampling.min_p:
                self._warpers.append(transformers.MinPLogitsWarper(sampling.min_p))

    @property
    def takes_likeliest(self) -> bool:
        own = self._sampling
        return not (own.is_random or self._penalty or own.presence_penalty or own.frequency_penalty)

    def choose(self, logits: Tensor, prompt: Sequence[int], answer: Sequence[int]) -> int:
        own, scores = self._sampling, logits.cpu()[None]
        if self._penalty is not None:
            scores = self._penalty(torch.tensor([[*prompt, *answer]]), scores)
        if answer and (own.presence_penalty or own.frequency_penalty):
            counts = torch.tensor(answer).bincount(minlength=len(logits))
            scores = scores - own.frequency_penalty * counts - own.presence_penalty * (counts > 0)
        if not own.is_random:
            return int(scores.argmax())
        for warper in self._warpers:
            scores = warper(None, scores)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
