"""What follows for a sequence if its angles depend on its length, as under `longrope`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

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
