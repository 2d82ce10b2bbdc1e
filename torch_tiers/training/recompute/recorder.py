"""Carries out a strategy over the forward passes of one module."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from torch_tiers._base.torch_private import active_saved_hooks, in_backward, is_transformed
from torch_tiers.storage import Scratch
from torch_tiers.training.recompute.activation_offload import Offloader
from torch_tiers.training.recompute.call_state import own_storages
from torch_tiers.training.recompute.saved_tensors import (
    Activation,
    ActivationLedger,
    Hooks,
    SavedTensor,
)
from torch_tiers.training.recompute.strategies import Strategy
from torch_tiers.training.recompute.tape import Tape, activations, is_taping


@dataclass
class _Pass:
    """A running call of the whole module."""

    hooks: Hooks
    callers_hooks: Hooks | None
    unsent: list[weakref.ref[SavedTensor]] = field(default_factory=list)


_thread = threading.local()


def should_record() -> bool:
    """False without gradients, and inside a region that is checkpointed already, by anyone.

    `torch.func` allows neither hooks on saved tensors nor our autograd Functions.
    """
    # A reentrant checkpoint runs first without gradients and then inside backward.
    if not torch.is_grad_enabled() or is_taping() or in_backward() or is_transformed():
        return False
    hooks = active_saved_hooks()
    return hooks is None or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint"


class Recorder:
    """Decides what each block keeps, and writes what it did into `note`.

    `offload_folder` is None where nothing is offloaded. A copy has the settings and no tensors.
    """

    def __init__(
        self, strategy: Strategy, count: int, offload_folder: Path | None, note: dict[str, Any]
    ) -> None:
        self._settings = strategy, count, offload_folder, note
        self._strategy, self._count, self._note = strategy, count, note
        self._offloads_all = offload_folder is not None
        own = strategy._offloader()
        self._never_drops = own is not None
        self._offloader = own if offload_folder is None else Offloader(Scratch(offload_folder))
        # What may yet be offloaded, earliest first.
        self._unsent: deque[weakref.ref[Activation]] = deque()
        self._ledger = ActivationLedger()
        self._recomputed: set[int] = set()
        # Blocks that keep their activations for as long as the budget allows, earliest first.
        self._spared: deque[tuple[int, weakref.ref[Tape]]] = deque()
        self._budget_bytes: int | None = None
        self._largest_block_bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._settings

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `checkpoint` that make such a recorder."""
        strategy, _, folder, _ = self._settings
        offloading = {"offload_activations": True, "offload_folder": str(folder)} if folder else {}
        return {"strategy": strategy, **offloading}

    def run_whole(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        """Calls `run`, counting and offloading what is saved outside of the blocks."""
        storages = own_storages([module])
        callers_hooks, unsent = _callers_hooks(), []

        def pack(tensor: torch.Tensor) -> SavedTensor:
            slot = self._ledger.hold(tensor, storages)
            self._note_outside(slot)
            if callers_hooks is not None:
                slot.hand_to(callers_hooks)
            unsent.append(weakref.ref(slot))
            self._hold_budget()
            return slot

        self._largest_block_bytes = 0
        self._recomputed.clear()
        outer = getattr(_thread, "running", None)
        _thread.running = _Pass((pack, SavedTensor.get), callers_hooks, unsent)
        try:
            with saved_tensors_hooks(pack, SavedTensor.get):
                output = run()
            self._send([])
        finally:
            _thread.running = outer
            storages.clear()
        self._write_note()
        return output

    def run_block(
        self,
        index: int,
        modules: Sequence[nn.Module],
        run: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Calls `run`, which is block `index`, and then keeps or drops what it has saved."""
        if index == 0:
            self._strategy._begin_pass()
        tape = Tape(run, modules, self._ledger)
        output = tape.record(args, kwargs, self._hold_budget)
        self._recomputed.discard(index)
        self._decide(index, tape)
        kept = [slot for slot in (*tape.inputs, *tape.saved) if not slot.dropped]
        if (hooks := _callers_hooks()) is not None:
            for slot in kept:
                slot.hand_to(hooks)
        self._send(kept)
        self._write_note()
        return output

    def _decide(self, index: int, tape: Tape) -> None:
        if not (saved := list(activations(tape.saved).values())):
            tape.keep()
            return
        saved_bytes = sum(activation.nbytes for activation in saved)
        device = max(saved, key=lambda activation: activation.nbytes).device
        del saved
        if not any(ref() for _, ref in self._spared) and not self._recomputed:
            self._spared.clear()
            self._largest_block_bytes = 0
        self._largest_block_bytes = max(self._largest_block_bytes, saved_bytes)
        self._budget_bytes = self._strategy.budget_bytes(self._ledger.held_bytes, device)
        if self._never_drops or not tape.can_drop():
            tape.keep()
        elif self._strategy.recomputes(index, self._count, saved_bytes):
            tape.drop()
            self._recomputed.add(index)
        elif self._budget_bytes is None:
            tape.keep()
        else:
            self._spared.append((index, weakref.ref(tape)))
        self._hold_budget()

    def _hold_budget(self) -> None:
        # The earliest go first: backward reaches them last, when all the others have been freed.
        while self._spared and self._is_over_budget():
            index, ref = self._spared.popleft()
            if (tape := ref()) is not None:
                tape.drop()
                self._recomputed.add(index)

    def _is_over_budget(self) -> bool:
        if self._budget_bytes is None:
            return False
        # A running block has temporaries and gradients too, about as much again as it saves.
        return self._ledger.held_bytes > self._budget_bytes - self._largest_block_bytes

    def _note_outside(self, slot: SavedTensor) -> None:
        """Sees each tensor that is saved outside of the blocks."""

    def _send(self, slots: list[SavedTensor]) -> None:
        """Offloads between blocks only: inside one, an op may still be filling a saved storage."""
        if self._offloader is None:
            return
        earlier = []
        if (running := getattr(_thread, "running", None)) is not None:
            earlier = [slot for ref in running.unsent if (slot := ref()) is not None]
            running.unsent.clear()
        at_hand = [slot for slot in (*earlier, *slots) if slot.tensor is not None]
        self._unsent += map(weakref.ref, activations(at_hand).values())
        # Those that backward has used up leave the queue too.
        while self._unsent and (
            self._offloads_all or self._is_over_budget() or self._unsent[0]() is None
        ):
            if (activation := self._unsent.popleft()()) is not None:
                self._offloader.send(activation)
        self._note["bytes_offloaded"] = self._offloader.sent_bytes

    def _write_note(self) -> None:
        self._note.update(recomputed=len(self._recomputed), kept_bytes=self._ledger.held_bytes)


def _callers_hooks() -> Hooks | None:
    """The hooks that would get saved tensors if it were not for ours."""
    hooks, running = active_saved_hooks(), getattr(_thread, "running", None)
    if running is not None and hooks == running.hooks:
        return running.callers_hooks
    return hooks
