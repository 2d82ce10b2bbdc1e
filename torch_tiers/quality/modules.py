"""Calibrating a module that is in memory, or on the tiers already."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch_tiers import hardware
from torch_tiers._base.notes import notes
from torch_tiers._base.paths import cache_folder
from torch_tiers._base.units import MiB, round_up
from torch_tiers.errors import BudgetError, FormatError, TiersError, option
from torch_tiers.hardware.nested import move
from torch_tiers.quality.calibration import calibrate, rounding_bytes, worth_calibrating
from torch_tiers.quality.spool import Spool
from torch_tiers.quant import parameters
from torch_tiers.quant.blob import Blob, MemoryBlob
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.quantize import quantize_module
from torch_tiers.quant.selection import Formats, Skip, select
from torch_tiers.quant.tensor import weight_of, whole_weight
from torch_tiers.tiers.runtime.store import Store, store_of


def examples_for(module: nn.Module, calibration: Any) -> list[Any]:
    """One example or several. A tuple is one example's arguments, if `forward` takes that many."""
    if calibration is True or isinstance(calibration, (str, Path)):
        raise TiersError(
            f"A {type(module).__name__} is calibrated on example inputs. Texts and "
            "calibration=True are for a transformers language model."
        )
    is_one = isinstance(calibration, (torch.Tensor, Mapping)) or (
        type(calibration) is tuple and _takes(module, calibration)
    )
    examples = [calibration] if is_one or not isinstance(calibration, Iterable) else calibration
    # A DataLoader turns the tuples of a data set into lists.
    examples = [tuple(x) if type(x) is list and _is_arguments(module, x) else x for x in examples]
    if not examples:
        raise TiersError("calibration holds no examples. Pass some, or leave it out.")
    return examples


def quantize_calibrated(
    module: nn.Module,
    format: Formats,
    skip: Skip,
    examples: list[Any],
    data: str,
    progress: bool | None = None,
) -> None:
    """As `quantize_module`. `data` describes the examples to the report."""
    slots = [s for s in parameters.slots(module) if parameters.is_ordinary(s.tensor)]
    layouts = select(module, parameters.slots(module), format, skip).layouts
    targets = worth_calibrating([s for s in slots if _changes(s, layouts)], layouts)
    if on_meta := [slot.name for slot in slots if slot.tensor.is_meta]:
        raise FormatError(f"{on_meta[0]} is on meta and has no values. Load them first.")
    blobs = (weight.blob for slot in slots if (weight := weight_of(slot.tensor)))
    store = next(filter(None, map(store_of, blobs)), None)
    devices = {slot.tensor.device for slot in slots}
    with torch.inference_mode(False):
        examples = [move(x, *devices) if len(devices) == 1 else x for x in examples]
        limit_bytes = None if store is None else store.weight_limits.ram_bytes
        try:
            if store is not None:
                _make_room(store, rounding_bytes(targets))
            result = calibrate(
                module, examples, targets, lambda: _spool(store), _blob, progress=progress
            )
        finally:
            if store is not None:
                store.settle(limit_bytes)
    quantize_module(module, format, skip, result.weights)
    if targets:
        notes(module)["calibration"] = result.note(data, layouts)


def too_small(spelled: str, tier: str, needed_bytes: int, work: str) -> BudgetError:
    needed_bytes = round_up(needed_bytes, MiB)
    return BudgetError(
        f"{spelled} is too small to {work} this model: it needs at least "
        f"{needed_bytes // MiB} MiB. Raise {option(tier)}.",
        needed_bytes,
    )


def _changes(slot: Slot, layouts: Mapping[str, Layout]) -> bool:
    old = weight_of(slot.tensor)
    return old is None or not old.fixed or old.layout != layouts.get(slot.name)


def _make_room(store: Store, nbytes: int) -> None:
    split = store.split
    needed_bytes = split.least_ram_bytes + nbytes
    if split.budget.ram_bytes < needed_bytes:
        raise too_small(split.budget.spelled["ram"], "ram", needed_bytes, "calibrate")
    store.settle(min(store.weight_limits.ram_bytes, split.weight_limits.ram_bytes - nbytes))


def _spool(store: Store | None) -> Spool:
    if store is None:
        return Spool(hardware.read_memory().available_bytes // 4, cache_folder())
    budget = store.split.budget
    if budget.disk_bytes is None:
        return Spool(0, budget.folder)
    taken_bytes = store.scratch.used_bytes + store.split.needs.stored_bytes
    return Spool(0, budget.folder, max(budget.disk_bytes - taken_bytes, 0))


def _blob(slot: Slot, layout: Layout) -> Blob:
    if (old := whole_weight(slot.tensor)) is not None:
        return old.blob.like(layout.nbytes, layout.panel_bytes)
    return MemoryBlob.empty(layout.nbytes, layout.panel_bytes, slot.tensor.device)


def _takes(module: nn.Module, arguments: tuple[Any, ...] | list[Any]) -> bool:
    try:
        inspect.signature(module.forward).bind(*arguments)
    except TypeError:
        return False
    return True


def _is_arguments(module: nn.Module, items: list[Any]) -> bool:
    return bool(items) and _takes(module, items)
