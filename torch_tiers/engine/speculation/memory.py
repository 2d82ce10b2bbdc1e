"""What speculation keeps of one model from call to call. None of it outlives the process."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field

from torch_tiers.engine.drafters.runners_up import Table
from torch_tiers.engine.drafters.small_model import Pace
from torch_tiers.engine.speculation.acceptance import Acceptance
from torch_tiers.engine.speculation.costs import Costs

MOST_OWNERS = 4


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
    paces: dict[str, Pace] = field(default_factory=dict)
    """Of the model's own draft and head."""
    _owners: dict[str, Learnt] = field(default_factory=dict)

    def of(self, owner: str) -> Learnt:
        """The owner who has been away longest is forgotten first."""
        learnt = self._owners.pop(owner, None) or Learnt()
        self._owners = dict([*self._owners.items(), (owner, learnt)][-MOST_OWNERS:])
        return learnt
