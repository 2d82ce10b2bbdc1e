"""Moves the tensors inside a batch of any shape."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any, cast

import torch


def move(obj: Any, device: torch.device) -> Any:
    """`obj` with each tensor on `device`. Containers are copied and keep their types."""
    if isinstance(obj, torch.Tensor | torch.nn.Module | torch.nn.utils.rnn.PackedSequence):
        # A PackedSequence is a tuple, but its batch sizes must stay on the CPU.
        return cast(Any, obj).to(device)
    if isinstance(obj, Mapping):
        return _move_mapping(obj, device)
    if isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return type(obj)(*(move(item, device) for item in obj))
    if isinstance(obj, deque):
        return type(obj)((move(item, device) for item in obj), obj.maxlen)
    if isinstance(obj, list | tuple | set | frozenset):
        return type(obj)([move(item, device) for item in obj])
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        moved = copy.copy(obj)
        for field in dataclasses.fields(obj):
            if hasattr(obj, field.name):
                # This passes `frozen`, and unlike `replace` it does not run `__post_init__` again.
                object.__setattr__(moved, field.name, move(getattr(obj, field.name), device))
        return moved
    return obj


def _move_mapping(mapping: Mapping[Any, Any], device: torch.device) -> Any:
    items = {key: move(value, device) for key, value in mapping.items()}
    if not isinstance(mapping, MutableMapping):
        return type(mapping)(items)  # type: ignore[call-arg]
    if not isinstance(mapping, dict) and not hasattr(mapping, "__copy__"):
        # A default copy would share its inner store with the original.
        return type(mapping)(items)  # type: ignore[call-arg]
    # Copying keeps what a constructor would lose, such as a default factory.
    moved = copy.copy(mapping)
    for key, value in items.items():
        moved[key] = value
    return moved
