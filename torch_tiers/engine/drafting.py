"""The `speculate` and `draft` settings, as a model holds them. It needs no transformers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

KEY = "_tiers_drafting"


@dataclass(frozen=True)
class Drafting:
    """A model's setting, under `KEY`. A copy shares its draft, and a pickle has none."""

    is_on: bool = True
    draft: Any = None

    @classmethod
    def of(cls, model: Any) -> Drafting:
        return vars(model).get(KEY) or cls()

    def __deepcopy__(self, memo: dict[int, Any]) -> Drafting:
        return self
