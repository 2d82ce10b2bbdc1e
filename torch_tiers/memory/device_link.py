"""Copies between RAM and a GPU that run beside the computation, and the memory that they hold."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from typing import cast

import torch

from torch_tiers._base.mappings import mapping
from torch_tiers._base.system import Pages, system
from torch_tiers.memory.device_base import Device, Event
from torch_tiers.memory.pool import MemoryPool
from torch_tiers.storage.buffers import address_of


class _Pinned(Pages):
    """A mapping that is unpinned before it is unmapped, which is when a finalizer is too late."""

    owner: tuple[Device, int, int] | None = None
    _is_exiting = staticmethod(sys.is_finalizing)

    def __del__(self) -> None:
        if self.owner is not None and not self._is_exiting():
            device, address, pid = self.owner
            if pid == os.getpid():  # A forked child must not call the driver.
                device.unpin(address)


def _pinned_mapping(device: Device, nbytes: int) -> Pages:
    buffer = cast(_Pinned, mapping(nbytes, _Pinned))
    if device.pin(address := address_of(memoryview(buffer)), nbytes):
        buffer.owner = device, address, os.getpid()
        # Pinned pages cannot be shared, so each `DataLoader` worker would get a copy of them all.
        system.hide_from_forks(buffer)
    return buffer


def pinned(device: Device, nbytes: int) -> torch.Tensor:
    """Exactly `nbytes` zeros in RAM from which the device copies at the bus's full rate."""
    with torch.inference_mode(False):
        return torch.frombuffer(_pinned_mapping(device, nbytes), dtype=torch.uint8)


class PinnedPool(MemoryPool):
    """A pool of pinned buffers. Pinning one takes longer than copying it, so reuse matters."""

    def __init__(self, device: Device, cache_limit: int | None) -> None:
        super().__init__(cache_limit=cache_limit)
        self._device = device

    def _new_buffer(self, nbytes: int) -> Pages:
        return _pinned_mapping(self._device, nbytes)


class PinnedSlices(PinnedPool):
    """Buffers of exact sizes. One that is freed serves the next, as unpinning stalls a GPU."""

    def __init__(self, device: Device, spare_bytes: int) -> None:
        super().__init__(device, None)
        self._spare_bytes = spare_bytes

    def _reserved_bytes(self, nbytes: int) -> int:
        return nbytes

    def _new_buffer(self, nbytes: int) -> Pages:
        self.trim(self._spare_bytes)
        return super()._new_buffer(nbytes)


@dataclass(slots=True)
class _Lease:
    """What a copy in flight keeps alive."""

    done: Event
    near: torch.Tensor | None
    far: torch.Tensor | None
    """The side on the device, until the computation's own queue has taken over its safety."""
    is_counted: bool


class Arrival:
    """Memory on the device for bytes that are to come.

    Made early, it lets the copy overlap all the computation that is queued after it.
    """

    __slots__ = ("_is_free", "_lease", "_link", "_target", "nbytes")

    def __init__(
        self, link: DeviceLink, nbytes: int, into: tuple[torch.Tensor, Event] | None = None
    ) -> None:
        """`into` is memory that is there already, and the end of its last use."""
        self.nbytes = nbytes
        self._link = link
        self._target, self._is_free = into or (link.device.allocate(nbytes), link.device.record())
        self._lease: _Lease | None = None

    @property
    def has_started(self) -> bool:
        return self._lease is not None

    def start(self, source: torch.Tensor, *, counted: bool = False) -> None:
        """A `counted` source is a buffer that `DeviceLink.limit` may have to wait for."""
        done = self._link.device.copy(self._target, source, self._is_free)
        self._lease = self._link.keep(_Lease(done, source, self._target, counted))

    def result(self) -> torch.Tensor:
        """The bytes, as an ordinary tensor for this thread's computation. It does not block."""
        assert self._lease is not None
        self._link.device.wait(self._lease.done, self._target)
        self._lease.far = None
        return self._target


class DeviceLink:
    """Holds both sides of each copy until it is complete, whatever becomes of whoever began it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._leases: deque[_Lease] = deque()
        self._lock = threading.Lock()  # Guards `_leases`.
        weakref.finalize(self, _finish, self._leases, os.getpid())

    def send_down(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Starts a counted copy to RAM. Later copies see its result, and the CPU after `drain`."""
        done = self.device.copy(target, source, self.device.record())
        self.keep(_Lease(done, target, source, is_counted=True))

    def keep(self, lease: _Lease) -> _Lease:
        with self._lock:
            self._leases.append(lease)
            while self._leases and self._leases[0].done.query():
                ended = self._leases.popleft()
                ended.near = ended.far = None
        return lease

    def limit(self, count: int) -> None:
        """Blocks until at most `count` counted copies are in flight."""
        with self._lock:
            excess = sum(lease.is_counted for lease in self._leases) - count
            while excess > 0:
                excess -= _end_first(self._leases).is_counted

    def drain(self) -> None:
        """Blocks until every copy is complete."""
        with self._lock:
            _finish(self._leases, os.getpid())


def _finish(leases: deque[_Lease], pid: int) -> None:
    while leases and pid == os.getpid():
        _end_first(leases)


def _end_first(leases: deque[_Lease]) -> _Lease:
    leases[0].done.synchronize()
    lease = leases.popleft()
    lease.near = lease.far = None
    return lease
