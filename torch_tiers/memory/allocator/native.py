"""The shim as Python sees it: one for the process, loaded on first use."""

from __future__ import annotations

import ctypes
import threading
from pathlib import Path

from torch_tiers._base.system import system
from torch_tiers.memory.allocator.build import built_shim, unavailable
from torch_tiers.memory.caches import PoolStats

_NO_LIMIT = ctypes.c_size_t(-1).value


class Shim:
    """Calls into the native library, none of which waits for the GIL while holding its lock."""

    def __init__(self, path: Path) -> None:
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise unavailable(f"its library does not load ({error}). Delete {path}.") from error
        library.tiers_install.restype = ctypes.c_bool
        library.tiers_configure.argtypes = [ctypes.c_bool, ctypes.c_size_t, ctypes.c_size_t]
        library.tiers_trim.argtypes = [ctypes.c_size_t]
        self._library = library

    def install(self) -> None:
        if not self._library.tiers_install():
            raise unavailable("another library has replaced torch's CPU allocator.")

    def configure(self, on: bool, cached_bytes: int | None, total_bytes: int | None) -> None:
        """Switches pooling, and bounds the cache: by itself, and together with what is live."""
        self._library.tiers_configure(on, _as_size_t(cached_bytes), _as_size_t(total_bytes))

    def trim(self, keep_bytes: int = 0) -> None:
        self._library.tiers_trim(_as_size_t(keep_bytes))

    def take_counts(self) -> PoolStats:
        """The bytes now, with the hits, misses and peak since the last call."""
        counts = (ctypes.c_uint64 * 5)()
        self._library.tiers_take_counts(counts)
        return PoolStats(*counts)


def _as_size_t(nbytes: int | None) -> int:
    return _NO_LIMIT if nbytes is None else min(max(nbytes, 0), _NO_LIMIT)


_lock = threading.Lock()  # Guards `_shim`, and keeps installations from overlapping.
_shim: Shim | None = None


def installed_shim() -> Shim:
    """The shim, with torch allocating through it. Raises `TiersError` where that cannot be."""
    global _shim
    with _lock:
        if _shim is None:
            _shim = Shim(built_shim())
        _shim.install()
        return _shim


def _after_fork_in_child() -> None:
    # A fork must not wait for a build, so the lock may be held by a thread that is not here.
    global _lock
    _lock = threading.Lock()


system.at_fork(after_in_child=_after_fork_in_child)
