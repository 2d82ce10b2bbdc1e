"""Checks that a call is one that a program reproduces."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import has_modes, is_transformed
from torch_tiers._base.transformers_private import cache_argument
from torch_tiers.fusion.not_fusable import NotFusable


def check_torch_state() -> None:
    if torch.is_grad_enabled():
        raise NotFusable("gradients are enabled")
    if torch.is_autocast_enabled("cpu"):
        raise NotFusable("autocast is on")
    if has_modes() or is_transformed():
        raise NotFusable("a mode, tracer or transform is watching the ops")


@dataclass(frozen=True)
class Signature:
    """The parameters of a forward. The first is for the hidden states."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    """Those after the first that have no default."""
    takes_any: bool
    cache_name: str
    """What this forward calls the cache. Everywhere else it is `cache_argument()`."""

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.names

    def split(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Any, Mapping[str, Any]]:
        """The hidden states, and the other arguments by name."""
        if self.cache_name != cache_argument():
            if cache_argument() in kwargs:
                raise NotFusable("the block is called in an unusual way")
            kwargs = {cache_argument() if k == self.cache_name else k: v for k, v in kwargs.items()}
        if len(args) == 1:
            return args[0], kwargs
        options = dict(zip(self.names, args, strict=False), **kwargs)
        if len(options) != len(args) + len(kwargs) or self.names[0] not in options:
            raise NotFusable("the block is called in an unusual way")
        return options.pop(self.names[0]), options


def signature(module: nn.Module) -> Signature:
    cls: Any = original_class(module)
    return _signature(cls.forward)


@functools.lru_cache(maxsize=64)
def _signature(forward: Callable[..., Any]) -> Signature:
    parameters = [*inspect.signature(forward).parameters.values()][1:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    is_older = "layer_past" in (p.name for p in named)
    named = [p.replace(name=cache_argument()) if p.name == "layer_past" else p for p in named]
    return Signature(
        cache_name="layer_past" if is_older else cache_argument(),
        names=tuple(p.name for p in named),
        required=tuple(p.name for p in named[1:] if p.default is p.empty),
        takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )
