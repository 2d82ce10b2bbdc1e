"""What speculation keeps of one model from call to call. None of it outlives the process."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import Any

from torch_tiers.engine.drafters.runners_up import Table
from torch_tiers.engine.speculation.acceptance import Acceptance
from torch_tiers.engine.speculation.costs import Costs

KEY = "_tiers_drafting"
MOST_OWNERS = 4


@dataclass(frozen=True)
class Drafting:
    """A model's setting, under `KEY`. A copy shares its draft, and a pickle has none."""

    is_on: bool = True
    draft: Any = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Drafting:
        return self


@dataclass
class Learnt:
    """From the texts of one owner, and for no other."""

    table: Table = field(default_factory=Table)
    texts: array[int] = field(default_factory=lambda: array("q"))
    acceptance: dict[bool, Acceptance] = field(
        default_factory=lambda: {False: Acceptance(), True: Acceptance()}
    )
    """By whether tokens are sampled."""


@dataclass
class Memory:
    costs: dict[object, Costs] = field(default_factory=dict)
    _owners: dict[str, Learnt] = field(default_factory=dict)

    def of(self, owner: str) -> Learnt:
        """The owner who has been away longest is forgotten first."""
        learnt = self._owners.pop(owner, None) or Learnt()
        self._owners = dict([*self._owners.items(), (owner, learnt)][-MOST_OWNERS:])
        return learnt
