"""Offloading a live module, and undoing all that has been done to its weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from torch_tiers._base.mixins import mixins_of, remove_mixin
from torch_tiers._base.notes import drop_notes
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quant import parameters
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.selection import Formats, Skip, label, select
from torch_tiers.quant.tensor import WeightTensor, plain_values, weight_of
from torch_tiers.tiers.machine import BudgetOptions, read_machine
from torch_tiers.tiers.module import hooks
from torch_tiers.tiers.module.install import SlotValues, install, move_buffers
from torch_tiers.tiers.module.needs import layout_in_place, measure_activations, needs_of
from torch_tiers.tiers.module.report import report
from torch_tiers.tiers.module.turns import TurnSizes, take_turns
from torch_tiers.tiers.module.weights_file import STORED_NOTES
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.budget_split import MemoryNeeds, split_budget
from torch_tiers.tiers.plan.forecast import Plan, forecast
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.gpu_handle import GpuHandle
from torch_tiers.tiers.runtime.handle import Handle
from torch_tiers.tiers.runtime.store import store_of

_PIECE_ELEMENTS = 1 << 20
_NOTES = ("format", "skipped", "budget", "cache", "source", "activation_bytes", "context")


class RemovableMixin:
    """Marks a mixin that `materialize` takes away, along with the attributes that it names."""

    _tiers_state: tuple[str, ...] = ()


def layouts_in_place(slots: list[Slot]) -> dict[str, Layout]:
    """By name, the layouts of the parameters that can move as they are."""
    ordinary = (slot for slot in slots if parameters.is_ordinary(slot.tensor))
    return {slot.name: layout for slot in ordinary if (layout := layout_in_place(slot.tensor))}


def with_example(needs: MemoryNeeds, module: nn.Module, example: Any) -> MemoryNeeds:
    if example is None:
        return needs
    if isinstance(example, TurnSizes):
        return example.added_to(needs)
    nbytes = measure_activations(module, example)
    return dataclasses.replace(needs, activation_bytes=nbytes, occasion="the size of its example")


def resident_weight_bytes(slots: list[Slot]) -> int:
    """The RAM that these parameters take already."""
    return sum(
        parameters.stored_bytes(slot.tensor)
        for slot in slots
        if slot.tensor.is_cpu
        and ((w := weight_of(slot.tensor)) is None or w.blob.resident is not None)
    )


def budget_for(slots: list[Slot], options: BudgetOptions, *, described: bool = False) -> Budget:
    """What is free counts the memory that these parameters take already."""
    on_gpu = [slot for slot in slots if not (slot.tensor.is_cpu or slot.tensor.is_meta)]
    held = {Tier.GPU: 0, Tier.RAM: resident_weight_bytes(slots)}
    for slot in on_gpu:
        if (weight := weight_of(slot.tensor)) is not None and isinstance(weight.blob, Handle):
            held = {tier: nbytes + weight.blob.tier_bytes(tier) for tier, nbytes in held.items()}
        else:
            held[Tier.GPU] += parameters.stored_bytes(slot.tensor)
    return options.resolve(
        held_bytes=held[Tier.RAM], held_gpu_bytes=held[Tier.GPU], described=described
    )


def offload_module(module: nn.Module, options: BudgetOptions, example: Any) -> None:
    """With `TurnSizes` in place of an example, the module's children take turns."""
    slots = parameters.slots(module)
    budget = budget_for(slots, options)
    layouts = layouts_in_place(slots)
    split = split_budget(with_example(needs_of(module, slots, layouts), module, example), budget)
    arrivals = (SlotValues(slot, slot.tensor, layouts.get(slot.name)) for slot in slots)
    store = install(module, arrivals, split)
    if isinstance(example, TurnSizes):
        take_turns(dict(module.named_children()), store, example)


def plan_module(
    module: nn.Module, options: BudgetOptions, format: Formats | None, skip: Skip, example: Any
) -> Plan:
    slots = parameters.slots(module)
    budget = budget_for(slots, options, described=True)
    layouts = layouts_in_place(slots)
    if format is not None:
        layouts |= select(module, slots, format, skip).layouts
    split = split_budget(with_example(needs_of(module, slots, layouts), module, example), budget)
    now = report(module)
    return forecast(
        split,
        read_machine(budget),
        label(format) if format else now.format,
        layouts,
        now.original_bytes,
    )


def unpacked_in_ram(tensor: WeightTensor) -> torch.Tensor:
    """The values, unpacked where they are, a few rows at a time."""
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    source, target = torch.atleast_1d(tensor.detach()), torch.atleast_1d(plain)
    step = max(_PIECE_ELEMENTS * len(target) // max(target.numel(), 1), 1)
    for part, place in zip(source.split(step), target.split(step), strict=True):
        place.copy_(plain_values(part))
    return plain


def materialize_module(module: nn.Module) -> None:
    """Unpacks every weight before it replaces any, so a failure changes nothing.

    A module that is spread over a GPU's tiers ends up in RAM, since the GPU may be too small.
    """
    slots, cpu = parameters.slots(module), torch.device("cpu")
    blobs = [weight.blob for slot in slots if (weight := weight_of(slot.tensor))]
    to_ram = any(isinstance(blob, GpuHandle) for blob in blobs)
    plain: dict[Hashable, torch.Tensor] = {}
    changes = []
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        # A GPU's budget goes on holding, since only pieces are unpacked there.
        for store in () if to_ram else filter(None, set(map(store_of, blobs))):
            stack.enter_context(store.ungoverned())
        for slot in slots:
            if isinstance(slot.tensor, WeightTensor):
                if (key := parameters.values_key(slot.tensor)) not in plain:
                    tensor = slot.tensor
                    plain[key] = unpacked_in_ram(tensor) if to_ram else tensor.dequantize()
                changes.append((slot, plain[key]))
            elif to_ram and not (slot.tensor.is_cpu or slot.tensor.is_meta):
                changes.append((slot, slot.tensor.to(cpu)))
    parameters.replace(changes)
    if to_ram:
        move_buffers(module, cpu)
    hooks.unwatch(module)
    for part in module.modules():
        drop_notes(part, *_NOTES, *STORED_NOTES)
        for mixin in mixins_of(part):
            if issubclass(mixin, RemovableMixin):
                remove_mixin(part, mixin)
                for name in mixin._tiers_state:
                    part.__dict__.pop(name, None)
    trim_heap()
