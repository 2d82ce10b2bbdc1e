"""What the governors of RAM and of a GPU each measure, and how they free memory."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from torch_tiers.errors import TiersError, TiersWarning
from torch_tiers.memory.heap import trim_heap
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.governor import PASSES_PER_REVIEW, Governor
from torch_tiers.tiers.runtime.gpu_copy_queue import GpuCopyQueue
from torch_tiers.tiers.runtime.meter import GpuMeter, Meter
from torch_tiers.tiers.runtime.mover import Mover
from torch_tiers.tiers.runtime.pages import PageStore


class RamGovernor(Governor):
    """Weights give way to the disk."""

    def __init__(self, mover: Mover, pages: PageStore) -> None:
        super().__init__(Tier.RAM, mover, pages)
        self._meter: Meter | None = None

    def _new_meter(self, ram_meter: Meter | None) -> Meter:
        meter = self._meter = ram_meter or Meter(self._limit_bytes, self._known_bytes())
        meter.most_code_bytes = max(meter.most_code_bytes, self._mover.split.needs.overhead_bytes)
        return meter

    def _known_bytes(self) -> int:
        pool = self._group.weight_lane.pool.stats()
        own_bytes = self._ledger[Tier.RAM] + pool.live_bytes + pool.cached_bytes
        own_bytes += self._pages.ledger[Tier.RAM]
        return own_bytes + self._fixed_bytes() * (self._group.near is Tier.RAM)

    def _unclaimed_bytes(self) -> int:
        """With inherited code, so that a model loaded again takes the process no higher."""
        pool, split = self._group.weight_lane.pool.stats(), self._mover.split
        staging_bytes = max(split.staging_bytes - pool.live_bytes - pool.cached_bytes, 0)
        inherited_bytes = self._meter.inherited_bytes if self._meter else 0
        # It stays well within what the plan has set aside, or the planned weights would leave.
        return staging_bytes + min(inherited_bytes, split.needs.overhead_bytes // 2)

    def _trim(self) -> None:
        trim_heap()

    def _review(self) -> None:
        self._mover.follow_use(PASSES_PER_REVIEW)


class GpuGovernor(Governor):
    """Weights give way to RAM, and from there to the disk."""

    def __init__(self, mover: Mover, pages: PageStore, copy_queue: GpuCopyQueue) -> None:
        super().__init__(Tier.GPU, mover, pages)
        self._copy_queue, self._device = copy_queue, copy_queue.link.device
        self._has_run_out = self._has_told = False

    def recover(self) -> bool:
        """All weights leave, since the error does not say how much is lacking. False if none can.

        They come back after the next pass, as far as the GPU then has memory for them.
        """
        with self._group.lock:
            if self._usage is None or not (held_bytes := self._ledger[Tier.GPU]):
                return False
            self._copy_queue.trim()
            self._evict(0)
            self._has_run_out = True
            self._limit_to_what_is_there()
            if not self._has_told:
                self._has_told = True
                warnings.warn(
                    "The GPU ran out of memory, so weights have left it for now. Something else "
                    "may be using it. A lower gpu budget avoids the delay.",
                    TiersWarning,
                    stacklevel=2,
                )
            return self._ledger[Tier.GPU] < held_bytes

    def enter(self, token: object, is_outermost: bool, input_size: Callable[[], int]) -> None:
        if self._device.is_capturing():
            raise TiersError(
                "An offloaded model cannot be captured in a CUDA graph, since its weights move. "
                'Use torch.compile(mode="reduce-overhead"), which leaves them out of its graphs.'
            )
        super().enter(token, is_outermost, input_size)
        self._take_workspace()

    def make_room(self, nbytes: int) -> None:
        self._take_workspace()  # Backward runs in a thread that enters no pass.
        super().make_room(nbytes)

    def _take_workspace(self) -> None:
        """Weights give way before a new thread or stream takes cuBLAS's memory, and not after."""
        if self._usage is None or (nbytes := self._device.lacking_workspace_bytes()) is None:
            return
        with self._group.lock:
            if nbytes:
                self._give_way(self._usage, self._measure(self._usage, with_peak=False), 0, nbytes)
            self._device.take_workspace()

    def _regain(self, need_bytes: int) -> None:
        has_run_out, self._has_run_out = self._has_run_out, False
        if not has_run_out:
            super()._regain(need_bytes)

    def _limit_to_what_is_there(self) -> None:
        assert self._usage is not None
        there_bytes = self._measure(self._usage) + self._device.free_bytes()
        self._limit_bytes = min(self._mover.split.budget.gpu_bytes, there_bytes)

    def _new_meter(self, ram_meter: Meter | None) -> GpuMeter:
        return GpuMeter(self._device, self._known_bytes())

    def _known_bytes(self) -> int:
        return self._ledger[Tier.GPU] + self._pages.ledger[Tier.GPU] + self._fixed_bytes()

    def _unclaimed_bytes(self) -> int:
        return max(self._mover.split.staging_bytes - self._copy_queue.ahead_bytes, 0)

    def _trim(self) -> None:
        """Freed blocks serve the next request as they are, and giving them back would block."""

    def _review(self) -> None:
        """The governor of RAM follows the use of experts on all tiers."""
        if self._limit_bytes < self._mover.split.budget.gpu_bytes:
            self._limit_to_what_is_there()
