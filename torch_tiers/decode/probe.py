"""Proves that the native block does what a block's own code does.

The probe runs both on a twin: the block's classes and settings over small random weights. So it
takes milliseconds, fetches no weight, and compares in fp32, where a wrong detail stands out.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import DynamicCache

from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import child_table, uncompile, without_modes
from torch_tiers._base.transformers_private import (
    ATTENTION_KEY,
)
from torch_tiers.decode.matchers import NotFusable, Parts
from torch_tiers.decode.runner import Runner
from torch_tiers.quant.quantize import quantize_tensor

_WIDTH, _TOKENS = 32, 5
_TOLERANCE = 1e-4
# Rounding to int8 now and then turns a difference in the last bit into one of half a percent.
# That is chance, and passes with other input. A difference in the code does not.
_ATTEMPTS = 4
# Large queries and values bring out clipping, and a far position any scaling by position.
_GAINS = (100.0, 0.02, 100.0, 0.01, 2.0, 1.0, 1.0)
_FAR_POSITION = 1 << 22
_MODULE_STATE = frozenset(vars(nn.Module()))


def check(block: nn.Module) -> None:
    """Raises `NotFusable` unless a prompt and its next token come out the same on both paths."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), without_modes():
        for seed in range(_ATTEMPTS):
            random = _Random(seed)
            try:
                if _agrees(_twin(block, random), random):
                    return
            except Exception as error:
                # The twin runs foreign code, and however that fails, the block is not the pattern.
                raise NotFusable(f"the probe failed ({type(error).__name__}: {error})") from error
    raise NotFusable("the block computes something else than the pattern")


class _Random:
    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")


def bare_copy(module: nn.Module, *, children: bool = True) -> Any:
    """The same classes and settings, without tensors, hooks or mixins."""
    twin: Any = object.__new__(original_class(module))
    nn.Module.__init__(twin)
    settings = vars(module).items()
    vars(twin).update((k, v) for k, v in settings if k not in _MODULE_STATE and k != "forward")
    uncompile(twin)
    twin.training = False
    if children:
        child_table(twin).update((k, bare_copy(v)) for k, v in child_table(module).items())
    return twin


def _twin(block: nn.Module, random: _Random) -> Any:
    parts, twin = Parts(block), bare_copy(block)
    twins = {id(part): twin.get_submodule(name) for name, part in block.named_modules()}
    shape = parts.shape
    kv_heads = min(shape.kv_heads, 2)
    heads = shape.heads // shape.kv_heads * kv_heads
    small = dataclasses.replace(
        shape, width=_WIDTH, inner_width=_WIDTH, heads=heads, kv_heads=kv_heads
    )
    for product, size, gain in zip(parts.products, small.matrix_shapes, _GAINS, strict=True):
        own = twins[id(product)]
        packed = quantize_tensor(random(*size) * (gain / size[1] ** 0.5), "int8")
        own.weight = nn.Parameter(packed, requires_grad=False)
        bias = None if product.bias is None else nn.Parameter(random(size[0]) * gain)
        own.register_parameter("bias", bias)
    for norm, width in zip(parts.norms, small.vector_sizes, strict=False):
        own = twins[id(norm)]
        own.weight = nn.Parameter(1 + random(width) / 4)
        if hasattr(own, "normalized_shape"):
            own.normalized_shape = (width,)
    twin.self_attn.config = copy.copy(parts.config)
    return twin


def _agrees(twin: nn.Module, random: _Random) -> bool:
    runner = Runner(Parts(twin))
    caches, position = (DynamicCache(), DynamicCache()), _FAR_POSITION
    # A model may switch between the two at any time, and each has code of its own.
    for tokens, attention in (_TOKENS, "sdpa"), (1, "eager"):
        vars(runner.parts.config)[ATTENTION_KEY] = attention
        x = random(2, tokens, _WIDTH)
        # One sample is so faint that a norm's epsilon counts.
        x[1] *= max(runner.shape.epsilons[0] ** 0.5, 1e-6)
        angles = (random(2, tokens, runner.shape.head_width // 2) * 2).repeat(1, 1, 2)
        options = {
            "attention_mask": None,
            "position_embeddings": (angles.cos(), angles.sin()),
            "position_ids": torch.arange(position, position + tokens, device="cpu")[None],
            "use_cache": True,
        }
        expected = twin(x.clone(), cache=caches[0], **options)
        actual = runner(x, {"cache": caches[1], **options})
        if not isinstance(expected, torch.Tensor) or not _is_close(actual - x, expected - x):
            return False
        position += tokens
    theirs, ours = (cache.layers[runner.parts.layer_index] for cache in caches)
    return _is_close(ours.keys, theirs.keys) and _is_close(ours.values, theirs.values)


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return actual.shape == expected.shape and bool(
        (actual - expected).norm() <= _TOLERANCE * expected.norm()
    )
