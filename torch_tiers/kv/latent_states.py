"""Keeps latent attention's own code from making every head's keys and values at once.

For DeepSeek V3 those are 70 times the layer's cache. So over a long cache in pages, the model gets
tensors without memory, and torch's attention over them expands a run of tokens at a time. The
model's own modules still do that, so adapters and hooks count. Any other use expands them all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_tiers._base.code_reach import foreign_in
from torch_tiers._base.mixins import add_mixin, original_class
from torch_tiers._base.torch_private import without_subclass_functions
from torch_tiers.kv.lazy_states import is_metadata, span_of, without_memory
from torch_tiers.kv.page_span import PageSpan
from torch_tiers.tiers.module.materialize import RemovableMixin

RUN_TOKENS = 512
_Expand = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(eq=False)
class _Expansion:
    span: PageSpan
    expand: _Expand

    @functools.cached_property
    def latent(self) -> tuple[Tensor, Tensor]:
        return self.span.read(0), self.span.read(1)

    @functools.cached_property
    def whole(self) -> tuple[Tensor, Tensor]:
        return self.run(slice(None))

    def run(self, tokens: slice) -> tuple[Tensor, Tensor]:
        return self.expand(*(each[:, :, tokens] for each in self.latent))


class ExpandedStates(Tensor):
    """The keys (`which` 0) or values of every head."""

    expansion: _Expansion
    which: int

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_functions():
            if is_metadata(func):
                return func(*args, **kwargs or {})
            is_attention = func is F.scaled_dot_product_attention
            result = _attend(*args, **kwargs or {}) if is_attention else None
        return cls.__torch_dispatch__(func, types, args, kwargs) if result is None else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def value(each: Any) -> Any:
            if type(each) in (list, tuple):
                return type(each)(map(value, each))
            return each.expansion.whole[each.which] if type(each) is cls else each

        return func(*value(args), **{name: value(each) for name, each in (kwargs or {}).items()})


class ExpandsInRuns(RemovableMixin, nn.Module):
    """The mixin of the attention module."""

    def expand_kv(self, latent: Tensor, shared: Tensor) -> tuple[Tensor, ...]:
        expand: _Expand = super().expand_kv  # type: ignore[misc]
        span = None if torch.compiler.is_compiling() else span_of(latent, shared)
        if span is None or len(span) <= RUN_TOKENS or not _is_shipped(original_class(self)):
            return expand(latent, shared)
        expansion, attention = _Expansion(span, expand), vars(self)
        pair = []
        for which, name in enumerate(("qk_head_dim", "v_head_dim")):
            size = len(latent), attention["num_heads"], len(span), attention[name]
            pair.append(states := without_memory(ExpandedStates, size, span))
            states.expansion, states.which = expansion, which
        return tuple(pair)


def expand_in_runs(model: nn.Module) -> None:
    for part in model.modules():
        sizes = vars(part).keys() >= {"num_heads", "qk_head_dim", "v_head_dim"}
        if sizes and _is_shipped(original_class(part)):
            add_mixin(part, ExpandsInRuns)


def _is_shipped(cls: Any) -> bool:
    """transformers' own way treats each token by itself. Another's may not."""
    function = getattr(cls, "expand_kv", None)
    is_usual = function is not None and function.__code__.co_argcount == 3
    return is_usual and not foreign_in(function, "expand_kv")  # type: ignore[arg-type]


def _attend(
    query: Tensor,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """With a running softmax in fp32. None for a call that this does not cover."""
    if not (type(key) is type(value) is ExpandedStates and key.expansion is value.expansion):
        return None
    mask, length = attn_mask, key.shape[2]
    is_usual = (key.which, value.which) == (0, 1) and query.shape[:2] == key.shape[:2]
    if not is_usual or dropout_p or (mask is not None and mask.shape[-1] != length):
        return None
    queries = query.float() * (query.shape[3] ** -0.5 if scale is None else scale)
    peak = queries.new_full((*query.shape[:3], 1), torch.finfo(torch.float32).min)
    total, out = torch.zeros_like(peak), queries.new_zeros(*query.shape[:3], value.shape[3])
    for start in range(0, length, RUN_TOKENS):
        tokens = slice(start, start + RUN_TOKENS)
        keys, values = key.expansion.run(tokens)
        scores = queries @ keys.float().mT
        seen = None if mask is None else mask[..., tokens]
        if is_causal:
            seen = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril(-start)
        if seen is not None:
            is_flags = seen.dtype is torch.bool
            scores = scores.masked_fill(~seen, -torch.inf) if is_flags else scores + seen
        peak, before = torch.maximum(peak, scores.amax(-1, keepdim=True)), peak
        scores, shrink = (scores - peak).exp(), (before - peak).exp()
        total = total * shrink + scores.sum(-1, keepdim=True)
        out = out * shrink + scores @ values.float()
        del keys, values, scores
    # A query that sees nothing gives zeros, as in torch.
    return (out / total.masked_fill(total == 0, 1)).to(query.dtype)
