"""The tensors that autograd has saved, and the bytes that they hold."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from torch_tiers._base.torch_private import view_base, without_modes, write_count
from torch_tiers.errors import TiersError

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]
"""The pack and unpack functions of `saved_tensors_hooks`."""


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor is no more than a storage, a dtype and a geometry."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def unlinked(tensor: torch.Tensor) -> torch.Tensor:
    """What a pack hook may keep: an op that saves its own output would otherwise own itself."""
    return tensor if tensor.grad_fn is None else tensor.detach()


def saved_apart() -> saved_tensors_hooks:
    """Hides a graph that dies at once from whoever counts or stores the caller's activations."""
    return saved_tensors_hooks(unlinked, lambda tensor: tensor)


class Activation:
    """One storage, however many views of it are saved. It lives while a `SavedTensor` has it."""

    def __init__(self, tensor: torch.Tensor, serial: int, freed: deque[int]) -> None:
        storage = tensor.untyped_storage()
        self.serial = serial
        self.nbytes = storage.nbytes()
        self.device = tensor.device
        self.storage = weakref.ref(storage)
        self.writes = write_count(tensor)
        self.slots: weakref.WeakSet[SavedTensor] = weakref.WeakSet()
        self.fetch_bytes: Callable[[], torch.Tensor] | None = None
        self._uncount = weakref.finalize(self, freed.append, self.nbytes)

    def moved_away(self, fetch_bytes: Callable[[], torch.Tensor]) -> None:
        """Lets go of the storage, now that `fetch_bytes` gives a copy of it."""
        self.fetch_bytes = fetch_bytes
        self._uncount()
        for slot in list(self.slots):
            slot.view_fetched(fetch_bytes)


class SavedTensor:
    """One saved tensor: at hand, somewhere it can be fetched from, or dropped."""

    def __init__(self, tensor: torch.Tensor, activation: Activation | None) -> None:
        self.activation = activation
        self.is_replayed = False
        self._fetch: Callable[[], torch.Tensor] | None = None
        self.fill(tensor)

    @property
    def dropped(self) -> bool:
        return self.tensor is None and self._fetch is None

    def fill(self, tensor: torch.Tensor) -> None:
        self.tensor: torch.Tensor | None = unlinked(tensor)
        self._writes = write_count(tensor)

    def drop(self) -> None:
        if self.activation is not None:
            self.activation.slots.discard(self)
        self.tensor = self.activation = self._fetch = None

    def get(self) -> torch.Tensor:
        if self._fetch is not None:
            return self._fetch()
        assert self.tensor is not None
        # Autograd leaves this check to whoever sets hooks.
        if write_count(self.tensor) != self._writes:
            raise ModifiedInPlace(
                f"A tensor of shape {tuple(self.tensor.shape)} that backward needs has been "
                "modified by an inplace operation since the forward pass. Change a clone of it."
            )
        return self.tensor

    def hand_to(self, hooks: Hooks) -> None:
        """Stores the tensor through hooks that the caller had set."""
        if self._is_intact():
            pack, unpack = hooks
            packed = pack(self.get())
            self.tensor, self._fetch = None, lambda: unpack(packed)

    def view_fetched(self, fetch_bytes: Callable[[], torch.Tensor]) -> None:
        """Stores only the geometry, to be laid over the bytes of the storage when they return."""
        if not self._is_intact():
            return
        tensor = self.get()
        dtype, geometry = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

        def fetch() -> torch.Tensor:
            data = fetch_bytes()
            with without_modes():
                return data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), *geometry)

        self.tensor, self._fetch = None, fetch

    def _is_intact(self) -> bool:
        """A modified tensor stays where it is, for `get` to refuse if backward asks for it."""
        return self.tensor is not None and write_count(self.tensor) == self._writes


class ModifiedInPlace(TiersError, RuntimeError):
    """Also a `RuntimeError`, which is what torch raises for the same mistake."""


class ActivationLedger:
    """Makes slots, and counts each storage that they hold once."""

    def __init__(self) -> None:
        self._activations: weakref.WeakValueDictionary[int, Activation]
        self._activations = weakref.WeakValueDictionary()
        # A storage keeps its number while it lives, also between being dropped and saved again.
        self._serials: weakref.WeakKeyDictionary[torch.UntypedStorage, int]
        self._serials = weakref.WeakKeyDictionary()
        self._next_serial = itertools.count()
        self._freed: deque[int] = deque()
        self._held_bytes = 0

    @property
    def held_bytes(self) -> int:
        """The bytes of saved activations that are in the compute device's memory."""
        while self._freed:
            self._held_bytes -= self._freed.popleft()
        return self._held_bytes

    def hold(self, tensor: torch.Tensor, module_storages: Container[int]) -> SavedTensor:
        """A slot for `tensor`. Weights, buffers and tensor subclasses are no activations."""
        if not is_plain(tensor) or isinstance(view_base(tensor), nn.Parameter):
            return SavedTensor(tensor, None)
        storage = tensor.untyped_storage()
        if id(storage) in module_storages:
            return SavedTensor(tensor, None)
        if (serial := self._serials.get(storage)) is None:
            serial = self._serials[storage] = next(self._next_serial)
        activation = self._activations.get(serial)
        if activation is None or (
            activation.fetch_bytes is not None and activation.writes != write_count(tensor)
        ):
            activation = self._activations[serial] = Activation(tensor, serial, self._freed)
            self._held_bytes = self.held_bytes + activation.nbytes
        activation.writes = write_count(tensor)
        slot = SavedTensor(tensor, activation)
        activation.slots.add(slot)
        if activation.fetch_bytes is not None:
            slot.view_fetched(activation.fetch_bytes)
        return slot
