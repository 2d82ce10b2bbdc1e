"""CPU tensors from reused, page-aligned buffers."""

from __future__ import annotations

import itertools
import math
import mmap
import operator
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence

import torch

from torch_tiers import hardware
from torch_tiers._base.mappings import mapping
from torch_tiers._base.system import Pages, system
from torch_tiers._base.units import MiB, Size, format_size, parse_size, round_up
from torch_tiers.errors import BudgetError, option
from torch_tiers.memory import events
from torch_tiers.memory.caches import (
    Counted,
    PoolStats,
    register_cache,
    registered_caches,
    shortfall_bytes,
)

# Reading the machine's free memory costs as much as a hundred hits, or as filling a few MiB.
_PRESSURE_INTERVAL_S = 0.25
_PRESSURE_MISS_BYTES = 16 * MiB

# Guards the books of every pool, so that a fork has one lock to take. It is reentrant because the
# garbage collector or a signal may run code that trims a pool while this thread holds it.
_lock = threading.RLock()


def size_class(nbytes: int) -> int:
    """The bytes that a pool reserves for `nbytes`: whole pages, in eight steps a doubling.

    >>> size_class(2**20 + 1) / 2**20
    1.125
    """
    return round_up(nbytes, max(mmap.PAGESIZE, (1 << nbytes.bit_length()) >> 4))


def parse_limit(size: Size | None, name: str) -> int | None:
    """Bytes in an optional limit on RAM, where a percentage is of what the process may use."""
    if size is None:
        return None
    is_share = isinstance(size, str) and "%" in size
    total_bytes = hardware.read_memory().limit_bytes if is_share else None
    return parse_size(size, name, limit_bytes=total_bytes)


class _Lease(weakref.ref):
    """Watches the memoryview behind a tensor's storage, which dies with the tensor's last view.

    The callback is a deque's own `append`. No Python runs in it, so it takes no lock and Ctrl-C
    cannot interrupt it. While `buffer` is None, the memoryview is the buffer's only owner, and
    its death unmaps the buffer there and then.
    """

    __slots__ = ("buffer", "nbytes")
    buffer: Pages | None
    nbytes: int


class MemoryPool(Counted):
    """Hands out CPU tensors, and reuses the memory of each once its last view has died.

    Both limits count reserved bytes, live and cached together, and cached buffers give way to
    them, oldest first. Past `limit`, a request raises `BudgetError`. Past `cache_limit` it
    succeeds, and buffers are unmapped as they come back. Safe across threads and forks.

    >>> pool = MemoryPool(limit="64MiB")
    >>> for _ in range(3):
    ...     _ = pool.empty((1024, 1024)).zero_().sum()
    >>> pool.hits, pool.misses
    (2, 1)
    """

    def __init__(self, limit: Size | None = None, *, cache_limit: Size | None = None) -> None:
        self._limit = limit
        self._limit_bytes = parse_limit(limit, "limit")
        self._leases: dict[int, _Lease] = {}
        self._returned: deque[_Lease] = deque()
        # By size class, each buffer with the order in which it came back.
        self._cached: defaultdict[int, deque[tuple[int, Pages]]] = defaultdict(deque)
        self._order = itertools.count()
        self._hits = self._misses = self._live_bytes = self._cached_bytes = self._peak_bytes = 0
        self._shedding = False
        self._pressure_due = 0.0
        self.cache_limit = cache_limit
        register_cache(self)

    @property
    def cache_limit(self) -> int | None:
        """The soft limit in bytes. Setting it takes effect at once."""
        return self._cache_limit_bytes

    @cache_limit.setter
    def cache_limit(self, size: Size | None) -> None:
        # A computed bound may be a few bytes, which `parse_size` would take for a slip.
        nbytes = size if type(size) is int and size >= 0 else parse_limit(size, "cache_limit")
        with _lock:
            self._cache_limit_bytes = nbytes
            self._collect()
            self._hold_cache_limit()

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """An uninitialised, contiguous, page-aligned CPU tensor; never an inference tensor."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.empty(shape, dtype)
        sizes = _sizes(shape)
        count = math.prod(sizes)
        if count == 0:
            return torch.empty(sizes, dtype=dtype, device="cpu")
        view = self._lease(self._reserved_bytes(count * dtype.itemsize))
        tensor = torch.frombuffer(view, dtype=dtype, count=count)
        # Resized in place, because autograd restricts what may be done with a view.
        return tensor if len(sizes) == 1 else tensor.resize_(sizes)

    def trim(self, keep_bytes: int = 0) -> None:
        """Gives cached buffers back to the operating system until at most `keep_bytes` remain."""
        with _lock:
            self._collect()
            self._evict(keep_bytes)

    def stats(self) -> PoolStats:
        """The counts at this moment."""
        with _lock:
            self._collect()
            return PoolStats(
                self._hits, self._misses, self._live_bytes, self._cached_bytes, self._peak_bytes
            )

    def _lease(self, nbytes: int) -> memoryview:
        with _lock:
            self._collect()
            if hit := bool(self._cached.get(nbytes)):
                _, buffer = self._cached[nbytes].pop()
                self._cached_bytes -= nbytes
                self._hits += 1
                self._relieve_pressure(0)
            else:
                buffer = self._grow(nbytes)
                self._misses += 1
            view = memoryview(buffer)
            lease = _Lease(view, self._returned.append)
            lease.buffer, lease.nbytes = None if self._shedding else buffer, nbytes
            self._leases[id(lease)] = lease
            self._live_bytes += nbytes
            if not hit:
                self._peak_bytes = max(self._peak_bytes, self._live_bytes + self._cached_bytes)
                self._hold_cache_limit()
        events.allocated(nbytes, hit)
        return view

    def _collect(self) -> None:
        """Books the leases that have ended."""
        while self._returned:
            lease = self._returned.popleft()
            del self._leases[id(lease)]
            self._live_bytes -= lease.nbytes
            if lease.buffer is not None:
                self._cached[lease.nbytes].append((next(self._order), lease.buffer))
                self._cached_bytes += lease.nbytes
            events.released(lease.nbytes, cached=lease.buffer is not None)
            lease.buffer = None
        if self._shedding:
            self._hold_cache_limit()

    def _grow(self, nbytes: int) -> Pages:
        needed_bytes = self._live_bytes + nbytes
        for bound in (self._limit_bytes, self._cache_limit_bytes):
            if bound is not None:
                self._evict(bound - needed_bytes)
        if self._limit_bytes is not None and needed_bytes > self._limit_bytes:
            raise BudgetError(
                f"{option('limit', self._limit)} is too small for this pool: "
                f"{format_size(self._live_bytes)} is in use and the new tensor reserves "
                f"{format_size(nbytes)}. Raise limit to "
                f"{format_size(needed_bytes, at_least=True)} or more, or let go of some tensors.",
                needed_bytes,
            )
        self._relieve_pressure(nbytes)
        try:
            return self._new_buffer(nbytes)
        except BudgetError:
            if not self._cached_bytes:
                raise
        self._evict(0)
        return self._grow(nbytes)

    def _reserved_bytes(self, nbytes: int) -> int:
        return size_class(nbytes)

    def _new_buffer(self, nbytes: int) -> Pages:
        return mapping(nbytes)

    def _evict(self, keep_bytes: int) -> None:
        while self._cached_bytes > max(keep_bytes, 0):
            _, nbytes = min((queue[0][0], size) for size, queue in self._cached.items() if queue)
            self._cached_bytes -= nbytes
            self._cached[nbytes].popleft()
            events.released(nbytes, cached=False)

    def _hold_cache_limit(self) -> None:
        """Drops what is cached above the soft limit, and disowns live buffers that pass it."""
        bound = self._cache_limit_bytes
        if bound is not None:
            self._evict(bound - self._live_bytes)
        shedding = bound is not None and self._live_bytes > bound
        if shedding != self._shedding:
            self._shedding = shedding
            for lease in list(self._leases.values()):
                view = None if shedding else lease()
                lease.buffer = None if view is None else view.obj

    def _relieve_pressure(self, wanted_bytes: int) -> None:
        if not self._cached_bytes:
            return
        now = time.monotonic()
        if now >= self._pressure_due or wanted_bytes >= _PRESSURE_MISS_BYTES:
            self._pressure_due = now + _PRESSURE_INTERVAL_S
            self._evict(self._cached_bytes - shortfall_bytes(wanted_bytes))


def _sizes(shape: int | Sequence[int]) -> tuple[int, ...]:
    is_many = isinstance(shape, (tuple, list, Sequence))
    sizes = tuple(map(operator.index, shape if is_many else (shape,)))  # type: ignore[arg-type]
    if sizes and min(sizes) < 0:
        raise ValueError(f"The shape {sizes} has a negative size.")
    return sizes


def _after_fork_in_child() -> None:
    _lock.release()
    # While the child holds a cached buffer, the parent's next write to it makes a second copy.
    for cache in registered_caches():
        if isinstance(cache, MemoryPool):
            cache.trim()


system.at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork_in_child
)
