"""What each strategy would save, from one forward pass that itself keeps almost nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from torch_tiers.errors import TiersError
from torch_tiers.tiers.module.needs import call_with
from torch_tiers.training.recompute.arguments import map_tensors
from torch_tiers.training.recompute.blocks import find_blocks
from torch_tiers.training.recompute.call_state import Modes, ModuleState
from torch_tiers.training.recompute.mixin import cast_roles, replace_roles
from torch_tiers.training.recompute.recorder import Recorder
from torch_tiers.training.recompute.saved_tensors import SavedTensor
from torch_tiers.training.recompute.strategies import (
    Adaptive,
    EveryN,
    LargeLayersOnly,
    NoCheckpoint,
    RecomputeAll,
    Strategy,
    check_strategy,
)
from torch_tiers.training.recompute.tape import Tape, activations

USUAL_STRATEGIES = (
    NoCheckpoint(),
    EveryN(2),
    EveryN(4),
    RecomputeAll(),
    LargeLayersOnly(),
    Adaptive(),
)

_Sizes = dict[int, int]
"""Bytes by the serial number of a storage, so that a union counts shared ones once."""


@dataclass(frozen=True)
class Estimate:
    """The activations of one training step under one strategy."""

    kept_bytes: int
    """Saved when the forward pass ends."""
    peak_bytes: int
    """The most that is saved at once, with the block that is running or being recomputed."""
    saving: float
    """The share by which `kept_bytes` is below that of `NoCheckpoint()`."""
    recomputed: int
    """Calls of blocks that run twice."""


def estimate_checkpointing(
    module: nn.Module, example: object, strategies: Iterable[Strategy] = USUAL_STRATEGIES
) -> dict[Strategy, Estimate]:
    """What each of `strategies` would keep in a training step on `example`.

    A mapping is passed as keyword arguments, a tuple as positional ones, and anything else as the
    only argument. The module runs once in training mode, in the memory of `RecomputeAll()`. Its
    buffers, flags and gradients, the example and the random generators are left as they were.

        for strategy, estimate in tt.estimate_checkpointing(model, batch).items():
            print(strategy, estimate.kept_bytes, f"{estimate.saving:.0%}")
    """
    if not isinstance(module, nn.Module):
        raise TiersError(f"An estimate needs an nn.Module, not a {type(module).__name__}.")
    strategies = list(strategies)
    for strategy in strategies:
        check_strategy(strategy)
    blocks = find_blocks(module)
    survey = _Survey(len(blocks))
    devices = {weight.device for weight in module.parameters()}
    before = replace_roles(module, cast_roles(module, blocks, survey))
    try:
        state = ModuleState([module], copied_bytes=math.inf)
        with torch.inference_mode(False), torch.enable_grad():  # noqa: SIM117
            with Modes(devices).restored(), state.restored():
                call_with(module if module.training else module.train(), _cloned(example))
    finally:
        replace_roles(module, before)
    whole_bytes = _simulate(survey, NoCheckpoint(), 0).kept_bytes
    return {strategy: _simulate(survey, strategy, whole_bytes) for strategy in strategies}


def _cloned(example: object) -> object:
    plain = dict(example) if isinstance(example, Mapping) else example
    return map_tensors(plain, lambda tensor, _: tensor.clone())


@dataclass(frozen=True)
class _Call:
    """A call of block `index`, or with None, one tensor saved outside of the blocks."""

    index: int | None
    saved: _Sizes
    inputs: _Sizes | None = None
    """None where the call cannot be recomputed."""


class _Survey(Recorder):
    """Writes down what every block saves, and drops it."""

    def __init__(self, count: int) -> None:
        super().__init__(RecomputeAll(), count, None, {})
        self.count = count
        self.calls: list[_Call] = []
        self.device = torch.device("cpu")

    def _decide(self, index: int, tape: Tape) -> None:
        inputs = self._sizes(tape.inputs) if tape.can_drop() else None
        self.calls.append(_Call(index, self._sizes(tape.saved), inputs))
        super()._decide(index, tape)

    def _note_outside(self, slot: SavedTensor) -> None:
        self.calls.append(_Call(None, self._sizes([slot])))

    def _sizes(self, slots: Sequence[SavedTensor]) -> _Sizes:
        found = activations(slots)
        self.device = next(
            (a.device for a in found.values() if a.device.type != "cpu"), self.device
        )
        return {serial: activation.nbytes for serial, activation in found.items()}


def _simulate(survey: _Survey, strategy: Strategy, whole_bytes: int) -> Estimate:
    budget_bytes = strategy.budget_bytes(0, survey.device)
    held: list[_Sizes] = []
    spared: list[int] = []
    recomputed = peak_bytes = largest_bytes = 0
    for position, call in enumerate(survey.calls):
        saved_bytes = sum(call.saved.values())
        held.append(call.saved)
        if call.index is not None:
            largest_bytes = max(largest_bytes, saved_bytes)
        drops = (
            call.index is not None
            and call.inputs is not None
            and strategy.recomputes(call.index, survey.count, saved_bytes)
        )
        if call.inputs is not None and (drops or budget_bytes is not None):
            held[position] = call.saved | call.inputs
            spared += [] if drops else [position]
        running = held[position]
        while spared and _total(held) > (budget_bytes or 0) - largest_bytes:
            earliest = spared.pop(0)
            held[earliest] = survey.calls[earliest].inputs or {}
            recomputed += 1
        if call.index is not None:
            peak_bytes = max(peak_bytes, _total([*held, running]))
        if drops:
            held[position] = call.inputs or {}
            recomputed += 1
    kept_bytes = _total(held)
    saving = 1 - kept_bytes / whole_bytes if whole_bytes else 0.0
    return Estimate(kept_bytes, max(peak_bytes, kept_bytes), saving, recomputed)


def _total(parts: Iterable[_Sizes]) -> int:
    return sum({serial: nbytes for part in parts for serial, nbytes in part.items()}.values())
