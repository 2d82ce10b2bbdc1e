"""Everything that keeps freed memory for reuse, and when it should give that memory back."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Protocol

import torch

from torch_tiers import hardware
from torch_tiers._base.torch_private import empty_pinned_cache
from torch_tiers._base.units import GiB


@dataclass(frozen=True)
class PoolStats:
    """A pool's counts at one moment. Bytes are those reserved, not those asked for."""

    hits: int
    """Requests served from the cache."""
    misses: int
    """Requests that took memory from the operating system."""
    live_bytes: int
    """Held by tensors."""
    cached_bytes: int
    """Kept for reuse."""
    peak_bytes: int
    """The most that live and cached bytes have come to together."""


class Counted:
    """Makes the fields of `stats()` readable as attributes."""

    def stats(self) -> PoolStats:
        raise NotImplementedError

    @property
    def hits(self) -> int:
        return self.stats().hits

    @property
    def misses(self) -> int:
        return self.stats().misses

    @property
    def live_bytes(self) -> int:
        return self.stats().live_bytes

    @property
    def cached_bytes(self) -> int:
        return self.stats().cached_bytes

    @property
    def peak_bytes(self) -> int:
        return self.stats().peak_bytes


class Cache(Protocol):
    def trim(self) -> object: ...


# Keyed by identity, since a cache need not be hashable.
_caches: dict[int, weakref.ref[Cache]] = {}


def register_cache(cache: Cache) -> None:
    """Has `empty_cache` call `cache.trim()`, without keeping `cache` alive."""
    key, forget = id(cache), _caches.pop
    _caches[key] = weakref.ref(cache, lambda _: forget(key, None))


def registered_caches() -> list[Cache]:
    """The living caches, newest first: one may hold buffers of a pool made before it."""
    caches = (ref() for ref in reversed(_caches.copy().values()))
    return [cache for cache in caches if cache is not None]


def empty_cache() -> None:
    """Gives back all cached memory: every pool's, the caching allocator's and the GPU's.

    Tensors in use are not touched, and no device is initialised.
    """
    for cache in registered_caches():
        cache.trim()
    if torch.cuda.is_initialized() or torch.xpu.is_initialized():
        torch.accelerator.empty_cache()
        empty_pinned_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def shortfall_bytes(wanted_bytes: int = 0) -> int:
    """What caches should give back for the machine or container to spare `wanted_bytes`."""
    memory = hardware.read_memory()
    margin_bytes = min(memory.limit_bytes // 20, GiB)
    return max(0, wanted_bytes + margin_bytes - memory.available_bytes)
