"""One native call in the making."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from torch_tiers.tiers.runtime.native_reads import PageCopy

_kind = attrgetter("dtype", "is_cpu", "layout", "is_nested")


def is_plain(tensor: Any, dtype: torch.dtype) -> bool:
    """Whether the library can read a tensor at its address, as `dtype`."""
    return (
        type(tensor) is Tensor
        and _kind(tensor) == (dtype, True, torch.strided, False)
        and not tensor.is_neg()
        and tensor.data_ptr() != 0
    )


class Step:
    """The sizes of a call, and what the patterns of its blocks leave for one another and for it."""

    def __init__(self, x: Tensor, make_room: Callable[[int], None]) -> None:
        self.batch, self.tokens, _ = x.shape
        self.dtype = x.dtype
        self.make_room = make_room
        """Tells the budget that so many bytes are about to be allocated."""
        self.held: list[object] = []
        """Whatever must outlive the call, as the library has its address."""
        self.spilled: list[PageCopy] = []
        """The pages of the cache that the call will read from disk."""
        self.cache: Any = None
        self.changes_cache = False
        """Whether a failure from here on would leave the cache half changed."""
        self.commits: list[Callable[[], object]] = []
        """Run after the call, to show its results in the cache."""
        self.known: dict[object, bytes] = {}
        """Packed arguments that several blocks share."""
