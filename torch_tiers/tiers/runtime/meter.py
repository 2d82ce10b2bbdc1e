"""How much of the process's memory, in RAM or on a GPU, is one model's doing."""

from __future__ import annotations

import sys

from torch_tiers import hardware
from torch_tiers._base.units import KiB, MiB
from torch_tiers.memory.device import Device

# The most that one imported module is excused.
_MODULE_BYTES = 256 * KiB


class Meter:
    """The model's own buffers are known. Other growth is the model's if it comes while it works.

    Memory that the program takes between passes, or that an import takes, is left out. Whatever
    is freed between passes is taken to be the model's, since that is where its outputs die.
    """

    def __init__(self, budget_bytes: int, known_bytes: int = 0) -> None:
        self.total_bytes, self._first_file_bytes = hardware.resident_parts()
        self._other_bytes = self.total_bytes - self._first_file_bytes - known_bytes
        self._extra_bytes = 0
        self._modules = len(sys.modules)
        # Code is paged in on first use. It belongs to the libraries, but shows in any measurement.
        self._most_file_bytes = budget_bytes // 6
        # Sampling a token happens between passes, and grows the heap by this much at most.
        self._noise_bytes = min(budget_bytes // 64, 4 * MiB)

    def read(self, known_bytes: int, working: bool) -> int:
        """The model's bytes now. `working` says whether it has worked since the last reading."""
        self.total_bytes, file_bytes = hardware.resident_parts()
        other_bytes = self.total_bytes - file_bytes - known_bytes
        change, self._other_bytes = other_bytes - self._other_bytes, other_bytes
        imported, self._modules = max(len(sys.modules) - self._modules, 0), len(sys.modules)
        if not working:
            # Less than none stands for buffers that are not yet touched, but only within a pass.
            self._extra_bytes = max(self._extra_bytes, 0)
        if change < 0:
            self._extra_bytes = max(self._extra_bytes + change, -known_bytes if working else 0)
        elif working or change < self._noise_bytes:
            self._extra_bytes += max(change - imported * _MODULE_BYTES, 0)
        paged_in = min(max(file_bytes - self._first_file_bytes, 0), self._most_file_bytes)
        return known_bytes + max(self._extra_bytes, 0) + paged_in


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
