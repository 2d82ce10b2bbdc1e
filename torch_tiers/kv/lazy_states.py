"""The keys and values that a paged cache gives to a model's own attention code.

They have a shape and no memory. torch's `scaled_dot_product_attention` over them runs on the pages,
also after transformers has repeated their heads. Any other use reads them into a plain tensor. So
no model's attention is replaced or guessed at.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers._base.code_origin import is_called_by_model
from torch_tiers._base.torch_private import without_subclass_functions, wrapper_tensor
from torch_tiers.kv.copies import Copies, forget_unheld
from torch_tiers.kv.page_span import PageSpan

_ATTRIBUTES = (
    "shape dtype device ndim layout requires_grad grad_fn is_cpu is_cuda is_meta is_nested"
)
_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.__len__}
_GETTERS = tuple(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split())
_NEW_AXIS = slice(None), slice(None), None, slice(None), slice(None)


class PagedStates(Tensor):
    """The keys (`which` 0) or values of a span, with each head repeated as its shape says."""

    span: PageSpan
    which: int
    dense: Tensor | None
    copies: Copies | None
    """Unless None, those of the layer whose own tokens these are."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_metadata(func):
            with without_subclass_functions():
                return func(*args, **kwargs)
        with without_subclass_functions():
            if func is F.scaled_dot_product_attention:
                result = _attend(*args, **kwargs)
            else:
                result = None if kwargs else _followed(func, *args)
        return _on_values(func, args, kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _on_values(func, args, kwargs or {})


def states_of(span: PageSpan, copies: Copies | None = None) -> tuple[Tensor, Tensor]:
    return _states(span, 0, span.size(0), copies), _states(span, 1, span.size(1), copies)


def span_of(keys: Any, values: Any) -> PageSpan | None:
    """The span that both stand for, unless one has been read and so may have been changed."""
    if type(keys) is type(values) is PagedStates and keys.dense is values.dense is None:
        return (
            keys.span if keys.span is values.span and (keys.which, values.which) == (0, 1) else None
        )
    return None


def is_metadata(func: Any) -> bool:
    return func in _GETTERS or func in _METADATA


def without_memory(cls: type[Tensor], size: tuple[int, ...], span: PageSpan) -> Any:
    stride = tuple(math.prod(size[dim + 1 :]) for dim in range(len(size)))
    return wrapper_tensor(cls, size, stride, 0, span.shape.layout.dtype, span.device)


def _states(span: PageSpan, half: int, size: tuple[int, ...], copies: Copies | None) -> Tensor:
    states = without_memory(PagedStates, size, span)
    states.span, states.which, states.dense, states.copies = span, half, None, copies
    return states


def _followed(func: Any, x: Any = None, *rest: Any) -> Tensor | None:
    """The three steps that repeat each head, and a move to where the states are already."""
    if type(x) is not PagedStates or x.dense is not None:
        return None
    if func is Tensor.to and all(each in (x.device, x.dtype) for each in rest):
        return x
    size: tuple[int, ...] | None
    batch, heads, length, width = x.span.size(x.which)
    if func is Tensor.__getitem__ and x.shape == (batch, heads, length, width):
        is_new_axis = type(rest[0]) is tuple and not any(map(torch.is_tensor, rest[0]))
        size = (batch, heads, 1, length, width) if is_new_axis and rest[0] == _NEW_AXIS else None
    elif func is Tensor.expand and x.ndim == len(rest) == 5 and x.shape[2] == 1 <= rest[2]:
        size = batch, heads, rest[2], length, width
    elif func is Tensor.reshape and x.ndim == 5:
        size = batch, heads * x.shape[2], length, width
    else:
        return None
    is_step = size is not None and (func is Tensor.__getitem__ or size == rest)
    if size is None or not is_step:
        return None
    is_view = math.prod(size) == math.prod(x.span.size(x.which))
    return _states(x.span, x.which, size, x.copies if is_view else None)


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
    """None for a call that the native kernel does not cover."""
    span, mask = span_of(key, value), attn_mask
    if span is None or not span.is_native or dropout_p or torch.is_autocast_enabled("cpu"):
        return None
    if not (_is_plain(query, key) and query.dtype is key.dtype and key.shape == value.shape):
        return None
    (batch, heads, tokens, width), length = query.shape, len(span)
    if key.ndim != 4 or (batch, width) != (key.shape[0], key.shape[3]) or not tokens:
        return None
    if heads % key.shape[1] or not (enable_gqa or heads == key.shape[1]):
        return None
    # torch counts a causal call's queries from the first key, and the kernel from the last.
    if is_causal and (mask is not None or tokens != length):
        return None
    if mask is not None:
        scores = batch, heads, tokens, length
        if not (_is_plain(mask, key) and mask.dtype in (torch.bool, query.dtype)):
            return None
        if mask.shape[3] != length or any(
            n not in (1, m) for n, m in zip(mask.shape, scores, strict=True)
        ):
            return None
        mask = (mask if mask.stride(3) == 1 else mask.contiguous()).expand(scores)
    return span.attend(query, mask, is_causal, width**-0.5 if scale is None else scale)


def _is_plain(tensor: Tensor, like: Tensor) -> bool:
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    is_here = tensor.device == like.device or like.is_meta
    return type(tensor) is Tensor and tensor.ndim == 4 and is_here and not is_tracked


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def value(each: Any) -> Any:
        if type(each) in (list, tuple):
            return type(each)(map(value, each))
        if type(each) is not PagedStates:
            return each
        if each.dense is None:
            forget_unheld()
            each.dense = _read(each)
        # A model's own attention only reads, and comparing would double what that costs.
        if each.copies is not None and not is_called_by_model():
            each.copies.add(each.which, each.dense, len(each.span))
            each.copies = None
        return each.dense

    return func(*value(args), **{name: value(each) for name, each in kwargs.items()})


def _read(states: PagedStates) -> Tensor:
    rows, shape = states.span.read(states.which), states.shape
    if shape == rows.shape:
        return rows
    repeats = shape[2] if len(shape) == 5 else shape[1] // rows.shape[1]
    return rows[:, :, None].expand(-1, -1, repeats, -1, -1).reshape(shape)
