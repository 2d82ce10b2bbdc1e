"""A folder that `save` wrote, as the source of a module's weights."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch_tiers._base.notes import drop_notes, notes
from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.torch_private import tensor_tables
from torch_tiers.errors import FormatError, StorageError
from torch_tiers.loading.footprint.measure import measure_example
from torch_tiers.loading.format_choice import FormatChoice
from torch_tiers.loading.load_plan import LoadPlan
from torch_tiers.loading.meta_tensors import unloadable_tensors
from torch_tiers.loading.options import LoadOptions
from torch_tiers.loading.source import LoadSource
from torch_tiers.quant import parameters
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.tensor import WeightTensor
from torch_tiers.storage import StoredFile, sweep
from torch_tiers.tiers.module.install import move_buffers, set_tensor
from torch_tiers.tiers.module.materialize import unpacked_in_ram
from torch_tiers.tiers.module.needs import layouts_in_place, needs_of
from torch_tiers.tiers.module.save import with_extra_state
from torch_tiers.tiers.module.weights_file import (
    OPTIONAL,
    STORED_NOTES,
    WEIGHTS_NAME,
    read_file,
    read_note,
)
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.runtime.store import Store


@dataclass(frozen=True)
class SavedFolder(LoadSource):
    """Nothing changes until the file has been matched to the module and the budget."""

    module: nn.Module
    choice: FormatChoice
    buffers: dict[str, torch.Tensor]
    extra_states: list[tuple[nn.Module, Any]]
    note: dict[str, Any]

    @classmethod
    def open(
        cls, module: nn.Module, folder: PathLike, options: LoadOptions, budget: Budget
    ) -> SavedFolder:
        if (name := next(unloadable_tensors(module), None)) is not None:
            raise FormatError(
                f"{name} of this {type(module).__name__} is on meta and is no parameter or buffer, "
                "so loading would leave it without values. Register it with register_buffer and "
                'save again, or create it with device="cpu".'
            )
        path = as_path(folder) / WEIGHTS_NAME
        sweep(path.parent)
        if not path.is_file():
            raise StorageError(
                f"{path.parent} has no {WEIGHTS_NAME}. Name a folder that tt.save made."
            )
        stored, stateful = read_file(file := StoredFile(path)), dict(with_extra_state(module))
        slots = _regroup(module, parameters.slots(module), stored, path)
        buffers = _buffers(module, stored, path)
        states = [(part, _state(stored, name, path)) for name, part in stateful.items()]
        known = {*_tensor_names(module), *stateful}
        listed = file.metadata.get(OPTIONAL)
        optional = tuple(map(str, listed)) if isinstance(listed, list) else ()
        if unknown := [x for x in stored if x not in known and not x.startswith(optional)]:
            raise _mismatch(path, module, f"it has {unknown[0]}, which the module lacks")
        values = {name: stored[name] for slot in slots for name in slot.names}
        layouts = layouts_in_place(_as_stored(slots, values))
        choice = FormatChoice(None, slots, layouts, {}, {}, converted=values)
        return cls(options, budget, module, choice, buffers, states, read_note(file))

    def build(self) -> nn.Module:
        return self.module

    def choose_formats(self, model: Any) -> FormatChoice:
        return self.choice

    def uncached(self, choice: FormatChoice) -> Set[str]:
        return choice.layouts.keys()

    def measure(self, model: Any, choice: FormatChoice) -> LoadPlan:
        needs = needs_of(model, _as_stored(choice.slots, choice.converted), choice.layouts)
        # The stored weights read themselves, so the module can run before anything is placed.
        with parameters.standing_in(model, {**choice.converted, **self.buffers}):
            use = measure_example(model, self.options.example)
        return LoadPlan.of(choice, needs, use, self.budget)

    def finish(self, model: Any, store: Store, plan: LoadPlan) -> None:
        for name, tensor in self.buffers.items():
            set_tensor(model, name, tensor)
        move_buffers(model, store.device)
        for part, state in self.extra_states:
            part.set_extra_state(state)
        drop_notes(model, *STORED_NOTES)
        notes(model).update(self.note)


def _as_stored(slots: list[Slot], stored: Mapping[str, torch.Tensor]) -> list[Slot]:
    return [Slot(stored[slot.name], slot.names, slot.holders) for slot in slots]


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
