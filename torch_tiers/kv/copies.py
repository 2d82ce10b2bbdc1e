"""The plain tensors that were read from a layer's pages, and stand for its keys and values.

A write through `.data`, NumPy or DLPack leaves no mark on a tensor. So a copy has changed when it
differs from the pages.
"""

from __future__ import annotations

import sys
import threading
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_tiers._base.torch_private import storage_users
from torch_tiers.errors import TiersError
from torch_tiers.kv.layer_pages import LayerPages


class _Recent(threading.local):
    """Each thread's own, as another may be comparing its copies."""

    def __init__(self) -> None:
        self.copies: weakref.WeakSet[Copies] = weakref.WeakSet()


_recent = _Recent()


@dataclass(eq=False)
class _Copy:
    half: int
    tensor: Tensor
    start: int
    """The position of its first token."""
    shape: torch.Size
    """As it was handed out. Its heads may have an axis of 1 after them."""
    has_changed: bool = False


class Copies:
    """Serves until the sequence gains tokens. As in transformers, a copy outlasts a crop."""

    __slots__ = "__weakref__", "_copies", "_end", "_sequence"

    def __init__(self, sequence: LayerPages) -> None:
        self._sequence = sequence
        self._end: int | None = sequence.end
        self._copies: list[_Copy] = []

    def add(self, half: int, tensor: Tensor, tokens: int) -> None:
        """`tensor` has the last `tokens` that the sequence had when this was made."""
        if self._end is not None:
            self._copies.append(_Copy(half, tensor, self._end - tokens, tensor.shape))
            _recent.copies.add(self)

    def show(self, half: int) -> Tensor:
        """The keys (`half` 0) or the values, with whatever has been written to them."""
        sequence = self._sequence
        own = [copy for copy in self._copies if copy.half == half]
        whole = [copy for copy in own if copy.start <= sequence.start]
        if len(own) > len(whole[:1]) and (changed := [*filter(self._has_changed, own)]):
            if len(changed) > 1 or changed[0] not in whole:
                raise TiersError(
                    "What this cache's `update` returned has been written to, but the layer has "
                    "other changes or earlier tokens too. Write to its `keys` or `values` instead."
                )
            whole = changed
        if whole:
            return self._kept(whole[0])
        forget_unheld()
        with torch.inference_mode(False):
            tensor = sequence.span(sequence.start, sequence.end).read(half)
        self._copies.append(_Copy(half, tensor, sequence.start, tensor.shape))
        _recent.copies.add(self)
        return tensor

    def retire(self) -> None:
        """The layer has gone on to other tensors, as transformers' does at each `update`."""
        self._copies, self._end = [], None

    def has_changed(self) -> bool:
        return any(map(self._has_changed, self._copies))

    def _has_changed(self, copy: _Copy) -> bool:
        sequence = self._sequence
        if not copy.has_changed and (start := max(copy.start, sequence.start)) < sequence.end:
            span = sequence.span(start, sequence.end)
            copy.has_changed = not span.holds(copy.half, self._kept(copy))
        return copy.has_changed

    def _kept(self, copy: _Copy) -> Tensor:
        """Without the tokens that a crop or a window has dropped."""
        tensor, sequence = copy.tensor, self._sequence
        is_all = copy.start == sequence.start and tensor.shape[2:-1] == (len(sequence),)
        if is_all or tensor.shape != copy.shape:
            return tensor
        first = max(sequence.start - copy.start, 0)
        return tensor.flatten(1, -3)[:, :, first : sequence.end - copy.start]

    def _forget_unheld(self) -> None:
        self._copies = [copy for copy in self._copies if _is_held(copy) or self._has_changed(copy)]
        if not self._copies:
            _recent.copies.discard(self)


def forget_unheld() -> None:
    """Comes before a read, so that reading every layer in turn takes the memory of one."""
    for copies in list(_recent.copies):
        copies._forget_unheld()


def _is_held(copy: _Copy) -> bool:
    """Whether anyone else has the tensor, or another over its memory."""
    lone = _Copy(0, torch.empty(1, device="cpu"), 0, copy.shape)
    return _holders(copy) != _holders(lone)


def _holders(copy: _Copy) -> tuple[int, int, int]:
    count = sys.getrefcount
    return count(copy.tensor), count(copy.tensor.untyped_storage()), storage_users(copy.tensor)
