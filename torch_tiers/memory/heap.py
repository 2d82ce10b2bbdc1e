"""The C library's heap, which keeps freed tensors resident until it is asked not to."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch_tiers._base.system import system
from torch_tiers._base.units import KiB, MiB

TIGHT_THRESHOLD_BYTES = 256 * KiB
# Where glibc's own, rising threshold ends up. Once set, it does not move by itself again.
_USUAL_THRESHOLD_BYTES = 32 * MiB
_tight_owners: set[int] = set()


def trim_heap() -> None:
    """Gives the heap's free pages back to the operating system, where the C library can."""
    system.trim_heap()


def keep_heap_tight(owner: object) -> Callable[[], object]:
    """While `owner` lives, large tensors bypass the heap, and so vanish as soon as they are freed.

    The heap seldom reuses the hole of an aligned block, and can grow to several times what is
    alive between two trims. The price of avoiding it is a page fault for every page of a result.
    Calling the result ends it sooner.
    """
    key = id(owner)

    def release() -> None:
        _tight_owners.discard(key)
        if not _tight_owners:
            system.bypass_heap_from(_USUAL_THRESHOLD_BYTES)

    _tight_owners.add(key)
    system.bypass_heap_from(TIGHT_THRESHOLD_BYTES)
    return weakref.finalize(owner, release)
