"""What the governors of RAM and of a GPU each measure, and how they free memory."""

from __future__ import annotations

from torch_tiers.memory.heap import trim_heap
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.governor import Governor
from torch_tiers.tiers.runtime.gpu_copy_queue import GpuCopyQueue
from torch_tiers.tiers.runtime.meter import GpuMeter, Meter
from torch_tiers.tiers.runtime.mover import Mover


class RamGovernor(Governor):
    """Weights give way to the disk."""

    def __init__(self, mover: Mover) -> None:
        super().__init__(Tier.RAM, mover)

    def _new_meter(self, ram_meter: Meter | None) -> Meter:
        meter = ram_meter or Meter(self._limit_bytes, self._known_bytes())
        meter.most_code_bytes = max(meter.most_code_bytes, self._mover.split.needs.overhead_bytes)
        return meter

    def _known_bytes(self) -> int:
        pool = self._group.pool.stats()
        own_bytes = self._ledger[Tier.RAM] + pool.live_bytes + pool.cached_bytes
        return own_bytes + self._fixed_bytes() * (self._group.near is Tier.RAM)

    def _unclaimed_bytes(self) -> int:
        pool = self._group.pool.stats()
        return max(self._mover.split.staging_bytes - pool.live_bytes - pool.cached_bytes, 0)

    def _unpacking_bytes(self) -> int:
        return 0

    def _trim(self) -> None:
        trim_heap()

    def _review(self) -> None:
        self._mover.follow_use()


class GpuGovernor(Governor):
    """Weights give way to RAM, and from there to the disk."""

    def __init__(self, mover: Mover, copy_queue: GpuCopyQueue) -> None:
        super().__init__(Tier.GPU, mover)
        self._copy_queue, self._device = copy_queue, copy_queue.link.device

    def _new_meter(self, ram_meter: Meter | None) -> GpuMeter:
        return GpuMeter(self._device, self._known_bytes())

    def _known_bytes(self) -> int:
        return self._ledger[Tier.GPU] + self._fixed_bytes()

    def _unclaimed_bytes(self) -> int:
        return max(self._mover.split.staging_bytes - self._copy_queue.ahead_bytes, 0)

    def _unpacking_bytes(self) -> int:
        return self._mover.split.needs.gpu_workspace_bytes

    def _trim(self) -> None:
        """Freed blocks serve the next request as they are, and giving them back would block."""

    def _review(self) -> None:
        """Every store has a governor of RAM, which follows the use of experts on all tiers."""
