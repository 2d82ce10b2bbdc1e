"""Checks that a call is one that the native block reproduces, and finds its addresses."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from torch_tiers._base.torch_private import has_modes, is_transformed
from torch_tiers._base.transformers_private import (
    ATTENTION_KEY,
    OUTPUT_ATTENTIONS_KEY,
)
from torch_tiers.decode.matchers import NotFusable
from torch_tiers.kernels.decoder import Mask

_UNDERSTOOD = frozenset(
    {"attention_mask", "position_embeddings", "cache"}
    # These reach a block, which does nothing with them.
    | {"position_ids", "use_cache", "output_hidden_states", "num_items_in_batch", "shift_labels"}
)
_SEE_ALL = Mask.SEE_ALL, 0, 0, 0, 0
_kind = attrgetter("dtype", "is_cpu", "layout", "is_nested")


def check_torch_state() -> None:
    if torch.is_grad_enabled():
        raise NotFusable("gradients are enabled")
    if torch.is_autocast_enabled("cpu"):
        raise NotFusable("autocast is on")
    if has_modes() or is_transformed():
        raise NotFusable("a mode, tracer or transform is watching the ops")


def check_options(options: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """`settings` is the config's `__dict__`, as its attributes take microseconds each."""
    if options.get("output_attentions", settings.get(OUTPUT_ATTENTIONS_KEY)):
        raise NotFusable("attention outputs are wanted")
    if not _UNDERSTOOD.issuperset(options):
        for name in options.keys() - _UNDERSTOOD - {"output_attentions"}:
            if options[name] is not None:
                raise NotFusable(f"the argument {name} is given")


def _is_plain(tensor: Any, dtype: torch.dtype) -> bool:
    """Whether the library can read a tensor at its address, as `dtype`."""
    return (
        type(tensor) is Tensor
        and _kind(tensor) == (dtype, True, torch.strided, False)
        and not tensor.is_neg()
        and tensor.data_ptr() != 0
    )


def hidden_sizes(x: Any, dtype: torch.dtype, width: int) -> tuple[int, int]:
    """The batch and the tokens of a block's input."""
    if dtype is torch.float64 or not _is_plain(x, dtype):
        raise NotFusable("the input is no plain CPU tensor of the weights' dtype, or is float64")
    if len(shape := x.shape) != 3 or shape[2] != width:
        raise NotFusable("the input has an unusual shape")
    return shape[0], shape[1]


def angles(
    options: Mapping[str, Any], dtype: torch.dtype, wanted: tuple[int, int, int]
) -> tuple[Tensor, Tensor, int]:
    """The cosines, the sines, and the stride from one sample's to the next."""
    given, (_, tokens, width) = options.get("position_embeddings"), wanted
    if not (
        isinstance(given, (tuple, list))
        and len(given) == 2
        and _is_plain(cos := given[0], dtype)
        and _is_plain(sin := given[1], dtype)
        and (shape := cos.shape) == sin.shape
        and shape in (wanted, (1, tokens, width))
    ):
        raise NotFusable("the rotary embedding has an unusual shape or dtype")
    return cos.contiguous(), sin.contiguous(), tokens * width * (shape[0] > 1)


def mask_fields(
    mask: Any, dtype: torch.dtype, wanted: tuple[int, int, int, int], settings: Mapping[str, Any]
) -> tuple[int, ...]:
    """A mask over scores of the `wanted` shape, as fields of a `tt_pass`."""
    attention = settings.get(ATTENTION_KEY)
    if attention not in ("sdpa", "eager"):
        raise NotFusable(f"the attention implementation is {attention}")
    if mask is None:
        if attention == "eager" or wanted[2] == 1:
            return _SEE_ALL
        if wanted[2] == wanted[3]:
            return Mask.SEE_EARLIER, 0, 0, 0, 0
        raise NotFusable("several tokens follow a cache without a mask")
    is_boolean = attention == "sdpa" and _is_plain(mask, torch.bool)
    if not (
        (is_boolean or _is_plain(mask, dtype))
        and mask.ndim == 4
        and mask.shape[3] == wanted[3]
        and all(size in (1, full) for size, full in zip(mask.shape, wanted, strict=True))
        and (mask.stride(3) == 1 or wanted[3] == 1)
    ):
        raise NotFusable("the mask has an unusual shape or dtype")
    kind = Mask.SEE_WHERE_TRUE if is_boolean else Mask.ADD_TO_SCORES
    return kind, mask.data_ptr(), *mask.expand(wanted).stride()[:3]
