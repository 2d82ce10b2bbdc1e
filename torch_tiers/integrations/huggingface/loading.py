"""Loading a Hugging Face model piece by piece, through the cache of converted weights."""

from __future__ import annotations

import dataclasses
import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiers.errors import StorageError
from torch_tiers.folders import PathLike
from torch_tiers.integrations.huggingface import blueprint, skeleton
from torch_tiers.integrations.huggingface.blueprint import Blueprint, Wishes, original_values
from torch_tiers.integrations.huggingface.deferred import Deferred
from torch_tiers.integrations.huggingface.loss import use_chunked_loss
from torch_tiers.integrations.huggingface.source import Source
from torch_tiers.memory.disk import CacheEntry, StoredFile, check_folder
from torch_tiers.notes import notes
from torch_tiers.progress import progress_bar
from torch_tiers.quant.selection import check_formats, label
from torch_tiers.quant.tensor import plain_values, whole_weight
from torch_tiers.tiers.budget import Budget
from torch_tiers.tiers.files import read_file, read_note
from torch_tiers.tiers.forecast import Plan
from torch_tiers.tiers.install import Arrival, install
from torch_tiers.tiers.meter import Meter
from torch_tiers.tiers.placement import Tier
from torch_tiers.tiers.planning import divide
from torch_tiers.tiers.sizing import measure_activations
from torch_tiers.tiers.store import Store
from torch_tiers.training import Adaptive, RecomputeAll, checkpoint
from torch_tiers.units import MiB

_logger = logging.getLogger("torch_tiers")


@dataclass(frozen=True)
class Opened:
    """A source with all that is decided before its weights are touched."""

    source: Source
    wishes: Wishes
    model_class: Any
    stored_dtype: torch.dtype
    dtype: torch.dtype
    saved_note: dict[str, Any] | None = None
    """What a folder of ours says of its weights, if they are to be used as they are."""

    @classmethod
    def open(
        cls,
        name: PathLike,
        wishes: Wishes,
        device: torch.device,
        model_class: Any,
        hf_options: Mapping[str, Any],
    ) -> Opened:
        if wishes.format not in (None, "auto"):
            check_formats(wishes.format)
        options = dict(hf_options)
        old_spelling = options.pop("torch_dtype", None)
        asked = options.pop("dtype", None) or old_spelling
        source = Source.open(name, **options)
        stored_dtype = skeleton.checkpoint_dtype(source)
        dtype = blueprint.activation_dtype(asked, stored_dtype, wishes.format, device)
        note = read_note(StoredFile(source.weight_files()[0])) if source.packed else None
        if note is not None and not wishes.skip and _asks_for(wishes, note["format"]):
            wishes = dataclasses.replace(wishes, format=None)
        else:
            note = None
        return cls(source, wishes, model_class, stored_dtype, dtype, note)

    def outline(self) -> Any:
        """The model without weights. Our own file is opened, since it says how they are stored."""
        if self.source.packed:
            return self.build()
        return skeleton.outline(self.source, dtype=self.dtype, model_class=self.model_class)

    def build(self) -> Any:
        """The model with a `Deferred` for each stored tensor."""
        tensors = None
        if self.source.packed:
            stored = read_file(StoredFile(self.source.weight_files()[0]))
            once = {id(tensor): _deferred(tensor) for tensor in stored.values()}
            tensors = {name: once[id(tensor)] for name, tensor in stored.items()}
        return skeleton.build(
            self.source, dtype=self.dtype, model_class=self.model_class, tensors=tensors
        )

    def draw(self, model: Any, budget: Budget) -> Blueprint:
        drawn = blueprint.draw(model, self.wishes, budget, self.stored_dtype)
        if self.saved_note is not None:
            needs = dataclasses.replace(drawn.division.needs, is_saved=True)
            return dataclasses.replace(drawn, division=divide(needs, budget), **self.saved_note)
        return drawn.with_file(drawn.contents({"source": self.source.name}).file_bytes())

    def plan(self, budget: Budget) -> Plan:
        model = self.outline()
        return self.draw(model, budget).plan(model, self.stored_dtype)


def load(opened: Opened, budget: Budget, progress: bool | None) -> Any:
    # From the config alone, so that a hopeless budget is refused before any download.
    opened.draw(opened.outline(), budget).division.check()
    opened.source.weight_files()
    meter = Meter(budget.ram_bytes)
    model = opened.build()
    drawn = opened.draw(model, budget)
    drawn.division.check()
    if drawn.chosen and progress is not False:
        print(f"torch_tiers: format auto chose {drawn.chosen}.", file=sys.stderr)
    converted: dict[str, torch.Tensor] = {}
    cache_note = None
    if drawn.division.needs.stored_bytes:
        converted, cache_note = _through_cache(opened.source, drawn, progress)
    arrivals = []
    for slot in drawn.slots:
        if (layout := drawn.layouts.get(slot.name)) is not None:
            values = converted[slot.name] if converted else original_values(slot.tensor)
            arrivals.append(Arrival(slot, values, layout, slot.tensor.dtype))
        else:
            arrivals.append(Arrival(slot, _read(slot.tensor)))
    _read_buffers(model, budget.device)
    is_converting = not converted and opened.saved_note is None
    total = sum(layout.nbytes for layout in drawn.layouts.values())
    with progress_bar("Converting", total, progress if is_converting else False) as advance:
        store = install(model, arrivals, drawn.division, meter=meter, advance=advance)
    finish(model, store, drawn, opened.wishes)
    notes(model)["source"] = {"name": opened.source.name, **opened.source.repository.options}
    notes(model)["source"].pop("token", None)
    if cache_note is not None:
        notes(model)["cache"] = cache_note
    return model


def finish(model: Any, store: Store, drawn: Blueprint, wishes: Wishes) -> None:
    """What follows once the weights are in place."""
    notes(model).update(format=drawn.format, skipped=drawn.skipped)
    if drawn.chosen:
        notes(model)["chosen"] = drawn.chosen
    needs = drawn.division.needs
    if wishes.training:
        _prepare_training(model, store, drawn)
    elif wishes.example is not None:
        nbytes = measure_activations(model, wishes.example) - needs.kv_bytes
        if nbytes > (needs.activation_bytes or 0):
            needs = dataclasses.replace(needs, activation_bytes=nbytes)
            store.replan(divide(needs, drawn.division.budget))


def _prepare_training(model: Any, store: Store, drawn: Blueprint) -> None:
    """Activations may take what the weights leave over, and the rest is recomputed."""
    use, division = drawn.footprint, drawn.division
    near = Tier.GPU if division.budget.gpu_bytes else Tier.RAM
    # Half of it is left for adapters, their gradients and their optimizer.
    spare_bytes = max(division.rooms[near] - sum(i.nbytes for i in division.needs.items), 0) // 2
    notes(model)["activation_bytes"] = use.activation_bytes + spare_bytes
    is_tight = spare_bytes < max(use.block_bytes, MiB)
    checkpoint(model, RecomputeAll() if is_tight else Adaptive(spare_bytes))
    if model.get_output_embeddings() is not None:
        use_chunked_loss(model)
    model.train()


def _through_cache(
    source: Source, drawn: Blueprint, progress: bool | None
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The converted weights, from an entry that is whole or else from a new one."""
    folder = drawn.division.budget.folder
    layouts = {name: [x.format.name, x.shape, x.transposed] for name, x in drawn.layouts.items()}
    key = {"source": source.name, "identity": source.identity(), "layouts": layouts}
    entry = CacheEntry(folder, key)
    tensors, is_written = _open_entry(entry), False
    if tensors is None:
        check_folder(folder, drawn.division.needs.stored_bytes)
        with entry.lock():
            # Another process may have converted it while this one waited.
            if (tensors := _open_entry(entry)) is None:
                contents = drawn.contents({"source": source.name})
                with progress_bar(
                    f"Converting to {drawn.format or 'tiers'}", contents.data_bytes, progress
                ) as advance:
                    contents.write(entry.path, advance)
                tensors, is_written = read_file(StoredFile(entry.path)), True
    entry.mark_used()
    return tensors, {"path": str(entry.path), "written": is_written}


def _open_entry(entry: CacheEntry) -> dict[str, torch.Tensor] | None:
    if not entry.path.exists():
        return None
    try:
        file = StoredFile(entry.path)
        # Now, while it can still be made again, and not at some later token.
        file.verify()
        return read_file(file)
    except StorageError as error:
        _logger.warning("Converting again, since the cache entry is damaged. %s", error)
        return None


def _asks_for(wishes: Wishes, saved_format: str | None) -> bool:
    return wishes.format in (None, "auto") or label(wishes.format) == saved_format != "mixed"


def _deferred(tensor: torch.Tensor) -> Deferred:
    def rows(start: int, stop: int) -> torch.Tensor:
        return plain_values(torch.atleast_1d(tensor)[start:stop])

    payload = tensor if whole_weight(tensor) else None
    return Deferred.from_rows(tensor.shape, tensor.dtype, rows, payload)


def _read(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return tensor.read().clone() if isinstance(tensor, Deferred) else tensor


def _read_buffers(model: Any, device: torch.device) -> None:
    buffers = dict(model.named_buffers(remove_duplicate=False))
    read = {id(buffer): _read(buffer).to(device) for buffer in buffers.values()}
    for name, buffer in buffers.items():
        holder, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(holder), attribute, read[id(buffer)])
