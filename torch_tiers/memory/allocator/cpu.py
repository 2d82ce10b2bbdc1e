"""Blocks of code whose CPU tensors come from the shim.

torch has one CPU allocator for the process, so all blocks share one cache. What belongs to a
block is its limit and its counts.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from dataclasses import replace

from torch_tiers._base.system import system
from torch_tiers.memory import events
from torch_tiers.memory.allocator.native import Shim, installed_shim
from torch_tiers.memory.caches import Counted, PoolStats, register_cache, shortfall_bytes


class CpuAllocator(Counted):
    """What `caching_allocator` gives on the CPU. It may be nested, and entered many times.

    Hits, misses and the peak add up over the time that it is open. Live and cached bytes are the
    process's, now.

    With `keep_cache`, the cache outlasts each exit, until `trim()` or this object's death.
    `total_limit_bytes` is a soft bound on live and cached bytes together; a change to it takes
    effect at the next entry or exit.
    """

    def __init__(
        self,
        limit_bytes: int | None = None,
        *,
        keep_cache: bool = False,
        total_limit_bytes: int | None = None,
    ) -> None:
        self._limit_bytes = limit_bytes
        self._total_limit_bytes = total_limit_bytes
        self._keep_cache = keep_cache
        self._counts = PoolStats(0, 0, 0, 0, 0)

    def __enter__(self) -> CpuAllocator:
        _blocks.enter(self, installed_shim())
        return self

    def __exit__(self, *exception: object) -> None:
        _blocks.exit(self)

    def trim(self, keep_bytes: int = 0) -> None:
        """Gives cached memory back to the operating system until at most `keep_bytes` remain."""
        _blocks.trim(keep_bytes)

    def stats(self) -> PoolStats:
        """The counts at this moment."""
        now = _blocks.collect()
        return replace(self._counts, live_bytes=now.live_bytes, cached_bytes=now.cached_bytes)


class _Blocks:
    """Keeps the shim set as the open blocks ask."""

    def __init__(self) -> None:
        # Guards the fields below and each block's counts. Reentrant, as a keeper may die under it.
        self.lock = threading.RLock()
        self._shim: Shim | None = None
        self._open: list[CpuAllocator] = []
        self._keepers: dict[int, weakref.ref[CpuAllocator]] = {}

    def enter(self, block: CpuAllocator, shim: Shim) -> None:
        with self.lock:
            self._shim = shim
            cached_bytes = self.collect().cached_bytes
            if cached_bytes and (short_bytes := shortfall_bytes()):
                shim.trim(cached_bytes - short_bytes)
            if block._keep_cache:
                key = id(block)
                if key not in self._keepers:
                    self._keepers[key] = weakref.ref(block)
                    # Unlike a weak reference's callback, it is not run while modules are torn down.
                    weakref.finalize(block, self._forget, key).atexit = False
            self._open.append(block)
            self._configure()

    def exit(self, block: CpuAllocator) -> None:
        with self.lock:
            try:
                self.collect()
            finally:
                self._open.remove(block)
                self._configure()

    def trim(self, keep_bytes: int = 0) -> None:
        if self._shim is not None:
            self._shim.trim(keep_bytes)

    def collect(self) -> PoolStats:
        """Credits the open blocks with what the shim has counted since the last call."""
        with self.lock:
            if self._shim is None:
                return PoolStats(0, 0, 0, 0, 0)
            new = self._shim.take_counts()
            for block in set(self._open):
                old = block._counts
                block._counts = replace(
                    old,
                    hits=old.hits + new.hits,
                    misses=old.misses + new.misses,
                    peak_bytes=max(old.peak_bytes, new.peak_bytes),
                )
        events.served(new.hits, new.misses)
        return new

    def _forget(self, key: int) -> None:
        with self.lock:
            self._keepers.pop(key, None)
            self._configure()

    def _configure(self) -> None:
        assert self._shim is not None
        keepers = (ref() for ref in self._keepers.copy().values())
        blocks = self._open or [keeper for keeper in keepers if keeper is not None]
        self._shim.configure(
            bool(self._open),
            _tightest(block._limit_bytes for block in blocks) if blocks else 0,
            _tightest(block._total_limit_bytes for block in blocks),
        )


def _tightest(limits: Iterable[int | None]) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


_blocks = _Blocks()
register_cache(_blocks)
system.at_fork(
    before=_blocks.lock.acquire,
    after_in_parent=_blocks.lock.release,
    after_in_child=_blocks.lock.release,
)
