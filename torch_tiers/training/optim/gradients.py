"""Moves each gradient of an offloaded weight to the tiers as soon as backward has made it."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.utils.hooks import RemovableHandle

from torch_tiers.quant.blob import Blob
from torch_tiers.quant.codecs import FLOAT_FORMATS
from torch_tiers.quant.tensor import WeightTensor
from torch_tiers.tiers.plan.budget_split import split_budget
from torch_tiers.tiers.runtime.handle import WRITE_SLOTS, Handle
from torch_tiers.tiers.runtime.store import Store, store_of
from torch_tiers.training.optim.state import State, float_weight, norm_of, stored_copy, stored_norm
from torch_tiers.training.optim.streamed_update import PIECES_AHEAD

# A tied weight's gradient is the sum of two that exist at once.
_DENSE_GRADIENTS = 2
# The pieces that an update holds, beside those that are read ahead or written behind.
_UPDATE_SLOTS = 8
# A weight, its two moments, and a remainder or amsgrad's maximum.
_SLOTS_A_PIECE = 4
_MOST_SLOTS = _UPDATE_SLOTS + (PIECES_AHEAD - 1) * _SLOTS_A_PIECE + WRITE_SLOTS
# A plain weight, its gradient and two moments.
_TRAINING_COPIES = 4

_watched: weakref.WeakValueDictionary[int, _Spill] = weakref.WeakValueDictionary()
"""By the identity of its parameter, which its optimizer keeps alive."""
_reserved: weakref.WeakKeyDictionary[Store, int] = weakref.WeakKeyDictionary()


class Spills:
    """The hooks of one optimizer, which end with it. They save memory, and change no result.

    `whole_copies` is how many tensors as large as a weight the optimizer holds to update it.
    """

    def __init__(self, whole_copies: int = 0) -> None:
        self._whole_copies = max(whole_copies, _DENSE_GRADIENTS)
        self.updates_in_backward = False
        self._hooks: dict[int, tuple[RemovableHandle, _Spill]] = {}
        weakref.finalize(self, _remove, self._hooks).atexit = False

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Hooks the parameters, and has their budgets leave room."""
        largest: dict[Store, int] = {}
        for parameter in parameters:
            if not (parameter.requires_grad and parameter.is_leaf):
                continue
            # Plain ones too, since they may be offloaded before the next backward pass.
            if id(parameter) not in self._hooks:
                spill = _watched[id(parameter)] = _Spill()
                hook = parameter.register_post_accumulate_grad_hook(spill)
                self._hooks[id(parameter)] = hook, spill
            if (weight := float_weight(parameter)) and (store := store_of(weight.blob)):
                nbytes = parameter.numel() * max(parameter.element_size(), 4)
                largest[store] = max(largest.get(store, 0), nbytes)
        for store, nbytes in largest.items():
            slots = _MOST_SLOTS if self.updates_in_backward else _UPDATE_SLOTS + WRITE_SLOTS
            _reserve(store, self._whole_copies * nbytes, slots * store.split.slot_bytes)

    @contextmanager
    def diverted(self, take: Callable[[torch.Tensor], None]) -> Iterator[None]:
        """Meanwhile, `take` gets each offloaded weight whose gradient is finished."""
        spills = [spill for _, spill in self._hooks.values()]
        for spill in spills:
            spill.take = take
        try:
            yield
        finally:
            for spill in spills:
                spill.take = None


class _Spill:
    def __init__(self) -> None:
        self.take: Callable[[torch.Tensor], None] | None = None
        self.spare: Blob | None = None
        """The last gradient's bytes, kept so that each step writes to space already claimed."""

    def __call__(self, parameter: torch.Tensor) -> None:
        weight, gradient = float_weight(parameter), parameter.grad
        if weight is None or not isinstance(weight.blob, Handle):
            self.spare = None
            return
        if gradient is None or gradient.layout != torch.strided or gradient.requires_grad:
            return
        if self.take is not None:
            self.spare = None
            self.take(parameter)
        elif not isinstance(gradient, WeightTensor):
            format = FLOAT_FORMATS[gradient.dtype]
            stored = stored_copy(gradient, weight, format, "gradient", self.spare, is_behind=True)
            parameter.grad, self.spare = stored, stored._weight.blob


def training_bytes(parameters: Iterable[torch.Tensor], *, spills: bool) -> int:
    """The memory that it takes to train these, beside the activations of a backward pass.

    With `spills`, that leaves out what an optimizer may keep on the disk.
    """
    plain_bytes, slot_bytes, spilled = 0, 0, []
    for parameter in parameters:
        weight = float_weight(parameter) if spills and id(parameter) in _watched else None
        nbytes = parameter.numel() * max(parameter.element_size(), 4)
        if weight is not None and (store := store_of(weight.blob)):
            spilled.append(nbytes)
            slot_bytes = store.split.slot_bytes
        else:
            plain_bytes += _TRAINING_COPIES * nbytes
    # A tied head's gradient waits for the embedding's, while those of the blocks come and go.
    return plain_bytes + sum(sorted(spilled)[-_DENSE_GRADIENTS:]) + _MOST_SLOTS * slot_bytes


def _remove(hooks: dict[int, tuple[RemovableHandle, _Spill]]) -> None:
    for hook, spill in hooks.values():
        hook.remove()
        spill.spare = None


def _reserve(store: Store, passing_bytes: int, buffer_bytes: int) -> None:
    """The buffers are kept from one use to the next, since new ones would be faulted in."""
    nbytes = passing_bytes + buffer_bytes
    more_bytes = nbytes - _reserved.get(store, 0)
    if more_bytes <= 0:
        return
    old = store.split
    if store.device.type == "cpu":
        store.pool.cache_limit = max(store.pool.cache_limit or 0, old.staging_bytes + buffer_bytes)
    needs = dataclasses.replace(old.needs, workspace_bytes=old.needs.workspace_bytes + more_bytes)
    new = split_budget(needs, old.budget)
    if new.problem() is None:
        store.replan(new)
    elif (cramped := dataclasses.replace(old, weight_limits=new.weight_limits)).problem() is None:
        # The estimate may be too high. If it is not, the governor says by how much.
        store.replan(cramped)
    _reserved[store] = nbytes


def total_norm(gradients: Iterable[torch.Tensor]) -> float:
    """The L2 norm of them all, over every rank where they are sharded."""
    norms: list[float] = []
    by_place: dict[object, list[torch.Tensor]] = {}
    for gradient in gradients:
        if isinstance(state := float_weight(gradient), State):
            norms.append(stored_norm(state))
        else:
            place = getattr(gradient, "device_mesh", gradient.device)
            by_place.setdefault(place, []).append(norm_of(gradient))
    for parts in by_place.values():
        norm = torch.linalg.vector_norm(torch.stack(parts))
        norms.append(float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm))
    return math.hypot(*norms)
