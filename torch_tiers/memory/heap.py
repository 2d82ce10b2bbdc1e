"""The C library's heap, which keeps freed tensors resident until it is asked not to."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable


def trim_heap() -> None:
    """Gives the heap's free pages back to the operating system, where the C library can."""
    if (trim := _malloc_trim()) is not None:
        trim(ctypes.c_size_t(0))


@functools.cache
def _malloc_trim() -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
