"""Checks that a call is one that the native block reproduces, and finds its addresses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_tiers._torch_private import has_modes, is_transformed
from torch_tiers.fusion.pattern import Uncovered
from torch_tiers.kernels.decoder import Mask
from torch_tiers.kernels.layout import DTYPE_NUMBERS

_UNDERSTOOD = frozenset(
    {"attention_mask", "position_embeddings", "cache"}
    # These reach a block, which does nothing with them.
    | {"position_ids", "use_cache", "output_hidden_states", "num_items_in_batch", "shift_labels"}
)


def check_surroundings() -> None:
    if torch.is_grad_enabled():
        raise Uncovered("gradients are enabled")
    if torch.is_autocast_enabled("cpu"):
        raise Uncovered("autocast is on")
    if has_modes() or is_transformed():
        raise Uncovered("a mode, tracer or transform is watching the ops")


def check_options(options: Mapping[str, Any], config: Any) -> None:
    settings = config.__dict__
    if options.get("output_attentions", settings.get("_output_attentions")):
        raise Uncovered("attention outputs are wanted")
    if not _UNDERSTOOD.issuperset(options):
        for name in options.keys() - _UNDERSTOOD - {"output_attentions"}:
            if options[name] is not None:
                raise Uncovered(f"the argument {name} is given")


def plain(tensor: Any, dtype: torch.dtype) -> bool:
    """Whether the library can read a tensor at its address, as `dtype`."""
    return (
        type(tensor) is Tensor
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and tensor.data_ptr() != 0
    )


def check_hidden(x: Any, width: int) -> Tensor:
    if not isinstance(x, Tensor) or x.dtype not in DTYPE_NUMBERS or not plain(x, x.dtype):
        raise Uncovered("the input is no plain fp32, bf16 or fp16 tensor on the CPU")
    if x.ndim != 3 or x.shape[2] != width:
        raise Uncovered("the input has an unusual shape")
    return x.contiguous()


class Angles:
    """The cosines and sines of a call, as fields of a `tt_pass`."""

    def __init__(self, given: Any, x: Tensor, head_width: int) -> None:
        batch, tokens, _ = x.shape
        if not (
            isinstance(given, (tuple, list))
            and len(given) == 2
            and plain(given[0], x.dtype)
            and plain(given[1], x.dtype)
            and (shape := given[0].shape) == given[1].shape
            and shape in ((1, tokens, head_width), (batch, tokens, head_width))
        ):
            raise Uncovered("the rotary embedding has an unusual shape or dtype")
        self._held = cos, sin = given[0].contiguous(), given[1].contiguous()
        self.fields = cos.data_ptr(), sin.data_ptr(), tokens * head_width * (shape[0] > 1)


def mask_fields(mask: Any, x: Tensor, heads: int, past: int, attention: str) -> tuple[int, ...]:
    """A mask as fields of a `tt_pass`, with the meaning that transformers' `attention` gives it."""
    batch, tokens, _ = x.shape
    if attention not in ("sdpa", "eager"):
        raise Uncovered(f"the attention implementation is {attention}")
    if mask is None:
        if attention == "eager" or tokens == 1:
            return Mask.SEE_ALL, 0, 0, 0, 0
        if past == 0:
            return Mask.SEE_EARLIER, 0, 0, 0, 0
        raise Uncovered("several tokens follow a cache without a mask")
    is_boolean = attention == "sdpa" and plain(mask, torch.bool)
    wanted = batch, heads, tokens, past + tokens
    if not (
        (is_boolean or plain(mask, x.dtype))
        and mask.ndim == 4
        and mask.shape[3] == wanted[3]
        and all(size in (1, full) for size, full in zip(mask.shape, wanted, strict=True))
        and (mask.stride(3) == 1 or wanted[3] == 1)
    ):
        raise Uncovered("the mask has an unusual shape or dtype")
    kind = Mask.SEE_WHERE_TRUE if is_boolean else Mask.ADD_TO_SCORES
    return kind, mask.data_ptr(), *mask.expand(wanted).stride()[:3]
