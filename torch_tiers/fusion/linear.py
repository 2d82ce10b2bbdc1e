"""Recognises linear layers: torch's, GPT-2's transposed one, and either inside peft's LoRA."""

from __future__ import annotations

import sys
from collections.abc import Sized
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from torch_tiers._base.mixins import original_class
from torch_tiers._base.peft_private import switch_names
from torch_tiers._base.torch_private import tensor_tables
from torch_tiers.fusion.not_fusable import NotFusable


class LowRank(NamedTuple):
    down: nn.Module
    up: nn.Module
    scale: float
    dropout: nn.Module


def has_adapter(module: Any) -> bool:
    layers = sys.modules.get("peft.tuners.lora.layer")
    return layers is not None and original_class(module) is layers.Linear


def base_of(module: Any) -> Any:
    return module.base_layer if has_adapter(module) else module


def is_linear(module: Any) -> bool:
    return module is not None and original_class(base_of(module)) in (nn.Linear, Conv1D)


def is_transposed(module: Any) -> bool:
    return isinstance(base_of(module), Conv1D)


def shape_of(module: Any) -> tuple[int, int]:
    """The features that come out, and those that go in."""
    if not is_linear(module):
        raise NotFusable("a projection is no plain Linear, or has an adapter other than LoRA")
    weight = tensor_tables(base_of(module))[0].get("weight")
    if weight is None or weight.ndim != 2:
        raise NotFusable("a weight or a bias is no parameter")
    first, second = weight.shape
    return (second, first) if is_transposed(module) else (first, second)


def low_ranks(module: Any) -> list[LowRank]:
    """What the layer's adapters add to its product, as they are switched now."""
    if not has_adapter(module):
        return []
    if module.merged and module.disable_adapters:
        raise NotFusable("a merged adapter is disabled")  # Its forward unmerges it.
    if module.merged or module.disable_adapters:
        return []
    names = [name for name in module.active_adapters if name in module.lora_A]
    for name in names:
        pair = module.lora_A[name], module.lora_B[name]
        if (
            name in module.lora_variant
            or type(module.lora_dropout[name]) not in (nn.Dropout, nn.Identity)
            or any(type(part) is not nn.Linear or part.bias is not None for part in pair)
        ):
            raise NotFusable("an adapter is a variant of LoRA, such as DoRA, or has a bias")
        if isinstance(module.scaling[name], Tensor):
            raise NotFusable("an adapter's scale is a tensor")
    return [
        LowRank(
            module.lora_A[n], module.lora_B[n], float(module.scaling[n]), module.lora_dropout[n]
        )
        for n in names
    ]


def switches(module: nn.Module) -> tuple[list[tuple[dict[str, Any], str]], list[Sized]]:
    """The entries and containers that `low_ranks` depends on, for all layers in a module."""
    layers: list[Any] = [part for part in module.modules() if has_adapter(part)]
    entries = [(vars(layer), name) for layer in layers for name in switch_names(layer)]
    entries += [(layer.scaling, name) for layer in layers for name in layer.scaling]
    lists = [names for layer in layers for names in (layer.merged_adapters, layer.active_adapters)]
    return entries, [*lists, *(layer.lora_variant for layer in layers)]
