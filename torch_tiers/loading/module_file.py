"""A folder that `save` wrote, or anyone's checkpoint, as the source of a module's weights."""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers._base.notes import drop_notes, notes
from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.checkpoints.lazy_weight import as_weight
from torch_tiers.checkpoints.state_dicts import StateDicts, Versions
from torch_tiers.errors import FormatError, StorageError
from torch_tiers.loading.footprint.measure import measure_example
from torch_tiers.loading.format_choice import FormatChoice
from torch_tiers.loading.load_plan import LoadPlan
from torch_tiers.loading.meta_tensors import unloadable_tensors
from torch_tiers.loading.module_match import Match, best_match
from torch_tiers.loading.options import LoadOptions
from torch_tiers.loading.source import LoadSource
from torch_tiers.quant import parameters
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.selection import label, select
from torch_tiers.quant.tensor import WeightTensor, whole_weight
from torch_tiers.storage import StoredFile, sweep
from torch_tiers.tiers.module.install import move_buffers, set_tensor
from torch_tiers.tiers.module.materialize import unpacked_in_ram
from torch_tiers.tiers.module.needs import layouts_in_place, needs_of
from torch_tiers.tiers.module.save import with_extra_state
from torch_tiers.tiers.module.weights_file import (
    OPTIONAL,
    STORED_NOTES,
    WEIGHTS_NAME,
    is_worth_moving,
    read_file,
    read_note,
)
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.budget_split import split_budget
from torch_tiers.tiers.runtime.store import Store


@dataclass(frozen=True)
class ModuleFile(LoadSource):
    """Nothing changes until the file has been matched to the module and the budget.

    Only a file of ours is streamed from. Another has no checksums, and `torch.save` would
    overwrite it in place with the very weights that are read from it.
    """

    module: nn.Module
    files: list[Path]
    match: Match
    """Its large weights read themselves when they are used."""
    extra_states: list[tuple[nn.Module, Any]]
    note: dict[str, Any]

    @classmethod
    def open(
        cls, module: nn.Module, source: PathLike, options: LoadOptions, budget: Budget
    ) -> ModuleFile:
        if (name := next(unloadable_tensors(module), None)) is not None:
            raise FormatError(
                f"{name} of this {type(module).__name__} is on meta and is no parameter or buffer, "
                "so loading would leave it without values. Register it with register_buffer and "
                'save again, or create it with device="cpu".'
            )
        path = as_path(source)
        folder = path.parent if path.name == WEIGHTS_NAME else path
        if not folder.is_file():
            sweep(folder)
        if (folder / WEIGHTS_NAME).is_file():
            return cls(options, budget, module, *_open_saved(module, folder / WEIGHTS_NAME))
        if not path.exists():
            raise StorageError(
                f"There is no {path}. Name a checkpoint, or a folder with a {WEIGHTS_NAME}."
            )
        return cls(options, budget, module, *_open_foreign(module, path, budget))

    @property
    def name(self) -> str | None:
        """A copy of what is not converted would not be worth keeping."""
        return None if self.options.format is None else str(self.files[0])

    def identity(self, versions: Versions, *, weights_only: bool) -> Any:
        return versions(self.files)

    def build(self) -> nn.Module:
        return self.module

    def choose_formats(self, model: Any) -> FormatChoice:
        format, slots = self.options.format, self._stored_slots()
        choice = FormatChoice(None, self.match.slots, layouts_in_place(slots), {}, {})
        if format is not None:
            chosen = select(model, slots, format, self.options.skip)
            layouts, skipped = choice.layouts | chosen.layouts, chosen.skipped
            choice = FormatChoice(label(format), choice.slots, layouts, skipped, {})
        return dataclasses.replace(choice, incoming=self.match.values)

    def uncached(self, choice: FormatChoice) -> Set[str]:
        weights = {name: whole_weight(self.match.values[name]) for name in choice.layouts}
        return {
            n for n, w in weights.items() if w and w.blob.source and w.layout == choice.layouts[n]
        }

    def measure(self, model: Any, choice: FormatChoice) -> LoadPlan:
        needs = needs_of(model, self._stored_slots(), choice.layouts)
        with parameters.standing_in(model, {**self.match.values, **self.match.buffers}):
            use = measure_example(model, self.options.example)
        return LoadPlan.of(choice, needs, use, self.budget)

    def finish(self, model: Any, store: Store, plan: LoadPlan) -> None:
        for name, tensor in self.match.buffers.items():
            set_tensor(model, name, tensor)
        move_buffers(model, store.device)
        for part, state in self.extra_states:
            part.set_extra_state(state)
        drop_notes(model, *STORED_NOTES)
        notes(model).update(self.note if self.options.format is None else plan.choice.note)

    def _stored_slots(self) -> list[Slot]:
        return [Slot(self.match.values[x.name], x.names, x.holders) for x in self.match.slots]


_Opened = tuple[list[Path], Match, list[tuple[nn.Module, Any]], dict[str, Any]]


def _open_saved(module: nn.Module, path: Path) -> _Opened:
    """The module takes the dtypes that were saved."""
    stored = read_file(file := StoredFile(path))
    match, listed = Match.of(module, stored), file.metadata.get(OPTIONAL)
    optional = tuple(map(str, listed)) if isinstance(listed, list) else ()
    match.unknown = [name for name in match.unknown if not name.startswith(optional)]
    match.check(path, module)
    large = {id(each): each for each in match.buffers.values() if isinstance(each, WeightTensor)}
    with torch.inference_mode(False):
        read = {key: unpacked_in_ram(each) for key, each in large.items()}
    match.buffers = {name: read.get(id(each), each) for name, each in match.buffers.items()}
    states = [(part, _state(stored, name, path)) for name, part in with_extra_state(module)]
    return [path], match, states, read_note(file)


def _open_foreign(module: nn.Module, path: Path, budget: Budget) -> _Opened:
    """The module keeps its dtypes, as in `load_state_dict`."""
    found = StateDicts.open(path)
    match, stored = best_match(module, found.by_key, path)
    # What cannot leave memory is read at once, so the budget is tried on it first.
    staying = [slot for slot in match.slots if not is_worth_moving(slot.tensor)]
    split_budget(needs_of(module, staying, {}), budget).check()
    for slot in match.slots:
        lazy: Any = match.values[slot.name]
        is_large = is_worth_moving(slot.tensor)
        values = (
            as_weight(lazy, slot.name, slot.tensor.dtype) if is_large else _read(lazy, slot.tensor)
        )
        match.values |= dict.fromkeys(slot.names, values)
    own = dict(module.named_buffers(remove_duplicate=False))
    read: dict[int, Tensor] = {}
    for name, lazy in match.buffers.items():
        old = own.get(name, lazy)
        match.buffers[name] = read.setdefault(id(old), _read(lazy, old))
    states = [(part, _read(stored[name], stored[name])) for name, part in with_extra_state(module)]
    return found.files, match, states, {"format": None, "skipped": {}}


def _read(lazy: Tensor, like: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(lazy.shape, dtype=like.dtype, device="cpu").copy_(lazy)


def _state(stored: Mapping[str, Tensor], name: str, path: Path) -> Any:
    try:
        return torch.load(io.BytesIO(bytes(stored[name].untyped_storage())), weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise StorageError(f"{path} has no {name} that is safe to load ({error!r}).") from error
