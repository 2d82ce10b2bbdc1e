"""What becomes of a cache when a call fails, or is interrupted, while it writes to it."""

from __future__ import annotations

from typing import Any

from torch_tiers.errors import TiersError
from torch_tiers.kv.paged_cache import PagedLayer

_KEY = "_tiers_is_torn"


def mark(cache: Any) -> None:
    """Its layers may disagree on which tokens they hold."""
    vars(cache)[_KEY] = True


def clear(cache: Any) -> None:
    """Its layers agree again."""
    vars(cache).pop(_KEY, None)


def check(cache: Any) -> None:
    """Refuses a marked cache, until it has been reset."""
    if _KEY in vars(cache):
        if _greatest_length(cache):
            raise TiersError("A call failed while it was writing to this cache. Start a new one.")
        clear(cache)


def roll_back(cache: Any, length: int, *, is_torn: bool = False) -> None:
    """Takes back the tokens after `length`. A window or a recurrence cannot, and is marked."""
    if all(type(layer) is PagedLayer for layer in cache.layers):
        for layer in cache.layers:
            if (extra := layer.get_seq_length() - length) > 0:
                layer.crop(-extra)
        clear(cache)
    elif is_torn or _greatest_length(cache) > length:
        mark(cache)


def _greatest_length(cache: Any) -> int:
    layers = (layer for layer in cache.layers if isinstance(layer, PagedLayer))
    return max([int(cache.get_seq_length()), *(layer.get_seq_length() for layer in layers)])
