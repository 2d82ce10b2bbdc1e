"""One layer of a cache, frozen: its state in sealed pages, which may go to any tier."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from torch_tiers._base.units import KiB
from torch_tiers.kv.layer_pages import LayerPages
from torch_tiers.kv.paged_cache import (
    PAGED_CLASSES,
    PagedIndexedLayer,
    PagedLayer,
    PagedSlidingLayer,
)
from torch_tiers.tiers.runtime.pages import Page, PageSpace

State = dict[str, Any]
"""A layer's attributes. Nothing in it is ever written to."""

_PAGED_BYTES = 4 * KiB
_PIECE_BYTES = 512 * KiB
_PLAIN = DynamicLayer, DynamicSlidingWindowLayer, PagedLayer, PagedSlidingLayer


@dataclass(frozen=True)
class PagedTensor:
    pages: list[Page]
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def has_only_tokens(layer: Any) -> bool:
    """Whether it has keys and values, and no recurrent or other state."""
    return type(layer) in _PLAIN


def kind(layer: Any) -> tuple[Any, ...]:
    """Equal for layers that may take each other's states."""
    settings = getattr(layer, "sliding_window", None), getattr(layer, "record_past", False)
    return PAGED_CLASSES.get(type(layer), type(layer)), *settings


def is_unused(layer: Any) -> bool:
    """Whether it only keeps the place of a block that has no state."""
    # In transformers 5.17 a recurrent layer does not count its tokens either.
    return not (hasattr(layer, "get_seq_length") or hasattr(layer, "recurrent_states"))


def cut(layer: Any, length: int) -> None:
    if hasattr(layer, "get_seq_length") and (extra := layer.get_seq_length() - length) > 0:
        layer.crop(-extra)


def can_cut(layer: Any, length: int = 0) -> bool:
    """Whether it can go back to any earlier token, also once it has grown to `length`."""
    if is_unused(layer):
        return True
    if type(layer) is PagedIndexedLayer:
        return layer.has_key_per_token
    window = getattr(layer, "sliding_window", None)
    return has_only_tokens(layer) and max(length, layer.get_seq_length()) < (window or torch.inf)


def freeze(layer: Any, space: PageSpace) -> State:
    def frozen(value: Any) -> Any:
        if isinstance(value, LayerPages):
            return value.copy()
        if not isinstance(value, Tensor) or value.nbytes < _PAGED_BYTES:
            return copy.deepcopy(value)
        space.make_room(2 * value.nbytes)
        pages = []
        for piece in value.contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES):
            pages.append(page := space.open(len(piece), value.device))
            space.fetch(page).copy_(piece)
            page.count(page.tier, page.nbytes)
            space.seal([page])
        return PagedTensor(pages, tuple(value.shape), value.dtype, value.device)

    return _mapped(layer.contents() if isinstance(layer, PagedLayer) else vars(layer), frozen)


def thaw(state: State, layer: Any, space: PageSpace) -> None:
    """Gives the state to a new layer of the kind that it came from."""

    def thawed(value: Any) -> Any:
        if isinstance(value, LayerPages):
            return value.copy()
        if not isinstance(value, PagedTensor):
            return copy.deepcopy(value)
        sizes = [page.nbytes for page in value.pages]
        space.make_room(sum(sizes))
        data = torch.empty(sum(sizes), dtype=torch.uint8, device=value.device)
        for piece, page in zip(data.split(sizes), value.pages, strict=True):
            piece.copy_(space.fetch(page))
        return data.view(value.dtype).view(value.shape)

    if state.get("sequence") is not None:
        layer.__class__ = PAGED_CLASSES.get(type(layer), type(layer))
    vars(layer).update(_mapped(state, thawed))


def pages_in(value: Any) -> Iterator[Page]:
    if isinstance(value, (LayerPages, PagedTensor)):
        yield from value.pages
    elif type(value) in (dict, list, tuple):
        for each in value.values() if type(value) is dict else value:
            yield from pages_in(each)


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: _mapped(each, function) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(each, function) for each in value)
    return function(value)
