"""Moves saved activations one tier down, and brings them back ahead of backward."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from torch_tiers.memory import events
from torch_tiers.memory.disk import Scratch
from torch_tiers.memory.pool import MemoryPool
from torch_tiers.training.saved import Activation
from torch_tiers.units import KiB, MiB

# Below this, a write costs more than the memory is worth.
_SMALLEST_BYTES = 16 * KiB
# How far backward is read ahead: one tensor at least, and then while these bounds allow.
_AHEAD_BYTES = 8 * MiB
_AHEAD_COUNT = 64


class _Parcel:
    """One storage on the lower tier, and its copy once backward is near."""

    def __init__(self, order: int, nbytes: int, read: Callable[[], torch.Tensor]) -> None:
        self.order, self.nbytes, self.read = order, nbytes, read
        self.arrival: Future[torch.Tensor] | None = None


class Offloader:
    """Sends activations from a GPU to RAM, and from RAM to a scratch file in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._scratch: Scratch | None = None
        # Aligned for direct reads. It caches nothing, since idle buffers would undo the saving.
        self._buffers = MemoryPool(cache_limit=0)
        self._parcels: weakref.WeakValueDictionary[int, _Parcel] = weakref.WeakValueDictionary()
        self._order = itertools.count()
        self.sent_bytes = 0

    def send(self, activation: Activation) -> None:
        """Moves the storage before it returns, so a slow disk cannot make memory pile up."""
        storage, nbytes = activation.storage(), activation.nbytes
        if storage is None or nbytes < _SMALLEST_BYTES or activation.fetch_bytes is not None:
            return
        data = torch.empty(0, dtype=torch.uint8, device=activation.device).set_(storage)
        read = self._to_disk(data) if data.is_cpu else _to_ram(data)
        parcel = _Parcel(next(self._order), nbytes, read)
        self._parcels[parcel.order] = parcel
        self.sent_bytes += nbytes
        activation.moved_away(partial(self._fetch, parcel))

    def _to_disk(self, data: torch.Tensor) -> Callable[[], torch.Tensor]:
        if self._scratch is None:
            self._scratch = Scratch(self._folder)
        nbytes = data.numel()
        extent = self._scratch.allocate(nbytes)
        extent.write(0, data)
        events.moved("activation", nbytes, "ram", "disk")

        def read() -> torch.Tensor:
            events.moved("activation", nbytes, "disk", "ram")
            return extent.read(0, nbytes, lambda size: self._buffers.empty(size, torch.uint8))

        return read

    def _fetch(self, parcel: _Parcel) -> torch.Tensor:
        wanted = [each for each in (parcel, *self._ahead_of(parcel)) if each.arrival is None]
        if wanted:
            # The thread ends with these reads, so there is none to stop or to lose in a fork.
            reader = ThreadPoolExecutor(1, "torch_tiers-activations")
            for each in wanted:
                each.arrival = reader.submit(each.read)
            reader.shutdown(wait=False)
        assert parcel.arrival is not None
        with events.span("wait", "activation"):
            return parcel.arrival.result()

    def _ahead_of(self, parcel: _Parcel) -> list[_Parcel]:
        """Backward wants tensors in about the reverse of the order in which they were sent."""
        ahead: list[_Parcel] = []
        nbytes = 0
        for order in range(parcel.order - 1, parcel.order - 1 - _AHEAD_COUNT, -1):
            if (earlier := self._parcels.get(order)) is not None:
                nbytes += earlier.nbytes
                if ahead and nbytes > _AHEAD_BYTES:
                    break
                ahead.append(earlier)
        return ahead


def _to_ram(data: torch.Tensor) -> Callable[[], torch.Tensor]:
    # Both copies block, so each is complete on every stream by the time that it is used.
    device, copy = data.device, data.cpu()
    events.moved("activation", copy.numel(), "gpu", "ram")

    def read() -> torch.Tensor:
        events.moved("activation", copy.numel(), "ram", "gpu")
        return copy.to(device)

    return read
