"""Loading a Hugging Face model piece by piece, through the cache of converted weights."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torch_tiers._base.notes import notes
from torch_tiers._base.paths import PathLike
from torch_tiers._base.progress import progress_bar
from torch_tiers._base.units import MiB
from torch_tiers.errors import FormatError
from torch_tiers.integrations.huggingface.calibrate.calibrator import Job
from torch_tiers.integrations.huggingface.load import auto_format, cache_entries, load_plan
from torch_tiers.integrations.huggingface.load.load_plan import Blueprint, Wishes
from torch_tiers.integrations.huggingface.load.placement import place
from torch_tiers.integrations.huggingface.loss import use_chunked_loss
from torch_tiers.integrations.huggingface.source import skeleton
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.quant.selection import label
from torch_tiers.storage import StoredFile
from torch_tiers.tiers.module.needs import measure_activations
from torch_tiers.tiers.module.weights_file import read_note
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.budget_split import split_budget
from torch_tiers.tiers.plan.forecast import Plan
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.tiers.runtime.store import Store
from torch_tiers.training import Adaptive, RecomputeAll, checkpoint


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
        wishes.check()
        options = dict(hf_options)
        old_spelling = options.pop("torch_dtype", None)
        asked = options.pop("dtype", None) or old_spelling
        source = Source.open(name, **options)
        stored_dtype = skeleton.checkpoint_dtype(source)
        dtype = load_plan.activation_dtype(asked, stored_dtype, wishes.format, device)
        note = read_note(StoredFile(source.weight_files()[0])) if source.packed else None
        if note is not None and wishes.calibration is not None:
            raise FormatError(f"{source.name} is packed already. Calibrate the original model.")
        if (
            note is not None
            and not wishes.skip
            and not wishes.bits
            and _asks_for(wishes, note["format"])
        ):
            wishes = dataclasses.replace(wishes, format=None)
        else:
            note = None
        if (
            source.importer.is_quantized
            and not source.packed
            and wishes.format == "auto"
            and not wishes.bits
        ):
            wishes = dataclasses.replace(wishes, format=None)
        return cls(source, wishes, model_class, stored_dtype, dtype, note)

    def outline(self) -> Any:
        """The model without weights. Our own file is opened, since it says how they are stored."""
        if self.source.importer.is_quantized:
            return self.build()
        return skeleton.outline(self.source, dtype=self.dtype, model_class=self.model_class)

    def build(self) -> Any:
        """The model with a `LazyTensor` for each stored tensor."""
        return skeleton.build(self.source, dtype=self.dtype, model_class=self.model_class)

    def draw(
        self, model: Any, budget: Budget, losses: Mapping[str, float] | None = None
    ) -> Blueprint:
        history = functools.partial(cache_entries.earlier, self.source, budget.folder)
        drawn = auto_format.draw(model, self.wishes, budget, self.stored_dtype, losses, history)
        if self.saved_note is not None:
            needs = dataclasses.replace(drawn.division.needs, is_saved=True)
            return dataclasses.replace(
                drawn, division=split_budget(needs, budget), **self.saved_note
            )
        return drawn.with_file(drawn.contents({"source": self.source.name}).file_bytes())

    def plan(self, budget: Budget) -> Plan:
        model = self.outline()
        drawn, problem = self.draw(model, budget), None
        if (job := Job.of(self, drawn)) is not None:
            if (losses := job.known_losses()) is not None:
                drawn = self.draw(model, budget, losses)
            else:
                problem = job.problem(drawn.division.least_ram_bytes)
                if drawn.chosen and drawn.format == "mixed":
                    chosen = f"{drawn.chosen}; calibration will pick anew, in about as many bytes"
                    drawn = dataclasses.replace(drawn, chosen=chosen)
        plan = drawn.plan(model, self.stored_dtype)
        return dataclasses.replace(plan, fits=False, problem=str(problem)) if problem else plan

    def check(self, budget: Budget) -> None:
        """From the config alone, so that a hopeless budget is refused before any download."""
        drawn = self.draw(self.outline(), budget)
        job = Job.of(self, drawn)
        is_due = job is not None and job.known_losses() is None
        if job and is_due and (problem := job.problem(drawn.division.least_ram_bytes)):
            raise problem
        drawn.division.check()

    def calibrated(
        self, model: Any, budget: Budget, progress: bool | None
    ) -> tuple[Blueprint, dict[str, torch.Tensor]]:
        """The final blueprint of a built model, and those of its weights that are calibrated."""
        drawn = self.draw(model, budget)
        if (job := Job.of(self, drawn)) is None:
            unused = {"data": "not used, since no weight would gain from it"}
            if self.wishes.calibration is not None:
                drawn = dataclasses.replace(drawn, calibration=unused)
            return drawn, {}
        outcome = job.run(progress)
        return outcome.applied(self.draw(model, budget, outcome.result.losses))


def load(opened: Opened, budget: Budget, progress: bool | None) -> Any:
    opened.check(budget)
    opened.source.weight_files()
    opened.source.warn_of_adapter()
    meter = Meter(budget.ram_bytes)
    model = opened.build()
    drawn, converted = opened.calibrated(model, budget, progress)
    drawn.division.check()
    if drawn.chosen and opened.saved_note is None and progress is not False:
        print(f"torch_tiers: format auto chose {drawn.chosen}.", file=sys.stderr)
    cache_note = None
    if drawn.division.needs.stored_bytes:
        cached = _through_cache(opened.source, drawn, converted, progress)
        converted |= cached.tensors
        cache_note = {"path": str(cached.path), "written": cached.is_new}
    is_converting = cache_note is None and opened.saved_note is None
    store = place(model, drawn, converted, meter, progress if is_converting else False)
    finish(model, store, drawn, opened.wishes)
    notes(model)["source"] = {"name": opened.source.name, **opened.source.repository.options}
    notes(model)["source"].pop("token", None)
    if cache_note is not None:
        notes(model)["cache"] = cache_note
    return model


def finish(model: Any, store: Store, drawn: Blueprint, wishes: Wishes) -> None:
    """What follows once the weights are in place."""
    notes(model).update(drawn.note)
    needs = drawn.division.needs
    if wishes.training:
        _prepare_training(model, store, drawn)
    elif wishes.example is not None:
        nbytes = measure_activations(model, wishes.example) - needs.kv_bytes
        if nbytes > (needs.activation_bytes or 0):
            needs = dataclasses.replace(needs, activation_bytes=nbytes)
            store.replan(split_budget(needs, drawn.division.budget))


def _prepare_training(model: Any, store: Store, drawn: Blueprint) -> None:
    """Activations may take what the weights leave over, and the rest is recomputed."""
    use, division = drawn.footprint, drawn.division
    near = Tier.GPU if division.budget.gpu_bytes else Tier.RAM
    # Half of it is left for adapters, their gradients and their optimizer.
    spare_bytes = (
        max(division.weight_limits[near] - sum(i.nbytes for i in division.needs.items), 0) // 2
    )
    notes(model)["activation_bytes"] = use.activation_bytes + spare_bytes
    is_tight = spare_bytes < max(use.block_bytes, MiB)
    checkpoint(model, RecomputeAll() if is_tight else Adaptive(spare_bytes))
    if model.get_output_embeddings() is not None:
        use_chunked_loss(model)
    model.train()


def _through_cache(
    source: Source, drawn: Blueprint, calibrated: Container[str], progress: bool | None
) -> cache_entries.Cached:
    """The weights that are rounded plainly."""
    contents = drawn.contents({"source": source.name}, without=calibrated)

    def write(path: Path) -> None:
        title = f"Converting to {drawn.format or 'tiers'}"
        with progress_bar(title, contents.data_bytes, progress) as advance:
            contents.write(path, advance)

    layouts = {name: drawn.layouts[name] for name in drawn.layouts if name in contents.tensors}
    entry = cache_entries.entry_for(source, drawn.division.budget.folder, layouts)
    return cache_entries.fetch(entry, contents.file_bytes(), write)


def _asks_for(wishes: Wishes, saved_format: str | None) -> bool:
    return wishes.format in (None, "auto") or label(wishes.format) == saved_format != "mixed"
