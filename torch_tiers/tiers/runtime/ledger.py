"""A store's counts of bytes."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Mapping

from torch_tiers.memory import events
from torch_tiers.tiers.plan.placement import Tier


class Ledger:
    """The bytes on each tier. A change only appends to a deque, so a finalizer may make one."""

    def __init__(self) -> None:
        self._totals = dict.fromkeys(Tier, 0)
        self._changes: deque[tuple[Tier, int]] = deque()
        self.lock = threading.Lock()  # Guards `_totals`.
        self.bytes_written = 0
        self.routed_bytes: Counter[Tier] = Counter()
        """The slices of stacks that were used, by the tier on which they were found."""

    def add(self, changes: Mapping[Tier, int]) -> None:
        for tier, change in changes.items():
            if change:
                self._changes.append((tier, change))
                events.tier_bytes(str(tier), change)

    def subtract(self, counts: Mapping[Tier, int]) -> None:
        self.add({tier: -nbytes for tier, nbytes in counts.items()})

    def __getitem__(self, wanted: Tier) -> int:
        with self.lock:
            while self._changes:
                tier, change = self._changes.popleft()
                self._totals[tier] += change
            return self._totals[wanted]
