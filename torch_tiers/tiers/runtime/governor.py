"""Holds the budget against measured memory: resident weights give way, and come back."""

from __future__ import annotations

import threading
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from torch_tiers import hardware
from torch_tiers._base.torch_private import in_backward
from torch_tiers._base.units import MiB, format_size
from torch_tiers.errors import BudgetError, TiersWarning
from torch_tiers.memory.heap import trim_heap
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.meter import Meter

if TYPE_CHECKING:
    from torch_tiers.tiers.runtime.store import Store

# Thread stacks and a math library's first buffers are no reason to warn about a tiny budget.
_TOLERATED_BYTES = 16 * MiB
_PASSES_PER_REVIEW = 16


class Measuring(Protocol):
    total_bytes: int

    def read(self, known_bytes: int, working: bool) -> int: ...


class Governor:
    """Measures at the start and end of each pass, and before each large result is allocated.

    The store's lock guards this state. The store is passed in, so that no cycle keeps it alive.
    """

    _tier = Tier.RAM

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._limit_bytes = (budget.gpu_bytes, budget.ram_bytes)[self._tier]
        self._margin_bytes = min(self._limit_bytes // 32, 256 * MiB)
        self._meter: Measuring | None = None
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

    def peaks(self) -> dict[Tier, int]:
        """By tier, the most that the model has been seen to use."""
        return {self._tier: self.peak_bytes}

    def start(self, store: Store, meter: Meter | None = None) -> None:
        """Begins to measure: from when `meter` was made, or from now."""
        with store.lock:
            self._meter = meter or Meter(self._limit_bytes, self._known_bytes(store))
            self._used(store, working=True)

    def expect_backward(self, adapter_bytes: int) -> None:
        """Widens the margin. Backward peaks between measurements, and hides the reads it costs.

        An optimizer allocates two moments for every adapter at once, and tells nobody.
        """
        self._margin_bytes = min(self._limit_bytes // 9, 512 * MiB) + 2 * adapter_bytes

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
            self._process_peak_bytes = self._peak_so_far()
            self._count += 1
            if not self._give_way(store, used_bytes, 0, 0):
                # These moves only save time, so a cap on the disk that stops one fails no pass.
                with suppress(BudgetError):
                    self._regain(store, max(last_need_bytes, self._need_bytes))

    def leave(self, store: Store, token: object) -> None:
        thread = threading.get_ident()
        if self._meter is None or self._passes.get(thread) is not token:
            return
        with store.lock:
            used_bytes = self._used(store)
            del self._passes[thread]
            if (peak_bytes := self._peak_so_far()) > self._process_peak_bytes:
                self._process_peak_bytes = peak_bytes
                expected_bytes = max(self._expected_total_bytes, self._meter.total_bytes)
                self._unseen_bytes = max(self._unseen_bytes, peak_bytes - expected_bytes)
                own_bytes = used_bytes + peak_bytes - self._meter.total_bytes
                self.peak_bytes = max(self.peak_bytes, own_bytes)
                self._warn(own_bytes - store.ledger[self._tier])

    def make_room(self, store: Store, nbytes: int) -> None:
        """A result of `nbytes` is about to be allocated, and a few like it will follow."""
        if self._meter is None:
            return
        with store.lock:
            self._has_trained |= in_backward()
            # Within the plan, a result that dwarfs the last is the logits, which nothing follows.
            is_planned = nbytes <= (store.split.needs.activation_bytes or 0)
            like_bytes = min(nbytes, self._last_result_bytes) if is_planned else nbytes
            self._last_result_bytes = nbytes
            expected_bytes = nbytes + max(2 * like_bytes, self._unpacking_bytes(store))
            self._give_way(store, self._used(store), nbytes, expected_bytes)

    def _used(self, store: Store, working: bool = False) -> int:
        assert self._meter is not None
        working = working or self._has_trained or bool(self._passes)
        used_bytes = self._meter.read(self._known_bytes(store), working)
        self.peak_bytes = max(self.peak_bytes, used_bytes)
        return used_bytes

    def _give_way(self, store: Store, used_bytes: int, nbytes: int, expected_bytes: int) -> bool:
        assert self._meter is not None
        total_bytes = self._meter.total_bytes + expected_bytes
        self._expected_total_bytes = max(self._expected_total_bytes, total_bytes)
        held_bytes = store.ledger[self._tier]
        wanted_bytes = used_bytes + expected_bytes + (self._unseen_bytes if nbytes else 0)
        unclaimed_bytes = self._unclaimed_bytes(store)
        self._need_bytes = max(self._need_bytes, wanted_bytes + unclaimed_bytes - held_bytes)
        excess_bytes = wanted_bytes + self._margin_bytes - self._limit_bytes
        if excess_bytes + (unclaimed_bytes if self._spilled_bytes(store) else 0) <= 0:
            return False
        # Weights also give way to the heap's idle pages, or every product would trim them.
        kept_bytes = 0
        if held_bytes:
            try:
                store.settle(held_bytes - excess_bytes - unclaimed_bytes, self._tier, fill=False)
            except BudgetError:
                kept_bytes = store.ledger[self._tier]  # The cap on the disk holds them in memory.
        self._trim()
        self._warn(self._used(store, working=True) + nbytes - store.ledger[self._tier] + kept_bytes)
        return True

    def _regain(self, store: Store, need_bytes: int) -> None:
        planned_bytes, held_bytes = store.split.weight_limits[self._tier], store.ledger[self._tier]
        is_review = self._count % _PASSES_PER_REVIEW == 0
        if store.weight_limits[self._tier] < planned_bytes and self._spilled_bytes(store):
            room_bytes = self._limit_bytes - need_bytes - 3 * self._margin_bytes // 2
            if room_bytes >= min(held_bytes + 2 * self._margin_bytes, planned_bytes):
                store.settle(min(room_bytes, planned_bytes), self._tier)
            elif is_review:
                self._trim()
        if is_review:
            self._review(store)

    def _warn(self, needed_bytes: int) -> None:
        excess_bytes = needed_bytes - self._limit_bytes
        if excess_bytes > 0 and needed_bytes > _TOLERATED_BYTES and not self._has_warned:
            self._has_warned = True
            name, place = str(self._tier), "on disk" if self._tier is Tier.RAM else "elsewhere"
            warnings.warn(
                f"{self._budget.spelled[name]} is passed by {format_size(excess_bytes)}: this "
                f"work does not fit even with the weights {place}. Raise {name}, or use a smaller "
                "batch or context.",
                TiersWarning,
                stacklevel=2,
            )

    def _known_bytes(self, store: Store) -> int:
        pool, needs = store.pool.stats(), store.split.needs
        fixed_bytes = needs.small_bytes + needs.buffer_bytes + store.adapter_bytes
        own_bytes = store.ledger[Tier.RAM] + pool.live_bytes + pool.cached_bytes
        return own_bytes + fixed_bytes * (store.near is Tier.RAM)

    def _unclaimed_bytes(self, store: Store) -> int:
        """Staging that streaming will take, and has not yet."""
        pool = store.pool.stats()
        return max(store.split.staging_bytes - pool.live_bytes - pool.cached_bytes, 0)

    def _unpacking_bytes(self, store: Store) -> int:
        """What a product holds beside its result, and no measurement sees."""
        return 0

    def _spilled_bytes(self, store: Store) -> int:
        return sum(store.ledger[tier] for tier in Tier if tier > self._tier)

    def _peak_so_far(self) -> int:
        return hardware.quick_peak_bytes()

    def _trim(self) -> None:
        trim_heap()

    def _review(self, store: Store) -> None:
        store.follow_use()
