"""Preparing a module for inference, and undoing that."""

from __future__ import annotations

import inspect

import torch
from torch import nn

from torch_tiers._base.notes import drop_notes, notes, read_notes
from torch_tiers._base.torch_private import uncompile


def optimize_module(module: nn.Module, *, compile: bool) -> None:
    module.eval()
    note = notes(module).setdefault("optimized", {})
    is_safe = not any(map(_may_assume_strides, {type(part) for part in module.modules()}))
    if is_safe and (count := _set_filters(module, torch.channels_last)):
        note["channels_last"] = count
    if not compile and any(type(p).__module__.startswith("transformers") for p in module.modules()):
        from torch_tiers.fusion.fuse import fuse

        fuse(module)
    if compile and not note.get("compiled"):
        module.compile()
        note["compiled"] = True


def deoptimize_module(module: nn.Module) -> None:
    for part in module.modules():
        note = read_notes(part).get("optimized", {})
        if note.get("channels_last"):
            _set_filters(part, torch.contiguous_format)
        if note.get("compiled"):
            uncompile(part)
        drop_notes(part, "optimized", "fusion")


def _set_filters(module: nn.Module, memory_format: torch.memory_format) -> int:
    convolutions = (part for part in module.modules() if isinstance(part, nn.Conv2d))
    filters = [conv.weight for conv in convolutions if type(conv.weight) is nn.Parameter]
    with torch.inference_mode(False):
        for weight in filters:
            weight.data = weight.data.to(memory_format=memory_format)
    return len(filters)


def _may_assume_strides(cls: type) -> bool:
    """Whether a class calls `view`, which fails on the output of a channels-last convolution."""
    own = (base for base in cls.__mro__ if not base.__module__.startswith("torch.nn."))
    methods = (
        inspect.unwrap(m) for base in own for m in vars(base).values() if inspect.isfunction(m)
    )
    return any(
        "view" in method.__code__.co_names for method in methods if inspect.isfunction(method)
    )
