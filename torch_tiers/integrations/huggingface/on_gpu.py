"""What differs for a transformers model that is under a budget on a GPU."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from torch_tiers._base.mixins import add_mixin
from torch_tiers._base.torch_private import tensors_in
from torch_tiers._base.transformers_private import CompilesOnRequest
from torch_tiers.engine.attention_backend import without_cudnn
from torch_tiers.kv import failed_call
from torch_tiers.tiers.module import hooks

_VALUES = (torch.Tensor, int, float, str, type(None))


class OnGpu(CompilesOnRequest, nn.Module):
    """A call that runs out of memory is undone and made again, once weights have given way.

    `generate` does not compile unasked: in a compiled graph weights cannot give way, and stacks of
    experts are unpacked. Inference keeps cuDNN out of attention.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)
        others = (each for each in tensors_in((args, kwargs)) if not isinstance(each, _VALUES))
        undoers = [_undoer(other) for other in others]
        with without_cudnn() if _is_inference(self, kwargs) else nullcontext():
            try:
                return super().forward(*args, **kwargs)
            except torch.OutOfMemoryError:
                if None in undoers or not hooks.recover(self):
                    raise
            for undo in filter(None, undoers):
                undo()
            return super().forward(*args, **kwargs)


def adapt(model: nn.Module) -> None:
    """Does nothing to a model that is under no budget on a GPU."""
    if hooks.is_on_gpu(model):
        add_mixin(model, OnGpu)


def _is_inference(model: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Training keeps torch's choice of attention, which a recomputation in backward must repeat."""
    if not torch.is_grad_enabled():
        return True
    caches = (each for each in kwargs.values() if isinstance(each, DynamicCache))
    return not model.training and any(_holds_tokens(x) for cache in caches for x in cache.layers)


def _undoer(cache: Any) -> Callable[[], None] | None:
    """What takes an argument back to its present state, if anything can.

    A transformers model keeps all of its state in its cache.
    """
    if type(cache) is not DynamicCache:
        return None
    if not any(map(_holds_tokens, cache.layers)):
        return functools.partial(setattr, cache, "layers", copy.deepcopy(cache.layers))
    if all(isinstance(layer, DynamicLayer) and not layer.is_sliding for layer in cache.layers):
        return functools.partial(_crop, cache, [layer.get_seq_length() for layer in cache.layers])
    return None


def _holds_tokens(layer: Any) -> bool:
    if isinstance(layer, DynamicLayer) and layer.get_seq_length():
        return True
    return any(isinstance(each, torch.Tensor) and each.ndim for each in tensors_in(vars(layer)))


def _crop(cache: Any, lengths: list[int]) -> None:
    for layer, length in zip(cache.layers, lengths, strict=True):
        own = vars(layer)
        if own.get("keys") is not None and own["keys"].numel():
            # The keys may have grown and the values not, which `crop` does not expect.
            own.update({name: own[name][..., :length, :] for name in ("keys", "values")})
        elif layer.get_seq_length() > length:
            layer.crop(length - layer.get_seq_length())
    failed_call.clear(cache)
