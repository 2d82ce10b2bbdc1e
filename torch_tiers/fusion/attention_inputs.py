"""Checks what attention is given besides the hidden states, and finds its addresses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.positions import QueryScale, Turn, cos_and_sin
from torch_tiers.fusion.step import Step, is_plain
from torch_tiers.kernels.decoder import Angles, Cache, Mask, MaskKind, Scales
from torch_tiers.kv import paged_cache
from torch_tiers.kv.lazy_states import span_of, states_of
from torch_tiers.kv.page_span import PageSpan
from torch_tiers.kv.paged_cache import PAGED_CLASSES, Heads, PagedLayer


class KeyView(NamedTuple):
    """The keys and values that a call attends to, once its own have been stored."""

    fields: Cache
    past: int
    length: int
    tensors: Callable[[], tuple[Tensor, Tensor]]


def angles(given: Any, turn: Turn, step: Step) -> Angles:
    if turn.is_complex != isinstance(given, Tensor):
        raise NotFusable("the rotary embedding has an unusual shape or dtype")
    given, count = cos_and_sin(given), turn.angles
    if not (
        isinstance(given, (tuple, list))
        and len(given) == 2
        and (is_plain(cos := given[0], step.dtype) or is_plain(cos, torch.float32))
        and is_plain(sin := given[1], cos.dtype)
        and cos.shape == sin.shape
        and cos.shape in ((step.batch, step.tokens, count), (1, step.tokens, count))
    ):
        raise NotFusable("the rotary embedding has an unusual shape or dtype")
    step.held.append(pair := (cos.contiguous(), sin.contiguous()))
    return Angles.of(*pair)


def scales(scale: QueryScale, positions: Any, cache: Any, index: int, step: Step) -> Scales:
    if scale.counts_tokens:
        past = 0 if cache is None else int(cache.get_seq_length(index))
        positions = torch.arange(past, past + step.tokens, device="cpu")[None]
    shapes = (step.batch, step.tokens), (1, step.tokens)
    if not (is_plain(positions, torch.long) and positions.shape in shapes):
        raise NotFusable("the positions have an unusual shape or dtype")
    step.held.append(factors := scale.factors(positions).contiguous())
    return Scales.of(factors)


def mask(given: Any, heads: int, keys: KeyView, is_eager: bool, step: Step) -> Mask:
    if given is None:
        if is_eager or step.tokens == 1:
            return Mask(MaskKind.SEE_ALL)
        if keys.past == 0:
            return Mask(MaskKind.SEE_EARLIER)
        raise NotFusable("several tokens follow a cache without a mask")
    wanted = step.batch, heads, step.tokens, keys.length
    is_boolean = not is_eager and is_plain(given, torch.bool)
    if not (
        (is_boolean or is_plain(given, step.dtype))
        and given.ndim == 4
        and given.shape[3] == keys.length
        and all(size in (1, full) for size, full in zip(given.shape, wanted, strict=True))
        and (given.stride(3) == 1 or keys.length == 1)
    ):
        raise NotFusable("the mask has an unusual shape or dtype")
    return Mask.of(given.expand(wanted))


def own_keys(cache: Any, index: int, heads: Heads, step: Step) -> KeyView:
    """Finds space for a block's new keys and values. The cache shows them after the call."""
    tokens, step.cache = step.tokens, cache
    if cache is None:
        return _view_of(*_new_pair(heads, tokens), 0, step)
    if type(cache) is StaticCache:
        return _static_keys(cache, index, heads, step)
    layer = paged_layer(cache, index, heads, step.make_room)
    span = layer.reserve(tokens, step.make_room)
    step.commit = layer.advance
    return _paged_view(span, step)


def own_latent(cache: Any, index: int, heads: Heads, beside: int, step: Step) -> KeyView:
    """As `own_keys`, for the two widths of latent attention, which reads only pages."""
    step.cache = cache
    if type(cache) is StaticCache:
        raise NotFusable("a latent is in a StaticCache")
    cache, index = (DynamicCache(), 0) if cache is None else (cache, index)
    layer = paged_layer(cache, index, heads, step.make_room, value_width=beside)
    span = layer.reserve(step.tokens, step.make_room)
    step.commit = layer.advance
    return _paged_view(span, step)


def _paged_view(span: PageSpan, step: Step) -> KeyView:
    fields, length = span.fields(step.tokens, step.page_memory, step.spilled), len(span)
    step.pages = span.pages
    step.held.append(fields)
    return KeyView(fields, length - step.tokens, length, functools.partial(states_of, span))


def earlier_keys(pair: tuple[Any, Any], heads: Heads, step: Step) -> KeyView:
    """Those that another block has stored. They may still be unwritten, so they are not read."""
    keys, values = pair
    if (span := span_of(keys, values)) is not None and span.is_native:
        batch, count, length, width = keys.shape
        if (batch, count, width, keys.dtype) == heads and length >= step.tokens:
            return _paged_view(span, step)
    if not _holds(pair, heads) or keys.shape[2] < step.tokens:
        raise NotFusable("the shared keys have another shape, dtype or device")
    if not (_is_head_by_head(keys) and keys.stride() == values.stride()):
        # Only the ordinary path leaves them so, and that has written them.
        keys, values = keys.contiguous(), values.contiguous()
    return _view_of(keys, values, keys.shape[2] - step.tokens, step)


def _holds(pair: tuple[Any, Any], heads: Heads) -> bool:
    batch, count, width, dtype = heads
    return all(
        is_plain(part, dtype) and part.shape == (batch, count, pair[0].shape[-2], width)
        for part in pair
    )


def _is_head_by_head(keys: Tensor) -> bool:
    _, count, length, width = keys.shape
    head_stride = keys.stride(1)
    is_roomy = head_stride % width == 0 and head_stride >= length * width
    return is_roomy and keys.stride() == (count * head_stride, head_stride, width, 1)


def _new_pair(heads: Heads, length: int) -> tuple[Tensor, Tensor]:
    batch, count, width, dtype = heads
    keys, values = torch.empty((2, batch, count, length, width), dtype=dtype, device="cpu")
    return keys, values


def _view_of(keys: Tensor, values: Tensor, past: int, step: Step) -> KeyView:
    step.held.append(pair := (keys, values))
    length, width = keys.shape[2:]
    capacity = length if keys.is_contiguous() else keys.stride(1) // width
    fields = Cache(keys.data_ptr(), values.data_ptr(), capacity, past, length)
    return KeyView(fields, past, length, lambda: pair)


def _static_keys(cache: Any, index: int, heads: Heads, step: Step) -> KeyView:
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if cache.offloading or type(layer) not in (StaticLayer, StaticSlidingWindowLayer):
        raise NotFusable("the cache has another kind of layer")
    if not layer.is_initialized:
        layer.lazy_initialization(*_new_pair(heads, 0))
    pair = layer.keys, layer.values
    if not (_holds(pair, heads) and all(map(Tensor.is_contiguous, pair))):
        raise NotFusable("the cache holds another shape, dtype or device")
    past, tokens, capacity = int(layer.get_seq_length()), step.tokens, layer.keys.shape[2]
    if 0 <= past <= capacity - tokens:
        step.commit = functools.partial(_count, layer)
        return _view_of(*pair, past, step)
    if not layer.is_sliding:
        raise NotFusable("the static cache is full")
    # The window slides, for which transformers too copies it.
    kept = min(past, capacity - 1)
    longer = _new_pair(heads, kept + tokens)
    for new, old in zip(longer, pair, strict=True):
        new[:, :, :kept] = old[:, :, min(past, capacity) - kept : min(past, capacity)]
    step.commit = functools.partial(_slide, layer, longer)
    return _view_of(*longer, kept, step)


def _count(layer: Any, tokens: int) -> None:
    layer.cumulative_length.add_(tokens)
    if layer.is_sliding:
        layer.cumulative_length_int += tokens


def _slide(layer: Any, longer: tuple[Tensor, Tensor], tokens: int) -> None:
    for own, new in zip((layer.keys, layer.values), longer, strict=True):
        own.copy_(new[:, :, -own.shape[2] :])
    layer.cumulative_length_int += tokens


def paged_layer(
    cache: Any,
    index: int,
    heads: Heads,
    make_room: Callable[[int], None],
    device: torch.device | str = "cpu",
    value_width: int | None = None,
) -> PagedLayer:
    """A fused block's layer, with its tokens in pages."""
    if not paged_cache.is_dynamic(cache):
        raise NotFusable("the cache is no DynamicCache or StaticCache in memory")
    paged_cache.extend(cache, index + 1)
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if type(layer) in PAGED_CLASSES:
        layer.__class__ = PAGED_CLASSES[type(layer)]
    if not isinstance(layer, PagedLayer):
        raise NotFusable("the cache has another kind of layer")
    if "update" in vars(cache) or "update" in vars(layer):
        raise NotFusable("the cache's update is patched")
    if not layer.fit(heads, make_room, device, value_width):
        raise NotFusable("the cache holds another shape, dtype or device")
    return layer
