"""The queue through which bytes come from disk, ahead of the computation that needs them."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torch_tiers._base.system import system
from torch_tiers.errors import StorageError
from torch_tiers.memory import events
from torch_tiers.memory.caches import register_cache, registered_caches
from torch_tiers.memory.pool import MemoryPool
from torch_tiers.storage import Allocate, Extent, pages

# Two reads in flight keep a disk busy, and a third covers for one that waits for the GIL.
_THREADS = 3


class Read(NamedTuple):
    """Bytes `start:stop` of an extent. It keeps only the file alive, and no weight."""

    name: str
    extent: Extent
    start: int
    stop: int
    allocate: Allocate = pages
    key: Hashable = None
    """By which a lane knows it. Equal keys give equal bytes."""

    def run(self) -> torch.Tensor:
        return self.extent.read(self.start, self.stop, self.allocate)


@dataclass(frozen=True, eq=False)
class Lane:
    """Reads that have an order of their own, such as those of weights or of a KV cache."""

    depth: int
    """How many may have been started that nobody has asked for yet."""
    pool: MemoryPool = field(default_factory=MemoryPool)
    slot_bytes: int = 0

    def buffer(self, nbytes: int) -> torch.Tensor:
        """A staging buffer. With one size for all, every buffer serves every read."""
        return self.pool.empty(max(nbytes, self.slot_bytes), torch.uint8)


class ReadQueue:
    """A store has one. Its staging buffers serve either its lanes or the native library.

    A read that fails raises when it is taken. If it is never taken, its bytes were not needed.
    """

    def __init__(self) -> None:
        self.bytes_read = 0
        self._restart()
        register_cache(self)

    def _restart(self) -> None:
        """Starts afresh, as a forked child must: it has none of its parent's threads."""
        self.count_lock = threading.Lock()  # Guards `bytes_read`.
        self._lock = threading.Lock()  # Guards `_ahead`. No read waits for it.
        self.native_buffers: list[torch.Tensor] = []
        """Kept from one native call to the next, until a read in Python wants the memory."""
        self._ahead: dict[Lane, dict[Hashable, Future[torch.Tensor]]] = defaultdict(dict)
        self._threads = ThreadPoolExecutor(_THREADS, "torch_tiers-read")

    def read(self, read: Read) -> torch.Tensor:
        """Reads at once, on this thread."""
        nbytes = read.stop - read.start
        with events.span("read", read.name, bytes=nbytes):
            data = read.run()
        with self.count_lock:
            self.bytes_read += nbytes
        return data

    def submit(self, read: Read) -> Future[torch.Tensor]:
        """Starts a read in no lane, for a caller that bounds its reads itself."""
        self.native_buffers = []
        # A thread keeps its task for a moment after the result, and a scratch file with it.
        waiting = [read]
        future = self._threads.submit(lambda: self.read(waiting.pop()))
        future.add_done_callback(lambda _: waiting.clear())
        return future

    def take(self, lane: Lane, read: Read, upcoming: Iterable[Read]) -> torch.Tensor:
        """The result of `read`. The lane moves on to the first of `upcoming`."""
        self.native_buffers = []
        with self._lock:
            future = self._ahead[lane].pop(read.key, None)
        self.expect(lane, upcoming)
        with events.span("wait", read.name):
            try:
                return self.read(read) if future is None else future.result()
            except StorageError:
                self.trim()  # Others may have met the same fault, which the next call need not.
                raise

    def take_if_done(self, lane: Lane, read: Read) -> torch.Tensor | None:
        """The result of `read`, if it was started ahead and has succeeded."""
        with self._lock:
            future = self._ahead[lane].get(read.key)
            if future is None or not future.done() or future.exception() is not None:
                return None
            return self._ahead[lane].pop(read.key).result()

    def expect(self, lane: Lane, upcoming: Iterable[Read]) -> None:
        """Moves the lane on to the first of `upcoming`."""
        wanted = {read.key: read for read in itertools.islice(upcoming, lane.depth)}
        with self._lock:
            ahead = self._ahead[lane]
            for key in ahead.keys() - wanted.keys():
                ahead.pop(key).cancel()
            for key, read in wanted.items():
                if key not in ahead:
                    try:
                        ahead[key] = self.submit(read)
                    except RuntimeError:
                        return  # The interpreter is exiting, so each read is done when it is taken.

    def trim(self) -> None:
        """Drops what has been read ahead, and gives every staging buffer back."""
        with self._lock:
            futures = [future for ahead in self._ahead.values() for future in ahead.values()]
            self._ahead.clear()
            self.native_buffers = []
        for future in [future for future in futures if not future.cancel()]:
            future.exception()


def _after_fork_in_child() -> None:
    for cache in registered_caches():
        if isinstance(cache, ReadQueue):
            cache._restart()
        elif isinstance(cache, MemoryPool):
            cache.trim()  # A queue has just given it buffers that the parent goes on writing to.


system.at_fork(after_in_child=_after_fork_in_child)
