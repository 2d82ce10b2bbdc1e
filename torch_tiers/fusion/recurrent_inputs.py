"""The states of a recurrent mixer, in transformers' own layer of the cache."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
    StaticCache,
)

from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.step import Step, is_plain
from torch_tiers.kernels.decoder import Recurrence
from torch_tiers.kv.paged_cache import PagedHybridLayer

_LAYERS = LinearAttentionLayer, LinearAttentionAndFullAttentionLayer, PagedHybridLayer


class StateShapes(NamedTuple):
    """Of one sample."""

    window: tuple[int, int]
    """The convolution's columns and taps."""
    memory: tuple[int, int, int] | None = None
    """The heads, and the lines and columns of each."""
    decays: int = 1
    """How many a token has for each head."""


def states(cache: Any, index: int, shapes: StateShapes, step: Step) -> Recurrence:
    """The call updates them in place."""
    layer = None if cache is None else _find_layer(cache, index)
    forms: list[tuple[tuple[int, ...], torch.dtype]] = [((step.batch, *shapes.window), step.dtype)]
    if shapes.memory is not None:
        forms.append(((step.batch, *shapes.memory), torch.float32))
    step.cache = cache
    if layer is not None and layer.has_previous_state[0]:
        found = [layer.conv_states[0], layer.recurrent_states[0]][: len(forms)]
        for state, (shape, dtype) in zip(found, forms, strict=True):
            if not (is_plain(state, dtype) and state.shape == shape and state.is_contiguous()):
                raise NotFusable("the cache holds another shape, dtype or device")
        step.changes_cache = True
        step.commit = layer.cumulative_length_linear.add_
    else:
        step.make_room(2 * sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms))
        found = [torch.zeros(shape, dtype=dtype, device="cpu") for shape, dtype in forms]
        if layer is not None:
            step.commit = functools.partial(_begin, layer, found)
    step.held += found
    recurrence = Recurrence(*map(Tensor.data_ptr, found), noted_rows=step.tree_rows)
    if rows := step.tree_rows:
        heads, lines, cols = shapes.memory or (0, 0, 0)
        sizes = rows * shapes.window[0], rows * heads * (lines + cols + shapes.decays)
        step.make_room(sum(sizes) * torch.float32.itemsize)
        step.held.append(noted := torch.empty(sum(sizes), dtype=torch.float32, device="cpu"))
        recurrence.noted_inputs, recurrence.noted_changes = map(Tensor.data_ptr, noted.split(sizes))
    return recurrence


def _find_layer(cache: Any, index: int) -> Any:
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        raise NotFusable("the cache is no DynamicCache or StaticCache in memory")
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if type(layer) not in _LAYERS:
        raise NotFusable("the cache has another kind of layer")
    if layer.record_past:
        raise NotFusable("the cache keeps earlier states of a recurrence")
    return layer


def _begin(layer: Any, found: list[Tensor], tokens: int) -> None:
    window, *memories = found
    taps = window.shape[-1]
    layer.update_conv_state(window, conv_kernel_size=taps)  # This counts the window as tokens.
    layer.dtype = window.dtype  # It sets that only if the layer has had no keys yet.
    for memory in memories:
        layer.update_recurrent_state(memory)
    layer.cumulative_length_linear.add_(tokens - taps)
