"""What follows for a sequence if its angles depend on its length, as under `longrope`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from torch_tiers.engine.prefill import chunks
from torch_tiers.engine.sequence import Sequence


@dataclass(frozen=True)
class Rotation:
    usual_length: int | None
    """Past it a sequence is long, and has other angles."""
    is_dynamic: bool
    """Whether they then change with every token."""
    recomputes: bool
    """Whether the model's own loop computes a sequence again when it grows long, as Phi's does."""

    @classmethod
    def of(cls, model: Any) -> Rotation:
        if (length := chunks.usual_length(model)) is None:
            return cls(None, is_dynamic=False, recomputes=False)
        step, plain = (
            each.prepare_inputs_for_generation for each in (type(model), GenerationMixin)
        )
        recomputes = step is not plain and hasattr(model.config, "original_max_position_embeddings")
        return cls(
            length, "dynamic" in str(model.config.get_text_config().rope_parameters), recomputes
        )

    def is_long(self, sequence: Sequence) -> bool:
        return self.usual_length is not None and len(sequence.tokens) > self.usual_length

    def limit(self, sequence: Sequence) -> int | None:
        """Up to which length its present angles hold."""
        return None if self.is_long(sequence) and not self.is_dynamic else self.usual_length


def angle_positions(sequence: Sequence, start: int, end: int, length_limit: int | None) -> Tensor:
    """For `Rotary.angles` of these places in its cache, which hold up to `length_limit`."""
    positions = torch.arange(start, end + 1, device="cpu")
    positions[-1] = (length := len(sequence.tokens)) - 1
    if length_limit is not None:
        # A wide tree takes more places than positions, and a later one changes all angles.
        positions.clamp_(max=max(length_limit, length) - 1)
    return positions + sequence.position_offset
