"""Tensors on `meta` that are neither parameters nor buffers, so that no file gives them values."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

_MODULE_STATE = frozenset(vars(nn.Module()))
# weight_norm, spectral_norm and prune compute `name` from these before each call.
_SOURCE_SUFFIXES = ("_g", "_v"), ("_orig", "_u"), ("_orig", "_mask")


def unloadable_tensors(module: nn.Module) -> Iterator[str]:
    """Their names, such as `blocks.0.tables['cos']`, at any depth of containers and objects."""
    seen: dict[int, Any] = {id(part): part for part in module.modules()}
    pending = deque(
        (f"{prefix}.{name}" if prefix else name, value)
        for prefix, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in _MODULE_STATE and not _is_derived(part, name, value)
    )
    while pending:
        name, value = pending.popleft()
        if isinstance(value, Tensor):
            if value.is_meta:
                yield name
        elif id(value) not in seen and not _is_around(value, module):
            seen[id(value)] = value
            pending += ((name + step, inner) for step, inner in _members(value))


def _is_derived(part: nn.Module, name: str, value: Any) -> bool:
    """Whether torch makes the attribute anew from the parameters."""
    own = dict(part.named_parameters(recurse=False))
    if isinstance(part, nn.RNNBase) and isinstance(value, list):
        return {id(each) for each in value if each is not None} <= set(map(id, own.values()))
    tensors = own.keys() | dict(part.named_buffers(recurse=False))
    return any({name + a, name + b} <= tensors for a, b in _SOURCE_SUFFIXES)


def _is_around(value: Any, module: nn.Module) -> bool:
    return isinstance(value, nn.Module) and any(part is module for part in value.modules())


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, nn.Module):
        named = *value.named_parameters(), *value.named_buffers(), *value.named_children()
        yield from ((f".{name}", each) for name, each in named)
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", each) for key, each in value.items())
    elif isinstance(value, (list, tuple, set, frozenset, deque)):
        yield from ((f"[{index}]", each) for index, each in enumerate(value))
    elif not isinstance(value, (type, ModuleType)):
        yield from ((f".{name}", each) for name, each in getattr(value, "__dict__", {}).items())
