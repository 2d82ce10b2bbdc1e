"""Our entry in transformers' registry of experts. It computes on the stacks as they are stored."""

from __future__ import annotations

from typing import Any

import torch

from torch_tiers._base import transformers_private
from torch_tiers.quant import stacks

NAME = "torch_tiers"
_REGISTRY = transformers_private.experts_registry()
# What transformers chooses unasked. On a GPU both may copy or unpack whole stacks.
_DEFAULTS = ("auto", "grouped_mm")


def experts_forward(
    module: Any, x: torch.Tensor, picks: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """For each token of `x`, the sum of the experts in `picks` times their `weights`."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    if not all(stacks.is_stored(getattr(module, name)) for name in (first, "down_proj")):
        return _REGISTRY["grouped_mm"](module, x, picks, weights)
    experts, order = picks.flatten().sort(stable=True)
    numbers = torch.arange(module.down_proj.shape[0], device=x.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)

    def project(name: str, tokens: torch.Tensor) -> torch.Tensor:
        stack = getattr(module, name)
        tokens = tokens.to(stack.dtype)  # Autocast may have changed it.
        out = stacks.grouped_mm(tokens, stack, ends, inputs_first=module.is_transposed)
        return out + getattr(module, f"{name}_bias")[experts] if module.has_bias else out

    hidden = transformers_private.activate_experts(
        module, project(first, x[order // picks.shape[1]])
    )
    out = transformers_private.finish_experts(module, project("down_proj", hidden), experts)
    # A sum over each token's own rows has one order on every device, which index_add_ has not.
    out = out[order.argsort()].view(*picks.shape, x.shape[1])
    return (out * weights[..., None]).sum(1).to(x.dtype)


def adopt(model: torch.nn.Module) -> None:
    """Has the experts in `model` use our implementation, unless the caller chose another."""
    _replace(model, _DEFAULTS, NAME)


def release(model: torch.nn.Module) -> None:
    _replace(model, (NAME,), "grouped_mm")


def _replace(model: torch.nn.Module, names: tuple[str, ...], name: str) -> None:
    for config in [
        each.config for each in model.modules() if transformers_private.is_experts(each)
    ]:
        if transformers_private.experts_implementation(config) in names:
            transformers_private.set_experts_implementation(config, name)


_REGISTRY.register(NAME, experts_forward)
