"""What one call of a block has saved for backward, and how to get it back by running it again.

The autograd graph is the one that the forward pass built. Only the saved tensors are dropped and
made anew, so every hook on a gradient fires once, and inputs need not require a gradient.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from torch_tiers._base.torch_private import backward_keeps_graph
from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersError
from torch_tiers.memory.heap import TIGHT_THRESHOLD_BYTES, trim_heap
from torch_tiers.training.recompute.arguments import Arguments
from torch_tiers.training.recompute.call_state import Modes, ModuleState, own_storages
from torch_tiers.training.recompute.saved_tensors import (
    Activation,
    ActivationLedger,
    SavedTensor,
    unlinked,
)

# Small tensors leave holes between the graph's nodes, which the next block's do not fit. A loop
# over tokens saves enough of them that the heap would grow by several times as much in each block.
_SMALL_BYTES_WORTH_A_TRIM = MiB
_thread = threading.local()


def is_taping() -> bool:
    """Whether this thread is inside a block that is being recorded or replayed."""
    return getattr(_thread, "taping", False)


@contextmanager
def _taping() -> Iterator[None]:
    before, _thread.taping = is_taping(), True
    try:
        yield
    finally:
        _thread.taping = before


class _Replayed(Exception):
    """Ends a replay once it has made the last tensor that is missing."""


def activations(slots: Sequence[SavedTensor]) -> dict[int, Activation]:
    """The distinct storages in `slots`, by serial number."""
    return {slot.activation.serial: slot.activation for slot in slots if slot.activation}


class Tape:
    """Records a call of `run`, which computes with `modules`.

    The graph owns the slots and, through its hooks, the tape. So the tape and the inputs that it
    holds die as soon as backward has left the block.
    """

    def __init__(
        self, run: Callable[..., Any], modules: Sequence[nn.Module], ledger: ActivationLedger
    ) -> None:
        self._run, self._modules, self._ledger = run, modules, ledger
        self._slots: list[weakref.ref[SavedTensor]] = []
        self._signatures: list[tuple[torch.Size | None, torch.dtype]] = []
        self._call: tuple[Arguments, Modes, ModuleState] | None = None
        self._leaves_holes = False
        # Backward runs on a thread for each device, and two may miss a tensor at once.
        self._replay_lock = threading.RLock()

    def record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], on_save: Callable[[], None]
    ) -> Any:
        """Makes the call. `on_save` runs after each tensor that it saves."""
        storages = own_storages(self._modules)
        arguments = Arguments(args, kwargs)
        modes, state = Modes(arguments.devices), ModuleState(self._modules)

        def pack(tensor: torch.Tensor) -> SavedTensor:
            slot = self._ledger.hold(tensor, storages)
            self._slots.append(weakref.ref(slot))
            self._signatures.append(_signature(tensor))
            on_save()
            return slot

        try:
            with _taping(), saved_tensors_hooks(pack, self._unpack), arguments.watching():
                output = self._run(*args, **kwargs)
            intact = arguments.settle(lambda tensor: self._ledger.hold(tensor, storages))
        finally:
            # The graph keeps `pack`, which must not keep weights that have since been replaced.
            storages.clear()
        if intact and state.is_restorable():
            self._call = arguments, modes, state
        return output

    @property
    def saved(self) -> list[SavedTensor]:
        """The slots that the graph still has."""
        return [slot for ref in self._slots if (slot := ref()) is not None]

    @property
    def inputs(self) -> list[SavedTensor]:
        """What a replay starts from."""
        return [] if self._call is None else self._call[0].slots

    def can_drop(self) -> bool:
        """Whether the call can be repeated, and has saved anything besides its inputs."""
        return bool(self._droppable())

    def drop(self) -> None:
        """Frees what a replay can make again."""
        slots = self._droppable()
        sizes = (each.nbytes for each in activations(slots).values() if each.device.type == "cpu")
        small_bytes = sum(nbytes for nbytes in sizes if nbytes < TIGHT_THRESHOLD_BYTES)
        self._leaves_holes = small_bytes >= _SMALL_BYTES_WORTH_A_TRIM
        for slot in slots:
            slot.drop()
        if self._leaves_holes:
            trim_heap()

    def keep(self) -> None:
        """Settles that nothing will be dropped, and lets go of the inputs."""
        self._call = None

    def _droppable(self) -> list[SavedTensor]:
        if self._call is None:
            return []
        given = activations(self.inputs)
        return [s for s in self.saved if s.activation and s.activation.serial not in given]

    def _unpack(self, slot: SavedTensor) -> torch.Tensor:
        if slot.activation is not None or self._call is None:
            return slot.get()
        with self._replay_lock:
            if slot.dropped:
                self._replay()
            tensor = slot.get()
            # A retained graph keeps its slots, which would end with every block's activations.
            if slot.is_replayed and backward_keeps_graph():
                slot.drop()
        return tensor

    def _replay(self) -> None:
        assert self._call is not None
        arguments, modes, state = self._call
        slots = [ref() for ref in self._slots]
        missing = {index: slot for index, slot in enumerate(slots) if slot and slot.dropped}
        count = 0

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal count
            if not missing:
                raise _Replayed
            if _signature(tensor) != self._signatures[count]:
                raise self._diverged()
            if (slot := missing.pop(count, None)) is not None:
                slot.fill(tensor)
                slot.is_replayed = True
            count += 1
            if not missing:
                raise _Replayed
            return unlinked(tensor)

        if not state.is_restorable():
            raise self._diverged()
        if self._leaves_holes:
            trim_heap()  # Of what backward has freed in the block after this one.
        args, kwargs = arguments.revive()
        hooks = saved_tensors_hooks(pack, lambda tensor: tensor)
        with _taping(), torch.enable_grad(), modes.restored(), state.restored(), hooks:  # noqa: SIM117
            with suppress(_Replayed):
                self._run(*args, **kwargs)
        if missing:
            raise self._diverged()

    def _diverged(self) -> TiersError:
        return TiersError(
            f"A checkpointed {type(self._modules[0]).__name__} did not repeat its forward pass "
            "when it was recomputed. Between forward and backward, leave its attributes, adapters "
            "and requires_grad flags as they are, or use NoCheckpoint()."
        )


def _signature(tensor: torch.Tensor) -> tuple[torch.Size | None, torch.dtype]:
    return None if tensor.is_nested else tensor.shape, tensor.dtype
