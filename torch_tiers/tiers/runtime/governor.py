"""Holds one tier's budget against measured memory: resident weights give way, and come back."""

from __future__ import annotations

import threading
import warnings
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Protocol

from torch_tiers._base.torch_private import in_backward
from torch_tiers._base.units import MiB, format_size
from torch_tiers.errors import BudgetError, TiersWarning
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.tiers.runtime.mover import Mover

# Thread stacks and a math library's first buffers are no reason to warn about a tiny budget.
_TOLERATED_BYTES = 16 * MiB
_PASSES_PER_REVIEW = 16


class Measuring(Protocol):
    total_bytes: int

    def read(self, known_bytes: int, working: bool) -> int: ...


class Governor(ABC):
    """Measures at the start and end of each pass, and before each large result is allocated.

    It changes what weights may take on its tier, and the mover does the rest. The group's lock
    guards this state.
    """

    def __init__(self, tier: Tier, mover: Mover) -> None:
        self.tier = tier
        self._mover, self._group, self._ledger = mover, mover.group, mover.group.ledger
        self._budget = budget = mover.split.budget
        self._limit_bytes = (budget.gpu_bytes, budget.ram_bytes)[self.tier]
        self._margin_bytes = min(self._limit_bytes // 32, 256 * MiB)
        self._meter: Measuring | None = None
        self._passes: dict[int, object] = {}
        """By thread, whatever began the pass that it is in."""
        self._count = 0
        self._has_trained = self._has_warned = False
        self._adapter_bytes = 0
        """Plain parameters that the module has gained since it was put under the budget."""
        self._last_result_bytes = 0
        self._need_bytes = 0
        """The most that this pass has wanted beside weights."""
        self._unseen_bytes = 0
        """How far a peak between two measurements has passed what was expected."""
        self._expected_total_bytes = self._process_peak_bytes = 0
        self.peak_bytes = 0
        """The most that the model has been seen to use."""

    def start(self, ram_meter: Meter | None) -> None:
        """Begins to measure from now, or in RAM from when `ram_meter` was made."""
        with self._group.lock:
            self._meter = self._new_meter(ram_meter)
            self._used(working=True)

    def expect_backward(self, adapter_bytes: int) -> None:
        """Widens the margin. Backward peaks between measurements, and hides the reads it costs.

        An optimizer allocates two moments for every adapter at once, and tells nobody.
        """
        self._adapter_bytes = max(self._adapter_bytes, adapter_bytes)
        self._margin_bytes = min(self._limit_bytes // 9, 512 * MiB) + 2 * self._adapter_bytes

    def enter(self, token: object, is_outermost: bool) -> None:
        """A pass begins. The outermost module also ends one that Ctrl-C left open."""
        thread = threading.get_ident()
        if self._meter is None or (thread in self._passes and not is_outermost):
            return
        with self._group.lock:
            self._passes.pop(thread, None)
            self._has_trained |= in_backward()
            used_bytes = self._used()
            self._passes[thread] = token
            if len(self._passes) > 1 or in_backward():
                return
            last_need_bytes, self._need_bytes, self._has_trained = self._need_bytes, 0, False
            self._expected_total_bytes = 0
            self._process_peak_bytes = self._peak_so_far()
            self._count += 1
            if not self._give_way(used_bytes, 0, 0):
                # These moves only save time, so a cap on the disk that stops one fails no pass.
                with suppress(BudgetError):
                    self._regain(max(last_need_bytes, self._need_bytes))

    def leave(self, token: object) -> None:
        thread = threading.get_ident()
        if self._meter is None or self._passes.get(thread) is not token:
            return
        with self._group.lock:
            used_bytes = self._used()
            del self._passes[thread]
            if (peak_bytes := self._peak_so_far()) > self._process_peak_bytes:
                self._process_peak_bytes = peak_bytes
                expected_bytes = max(self._expected_total_bytes, self._meter.total_bytes)
                self._unseen_bytes = max(self._unseen_bytes, peak_bytes - expected_bytes)
                own_bytes = used_bytes + peak_bytes - self._meter.total_bytes
                self.peak_bytes = max(self.peak_bytes, own_bytes)
                self._warn(own_bytes - self._ledger[self.tier])

    def make_room(self, nbytes: int) -> None:
        """A result of `nbytes` is about to be allocated, and a few like it will follow."""
        if self._meter is None:
            return
        with self._group.lock:
            self._has_trained |= in_backward()
            # Within the plan, a result that dwarfs the last is the logits, which nothing follows.
            is_planned = nbytes <= (self._mover.split.needs.activation_bytes or 0)
            like_bytes = min(nbytes, self._last_result_bytes) if is_planned else nbytes
            self._last_result_bytes = nbytes
            expected_bytes = nbytes + max(2 * like_bytes, self._unpacking_bytes())
            self._give_way(self._used(), nbytes, expected_bytes)

    def _used(self, working: bool = False) -> int:
        assert self._meter is not None
        working = working or self._has_trained or bool(self._passes)
        used_bytes = self._meter.read(self._known_bytes(), working)
        self.peak_bytes = max(self.peak_bytes, used_bytes)
        return used_bytes

    def _give_way(self, used_bytes: int, nbytes: int, expected_bytes: int) -> bool:
        assert self._meter is not None
        total_bytes = self._meter.total_bytes + expected_bytes
        self._expected_total_bytes = max(self._expected_total_bytes, total_bytes)
        held_bytes = self._ledger[self.tier]
        wanted_bytes = used_bytes + expected_bytes + (self._unseen_bytes if nbytes else 0)
        unclaimed_bytes = self._unclaimed_bytes()
        self._need_bytes = max(self._need_bytes, wanted_bytes + unclaimed_bytes - held_bytes)
        excess_bytes = wanted_bytes + self._margin_bytes - self._limit_bytes
        if excess_bytes + (unclaimed_bytes if self._spilled_bytes() else 0) <= 0:
            return False
        # Weights also give way to the heap's idle pages, or every product would trim them.
        kept_bytes = 0
        if held_bytes:
            limit_bytes = held_bytes - excess_bytes - unclaimed_bytes
            try:
                self._mover.settle(limit_bytes, self.tier, fill=False)
            except BudgetError:
                kept_bytes = self._ledger[self.tier]  # The cap on the disk holds them in memory.
        self._trim()
        self._warn(self._used(working=True) + nbytes - self._ledger[self.tier] + kept_bytes)
        return True

    def _regain(self, need_bytes: int) -> None:
        planned_bytes = self._mover.split.weight_limits[self.tier]
        held_bytes = self._ledger[self.tier]
        is_review = self._count % _PASSES_PER_REVIEW == 0
        if self._mover.weight_limits[self.tier] < planned_bytes and self._spilled_bytes():
            free_bytes = self._limit_bytes - need_bytes - 3 * self._margin_bytes // 2
            if free_bytes >= min(held_bytes + 2 * self._margin_bytes, planned_bytes):
                self._mover.settle(min(free_bytes, planned_bytes), self.tier)
            elif is_review:
                self._trim()
        if is_review:
            self._review()

    def _warn(self, needed_bytes: int) -> None:
        excess_bytes = needed_bytes - self._limit_bytes
        if excess_bytes > 0 and needed_bytes > _TOLERATED_BYTES and not self._has_warned:
            self._has_warned = True
            name, place = str(self.tier), "on disk" if self.tier is Tier.RAM else "elsewhere"
            warnings.warn(
                f"{self._budget.spelled[name]} is passed by {format_size(excess_bytes)}: this "
                f"work does not fit even with the weights {place}. Raise {name}, or use a smaller "
                "batch or context.",
                TiersWarning,
                stacklevel=2,
            )

    def _fixed_bytes(self) -> int:
        """What the near tier holds that never moves."""
        needs = self._mover.split.needs
        return needs.small_bytes + needs.buffer_bytes + self._adapter_bytes

    def _spilled_bytes(self) -> int:
        return sum(self._ledger[tier] for tier in Tier if tier > self.tier)

    @abstractmethod
    def _new_meter(self, ram_meter: Meter | None) -> Measuring: ...

    @abstractmethod
    def _known_bytes(self) -> int:
        """What the model holds on this tier by its own count, without measuring."""

    @abstractmethod
    def _unclaimed_bytes(self) -> int:
        """Staging that streaming will take, and has not yet."""

    @abstractmethod
    def _unpacking_bytes(self) -> int:
        """What a product holds beside its result, and no measurement sees."""

    @abstractmethod
    def _peak_so_far(self) -> int:
        """The most that the whole process has had on this tier."""

    @abstractmethod
    def _trim(self) -> None:
        """Gives freed memory back."""

    @abstractmethod
    def _review(self) -> None:
        """Runs every few passes."""
