"""The `speculate` and `draft` settings, as a model holds them. It needs no transformers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

KEY = "_tiers_drafting"
HEAD_NOTE = "mtp_head"


@dataclass(frozen=True)
class Head:
    """A checkpoint's head for multi-token prediction."""

    model: Any
    """A language model of one block, which shares the embedding and the output layer."""
    stored_names: dict[str, str]
    """For each tensor that it does not share, the name in a checkpoint."""
    store: Any


@dataclass(frozen=True)
class Drafting:
    """A model's setting, under `KEY`. A copy shares its draft and head. A pickle has neither."""

    is_on: bool = True
    draft: Any = None
    head: Head | None = None

    @classmethod
    def of(cls, model: Any) -> Drafting:
        return vars(model).get(KEY) or cls()

    def __deepcopy__(self, memo: dict[int, Any]) -> Drafting:
        return self
