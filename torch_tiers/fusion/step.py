"""One native call in the making."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from torch_tiers.kernels.decoder import Context, Floats
from torch_tiers.tiers.runtime.native_reads import PageCopy
from torch_tiers.tiers.runtime.pages import Page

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
    """What the patterns prepare for one block and one sequence, or one rectangle of them."""

    def __init__(
        self, batch: int, tokens: int, dtype: torch.dtype, make_room: Callable[[int], None]
    ) -> None:
        self.batch, self.tokens, self.dtype = batch, tokens, dtype
        self.make_room = make_room
        """Tells the budget that so many bytes are about to be allocated."""
        self.tree_rows = 0
        """The most rows that a tree of guesses will have."""
        self.context, self.extra = Context(), Floats()
        self.held: list[object] = []
        """Whatever must outlive the call, as the library has its address."""
        self.pages: list[Page] = []
        self.page_memory: list[object] = []
        self.spilled: list[PageCopy] = []
        """The cache's pages; the memory of some; and the others, which the call reads from disk."""
        self.recurrent: Step | None = None
        """That of a recurrence beside attention. It outlasts this one, when pages move."""
        self.following: Step | None = None
        """That of the block's second program, if it has two. It only reads its cache."""
        self.cache: Any = None
        self.changes_cache = False
        """Whether a failure from here on would leave the cache half changed."""
        self.commit: Callable[[int], object] = _nothing
        """Shows so many new tokens in the cache, once they have been computed."""


def _nothing(_: int) -> None:
    pass
