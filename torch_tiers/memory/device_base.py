"""What the tiers ask of a GPU, and the plain way to do it that any torch device has."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch


class Event:
    """A point in one of a device's queues of work. Where copies block, each has been passed."""

    def query(self) -> bool:
        """Whether all work before it is complete."""
        return True

    def synchronize(self) -> None:
        """Blocks this thread until then."""


class Device:
    """A GPU. As it is, it serves MPS and XPU, with blocking copies in the computation's queue.

    A subclass may give copies a queue of their own.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._backend = torch.get_device_module(device)
        self._is_mps = device.type == "mps"

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Unwritten bytes, which computation that is queued already may still be using."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.allocate(nbytes)
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def record(self) -> Event:
        """The end of the computation that is queued so far."""
        return Event()

    def copy(self, target: torch.Tensor, source: torch.Tensor, after: Event) -> Event:
        """Queues a copy behind `after` and earlier copies. The caller keeps both sides alive."""
        target.copy_(source)
        return Event()

    def wait(self, event: Event, tensor: torch.Tensor) -> None:
        """Holds back this thread's later computation, which will use `tensor`, until `event`."""

    def pin(self, address: int, nbytes: int) -> bool:
        """Locks pages of RAM, so that their copies do not block. False if they stay as they are."""
        return False

    def unpin(self, address: int) -> None:
        """Undoes a `pin` that has succeeded."""

    def used_bytes(self) -> int:
        """What the process's tensors take."""
        if self._is_mps:
            return torch.mps.current_allocated_memory()
        return int(self._backend.memory_allocated(self.device))

    def peak_bytes(self) -> int:
        """The most that they have taken, or 0 if that is not known."""
        return 0 if self._is_mps else int(self._backend.max_memory_allocated(self.device))

    def free_bytes(self) -> int:
        """What more they could take."""
        if self._is_mps:
            return max(torch.mps.recommended_max_memory() - self.used_bytes(), 0)
        # Not every XPU says what other processes hold.
        total_bytes = self._backend.get_device_properties(self.device).total_memory
        return int(total_bytes) - self.used_bytes()

    def is_capturing(self) -> bool:
        """Whether this thread's work is being recorded for replay, as in a CUDA graph."""
        return False

    def capture(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None] | None:
        """What queues them all at once, if the device can. They may neither allocate nor wait."""
        return None

    def lacking_workspace_bytes(self) -> int | None:
        """What this thread's first product in its queue will keep, or None if that is past."""
        return None

    def take_workspace(self) -> None:
        """Allocates that now."""
