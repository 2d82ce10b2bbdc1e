"""How much of the process's memory, in RAM or on a GPU, is one model's doing."""

from __future__ import annotations

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torch_tiers import hardware
from torch_tiers._base.units import KiB, MiB
from torch_tiers.memory.device import Device
from torch_tiers.tiers.runtime.peak_sampler import PeakSampler

# The most that one imported module is excused.
_MODULE_BYTES = 256 * KiB
_OUR_MODULES = __name__.partition(".")[0] + "."
# Between passes, sampling pages in less code than this. More is the program's, or a mapped file.
_NEW_CODE_BYTES = 4 * MiB


class TierMeter(ABC):
    """The model's own buffers are known. Other growth is the model's if it comes while it works.

    Peaks between two readings are found from the process's high-water mark, which is never reset.
    """

    def __init__(self, total_bytes: int, known_bytes: int) -> None:
        self.total_bytes, self.used_bytes = total_bytes, known_bytes
        """The process's bytes and the model's, at the last reading."""
        self.doubted_bytes = 0
        """Growth that is counted as the model's, but that another thread seems to have caused."""
        self._extra_bytes = 0
        self._outside_bytes = total_bytes - known_bytes
        self._mark_bytes = self._high_water_bytes()

    @abstractmethod
    def read(self, known_bytes: int, working: bool, claimed_bytes: int = 0) -> int:
        """The model's bytes now. `working` says whether it has worked since the last reading.

        Otherwise only `claimed_bytes` of the growth can be its own.
        """

    def take_peak(self, sampled_bytes: int = 0) -> int:
        """The most that the model had between the last call and the last reading.

        `sampled_bytes` is a total that the process is known to have reached in that time.
        """
        last_mark_bytes, self._mark_bytes = self._mark_bytes, self._high_water_bytes()
        # A mark that has fallen was reset by the program, and so is of this time too.
        reached_bytes = max(sampled_bytes, self._mark_bytes * (self._mark_bytes != last_mark_bytes))
        before_bytes, self._outside_bytes = self._outside_bytes, self.total_bytes - self.used_bytes
        return max(self.used_bytes, reached_bytes - max(before_bytes, self._outside_bytes))

    def watch_peaks(self, above_bytes: int) -> None:  # noqa: B027
        """Until `stop_watching`, looks for peaks over `above_bytes` that the mark would hide."""

    def stop_watching(self) -> None:  # noqa: B027
        """The model has stopped working."""

    def unexplained_bytes(self, explained_bytes: int) -> int:
        """What is doubted, and is beyond the `explained_bytes` of tensors that the model holds."""
        return min(self.doubted_bytes, max(self._extra_bytes - explained_bytes, 0))

    def disown(self, nbytes: int) -> None:
        """Leaves `nbytes` to the program from now on, and the rest of the doubted to the model."""
        self._extra_bytes -= nbytes
        self.used_bytes -= nbytes
        self._outside_bytes += nbytes
        self.doubted_bytes = 0

    @abstractmethod
    def _high_water_bytes(self) -> int:
        """The most that the whole process has had on this tier."""


class Meter(TierMeter):
    """Resident memory. What the program takes between passes, or an import takes, is left out.

    Whatever is freed between passes is taken to be the model's, since its outputs die there.
    """

    _earlier_code_bytes = 0
    """The most that any model of this process has paged in."""

    def __init__(self, budget_bytes: int, known_bytes: int = 0) -> None:
        total_bytes, self._file_bytes = hardware.resident_parts()
        super().__init__(total_bytes, known_bytes)
        self._other_bytes = total_bytes - self._file_bytes - known_bytes
        self._modules = len(sys.modules)
        self._code_bytes = 0
        self.most_code_bytes = budget_bytes // 6
        """Code is paged in on first use. It is the libraries', so only this much of it counts."""
        # Sampling a token happens between passes, and grows the heap by this much at most.
        self._noise_bytes = min(budget_bytes // 64, 4 * MiB)
        self._thread, self._faulted_bytes = threading.get_ident(), hardware.thread_faulted_bytes()
        self._sampler = PeakSampler()

    def read(self, known_bytes: int, working: bool, claimed_bytes: int = 0) -> int:
        self.total_bytes, file_bytes = hardware.resident_parts()
        other_bytes = self.total_bytes - file_bytes - known_bytes
        change, self._other_bytes = other_bytes - self._other_bytes, other_bytes
        paged_in, self._file_bytes = file_bytes - self._file_bytes, file_bytes
        imported = self._newly_imported()
        if not working:
            # Less than none stands for buffers that are not yet touched, but only within a pass.
            self._extra_bytes = max(self._extra_bytes, 0)
        excused_bytes = imported * _MODULE_BYTES
        change, paged_in = (n if n < 0 else max(n - excused_bytes, 0) for n in (change, paged_in))
        if not working and change >= self._noise_bytes + claimed_bytes:
            change = claimed_bytes
        self._extra_bytes = max(self._extra_bytes + change, -known_bytes if working else 0)
        self._doubt(change)
        if working or paged_in < _NEW_CODE_BYTES or self._code_bytes + paged_in < 0:
            # It falls below none in a forked child, which pages its parent's code in again.
            self._code_bytes += paged_in
        code_bytes = min(max(self._code_bytes, 0), self.most_code_bytes)
        Meter._earlier_code_bytes = max(Meter._earlier_code_bytes, code_bytes)
        self.used_bytes = known_bytes + max(self._extra_bytes, 0) + code_bytes
        return self.used_bytes

    @property
    def inherited_bytes(self) -> int:
        """Code that is not counted as this model's only since an earlier one has paged it in."""
        return max(Meter._earlier_code_bytes - max(self._code_bytes, 0), 0)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves out what a block takes, such as a download. No weight may be read yet."""
        self.read(0, working=True)
        yield
        self.read(0, working=False)
        self.take_peak()

    def take_peak(self, sampled_bytes: int = 0) -> int:
        return super().take_peak(max(sampled_bytes, self._sampler.take()))

    def watch_peaks(self, above_bytes: int) -> None:
        hidden_bytes = self._mark_bytes - (self.total_bytes - self.used_bytes)
        if hidden_bytes > above_bytes:
            self._sampler.start()

    def stop_watching(self) -> None:
        self._sampler.stop()

    def _newly_imported(self) -> int:
        """Of other packages. A load imports enough of ours to excuse all that planning takes."""
        before, self._modules = self._modules, len(sys.modules)
        names = list(sys.modules)[before:] if self._modules > before else ()
        return sum(not name.startswith(_OUR_MODULES) for name in names)

    def _doubt(self, growth_bytes: int) -> None:
        """Memory becomes resident by page faults, and this thread takes its share of torch's."""
        thread, faulted_bytes = threading.get_ident(), hardware.thread_faulted_bytes()
        if thread != self._thread or faulted_bytes is None or self._faulted_bytes is None:
            self.doubted_bytes = 0  # The other thread may be one that calls the model too.
        elif growth_bytes > 0:
            own_bytes = (faulted_bytes - self._faulted_bytes) * torch.get_num_threads()
            self.doubted_bytes += max(growth_bytes - own_bytes, 0)
        self.doubted_bytes = min(self.doubted_bytes, max(self._extra_bytes, 0))
        self._thread, self._faulted_bytes = thread, faulted_bytes

    def _high_water_bytes(self) -> int:
        return hardware.peak_resident_bytes()


class GpuMeter(TierMeter):
    """By the counts of torch's allocator, which are exact."""

    def __init__(self, device: Device, known_bytes: int) -> None:
        self._device = device
        super().__init__(device.used_bytes(), known_bytes)
        self._other_bytes = self.total_bytes - known_bytes

    def read(self, known_bytes: int, working: bool, claimed_bytes: int = 0) -> int:
        self.total_bytes = self._device.used_bytes()
        other_bytes = self.total_bytes - known_bytes
        change, self._other_bytes = other_bytes - self._other_bytes, other_bytes
        change = change if working else min(change, claimed_bytes)
        self._extra_bytes = max(self._extra_bytes + change, 0)
        self.used_bytes = known_bytes + self._extra_bytes
        return self.used_bytes

    def _high_water_bytes(self) -> int:
        return self._device.peak_bytes()
