"""The C library's heap, which keeps freed tensors resident until it is asked not to."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable

from torch_tiers._base.units import KiB, MiB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
TIGHT_THRESHOLD_BYTES = 256 * KiB
# Where glibc's own, rising threshold ends up. Once set, it does not move by itself again.
_USUAL_THRESHOLD_BYTES = 32 * MiB
_tight_owners: set[int] = set()


def trim_heap() -> None:
    """Gives the heap's free pages back to the operating system, where the C library can."""
    if (trim := _glibc("malloc_trim")) is not None:
        trim(ctypes.c_size_t(0))


def keep_heap_tight(owner: object) -> None:
    """While `owner` lives, large tensors bypass the heap, and so vanish as soon as they are freed.

    The heap seldom reuses the hole of an aligned block, and can grow to several times what is
    alive between two trims. The price of avoiding it is a page fault for every page of a result.
    """
    key = id(owner)

    def release() -> None:
        _tight_owners.discard(key)
        if not _tight_owners:
            _map_from(_USUAL_THRESHOLD_BYTES)

    _tight_owners.add(key)
    weakref.finalize(owner, release)
    _map_from(TIGHT_THRESHOLD_BYTES)


def _map_from(nbytes: int) -> None:
    if (mallopt := _glibc("mallopt")) is not None:
        mallopt(_M_MMAP_THRESHOLD, nbytes)
        mallopt(_M_TRIM_THRESHOLD, 2 * nbytes)


@functools.cache
def _glibc(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
