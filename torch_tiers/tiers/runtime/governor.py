"""Holds one tier's budget against measured memory: resident weights give way, and come back."""

from __future__ import annotations

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

import torch

from torch_tiers._base.torch_private import after_backward, in_backward
from torch_tiers._base.units import KiB, MiB
from torch_tiers.errors import BudgetError, StorageError
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.excess import Cause, ExcessWarner, Peak
from torch_tiers.tiers.runtime.meter import Meter, TierMeter
from torch_tiers.tiers.runtime.mover import Mover
from torch_tiers.tiers.runtime.pages import PageStore
from torch_tiers.tiers.runtime.spare import Spare
from torch_tiers.tiers.runtime.usage import Surprises, Usage

PASSES_PER_REVIEW = 16
# A pass whose results are all smaller is a token's, which sampling for peaks would slow.
_SAMPLED_RESULT_BYTES = 64 * KiB
# A trainable weight may come to have a gradient and two moments.
_TRAINING_COPIES = 3

Kept = Callable[[], int | None]
"""The bytes of the tensors that outlive a pass, or None if it has left a graph."""


class Governor(ABC):
    """Measures at the start and end of each pass, and before each large result is allocated.

    It changes what weights may take on its tier, and the mover does the rest. The group's lock
    guards this state.
    """

    def __init__(self, tier: Tier, mover: Mover, pages: PageStore) -> None:
        self.tier, self._pages = tier, pages
        self._mover, self._group, self._ledger = mover, mover.group, mover.group.ledger
        budget = mover.split.budget
        self._limit_bytes = (budget.gpu_bytes, budget.ram_bytes)[self.tier]
        self._margin_bytes = min(self._limit_bytes // 32, 256 * MiB)
        self._warner, self._surprises = ExcessWarner(tier, budget), Surprises()
        self._spare = mover.group.spare if mover.group.near is Tier.RAM else Spare()
        self._usage: Usage | None = None
        self._passes: dict[int, object] = {}
        """By thread, whatever began the pass that it is in."""
        self._jobs: set[int] = set()
        """The threads whose passes are one job, which gets one warning at its end."""
        self.trains = False
        """Whether a pass that leaves a graph is expected to have its backward."""
        self._is_stepping = self._sees_backward_end = False
        """From such a pass to the end of backward, all growth is the model's."""
        self._loose_bytes = self._optimizer_bytes = 0
        """What is the model's outside passes: a result that was announced, an optimizer's state."""
        self._adapter_bytes = self._trainable_bytes = 0
        self._stuck_bytes = 0
        """Weights that `_obstacle` has kept from giving way."""
        self._obstacle, self._pid = Cause.DISK_CAP, os.getpid()
        self._count = self._last_result_bytes = self._unseen_bytes = 0
        self._input_size = 1
        self._activation_bytes = self.output_bytes = 0
        """What this pass has announced: its activations, and outputs that are the caller's."""
        self._need_bytes = self._foreseen_bytes = 0
        """The most that this pass has wanted beside weights, and the part that results foretold."""

    def start(self, ram_meter: Meter | None) -> None:
        """Begins to measure from now, or in RAM from when `ram_meter` was made."""
        own = weakref.proxy(self)  # A cycle would keep the store's memory from dying with it.
        with self._group.lock:
            self._usage = Usage(self._new_meter(ram_meter), lambda: own._held())
            self._warner.add(self._usage.close(), Cause.LOADING)
            self._warner.tell()

    def peak_bytes(self) -> int:
        """The most that the model has used, up to now."""
        if (usage := self._usage) is None:
            return 0
        with self._group.lock:
            if self._is_stepping or self._loose_bytes or self._optimizer_bytes:
                self._measure(usage)
            return usage.peak_bytes

    def expect_gradients(self, trainable_bytes: int) -> None:
        self._trainable_bytes = max(self._trainable_bytes, trainable_bytes)

    def expect_backward(self, adapter_bytes: int) -> None:
        """Widens the margin. Backward peaks between measurements, and hides the reads it costs.

        An optimizer allocates two moments for every adapter at once, and tells nobody.
        """
        self._adapter_bytes = max(self._adapter_bytes, adapter_bytes)
        self._margin_bytes = min(self._limit_bytes // 9, 512 * MiB) + 2 * self._adapter_bytes

    def expect_pass(self, limit_bytes: int, activation_bytes: int) -> None:
        """Weights may take `limit_bytes` beside the coming activations, and leave ahead of them."""
        mover, self._activation_bytes = self._mover, activation_bytes
        mover.planned_limits = mover.planned_limits.replacing(self.tier, limit_bytes)
        if self._ledger[self.tier] + self._spare.nbytes > limit_bytes:
            self._spare.take_back()
        if self._ledger[self.tier] > limit_bytes:
            self._evict(limit_bytes)
        elif mover.weight_limits[self.tier] > limit_bytes:
            mover.weight_limits = mover.weight_limits.replacing(self.tier, limit_bytes)

    def mark_job(self, is_running: bool) -> None:
        """This thread begins or ends a job. What it takes between passes is the model's too."""
        if (usage := self._usage) is None:
            return
        with self._group.lock:
            self._measure(usage)
            (self._jobs.add if is_running else self._jobs.discard)(threading.get_ident())
            self._conclude(usage)

    def enter(self, token: object, is_outermost: bool, input_size: Callable[[], int]) -> None:
        """A pass begins. The outermost module also ends one that Ctrl-C left open."""
        thread, usage = threading.get_ident(), self._usage
        if usage is None or (thread in self._passes and not is_outermost):
            return
        with self._group.lock:
            self._passes.pop(thread, None)
            self._notice_backward()
            used_bytes = self._measure(usage, with_peak=thread not in self._jobs)
            if self._passes or in_backward():
                self._passes[thread] = token
                return
            if self._is_stepping or thread not in self._jobs:
                self._conclude(usage)
            self._passes[thread] = token
            last_need_bytes, self._need_bytes, self._foreseen_bytes = self._need_bytes, 0, 0
            self._is_stepping = self._sees_backward_end = False
            self._optimizer_bytes, self._input_size = 0, max(input_size(), 1)
            self._unseen_bytes = self._surprises.expected_bytes(self._input_size)
            self._count += 1
            used_bytes -= self._lend_spare()
            if not self._give_way(usage, used_bytes, 0, 0):
                # These moves only save time, so a cap on the disk that stops one fails no pass.
                with suppress(BudgetError):
                    self._regain(max(last_need_bytes, self._need_bytes))

    def began_pass(self, token: object) -> bool:
        """Whether `token` began the pass that this thread is in."""
        return self._passes.get(threading.get_ident()) is token

    def leave(self, token: object, kept: Kept) -> None:
        if (usage := self._usage) is None or not self.began_pass(token):
            return
        with self._group.lock:
            self._measure(usage)
            del self._passes[threading.get_ident()]
            if in_backward():
                return
            has_graph = torch.is_grad_enabled() and kept() is None
            if has_graph and self.trains:
                self._is_stepping = True
                return
            if not self._passes:
                self._need_bytes -= usage.audit(kept, self._trim)
            self._conclude(usage, Cause.GRAPH if has_graph else Cause.PASS)
            usage.hand_over(self.output_bytes)
            self._activation_bytes = self.output_bytes = 0

    def make_room(self, nbytes: int) -> None:
        """A result of `nbytes` is about to be allocated, and a few like it will follow."""
        if (usage := self._usage) is None:
            return
        with self._group.lock:
            self._notice_backward()
            is_working = self._is_working()
            used_bytes = self._measure(usage, with_peak=not is_working)
            if is_working and nbytes >= _SAMPLED_RESULT_BYTES:
                usage.watch()
            needs = self._mover.split.needs
            # Within the plan, a result that dwarfs the last is the logits, which nothing follows.
            planned_bytes = needs.activation_bytes or 0
            is_planned = nbytes <= max(planned_bytes, self._activation_bytes, self.output_bytes)
            like_bytes = min(nbytes, self._last_result_bytes) if is_planned else nbytes
            self._last_result_bytes = nbytes
            # A product on a GPU holds this beside its result, and no measurement sees it.
            unpacking_bytes = needs.gpu_workspace_bytes if self.tier is Tier.GPU else 0
            expected_bytes = nbytes + max(2 * like_bytes, unpacking_bytes)
            self._give_way(usage, used_bytes, nbytes, expected_bytes)
            if not is_working:
                self._loose_bytes = nbytes
                self._conclude(usage)

    def _notice_backward(self) -> None:
        if in_backward() and not self._sees_backward_end:
            self.trains = self._is_stepping = self._sees_backward_end = True
            after_backward(self._end_backward)

    def _end_backward(self) -> None:
        usage = self._usage
        assert usage is not None
        with self._group.lock:
            self._measure(usage)
            self._is_stepping = self._sees_backward_end = False
            self._optimizer_bytes = _TRAINING_COPIES * self._trainable_bytes
            if not self._passes:
                self._need_bytes -= usage.audit(lambda: self._optimizer_bytes, self._trim)
            self._conclude(usage)

    def _is_working(self) -> bool:
        return self._is_stepping or bool(self._passes or self._jobs)

    def _measure(self, usage: Usage, *, with_peak: bool = True) -> int:
        claimed_bytes, self._loose_bytes = self._loose_bytes + self._optimizer_bytes, 0
        return (usage.look if with_peak else usage.read)(self._is_working(), claimed_bytes)

    def _conclude(self, usage: Usage, cause: Cause = Cause.PASS) -> None:
        """Learns from the work since the last call, and warns of it unless its job goes on."""
        peak = usage.close()
        if self._foreseen_bytes:
            self._surprises.learn(self._input_size, peak.need_bytes - self._foreseen_bytes)
        if self._need_bytes:
            self._spare.learn(self._input_size, max(peak.need_bytes, self._need_bytes))
        if self._is_stepping or self._optimizer_bytes:
            cause = Cause.TRAINING
        peak = Peak(peak.used_bytes - self.output_bytes, peak.need_bytes - self.output_bytes)
        self._warner.add(peak, self._obstacle if self._stuck_bytes else cause)
        if threading.get_ident() not in self._jobs:
            self._warner.tell()

    def _lend_spare(self) -> int:
        """Returns what it takes back. Streamed weights, a cache and a graph all come first."""
        spare, lent_bytes = self._spare, self._spare.nbytes
        if self._spilled_bytes() or self._pages.ledger[self.tier] or torch.is_grad_enabled():
            return spare.take_back()
        spare.begin_pass(self._input_size, self._limit_bytes - self._ledger[self.tier])
        return lent_bytes - spare.nbytes

    def _give_way(self, usage: Usage, used_bytes: int, nbytes: int, expected_bytes: int) -> bool:
        held_bytes = self._ledger[self.tier]
        free_bytes = self._limit_bytes - self._margin_bytes - used_bytes
        if self._spare.nbytes and expected_bytes + self._unseen_bytes > free_bytes:
            usage.look(working=True)
            used_bytes -= self._spare.take_back()
        used_bytes -= self._spare.nbytes
        foreseen_bytes = used_bytes + expected_bytes - held_bytes + self._stuck_bytes
        self._foreseen_bytes = max(self._foreseen_bytes, foreseen_bytes)
        wanted_bytes = used_bytes + expected_bytes + self._unseen_bytes
        unclaimed_bytes = self._unclaimed_bytes()
        self._need_bytes = max(self._need_bytes, wanted_bytes + unclaimed_bytes - held_bytes)
        excess_bytes = wanted_bytes + self._margin_bytes - self._limit_bytes
        if excess_bytes + (unclaimed_bytes if self._spilled_bytes() else 0) <= 0:
            return False
        self._spare.take_back()
        # Weights also give way to the heap's idle pages, or every product would trim them.
        if held_bytes:
            usage.look(working=True)
            self._evict(held_bytes - excess_bytes - unclaimed_bytes)
            usage.look_back(held_bytes - self._stuck_bytes)
        self._trim()
        excess_bytes = usage.read(working=True) + nbytes + self._margin_bytes - self._limit_bytes
        if excess_bytes > self.output_bytes:
            self._pages.give_way(self.tier, excess_bytes - self.output_bytes)
        usage.read(working=True, coming_bytes=nbytes)
        return True

    def _evict(self, limit_bytes: int) -> None:
        self._stuck_bytes = 0
        try:
            self._mover.settle(limit_bytes, self.tier, fill=False)
        except BudgetError:
            self._stuck_bytes, self._obstacle = self._ledger[self.tier], Cause.DISK_CAP
        except StorageError:
            if os.getpid() == self._pid:
                raise
            self._stuck_bytes, self._obstacle = self._ledger[self.tier], Cause.FORK

    def _regain(self, need_bytes: int) -> None:
        planned_bytes = self._mover.planned_limits[self.tier]
        held_bytes = self._ledger[self.tier]
        is_review = self._count % PASSES_PER_REVIEW == 0
        self._stuck_bytes = 0
        free_bytes = self._limit_bytes - need_bytes - 3 * self._margin_bytes // 2
        if free_bytes > held_bytes and self._pages.regain(self.tier, free_bytes - held_bytes):
            return
        if self._mover.weight_limits[self.tier] < planned_bytes and self._spilled_bytes():
            if free_bytes >= min(held_bytes + 2 * self._margin_bytes, planned_bytes):
                self._mover.settle(min(free_bytes, planned_bytes), self.tier)
            elif is_review:
                self._trim()
        if is_review:
            self._review()

    def _held(self) -> tuple[int, int]:
        movable_bytes = self._ledger[self.tier] - self._stuck_bytes
        return self._known_bytes() + self._spare.nbytes, movable_bytes + self._spare.nbytes

    def _fixed_bytes(self) -> int:
        """What the near tier holds that never moves."""
        needs = self._mover.split.needs
        return needs.small_bytes + needs.buffer_bytes + self._adapter_bytes

    def _spilled_bytes(self) -> int:
        return sum(self._ledger[tier] for tier in Tier if tier > self.tier)

    @abstractmethod
    def _new_meter(self, ram_meter: Meter | None) -> TierMeter: ...

    @abstractmethod
    def _known_bytes(self) -> int:
        """What the model holds on this tier by its own count, without measuring."""

    @abstractmethod
    def _unclaimed_bytes(self) -> int:
        """What a streamed model keeps free: staging that it will take, and has not yet."""

    @abstractmethod
    def _trim(self) -> None:
        """Gives freed memory back."""

    @abstractmethod
    def _review(self) -> None:
        """Runs every few passes."""
