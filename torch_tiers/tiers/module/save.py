"""A module's tensors to a folder, and from a folder into a module."""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch_tiers._base.notes import drop_notes, notes, read_notes
from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.torch_private import tensor_tables
from torch_tiers.errors import FormatError, StorageError
from torch_tiers.quant import parameters
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.tensor import WeightTensor, weight_of
from torch_tiers.storage import StoredFile, sweep
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.module.install import SlotValues, install, move_buffers
from torch_tiers.tiers.module.meta_tensors import unloadable_tensors
from torch_tiers.tiers.module.needs import needs_of
from torch_tiers.tiers.module.offload import (
    budget_for,
    layouts_in_place,
    unpacked_in_ram,
    with_example,
)
from torch_tiers.tiers.module.weights_file import (
    STORED_NOTES,
    WEIGHTS_NAME,
    FileContents,
    TensorToWrite,
    read_file,
    read_note,
)
from torch_tiers.tiers.plan.budget_split import split_budget
from torch_tiers.tiers.runtime.meter import Meter

_EXTRA_STATE = "_extra_state"


def contents_of(
    named: Mapping[str, torch.Tensor], module: nn.Module, source: str | None = None
) -> FileContents:
    """Tensors that show the same memory are stored once."""
    tensors, aliases = {}, {}
    first: dict[Hashable, str] = {}
    for name, tensor in named.items():
        if tensor.is_meta or nn.parameter.is_lazy(tensor):
            raise FormatError(f"{name} has no values to save. Load or initialise it first.")
        if not parameters.is_ordinary(tensor):
            raise FormatError(
                f"{name} is a {type(tensor).__name__} of layout {tensor.layout}, which cannot be "
                "stored. Make it a dense tensor, or save with torch.save."
            )
        if (stored := first.setdefault(parameters.values_key(tensor), name)) == name:
            tensors[name] = TensorToWrite(tensor)
        else:
            aliases[name] = stored
    own = read_notes(module)
    is_widened = any(weight.is_widened for weight in map(weight_of, named.values()) if weight)
    metadata = {
        "source": source or type(module).__name__,
        "format": "mixed" if is_widened else own.get("format"),
        "skipped": own.get("skipped", {}),
        **{topic: own[topic] for topic in STORED_NOTES if topic in own},
    }
    return FileContents(tensors, aliases, metadata)


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """All that a module on `meta` lacks: non-persistent buffers and extra state included."""
    named = {name: slot.tensor for slot in parameters.slots(module) for name in slot.names}
    named |= dict(module.named_buffers(remove_duplicate=False))
    for name, part in _with_extra_state(module):
        torch.save(part.get_extra_state(), file := io.BytesIO())
        named[name] = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
    return named


def open_saved(folder: PathLike) -> StoredFile:
    path = as_path(folder) / WEIGHTS_NAME
    sweep(path.parent)
    if not path.is_file():
        raise StorageError(f"{path.parent} has no {WEIGHTS_NAME}. Name a folder that tt.save made.")
    return StoredFile(path)


def load_module(module: nn.Module, folder: PathLike, options: BudgetOptions, example: Any) -> None:
    """Nothing changes until the file has been matched to the module and the budget."""
    if (name := next(unloadable_tensors(module), None)) is not None:
        raise FormatError(
            f"{name} of this {type(module).__name__} is on meta and is no parameter or buffer, so "
            "loading would leave it without values. Register it with register_buffer and save "
            'again, or create it with device="cpu".'
        )
    slots = parameters.slots(module)
    budget = budget_for(slots, options)
    meter = Meter(budget.ram_bytes)
    file = open_saved(folder)
    stored = read_file(file)
    slots = _regroup(module, slots, stored, file.path)
    buffers = _buffers(module, stored, file.path)
    states = [(part, _state(stored, name, file.path)) for name, part in _with_extra_state(module)]
    known = {*_tensor_names(module), *(name for name, _ in _with_extra_state(module))}
    if unknown := [name for name in stored if name not in known]:
        raise _mismatch(file.path, module, f"it has {unknown[0]}, which the module lacks")

    incoming = [Slot(stored[slot.name], slot.names, slot.holders) for slot in slots]
    layouts = layouts_in_place(incoming)
    needs = dataclasses.replace(needs_of(module, incoming, layouts), is_saved=True)
    if example is not None:
        # The stored weights read themselves, so the module can run before anything is placed.
        values = {name: stored[name] for slot in slots for name in slot.names} | buffers
        with parameters.standing_in(module, values):
            needs = with_example(needs, module, example)
    arrivals = [SlotValues(slot, stored[slot.name], layouts.get(slot.name)) for slot in slots]
    store = install(module, arrivals, split_budget(needs, budget), meter=meter)
    for name, tensor in buffers.items():
        holder, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(holder), attribute, tensor)
    move_buffers(module, store.device)
    for part, state in states:
        part.set_extra_state(state)
    drop_notes(module, *STORED_NOTES)
    notes(module).update(read_note(file))


def _tensor_names(module: nn.Module) -> Iterator[str]:
    for prefix, part in module.named_modules(remove_duplicate=False):
        for table in tensor_tables(part):
            yield from (f"{prefix}.{name}" if prefix else name for name in table)


def _regroup(
    module: nn.Module, own: list[Slot], stored: Mapping[str, torch.Tensor], path: Path
) -> list[Slot]:
    """The module's slots, tied as the file has them: moving a module to `meta` can undo ties."""
    groups: dict[int, Slot] = {}
    for slot in own:
        if missing := [name for name in slot.names if name not in stored]:
            raise _mismatch(path, module, f"it lacks {missing[0]}")
        values = stored[slot.name]
        if any(stored[name] is not values for name in slot.names):
            raise _mismatch(path, module, f"{' and '.join(slot.names)} are not tied in it")
        is_lazy = nn.parameter.is_lazy(slot.tensor)
        if is_lazy or values.shape != slot.tensor.shape:
            wanted = "uninitialised" if is_lazy else tuple(slot.tensor.shape)
            raise _mismatch(path, module, f"its {slot.name} is {tuple(values.shape)}, not {wanted}")
        # No second slot for a parameter: `replace` would search the whole process for its holder.
        if (group := groups.setdefault(id(values), slot)) is not slot:
            group.names += slot.names
            group.holders += slot.holders
    return list(groups.values())


def _buffers(
    module: nn.Module, stored: Mapping[str, torch.Tensor], path: Path
) -> dict[str, torch.Tensor]:
    persistent = module.state_dict(keep_vars=True).keys()
    parameter_names = dict(module.named_parameters(remove_duplicate=False))
    present = dict(module.named_buffers(remove_duplicate=False))
    read: dict[int, torch.Tensor] = {}
    found = {}
    for name in _tensor_names(module):
        old = present.get(name)
        if name in parameter_names or (old is None and name not in stored):
            continue
        if old is not None and name not in persistent and not old.is_meta:
            continue
        if name not in stored:
            raise _mismatch(path, module, f"it lacks {name}")
        if old is not None and name in persistent and old.shape != stored[name].shape:
            shapes = f"{tuple(stored[name].shape)}, not {tuple(old.shape)}"
            raise _mismatch(path, module, f"its {name} is {shapes}")
        values = stored[name]
        if isinstance(values, WeightTensor) and id(values) not in read:
            with torch.inference_mode(False):
                read[id(values)] = unpacked_in_ram(values)
        found[name] = read.get(id(values), values)
    return found


def _with_extra_state(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for prefix, part in module.named_modules():
        if type(part).get_extra_state is not nn.Module.get_extra_state:
            yield f"{prefix}.{_EXTRA_STATE}" if prefix else _EXTRA_STATE, part


def _state(stored: Mapping[str, torch.Tensor], name: str, path: Path) -> Any:
    try:
        return torch.load(io.BytesIO(bytes(stored[name].untyped_storage())), weights_only=True)
    except (KeyError, pickle.UnpicklingError, RuntimeError) as error:
        raise StorageError(f"{path} has no {name} that is safe to load ({error!r}).") from error


def _mismatch(path: Path, module: nn.Module, reason: str) -> StorageError:
    return StorageError(
        f"{path} does not fit this {type(module).__name__}: {reason}. "
        "Build the module as it was when it was saved."
    )
