"""Moves saved activations one tier down, and brings them back ahead of backward."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import torch

from torch_tiers._base.torch_private import without_modes
from torch_tiers._base.units import KiB, MiB
from torch_tiers.memory import events
from torch_tiers.memory.device import open_device
from torch_tiers.memory.device_link import Arrival, DeviceLink, PinnedPool
from torch_tiers.memory.pool import MemoryPool, size_class
from torch_tiers.storage import Scratch
from torch_tiers.tiers.runtime.read_queue import Read, ReadQueue
from torch_tiers.training.recompute.saved_tensors import Activation

# Below this, a write costs more than the memory is worth.
_SMALLEST_BYTES = 16 * KiB
# How far backward is read ahead: one tensor at least, and then while these bounds allow.
_AHEAD_BYTES = 8 * MiB
_AHEAD_COUNT = 64
# Copies to RAM that may be in flight. Each holds its activation on the GPU.
_MOST_COPIES = 2


class _OffloadedStorage:
    """One storage on the lower tier, and its copy once backward is near."""

    def __init__(
        self, order: int, nbytes: int, read: Callable[[], Future[torch.Tensor] | Arrival]
    ) -> None:
        self.order, self.nbytes = order, nbytes
        self.read = read
        """Starts to bring the bytes back."""
        self.arrival: Future[torch.Tensor] | Arrival | None = None


class _GpuCopies:
    """Takes activations from one GPU to pinned RAM and back, beside the computation."""

    def __init__(self, device: torch.device) -> None:
        self._link = DeviceLink(open_device(device))
        self._buffers = PinnedPool(self._link.device, cache_limit=0)

    def to_ram(self, data: torch.Tensor) -> Callable[[], Arrival]:
        nbytes, buffers = data.numel(), self._buffers
        self._link.limit(_MOST_COPIES - 1)
        # The pool keeps as much as one step has needed at once.
        buffers.cache_limit = max(buffers.cache_limit or 0, buffers.live_bytes + size_class(nbytes))
        copy = buffers.empty(nbytes, torch.uint8)
        # A clone is quick, and cannot be edited in place while it crosses.
        self._link.send_down(copy, data.clone())
        events.moved("activation", nbytes, "gpu", "ram")

        def read() -> Arrival:
            events.moved("activation", nbytes, "ram", "gpu")
            arrival = Arrival(self._link, nbytes)
            arrival.start(copy)
            return arrival

        return read


class Offloader:
    """Sends activations from a GPU to RAM, and from RAM to scratch space."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        # Aligned for direct reads. It caches nothing, since idle buffers would undo the saving.
        self._buffer = partial(MemoryPool(cache_limit=0).empty, dtype=torch.uint8)
        self._queue = ReadQueue()
        self._parcels: weakref.WeakValueDictionary[int, _OffloadedStorage] = (
            weakref.WeakValueDictionary()
        )
        self._buses: dict[torch.device, _GpuCopies] = {}
        self._order = itertools.count()
        self.sent_bytes = 0

    def send(self, activation: Activation) -> None:
        """Moves the storage before it returns, so a slow disk cannot make memory pile up."""
        storage, nbytes = activation.storage(), activation.nbytes
        if storage is None or nbytes < _SMALLEST_BYTES or activation.fetch_bytes is not None:
            return
        with without_modes():  # A dry run would give an empty tensor of bytes another device.
            data = torch.empty(0, dtype=torch.uint8, device=activation.device).set_(storage)
        parcel = _OffloadedStorage(next(self._order), nbytes, self._store(data))
        self._parcels[parcel.order] = parcel
        self.sent_bytes += nbytes
        activation.moved_away(partial(self._fetch, parcel))

    def _store(self, data: torch.Tensor) -> Callable[[], Future[torch.Tensor] | Arrival]:
        """Puts the bytes on the lower tier. The result starts to bring them back."""
        return self._to_disk(data) if data.is_cpu else self._bus(data.device).to_ram(data)

    def _bus(self, device: torch.device) -> _GpuCopies:
        if device not in self._buses:
            self._buses[device] = _GpuCopies(device)
        return self._buses[device]

    def _to_disk(self, data: torch.Tensor) -> Callable[[], Future[torch.Tensor]]:
        nbytes = data.numel()
        extent = self._scratch.allocate(nbytes)
        extent.write(0, data)
        events.moved("activation", nbytes, "ram", "disk")

        def read() -> Future[torch.Tensor]:
            events.moved("activation", nbytes, "disk", "ram")
            return self._queue.submit(Read("activation", extent, 0, nbytes, self._buffer))

        return read

    def _fetch(self, parcel: _OffloadedStorage) -> torch.Tensor:
        for each in (parcel, *self._ahead_of(parcel)):
            each.arrival = each.arrival or each.read()
        assert parcel.arrival is not None
        with events.span("wait", "activation"):
            return parcel.arrival.result()

    def _ahead_of(self, parcel: _OffloadedStorage) -> list[_OffloadedStorage]:
        """Backward wants tensors in about the reverse of the order in which they were sent."""
        ahead: list[_OffloadedStorage] = []
        nbytes = 0
        for order in range(parcel.order - 1, parcel.order - 1 - _AHEAD_COUNT, -1):
            if (earlier := self._parcels.get(order)) is not None:
                nbytes += earlier.nbytes
                if ahead and nbytes > _AHEAD_BYTES:
                    break
                ahead.append(earlier)
        return ahead
