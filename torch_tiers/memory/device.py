"""What the tiers ask of a GPU, and the plain way to do it that any torch device has."""

from __future__ import annotations

import functools
from typing import Protocol

import torch

from torch_tiers.memory.device_cuda import CudaDevice


class Event(Protocol):
    """A point in one of a device's queues of work."""

    def query(self) -> bool:
        """Whether all work before it is complete."""

    def synchronize(self) -> None:
        """Blocks this thread until then."""


class Device(Protocol):
    """A GPU with a queue for the calling thread's computation, and another for copies."""

    device: torch.device

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Unwritten bytes, which computation that is queued already may still be using."""

    def record(self) -> Event:
        """The end of the computation that is queued so far."""

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Event) -> Event:
        """Queues a copy behind `after` and earlier copies. The caller keeps both sides alive."""

    def wait(self, event: Event, tensor: torch.Tensor) -> None:
        """Holds back this thread's later computation, which will use `tensor`, until `event`."""

    def pin(self, address: int, nbytes: int) -> bool:
        """Locks pages of RAM, so that their copies do not block. False if they stay as they are."""

    def unpin(self, address: int) -> None: ...

    def used_bytes(self) -> int:
        """What the process's tensors take."""

    def peak_bytes(self) -> int:
        """The most that they have taken, or 0 if that is not known."""

    def free_bytes(self) -> int:
        """What more they could take."""

    def is_capturing(self) -> bool:
        """Whether this thread's work is being recorded for replay, as in a CUDA graph."""

    def lacking_workspace_bytes(self) -> int | None:
        """What this thread's first product in its queue will keep, or None if that is past."""

    def take_workspace(self) -> None:
        """Allocates that now."""


class _Passed:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class PlainDevice:
    """Blocking copies in the computation's own queue, for MPS and XPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._backend = torch.get_device_module(device)
        self._is_mps = device.type == "mps"

    def allocate(self, nbytes: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def record(self) -> Event:
        return _Passed()

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Event) -> Event:
        target.copy_(source)
        return _Passed()

    def wait(self, event: Event, tensor: torch.Tensor) -> None:
        pass

    def pin(self, address: int, nbytes: int) -> bool:
        return False

    def unpin(self, address: int) -> None:
        pass

    def used_bytes(self) -> int:
        if self._is_mps:
            return torch.mps.current_allocated_memory()
        return int(self._backend.memory_allocated(self.device))

    def peak_bytes(self) -> int:
        return 0 if self._is_mps else int(self._backend.max_memory_allocated(self.device))

    def free_bytes(self) -> int:
        if self._is_mps:
            return max(torch.mps.recommended_max_memory() - self.used_bytes(), 0)
        # Not every XPU says what other processes hold.
        total_bytes = self._backend.get_device_properties(self.device).total_memory
        return int(total_bytes) - self.used_bytes()

    def is_capturing(self) -> bool:
        return False

    def lacking_workspace_bytes(self) -> int | None:
        return None

    def take_workspace(self) -> None:
        pass


@functools.cache
def open_device(device: torch.device) -> Device:
    """The one `Device` of a GPU. Opening it starts the driver."""
    has_cuda_interface = hasattr(torch.get_device_module(device), "cudart")
    return CudaDevice(device) if has_cuda_interface else PlainDevice(device)
