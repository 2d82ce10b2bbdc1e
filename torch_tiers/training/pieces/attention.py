"""Attention under a mask that never exists whole, for a piece of the queries at a time.

torch's fused attention takes memory in proportion to the length, but a mask has a value for each
pair of tokens. Padding, packed samples and sliding windows all need one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_tiers._base.torch_private import (
    cpu_attention,
    cpu_attention_backward,
    without_subclass_functions,
    wrapper_tensor,
)
from torch_tiers._base.units import round_up
from torch_tiers.quant.tensor import call_converted
from torch_tiers.training.gradient_sums import wide_dtype

MaskRows = Callable[[int, int], Tensor]
"""Makes the mask of the queries from `start` to `stop`: [batch, 1, stop - start, keys] of bool."""

# torch's kernel takes fewer queries than this in tiles that are too small to be fast.
_LEAST_QUERIES = 192
# Pieces are whole tiles of that kernel. For each size of a partial tile, its backward has oneDNN
# compile products in half precision, and keep about 5 MiB of them for the life of the process.
_TILE_QUERIES, _TILE_KEYS = 256, 512


class LazyMask(Tensor):
    """A mask that attention makes in pieces. Any other use makes it whole, once."""

    _rows: MaskRows
    _whole: Tensor | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclass_functions():
            if func is not F.scaled_dot_product_attention:
                return func(*args, **kwargs)
            result = _attend(*args, **kwargs)
            return _on_whole(func, args, kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with without_subclass_functions():
            return _on_whole(func, args, kwargs or {})


def lazy_mask(rows: MaskRows, shape: torch.Size, device: torch.device) -> Tensor:
    strides = tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))
    mask: Any = wrapper_tensor(LazyMask, shape, strides, 0, torch.bool, device)
    mask._rows = rows
    return mask


def _on_whole(func: Any, args: Any, kwargs: Any) -> Any:
    return call_converted(func, _made_whole, args, kwargs)


def _made_whole(value: Any) -> Any:
    if not isinstance(value, LazyMask):
        return value
    if value._whole is None:
        value._whole = value._rows(0, value.shape[-2]).contiguous()
    return value._whole


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None for a call that torch's fused kernel for the CPU does not take."""
    parts = [query, key, value]
    if not isinstance(attn_mask, LazyMask) or attn_mask._whole is not None:
        return None
    if dropout_p or is_causal or not (query.is_cpu or query.is_meta):
        return None
    if any(type(part) is not Tensor or part.ndim != 4 or part.stride(-1) != 1 for part in parts):
        return None
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    if {key.shape, value.shape} != {(batch, heads, keys, width)}:
        return None
    if attn_mask.shape != (batch, 1, queries, keys):
        return None
    if torch.is_autocast_enabled("cpu") and query.dtype is not torch.float64:
        parts = [part.to(torch.get_autocast_dtype("cpu")) for part in parts]
    if len({part.dtype for part in parts}) > 1:
        return None
    return _MaskedAttention.apply(attn_mask._rows, scale, *parts)


class _MaskedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: MaskRows, scale: float | None, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        # Tokens before heads, as the kernel lays them out and the next layer reads them.
        out = torch.empty_permuted(
            query.shape, (0, 2, 1, 3), dtype=query.dtype, device=query.device
        )
        logsumexp = query.new_empty(query.shape[:-1], dtype=wide_dtype(query.dtype))
        for own, seen, bias in _pieces(rows, query):
            out[own], logsumexp[own] = cpu_attention(
                query[own], key[seen], value[seen], attn_mask=bias, scale=scale
            )
        ctx.rows, ctx.scale = rows, scale
        ctx.save_for_backward(query, key, value, out, logsumexp)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, logsumexp = ctx.saved_tensors
        for_query = torch.empty_like(query)
        for_key, for_value = (torch.zeros_like(x, dtype=wide_dtype(x.dtype)) for x in (key, value))
        for own, seen, bias in _pieces(ctx.rows, query):
            saved = query[own], key[seen], value[seen], out[own], logsumexp[own]
            for_query[own], key_term, value_term = cpu_attention_backward(
                gradient[own], *saved, 0.0, False, attn_mask=bias, scale=ctx.scale
            )
            for_key[seen].add_(key_term)
            for_value[seen].add_(value_term)
            del key_term, value_term  # Before the next are made.
        return None, None, for_query, for_key.to(key.dtype), for_value.to(value.dtype)


_Tokens = tuple[slice, slice, slice]


def _pieces(rows: MaskRows, query: Tensor) -> Iterator[tuple[_Tokens, _Tokens, Tensor]]:
    """Some queries, the run of keys that any of them sees, and the bias of each such pair."""
    _, heads, queries, width = query.shape
    tiles = heads * width // 2 // _TILE_QUERIES  # The bias is half as large as the keys.
    step = max(tiles * _TILE_QUERIES, _LEAST_QUERIES)
    allowed, forbidden = query.new_zeros(()), query.new_full((), -math.inf)
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        mask = rows(start, stop)
        seen = slice(None) if query.is_meta else _seen_keys(mask)
        bias = torch.where(mask[..., seen], allowed, forbidden)
        del mask
        yield _tokens(slice(start, stop)), _tokens(seen), bias


def _seen_keys(mask: Tensor) -> slice:
    """Queries that see nothing get one tile, which stays forbidden to them."""
    seen = mask.view(torch.uint8).amax((0, 1, 2)).nonzero()
    first, last = (int(seen[0]), int(seen[-1])) if len(seen) else (0, 0)
    return slice(first - first % _TILE_KEYS, round_up(last + 1, _TILE_KEYS))


def _tokens(span: slice) -> _Tokens:
    return slice(None), slice(None), span
