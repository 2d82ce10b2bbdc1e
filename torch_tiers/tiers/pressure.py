"""Holds the budget against measured memory: resident weights give way, and come back."""

from __future__ import annotations

import threading
import warnings
from typing import TYPE_CHECKING

from torch_tiers import hardware
from torch_tiers._torch_private import in_backward
from torch_tiers.errors import BudgetError, TiersWarning
from torch_tiers.memory.heap import trim_heap
from torch_tiers.tiers.budget import Budget
from torch_tiers.tiers.meter import Meter
from torch_tiers.tiers.placement import Tier
from torch_tiers.units import MiB, format_size

if TYPE_CHECKING:
    from torch_tiers.tiers.store import Store

# Thread stacks and a math library's first buffers are no reason to warn about a tiny budget.
_TOLERATED_BYTES = 16 * MiB
_PASSES_PER_REVIEW = 16


class Governor:
    """Measures at the start and end of each pass, and before each large result is allocated.

    The store's lock guards this state. The store is passed in, so that no cycle keeps it alive.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._margin_bytes = min(budget.ram_bytes // 32, 256 * MiB)
        self._meter: Meter | None = None
        self._passes: dict[int, object] = {}
        """By thread, whatever began the pass that it is in."""
        self._count = 0
        self._has_trained = self._has_warned = False
        self._last_result_bytes = 0
        self._need_bytes = 0
        """The most that this pass has wanted beside weights."""
        self._unseen_bytes = 0
        """How far a peak between two measurements has passed what was expected."""
        self._expected_total_bytes = self._process_peak_bytes = 0
        self.peak_bytes = 0
        """The most that the model has been seen to use."""

    def start(self, store: Store, meter: Meter | None = None) -> None:
        """Begins to measure: from when `meter` was made, or from now."""
        with store.lock:
            self._meter = meter or Meter(self._budget.ram_bytes, _known_bytes(store))
            self._used(store, working=True)

    def expect_backward(self) -> None:
        """Widens the margin. Backward peaks between measurements, and hides the reads it costs."""
        self._margin_bytes = min(self._budget.ram_bytes // 9, 512 * MiB)

    def enter(self, store: Store, token: object, is_outermost: bool) -> None:
        """A pass begins. The outermost module also ends one that Ctrl-C left open."""
        thread = threading.get_ident()
        if self._meter is None or (thread in self._passes and not is_outermost):
            return
        with store.lock:
            self._passes.pop(thread, None)
            self._has_trained |= in_backward()
            used_bytes = self._used(store)
            self._passes[thread] = token
            if len(self._passes) > 1 or in_backward():
                return
            last_need_bytes, self._need_bytes, self._has_trained = self._need_bytes, 0, False
            self._expected_total_bytes = 0
            self._process_peak_bytes = hardware.quick_peak_bytes()
            self._count += 1
            if not self._give_way(store, used_bytes, 0, 0):
                self._regain(store, max(last_need_bytes, self._need_bytes))

    def leave(self, store: Store, token: object) -> None:
        thread = threading.get_ident()
        if self._meter is None or self._passes.get(thread) is not token:
            return
        with store.lock:
            used_bytes = self._used(store)
            del self._passes[thread]
            if (peak_bytes := hardware.quick_peak_bytes()) > self._process_peak_bytes:
                self._process_peak_bytes = peak_bytes
                expected_bytes = max(self._expected_total_bytes, self._meter.total_bytes)
                self._unseen_bytes = max(self._unseen_bytes, peak_bytes - expected_bytes)
                own_bytes = used_bytes + peak_bytes - self._meter.total_bytes
                self.peak_bytes = max(self.peak_bytes, own_bytes)
                self._warn(own_bytes - store.ledger[Tier.RAM])

    def make_room(self, store: Store, nbytes: int) -> None:
        """A result of `nbytes` is about to be allocated, and a few like it will follow."""
        if self._meter is None:
            return
        with store.lock:
            self._has_trained |= in_backward()
            # Within the plan, a result that dwarfs the last is the logits, which nothing follows.
            is_planned = nbytes <= (store.division.needs.activation_bytes or 0)
            like_bytes = min(nbytes, self._last_result_bytes) if is_planned else nbytes
            self._last_result_bytes = nbytes
            self._give_way(store, self._used(store), nbytes, nbytes + 2 * like_bytes)

    def _used(self, store: Store, working: bool = False) -> int:
        assert self._meter is not None
        working = working or self._has_trained or bool(self._passes)
        used_bytes = self._meter.read(_known_bytes(store), working)
        self.peak_bytes = max(self.peak_bytes, used_bytes)
        return used_bytes

    def _give_way(self, store: Store, used_bytes: int, nbytes: int, expected_bytes: int) -> bool:
        assert self._meter is not None
        total_bytes = self._meter.total_bytes + expected_bytes
        self._expected_total_bytes = max(self._expected_total_bytes, total_bytes)
        held_bytes = store.ledger[Tier.RAM]
        wanted_bytes = used_bytes + expected_bytes + (self._unseen_bytes if nbytes else 0)
        unclaimed_bytes = _unclaimed_staging_bytes(store)
        self._need_bytes = max(self._need_bytes, wanted_bytes + unclaimed_bytes - held_bytes)
        excess_bytes = wanted_bytes + self._margin_bytes - self._budget.ram_bytes
        if excess_bytes + (unclaimed_bytes if store.ledger[Tier.DISK] else 0) <= 0:
            return False
        # Weights also give way to the heap's idle pages, or every product would trim them.
        kept_bytes = 0
        if held_bytes:
            try:
                store.settle(held_bytes - excess_bytes - unclaimed_bytes, fill=False)
            except BudgetError:
                kept_bytes = store.ledger[Tier.RAM]  # The cap on the disk holds them in memory.
        trim_heap()
        self._warn(self._used(store, working=True) + nbytes - store.ledger[Tier.RAM] + kept_bytes)
        return True

    def _regain(self, store: Store, need_bytes: int) -> None:
        planned_bytes, held_bytes = store.division.rooms.ram_bytes, store.ledger[Tier.RAM]
        is_review = self._count % _PASSES_PER_REVIEW == 0
        if store.rooms.ram_bytes < planned_bytes and store.ledger[Tier.DISK]:
            room_bytes = self._budget.ram_bytes - need_bytes - 3 * self._margin_bytes // 2
            if room_bytes >= min(held_bytes + 2 * self._margin_bytes, planned_bytes):
                store.settle(min(room_bytes, planned_bytes))
            elif is_review:
                trim_heap()
        if is_review:
            store.follow_use()

    def _warn(self, needed_bytes: int) -> None:
        excess_bytes = needed_bytes - self._budget.ram_bytes
        if excess_bytes > 0 and needed_bytes > _TOLERATED_BYTES and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._budget.spelled['ram']} is passed by {format_size(excess_bytes)}: this "
                "work does not fit even with the weights on disk. Raise ram, or use a smaller "
                "batch or context.",
                TiersWarning,
                stacklevel=2,
            )


def _known_bytes(store: Store) -> int:
    pool, needs = store.pool.stats(), store.division.needs
    fixed_bytes = 0 if store.division.budget.gpu_bytes else needs.small_bytes + needs.buffer_bytes
    fixed_bytes += store.adapter_bytes
    return store.ledger[Tier.RAM] + pool.live_bytes + pool.cached_bytes + fixed_bytes


def _unclaimed_staging_bytes(store: Store) -> int:
    pool = store.pool.stats()
    return max(store.division.staging_bytes - pool.live_bytes - pool.cached_bytes, 0)
