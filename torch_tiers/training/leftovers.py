"""Refuses to train only what packing happened to leave as floats, such as the norms."""

from __future__ import annotations

import weakref

import torch
from torch import nn
from torch.utils.hooks import unserializable_hook

from torch_tiers.errors import TiersError
from torch_tiers.quant.tensor import weight_of


def refuse_training_leftovers(model: nn.Module) -> None:
    """Has backward raise for as long as a weight is frozen only because it is packed.

    peft freezes the base when it adds an adapter, as does a program that trains only a head.
    """
    reference = weakref.ref(model)

    @unserializable_hook
    def check(_: torch.Tensor) -> None:
        if (living := reference()) is not None:
            _check(living)
        for hook in hooks:
            hook.remove()

    hooks = [tensor.register_hook(check) for tensor in model.parameters() if tensor.requires_grad]


def _check(model: nn.Module) -> None:
    tensors = list(model.parameters())
    if any(
        weight.fixed and weight.record.trainable for weight in filter(None, map(weight_of, tensors))
    ):
        trained = sum(tensor.numel() for tensor in tensors if tensor.requires_grad)
        raise TiersError(
            f"Only {trained:,} of {sum(map(torch.numel, tensors)):,} parameters would train, "
            "since the model was loaded with no format, and packed weights are frozen. To train "
            'all weights, load it with format="fp32" or "bf16". To train an adapter, add one with '
            "peft. To train only a head or the norms, call model.requires_grad_(False) and then "
            'requires_grad_(True) on those; skip=["lm_head"] keeps a large head float.'
        )
