"""Shows the caches of several sequences to transformers as one batch, padded on the left."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionLayer

from torch_tiers.kv.snapshot import has_only_tokens, is_unused

_STATES = "conv_states", "recurrent_states"


def can_stack(cache: Any) -> bool:
    return type(cache) is DynamicCache and all(
        has_only_tokens(layer)
        or is_unused(layer)
        or (type(layer) is LinearAttentionLayer and hasattr(layer, "cumulative_length_linear"))
        for layer in cache.layers
    )


class _StackedLayer(DynamicLayer):
    """Each sample's new tokens go to its own layer."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.layers, self.is_sliding = layers, layers[0].is_sliding
        self.longest = max(layers, key=lambda layer: layer.get_seq_length())

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        new = zip(self.layers, key_states.split(1), value_states.split(1), strict=True)
        pairs = [layer.update(keys, values, *args, **kwargs) for layer, keys, values in new]
        return tuple(map(_left_padded, zip(*pairs, strict=True)))

    def get_seq_length(self) -> int:
        return self.longest.get_seq_length()

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> Any:
        return self.longest.get_mask_sizes(*args, **kwargs)


def mask(lengths: Sequence[int], width: int = 0) -> Tensor:
    columns = torch.arange(width or max(lengths), 0, -1, device="cpu")
    return (columns <= torch.tensor(lengths, device="cpu")[:, None]).long()


def stack(caches: Sequence[Any]) -> Any:
    """A cache for one call of `forward`. Then `unstack` gives each its recurrent states back."""
    stacked = copy.copy(caches[0])
    columns = zip(*(cache.layers for cache in caches), strict=True)
    stacked.layers = [
        _StackedLayer(each) if has_only_tokens(each[0]) else _stacked_states(each)
        for each in columns
    ]
    return stacked


def unstack(stacked: Any, caches: Sequence[Any]) -> None:
    for index, layer in enumerate(stacked.layers):
        for row, cache in enumerate(caches if type(layer) is LinearAttentionLayer else ()):
            own = cache.layers[index]
            own.cumulative_length_linear.add_(1)
            for name in _STATES:
                for key, state in getattr(layer, name).items():
                    if state is not None:
                        getattr(own, name)[key].copy_(state[row : row + 1])


def join(caches: Sequence[Any], length: int, batch: Any) -> None:
    """Moves them into an empty cache of `length` tokens, a layer at a time."""
    for index, layer in enumerate(batch.layers):
        layers = [cache.layers[index] for cache in caches]
        if type(layer) is LinearAttentionLayer:
            batch.layers[index] = _stacked_states(layers)
            batch.layers[index].cumulative_length_linear.fill_(length)
        elif not is_unused(layer) and layers[0].get_seq_length():
            kept = min(length, layer.sliding_window - 1) if layer.is_sliding else length
            if layer.is_sliding:
                layer.cumulative_length = length - kept
            halves = ([getattr(each, name) for each in layers] for name in ("keys", "values"))
            layer.update(*(_left_padded(half, kept) for half in halves))
        for cache in caches:
            cache.layers[index] = None


def _left_padded(states: Sequence[Tensor], length: int = 0) -> Tensor:
    length = length or max(each.shape[2] for each in states)
    _, heads, _, width = (first := states[0]).shape
    out = torch.zeros(len(states), heads, length, width, dtype=first.dtype, device=first.device)
    for row, each in zip(out.split(1), states, strict=True):
        row[:, :, length - each.shape[2] :] = each
    return out


def _stacked_states(layers: Sequence[Any]) -> Any:
    if is_unused(layers[0]):
        return layers[0]
    stacked = copy.deepcopy(max(layers, key=lambda layer: int(layer.cumulative_length_linear)))
    for name in _STATES:
        for key, state in getattr(stacked, name).items():
            if state is not None:
                getattr(stacked, name)[key] = torch.cat([getattr(x, name)[key] for x in layers])
    return stacked
