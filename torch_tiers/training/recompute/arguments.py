"""A block's arguments as they were when it was called, so that it can be called again.

Containers and plain objects are copied, and tensors are not. That is what lets a KV cache be
updated once: the second call gets its own copy of the cache from before the first.
"""

from __future__ import annotations

import copy
import enum
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_tiers._base.torch_private import write_count
from torch_tiers.training.recompute.saved_tensors import SavedTensor

# Deep enough for a cache of caches of layers of states, and no walk through the whole program.
_DEEPEST_OBJECT = 3


class _Input:
    """Stands for a tensor in the copied arguments."""

    def __init__(self, tensor: torch.Tensor, in_object: bool) -> None:
        self.tensor: torch.Tensor | None = tensor
        self.slot: SavedTensor | None = None
        self.writes = write_count(tensor)
        self.requires_grad = tensor.requires_grad
        self.is_needed = not in_object

    def revive(self) -> torch.Tensor:
        if self.slot is None:
            return torch.empty(0, device="meta")
        tensor = self.slot.get()
        if tensor.requires_grad == self.requires_grad:
            return tensor
        # What an op saves depends on which of its inputs want a gradient.
        return tensor.detach().requires_grad_(self.requires_grad)


class Arguments:
    """Made before the call, which runs under `watching()`; then `settle`, and `revive` at will."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs: dict[int, _Input] = {}
        self._copy = map_tensors((args, kwargs), self._note)
        self.slots: list[SavedTensor] = []

    @property
    def devices(self) -> set[torch.device]:
        return {each.tensor.device for each in self._inputs.values() if each.tensor is not None}

    def watching(self) -> AbstractContextManager[Any]:
        """Finds which of an object's tensors the block reads: of a KV cache, only its own."""
        unsure = {key: each for key, each in self._inputs.items() if not each.is_needed}
        return _Reads(unsure) if unsure else nullcontext()

    def settle(self, hold: Callable[[torch.Tensor], SavedTensor]) -> bool:
        """Holds on to the tensors that were read. False if the call has overwritten one."""
        intact = True
        for each in self._inputs.values():
            assert each.tensor is not None
            if each.is_needed:
                intact &= write_count(each.tensor) == each.writes
                each.slot = hold(each.tensor)
                self.slots.append(each.slot)
            each.tensor = None
        return intact

    def revive(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A fresh copy of the arguments."""
        return map_tensors(self._copy, lambda each, _: each.revive(), _Input)

    def _note(self, tensor: torch.Tensor, in_object: bool) -> _Input:
        return self._inputs.setdefault(id(tensor), _Input(tensor, in_object))


class _Reads(TorchFunctionMode):
    def __init__(self, inputs: dict[int, _Input]) -> None:
        super().__init__()
        self._inputs = inputs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in _flat((*args, *(kwargs or {}).values())):
            if (found := self._inputs.get(id(value))) is not None:
                found.is_needed = True
        return func(*args, **(kwargs or {}))


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _flat(value)
        else:
            yield value


def map_tensors(root: Any, convert: Callable[[Any, bool], Any], leaf: type = torch.Tensor) -> Any:
    """A copy of `root` with each `leaf` converted. What was one object stays one object.

    `convert` is also told whether the leaf was found in an object, rather than in containers.
    """
    return _Copier(convert, leaf).visit(root, 0)


class _Copier:
    def __init__(self, convert: Callable[[Any, bool], Any], leaf: type) -> None:
        self._convert, self._leaf = convert, leaf
        self._copies: dict[int, Any] = {}

    def visit(self, value: Any, depth: int) -> Any:
        if id(value) in self._copies:
            twin = self._copies[id(value)]
            if isinstance(twin, _Input) and depth == 0:
                twin.is_needed = True
            return twin
        if isinstance(value, self._leaf):
            return self._copies.setdefault(id(value), self._convert(value, depth > 0))
        if isinstance(value, torch.Generator):
            return self._copies.setdefault(id(value), value.clone_state())
        if type(value) is tuple:
            return tuple(self.visit(item, depth) for item in value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            # Past `__new__`, which may check the items, as a PackedSequence's does.
            return tuple.__new__(type(value), [self.visit(item, depth) for item in value])
        if type(value) is list:
            twin = self._copies[id(value)] = []
            twin.extend(self.visit(item, depth) for item in value)
            return twin
        if type(value) in (dict, OrderedDict, defaultdict):
            twin = self._copies[id(value)] = copy.copy(value)
            twin.update({key: self.visit(item, depth) for key, item in value.items()})
            return twin
        if depth < _DEEPEST_OBJECT and _is_record(value):
            twin = self._copies[id(value)] = object.__new__(type(value))
            vars(twin).update({key: self.visit(v, depth + 1) for key, v in vars(value).items()})
            return twin
        return value


def _is_record(value: Any) -> bool:
    """Whether the value is wholly its `__dict__`, and a copy of it can stand in for it."""
    cls: Any = type(value)
    return (
        cls.__new__ is object.__new__
        and bool(getattr(value, "__dict__", None))
        and not (callable(value) or isinstance(value, enum.Enum | _Input))
        and not (hasattr(cls, "__del__") or bool(getattr(cls, "__slots__", None)))
    )
