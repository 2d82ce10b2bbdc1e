"""Keeps the results of a dry run out of the `lru_cache`s of a module's code.

BEiT, for one, caches a table under a key that does not name the device. A real pass would then get
the table without data.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

_LRU_CACHE = type(functools.cache(len))


@contextlib.contextmanager
def forgetting_results(module: nn.Module) -> Iterator[None]:
    """Clears the caches that the block adds to, in the files that define the module's classes."""
    kinds = {base for kind in set(map(type, module.modules())) for base in kind.__mro__}
    names = {kind.__module__ for kind in kinds if kind.__module__.partition(".")[0] != "torch"}
    scopes = [*kinds, *(sys.modules[name] for name in names if name in sys.modules)]
    caches = {cache for scope in scopes for each in vars(scope).values() for cache in _within(each)}
    misses = {cache: cache.cache_info().misses for cache in caches}
    try:
        yield
    finally:
        for cache, count in misses.items():
            if cache.cache_info().misses != count:
                cache.cache_clear()


def _within(value: Any) -> list[Any]:
    """The value if it is a cache, or the caches that a decorator's wrapper closes over."""
    value = value.__func__ if type(value) in (staticmethod, classmethod) else value
    found = [value]
    if type(value) is FunctionType:
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # A cell may be empty.
                found.append(cell.cell_contents)
    return [each for each in found if type(each) is _LRU_CACHE]
