"""The two states of a delta net, in transformers' own layer of the cache."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, LinearAttentionLayer, StaticCache

from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.step import Step, is_plain
from torch_tiers.kernels.decoder import Recurrence

Shape = tuple[int, ...]


def states(
    cache: Any, index: int, window_shape: Shape, memory_shape: Shape, step: Step
) -> Recurrence:
    """The call updates both states in place."""
    layer = None if cache is None else _find_layer(cache, index)
    step.cache = cache
    if layer is not None and layer.has_previous_state[0]:
        window, memory = layer.conv_states[0], layer.recurrent_states[0]
        for state, shape, dtype in (
            (window, window_shape, step.dtype),
            (memory, memory_shape, torch.float32),
        ):
            if not (is_plain(state, dtype) and state.shape == shape and state.is_contiguous()):
                raise NotFusable("the cache holds another shape, dtype or device")
        step.changes_cache = True
        step.commit = layer.cumulative_length_linear.add_
    else:
        step.make_room(2 * math.prod(memory_shape) * torch.float32.itemsize)
        window = torch.zeros(window_shape, dtype=step.dtype, device="cpu")
        memory = torch.zeros(memory_shape, dtype=torch.float32, device="cpu")
        if layer is not None:
            step.commit = functools.partial(_begin, layer, window, memory)
    step.held += window, memory
    recurrence = Recurrence(window.data_ptr(), memory.data_ptr(), noted_rows=step.tree_rows)
    if rows := step.tree_rows:
        _, heads, key_width, value_width = memory_shape
        sizes = rows * window_shape[1], rows * heads * (key_width + value_width + 1)
        step.make_room(sum(sizes) * torch.float32.itemsize)
        step.held.append(noted := torch.empty(sum(sizes), dtype=torch.float32, device="cpu"))
        recurrence.noted_inputs, recurrence.noted_changes = map(Tensor.data_ptr, noted.split(sizes))
    return recurrence


def _find_layer(cache: Any, index: int) -> Any:
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        raise NotFusable("the cache is no DynamicCache or StaticCache in memory")
    if index >= len(cache.layers) or type(layer := cache.layers[index]) is not LinearAttentionLayer:
        raise NotFusable("the cache has another kind of layer")
    if layer.record_past:
        raise NotFusable("the cache keeps earlier states of a delta net")
    return layer


def _begin(layer: Any, window: torch.Tensor, memory: torch.Tensor, tokens: int) -> None:
    taps = window.shape[-1]
    layer.update_conv_state(window, conv_kernel_size=taps)  # This counts the window as tokens.
    layer.update_recurrent_state(memory)
    layer.cumulative_length_linear.add_(tokens - taps)
