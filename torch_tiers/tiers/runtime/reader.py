"""Reads from disk, and a small ring of them that runs ahead of the computation."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from torch_tiers.errors import StorageError
from torch_tiers.memory import events
from torch_tiers.memory.caches import register_cache, registered_caches
from torch_tiers.memory.pool import MemoryPool
from torch_tiers.storage import Allocate, Extent

# Two reads in flight keep a disk busy, and a third covers for one that waits for the GIL.
_THREADS = 3


class Reader:
    """Reads from disk, and counts."""

    def __init__(self, pool: MemoryPool, slot_bytes: int) -> None:
        self.bytes_read = 0
        self.lock = threading.Lock()  # Guards `bytes_read`.
        self._pool = pool
        self._slot_bytes = slot_bytes

    def read(
        self, name: str, extent: Extent, start: int, stop: int, allocate: Allocate
    ) -> torch.Tensor:
        with events.span("read", name, bytes=stop - start):
            data = extent.read(start, stop, allocate)
        self.count(stop - start)
        return data

    def count(self, nbytes: int) -> None:
        with self.lock:
            self.bytes_read += nbytes

    def slot(self, nbytes: int) -> torch.Tensor:
        """A staging buffer. With one size for all, every buffer serves every read."""
        return self._pool.empty(max(nbytes, self._slot_bytes), torch.uint8)


class Read(NamedTuple):
    """One fetch. Equal keys give equal bytes, and `run` keeps no weight alive."""

    key: Hashable
    name: str
    run: Callable[[], torch.Tensor]


class Prefetcher:
    """Keeps at most `depth` reads started that nobody has asked for yet.

    A read that fails raises when it is taken. If it is never taken, its bytes were not needed.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._restart()
        register_cache(self)

    def _restart(self) -> None:
        """Starts afresh, as a forked child must: it has none of its parent's threads."""
        self._lock = threading.Lock()  # Guards `_ahead`.
        self._ahead: dict[Hashable, Future[torch.Tensor]] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "torch_tiers-prefetch")

    def take(self, read: Read, upcoming: Iterable[Read]) -> torch.Tensor:
        """The result of `read`. The ring moves on to the first of `upcoming`."""
        wanted = list(itertools.islice(upcoming, self._depth))
        with self._lock:
            future = self._ahead.pop(read.key, None)
            self._follow(wanted)
        with events.span("wait", read.name):
            try:
                return read.run() if future is None else future.result()
            except StorageError:
                self.trim()  # Others may have met the same fault, which the next call need not.
                raise

    def take_if_done(self, read: Read) -> torch.Tensor | None:
        """The result of `read`, if it was started ahead and has succeeded."""
        with self._lock:
            future = self._ahead.get(read.key)
            if future is None or not future.done() or future.exception() is not None:
                return None
            return self._ahead.pop(read.key).result()

    def expect(self, upcoming: Iterable[Read]) -> None:
        """Moves the ring on to the first of `upcoming`."""
        wanted = list(itertools.islice(upcoming, self._depth))
        with self._lock:
            self._follow(wanted)

    def trim(self) -> None:
        """Drops what has been read ahead."""
        with self._lock:
            running = [future for future in self._ahead.values() if not future.cancel()]
            self._ahead.clear()
        for future in running:
            future.exception()

    def _follow(self, wanted: list[Read]) -> None:
        for key in self._ahead.keys() - {read.key for read in wanted}:
            self._ahead.pop(key).cancel()
        for read in wanted:
            if read.key not in self._ahead:
                try:
                    self._ahead[read.key] = self._threads.submit(read.run)
                except RuntimeError:
                    return  # The interpreter is exiting, so each read is done when it is taken.


def _after_fork_in_child() -> None:
    for cache in registered_caches():
        if isinstance(cache, Prefetcher):
            cache._restart()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
