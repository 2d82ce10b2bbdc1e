"""The governor of a GPU's memory. Weights give way to RAM, and from there to the disk."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch_tiers.memory.device import Device
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.governor import Governor
from torch_tiers.tiers.runtime.meter import Meter

if TYPE_CHECKING:
    from torch_tiers.tiers.runtime.store import Store


class GpuMeter:
    """As `Meter`, by the counts of torch's allocator, which are exact."""

    def __init__(self, device: Device, known_bytes: int) -> None:
        self._device = device
        self.total_bytes = device.used_bytes()
        self._other_bytes = self.total_bytes - known_bytes
        self._extra_bytes = 0

    def read(self, known_bytes: int, working: bool) -> int:
        self.total_bytes = self._device.used_bytes()
        other_bytes = self.total_bytes - known_bytes
        change, self._other_bytes = other_bytes - self._other_bytes, other_bytes
        if working or change < 0:
            self._extra_bytes = max(self._extra_bytes + change, 0)
        return known_bytes + self._extra_bytes


class GpuGovernor(Governor):
    """Governs the GPU, and passes each occasion on to the governor of RAM."""

    _tier = Tier.GPU

    def __init__(self, budget: Budget, device: Device) -> None:
        super().__init__(budget)
        self._device = device
        self._of_ram = Governor(budget)

    def peaks(self) -> dict[Tier, int]:
        return super().peaks() | self._of_ram.peaks()

    def start(self, store: Store, meter: Meter | None = None) -> None:
        self._of_ram.start(store, meter)
        with store.lock:
            self._meter = GpuMeter(self._device, self._known_bytes(store))
            self._used(store)

    def enter(self, store: Store, token: object, is_outermost: bool) -> None:
        super().enter(store, token, is_outermost)
        self._of_ram.enter(store, token, is_outermost)

    def leave(self, store: Store, token: object) -> None:
        super().leave(store, token)
        self._of_ram.leave(store, token)

    def make_room(self, store: Store, nbytes: int) -> None:
        super().make_room(store, nbytes)
        self._of_ram.make_room(store, 0)

    def _known_bytes(self, store: Store) -> int:
        needs = store.split.needs
        return store.ledger[Tier.GPU] + needs.small_bytes + needs.buffer_bytes + store.adapter_bytes

    def _unclaimed_bytes(self, store: Store) -> int:
        assert store.conveyor is not None
        return max(store.split.staging_bytes - store.conveyor.ahead_bytes, 0)

    def _unpacking_bytes(self, store: Store) -> int:
        return store.split.needs.gpu_workspace_bytes

    def _peak_so_far(self) -> int:
        return self._device.peak_bytes()

    def _trim(self) -> None:
        """Freed blocks serve the next request as they are, and giving them back would block."""

    def _review(self, store: Store) -> None:
        """The governor of RAM follows the use of experts for both."""
