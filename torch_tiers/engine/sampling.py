"""The settings for sampling that a command or a request has."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

# Dividing logits by less may overflow, and could not change the choice.
_COLDEST = 1e-5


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

    def generate_options(self) -> dict[str, Any]:
        """The keywords of `generate`, which has no presence or frequency penalty."""
        names = ["repetition_penalty"] + ["temperature", "top_p", "min_p"] * self.is_random
        given = {name: float(value) for name in names if (value := getattr(self, name)) is not None}
        top_k = {} if self.top_k is None or not self.is_random else {"top_k": max(self.top_k, 0)}
        return {"do_sample": self.is_random, **given, **top_k}

    def penalties(self, prompt_tokens: int) -> list[Callable[[Tensor, Tensor], Tensor]]:
        """Those two as a logits processor, if they are set."""

        def penalize(ids: Tensor, scores: Tensor) -> Tensor:
            counts = ids[0, prompt_tokens:].bincount(minlength=scores.shape[1])
            return scores - self.frequency_penalty * counts - self.presence_penalty * (counts > 0)

        return [penalize] if self.presence_penalty or self.frequency_penalty else []
