"""The memory that torch takes for cuBLAS at the first product of each thread on each stream."""

from __future__ import annotations

import os
import re
import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

import torch

from torch_tiers._base.units import KiB, MiB

_HOPPER_BYTES = 32 * MiB
_LT_BYTES = MiB


class _User:
    """Lives as long as its thread."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.users: dict[Hashable, _User] = {}


class BlasWorkspaces:
    """torch never frees a workspace, and hands that of a thread that has ended to the next.

    Two are taken at the start: the caller's, and one for autograd's thread or a server's worker.
    """

    def __init__(self, device: torch.device, used_bytes: Callable[[], int]) -> None:
        self._device, self._used_bytes = device, used_bytes
        self._cuda = torch.get_device_module(device)
        self._thread = _Thread()
        self._lock = threading.Lock()  # Guards what follows.
        self._users: dict[Hashable, weakref.WeakSet[_User]] = {}
        self._counts: dict[Hashable, int] = {}
        """By stream, the most threads that have had a workspace at once."""
        self._measured_bytes = 0
        self.take()
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(self.take).result()

    def lacking_bytes(self) -> int | None:
        """What `take` will allocate, or None if this thread has its workspace on this stream."""
        stream = self._stream()
        if stream in self._thread.users:
            return None
        with self._lock:
            if len(self._users.get(stream, ())) < self._counts.get(stream, 0):
                return 0
            return self._measured_bytes or _configured_bytes()

    def take(self) -> None:
        """Has torch allocate this thread's workspace on this stream now."""
        stream = self._stream()
        with self._lock, self._cuda.device(self._device):
            square = torch.ones(8, 8, device=self._device)
            before_bytes = self._used_bytes()
            torch.mm(square, square)
            torch.addmm(square[0], square, square)  # cuBLASLt may have a workspace of its own.
            self._measured_bytes = max(self._measured_bytes, self._used_bytes() - before_bytes)
            users = self._users.setdefault(stream, weakref.WeakSet())
            users.add(self._thread.users.setdefault(stream, _User()))
            self._counts[stream] = max(self._counts.get(stream, 0), len(users))

    def _stream(self) -> Hashable:
        return int(self._cuda.current_stream(self._device).stream_id)


def _configured_bytes() -> int:
    """For a process whose earlier threads have left workspaces, so that none could be measured."""
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    sizes = [int(size) * KiB * int(count) for size, count in pairs]
    return sum(sizes or [_HOPPER_BYTES]) + _LT_BYTES
