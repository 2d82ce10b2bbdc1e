"""Lets the layers of a transformers `DynamicCache` grow in place.

A layer's `keys` and `values` become views of a larger mapping, whose pages count as memory only
once they are written. They stay plain tensors, and no tensor that anyone holds is ever changed.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from torch_tiers._base.mappings import mapping
from torch_tiers._base.torch_private import storage_users
from torch_tiers._base.units import KiB
from torch_tiers.decode.not_fusable import NotFusable
from torch_tiers.kernels.decoder import pack_cache

Heads = tuple[int, int, int, torch.dtype]
"""The batch, the key heads, their width and their dtype."""

# In tokens of the whole batch: Linux refuses a mapping larger than RAM, however little is written.
_FIRST_CAPACITY = 4096
# Growth by less than this is not worth a measurement of the process's memory.
_NOTABLE_BYTES = 64 * KiB


class KvBuffer:
    """Keys and values as [2, batch, heads, capacity, width], of which `start:end` are in use."""

    def __init__(self, heads: Heads, capacity: int) -> None:
        batch, count, width, dtype = self.heads = heads
        self.token_bytes = width * dtype.itemsize
        # Heads start at whole pages, so that each wastes less than one.
        self.page_tokens = max(mmap.PAGESIZE // self.token_bytes, 1)
        self.capacity = capacity = -(-capacity // self.page_tokens) * self.page_tokens
        self.half_bytes = batch * count * capacity * self.token_bytes
        memory = mapping(2 * self.half_bytes, is_sparse=True)
        with torch.inference_mode(False):
            self.memory = torch.frombuffer(memory, dtype=dtype)
        self.address = self.memory.data_ptr()
        self.start = self.end = self.touched = 0
        self.keys: Tensor | None = None
        self.values: Tensor | None = None
        self._strides = count * capacity * width, capacity * width, width, 1
        self._half = batch * count * capacity * width

    def views(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        batch, count, width, _ = self.heads
        size, view = (batch, count, end - start, width), self.memory.as_strided
        offset = start * width
        return view(size, self._strides, offset), view(size, self._strides, offset + self._half)

    def show(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        self.start, self.end = start, end
        self.keys, self.values = shown = self.views(start, end)
        return shown

    def fields(self, past: int, tokens: int) -> bytes:
        """The `tt_cache` of new tokens that see the last `past` ones."""
        keys = self.address + (self.end - past) * self.token_bytes
        return pack_cache(keys, keys + self.half_bytes, self.capacity, past, past + tokens)

    def touch(self, end: int, make_room: Callable[[int], None]) -> None:
        """Announces the pages that writing up to `end` will add."""
        end = -(-end // self.page_tokens) * self.page_tokens
        nbytes = (end - self.touched) * 2 * self.half_bytes // self.capacity
        if nbytes >= _NOTABLE_BYTES:
            make_room(nbytes)
        self.touched = max(end, self.touched)

    def take_back(self, keys: Tensor, values: Tensor) -> bool:
        """Goes on from a cropped part, unless someone else can still see what follows it."""
        self.keys = self.values = None
        start, rest = divmod(keys.data_ptr() - self.address, self.token_bytes)
        if (
            rest == 0
            and 0 <= start <= start + keys.shape[2] <= self.end
            and values.data_ptr() - keys.data_ptr() == self.half_bytes
            and keys.stride() == values.stride() == self._strides
            and (start + keys.shape[2] == self.end or storage_users(self.memory) == 3)
        ):
            self.start, self.end = start, start + keys.shape[2]
            return True
        return False


class GrowingLayer(DynamicLayer):
    """Lets go of the buffer whenever transformers replaces the tensors that it holds."""

    kv_buffer: KvBuffer | None = None
    keys: Any
    values: Any

    def _leave_room(self, method: str, *args: Any, **kwargs: Any) -> Any:
        self.kv_buffer = None
        return getattr(super(), method)(*args, **kwargs)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return self._leave_room("update", *args, **kwargs)

    def reset(self) -> None:
        self._leave_room("reset")

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._leave_room("batch_repeat_interleave", repeats)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._leave_room("batch_select_indices", indices)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Moves the beams back into the buffer, whose pages are there already."""
        kv_buffer = self.kv_buffer
        self._leave_room("reorder_cache", beam_idx)
        if kv_buffer is None or kv_buffer.keys is None or kv_buffer.keys.shape != self.keys.shape:
            return
        kv_buffer.keys = kv_buffer.values = None
        if storage_users(kv_buffer.memory) == 1 and self.keys.dtype == kv_buffer.heads[3]:
            keys, values = kv_buffer.show(kv_buffer.start, kv_buffer.end)
            self.keys, self.values = keys.copy_(self.keys), values.copy_(self.values)
            self.kv_buffer = kv_buffer

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is transformers' own layer, with no more than the tokens in use."""
        state = dict(vars(self))
        if state.pop("kv_buffer", None) is not None and self.keys is not None:
            state |= {"keys": self.keys.clone(), "values": self.values.clone()}
        if self.is_sliding:
            return DynamicSlidingWindowLayer, (self.sliding_window,), state
        return DynamicLayer, (), state


class GrowingSlidingLayer(GrowingLayer, DynamicSlidingWindowLayer):
    pass


_GROWING = {
    DynamicLayer: GrowingLayer,
    GrowingLayer: GrowingLayer,
    DynamicSlidingWindowLayer: GrowingSlidingLayer,
    GrowingSlidingLayer: GrowingSlidingLayer,
}


def find_layer(cache: Any, index: int, heads: Heads) -> tuple[Any, int]:
    """A block's layer, and how many of its tokens the next ones attend to."""
    if type(cache) is not DynamicCache or cache.offloading:
        raise NotFusable("the cache is no DynamicCache or StaticCache in memory")
    layers = cache.layers
    while len(layers) <= index and cache.layer_class_to_replicate is not None:
        layers.append(cache.layer_class_to_replicate())
    if len(layers) <= index or type(layer := layers[index]) not in _GROWING:
        raise NotFusable("the cache has another kind of layer")
    kv_buffer, keys = layer.__dict__.get("kv_buffer"), layer.keys
    if (
        kv_buffer
        and keys is not None
        and keys is kv_buffer.keys
        and layer.values is kv_buffer.values
    ):
        length, fits = kv_buffer.end - kv_buffer.start, kv_buffer.heads == heads
    elif not layer.is_initialized or keys.numel() == 0:
        length, fits = 0, True
    else:
        batch, count, width, dtype = heads
        length = keys.shape[-2]
        fits = all(
            type(part) is Tensor
            and part.is_cpu
            and (part.shape, part.dtype) == ((batch, count, length, width), dtype)
            for part in (keys, layer.values)
        )
    if not fits:
        raise NotFusable("the cache holds another shape, dtype or device")
    return layer, min(length, layer.sliding_window - 1) if layer.is_sliding else length


def reserve(layer: Any, heads: Heads, tokens: int, make_room: Callable[[int], None]) -> KvBuffer:
    """The layer's buffer, with space for `tokens` more. What the layer shows stays the same."""
    kv_buffer, keys, values = layer.__dict__.get("kv_buffer"), layer.keys, layer.values
    length = keys.shape[2] if layer.is_initialized and keys.numel() else 0
    if not (
        kv_buffer
        and length
        and kv_buffer.heads == heads
        and (
            (keys is kv_buffer.keys and values is kv_buffer.values)
            or kv_buffer.take_back(keys, values)
        )
        and kv_buffer.end + tokens <= kv_buffer.capacity
        and not (layer.is_sliding and kv_buffer.start > _slack(layer))
    ):
        kv_buffer = KvBuffer(heads, max(2 * (length + tokens), _FIRST_CAPACITY // heads[0]))
        if length:
            kv_buffer.touch(length, make_room)
            own_keys, own_values = kv_buffer.show(0, length)
            layer.keys, layer.values = own_keys.copy_(keys), own_values.copy_(values)
        layer.__class__, layer.kv_buffer = _GROWING[type(layer)], kv_buffer
    if kv_buffer.end + tokens > kv_buffer.touched:
        kv_buffer.touch(kv_buffer.end + tokens, make_room)
    return kv_buffer


def advance(layer: Any, kv_buffer: KvBuffer, tokens: int) -> None:
    """Shows the tokens that have been written after the buffer's end."""
    start, end = kv_buffer.start, kv_buffer.end + tokens
    if not layer.is_initialized:
        layer.lazy_initialization(kv_buffer.memory, kv_buffer.memory)
    if layer.is_sliding:
        layer.cumulative_length += tokens
        if not layer.record_past:
            start = max(start, end - layer.sliding_window + 1)
    layer.keys, layer.values = kv_buffer.show(start, end)


def _slack(layer: Any) -> int:
    """How far a window slides before it moves to new pages, and frees those behind it."""
    return max(layer.sliding_window // 8, 32)
