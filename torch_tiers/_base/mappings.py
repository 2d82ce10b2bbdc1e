"""Memory straight from the operating system, which takes it back as soon as it is let go."""

from __future__ import annotations

import errno
import mmap

from torch_tiers._base.units import MiB, format_size
from torch_tiers.errors import BudgetError

HUGE_PAGE_BYTES = 2 * MiB


def mapping(
    nbytes: int, subclass: type[mmap.mmap] | None = None, *, is_sparse: bool = False
) -> mmap.mmap:
    """Page-aligned zeros, on huge pages where they fit. Raises `BudgetError` if it is refused.

    A sparse mapping gets no huge pages, since one would make much unwritten space resident.
    """
    try:
        # ACCESS_COPY is the portable spelling of MAP_PRIVATE: a forked child must not share writes.
        buffer = (subclass or mmap.mmap)(-1, nbytes, access=mmap.ACCESS_COPY)
        # The kernel puts huge pages only wholly inside a mapping, so they never add to its size.
        if (is_sparse or nbytes >= HUGE_PAGE_BYTES) and hasattr(mmap, "MADV_HUGEPAGE"):
            try:
                buffer.madvise(mmap.MADV_NOHUGEPAGE if is_sparse else mmap.MADV_HUGEPAGE)
            except OSError as error:
                if error.errno == errno.ENOMEM:  # Anything else says that there are no huge pages.
                    raise
    except (OSError, OverflowError) as error:
        raise BudgetError(
            f"The operating system refused {format_size(nbytes)} of memory ({error}). "
            "Free some, or set a lower budget."
        ) from error
    return buffer
