"""The same interface over torch's own CUDA allocator. Tested on mocks, never run on a GPU."""

from __future__ import annotations

import threading
from dataclasses import replace

import torch

from torch_tiers._base.units import Size, parse_size
from torch_tiers.errors import TiersError
from torch_tiers.memory.caches import Counted, PoolStats

_lock = threading.RLock()  # Guards the two below, and each block's counts.
_open: list[CudaAllocator] = []
# By GPU, the share of its memory that the process was allowed before the first block opened.
_fractions_before: dict[int, float] = {}


class CudaAllocator(Counted):
    """What `caching_allocator` gives on CUDA. It may be nested, and entered many times.

    torch cannot bound its cache alone, so `limit` caps live and cached bytes together: torch
    empties the cache to stay within it, and raises `OutOfMemoryError` if that is not enough.
    """

    def __init__(self, limit: Size | None, device: torch.device) -> None:
        if not torch.cuda.is_available():
            raise TiersError(f'caching_allocator(device="{device}"): torch finds no CUDA GPU.')
        self._index = torch.cuda.current_device() if device.index is None else device.index
        if self._index >= (count := torch.cuda.device_count()):
            raise TiersError(f'caching_allocator(device="{device}"): torch finds {count} GPU(s).')
        total_bytes = torch.cuda.get_device_properties(self._index).total_memory
        self._fraction = 1.0
        if limit is not None:
            self._fraction = parse_size(limit, "limit", limit_bytes=total_bytes) / total_bytes
        self._counts = self._last = PoolStats(0, 0, 0, 0, 0)

    def __enter__(self) -> CudaAllocator:
        with _lock:
            self.stats()
            if self._index not in _fractions_before:
                before = torch.cuda.get_per_process_memory_fraction(self._index)
                _fractions_before[self._index] = before
            _open.append(self)
            self._configure()
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            try:
                self.stats()
            finally:
                _open.remove(self)
                self._configure()

    def trim(self, keep_bytes: int = 0) -> None:
        """Empties torch's cache if it holds over `keep_bytes`. torch cannot empty it in part."""
        if self.cached_bytes > keep_bytes:
            torch.cuda.empty_cache()

    def stats(self) -> PoolStats:
        """The counts at this moment. The peak is torch's, since it was last reset."""
        with _lock:
            last, now = self._last, self._read()
            self._last = now
            if self in _open:
                # Anyone may reset torch's counters in between.
                self._counts = replace(
                    now,
                    hits=self._counts.hits + max(now.hits - last.hits, 0),
                    misses=self._counts.misses + max(now.misses - last.misses, 0),
                    peak_bytes=max(self._counts.peak_bytes, now.peak_bytes),
                )
            return replace(self._counts, live_bytes=now.live_bytes, cached_bytes=now.cached_bytes)

    def _read(self) -> PoolStats:
        counts = torch.cuda.memory_stats(self._index)
        misses = counts.get("num_device_alloc", 0)
        live_bytes = counts.get("allocated_bytes.all.current", 0)
        return PoolStats(
            hits=counts.get("allocation.all.allocated", 0) - misses,
            misses=misses,
            live_bytes=live_bytes,
            cached_bytes=counts.get("reserved_bytes.all.current", 0) - live_bytes,
            peak_bytes=counts.get("reserved_bytes.all.peak", 0),
        )

    def _configure(self) -> None:
        fractions = [block._fraction for block in _open if block._index == self._index]
        allowed = min([_fractions_before[self._index], *fractions])
        torch.cuda.set_per_process_memory_fraction(allowed, self._index)
        if not fractions:
            del _fractions_before[self._index]
            self.trim()
