"""How `generate` chooses tokens for a prompt that is on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from torch_tiers.engine.sampler import Sampler


class GpuSampler(Sampler):
    """The processors have their tensors on the GPU, and `generate` draws from its random stream."""

    def __init__(self, device: torch.device, processors: Sequence[Any], is_random: bool) -> None:
        super().__init__(processors, is_random, shows_scores=True)
        self._device, self._steps = device, transformers.LogitsProcessorList(processors)

    def choose(self, logits: Tensor, length: int, history: Callable[[], Tensor]) -> list[int]:
        scores: Any = logits.to(self._device)
        ids: Any = history().to(self._device) if self._steps else None
        self.scores = scores = self._steps(ids, scores)
        if self._is_random:
            return torch.multinomial(scores.softmax(-1), 1)[:, 0].tolist()
        return scores.argmax(1).tolist()

    def coming_times(self, vocabulary: int) -> Iterator[Callable[[list[int]], np.ndarray]]:
        """A GPU's draws cannot be foreseen."""
        return iter(())


def sampler_on(
    device: torch.device, processors: Sequence[Any], is_random: bool, *, shows_scores: bool
) -> Sampler:
    """The likeliest token is found where the logits arrive, which is on the CPU."""
    if device.type == "cpu" or not (processors or is_random or shows_scores):
        return Sampler(processors, is_random, shows_scores=shows_scores)
    return GpuSampler(device, processors, is_random)
