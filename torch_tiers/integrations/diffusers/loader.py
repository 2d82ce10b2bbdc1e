"""The loader of diffusers' pipelines and models. Its steps are those of a transformers model.

All the models of a pipeline are planned as one module, and converted into one entry of the cache.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from torch_tiers._base import diffusers_private
from torch_tiers._base.notes import notes
from torch_tiers._base.progress import progress_bar
from torch_tiers._base.units import MiB
from torch_tiers.checkpoints.lazy_tensor import LazyTensor, original_values
from torch_tiers.errors import StorageError, TiersError
from torch_tiers.integrations.diffusers.footprint import measure_turns
from torch_tiers.integrations.diffusers.pipeline import Components, changing, module_of
from torch_tiers.integrations.diffusers.source import ModelSource, find_class, open_components
from torch_tiers.integrations.huggingface.load import cache_entries
from torch_tiers.integrations.huggingface.load.format_choice import (
    FormatChoice,
    as_stored,
    in_formats,
)
from torch_tiers.integrations.huggingface.load.load_plan import loading_needs
from torch_tiers.integrations.huggingface.load.options import LoadOptions
from torch_tiers.integrations.huggingface.load.placement import place_split
from torch_tiers.integrations.huggingface.load.request import activation_dtype
from torch_tiers.integrations.huggingface.source.model_source import PIPELINE_INDEX, read_json
from torch_tiers.integrations.huggingface.source.repository import HUB_OPTIONS, Repository
from torch_tiers.quant.tensor import whole_weight
from torch_tiers.storage import CacheEntry, StoredFile
from torch_tiers.tiers.machine import read_machine
from torch_tiers.tiers.module.dry_run import hollow_copy
from torch_tiers.tiers.module.offload import layouts_in_place, with_example
from torch_tiers.tiers.module.turns import take_turns
from torch_tiers.tiers.module.weights_file import read_note
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.budget_split import BudgetSplit, split_budget
from torch_tiers.tiers.plan.forecast import Plan, forecast
from torch_tiers.tiers.runtime.meter import Meter

_NOT_FOR_DIFFUSERS = {
    "bits": "Name a format",
    "calibration": "Call quantize on one model, with its inputs",
    "kv_format": "Drop it",
    "training": "Load it for inference, then call torch_tiers.checkpoint on the model that trains",
    "batch": "Pass an example",
}
# For what is imported or runs between the models' passes, which the meter leaves out.
_PIPELINE_OVERHEAD_BYTES = 24 * MiB
_LOAD_OPTIONS = ("variant", "use_safetensors")
_IDLE_OPTIONS = (*HUB_OPTIONS, "subfolder", "low_cpu_mem_usage", "disable_mmap")


def load(repository: Repository, options: LoadOptions) -> Any:
    """The pipeline or model with its weights on the tiers, loaded within the budget."""
    request = _Request.open(repository, options, options.limits.resolve())
    meter = Meter(request.budget.ram_bytes)
    sources = [each.source for each in request.models.values()]
    if not all(source.has_weights_at_hand() for source in sources):
        request.plan(request.assemble(may_download=False)).split.check()
        with meter.paused():
            for source in sources:
                source.weight_files()
    target = request.assemble(may_download=True)
    plan = request.plan(target)
    plan.split.check()
    cached = _convert_to_cache(request, plan)
    with changing(target) as module:
        converted = cached.tensors if cached else {}
        store = place_split(module, plan.choice, plan.split, converted, meter, False)
        if isinstance(module, Components):
            take_turns(module.models, store, plan.example)
        notes(module).update(plan.choice.note)
        if cached is not None:
            notes(module)["cache"] = {"path": str(cached.path), "written": cached.is_new}
    return target


def plan(repository: Repository, options: LoadOptions) -> Plan:
    """What `load` would do, without a download of weights."""
    request = _Request.open(repository, options, options.limits.resolve(described=True))
    made = request.plan(request.assemble(may_download=False))
    choice, machine = made.choice, read_machine(request.budget)
    originals = (original_values(slot.tensor) for slot in choice.slots)
    original_bytes = sum(tensor.numel() * tensor.element_size() for tensor in originals)
    shown = forecast(made.split, machine, choice.format, choice.layouts, original_bytes)
    return dataclasses.replace(shown, tokens_per_s=None)


@dataclass(frozen=True)
class _Plan:
    choice: FormatChoice
    split: BudgetSplit
    example: Any
    uncached: frozenset[str]
    """The weights that are in memory already, or in a packed folder."""


@dataclass(frozen=True)
class _Request:
    repository: Repository
    options: LoadOptions
    budget: Budget
    dtype: torch.dtype
    models: dict[str, ModelSource]
    """By name in the pipeline. A model by itself has the empty name."""
    pipeline_class: Any
    pipeline_options: dict[str, Any]

    @classmethod
    def open(cls, repository: Repository, options: LoadOptions, budget: Budget) -> _Request:
        """Every class is imported here, since a library's code is under no budget."""
        for name, remedy in _NOT_FOR_DIFFUSERS.items():
            if getattr(options, name) != getattr(LoadOptions, name):
                raise TiersError(f"{name}= does not apply to a model of diffusers. {remedy}.")
        rest = {k: v for k, v in options.hf_options.items() if k not in _IDLE_OPTIONS}
        old_spelling = rest.pop("torch_dtype", None)
        asked = rest.pop("dtype", None) or old_spelling
        dtype = activation_dtype(asked, torch.float32, options.format, budget)
        own = {name: rest.pop(name) for name in _LOAD_OPTIONS if name in rest}
        if (path := repository.file(PIPELINE_INDEX)) is None:
            if rest:
                raise TiersError(f"{next(iter(rest))}= is no option for a model of diffusers.")
            model = ModelSource.open(repository, options.model_class, own)
            return cls(repository, options, budget, dtype, {"": model}, None, {})
        index = read_json(path)
        kind = options.model_class or find_class(
            "diffusers", index.get(diffusers_private.CLASS_KEY)
        )
        listed = {name: entry for name, entry in index.items() if name not in rest}
        models = open_components(repository, listed, own)
        kind = kind or diffusers.DiffusionPipeline
        return cls(repository, options, budget, dtype, models, kind, rest)

    def assemble(self, *, may_download: bool) -> Any:
        """diffusers itself opens the tokenizers and the scheduler."""
        make = ModelSource.build if may_download else ModelSource.outline
        models = {name: make(each, self.dtype) for name, each in self.models.items()}
        if self.pipeline_class is None:
            return models[""]
        hub = dict(self.repository.options)
        name = self.repository.label if hub.pop("subfolder") else self.repository.name
        try:
            with _without_bars():
                return self.pipeline_class.from_pretrained(
                    name, dtype=self.dtype, **hub, **models, **self.pipeline_options
                )
        except (OSError, ValueError, AttributeError) as error:
            raise StorageError(f"diffusers cannot open {name}: {error}") from error

    def plan(self, target: Any) -> _Plan:
        module, example = module_of(target), self.options.example
        choice = self._choose_formats(module)
        needs = loading_needs(module, choice)
        if isinstance(module, Components):
            example = measure_turns(target, example)
            overhead_bytes = needs.overhead_bytes + _PIPELINE_OVERHEAD_BYTES
            needs = example.added_to(dataclasses.replace(needs, overhead_bytes=overhead_bytes))
        else:
            needs = with_example(needs, hollow_copy(module), example)
        uncached = frozenset(
            slot.name
            for slot in choice.slots
            if not _is_unread(slot.tensor)
            or _is_stored_as(slot.tensor, choice.layouts.get(slot.name))
        )
        if uncached >= choice.layouts.keys():
            needs = dataclasses.replace(needs, is_saved=True)
        else:
            file_bytes = choice.file_contents(self.repository.label, uncached).file_bytes()
            if self.budget.disk_bytes is None or self.budget.disk_bytes >= file_bytes:
                needs = dataclasses.replace(needs, stored_bytes=file_bytes)
        return _Plan(choice, split_budget(needs, self.budget), example, uncached)

    def _choose_formats(self, module: nn.Module) -> FormatChoice:
        """`auto` is `int8`, but for models that are quantized already.

        A denoiser multiplies each weight by thousands of pixels, which hides the time to read it.
        So fewer bits would cost quality and gain little.
        """
        format, skip = self.options.format, self.options.skip
        choice = stored = as_stored(module, skip, torch.float32)
        kept = [name for name, each in self.models.items() if each.source.importer.is_quantized]
        if format not in (None, "auto"):
            choice = in_formats(module, format, skip, torch.float32)
        elif format == "auto" and len(kept) < len(self.models):
            choice = in_formats(module, "int8", skip, torch.float32)
            own = {n: x for n, x in stored.layouts.items() if _is_under(n, kept)}
            others = {n: x for n, x in choice.layouts.items() if not _is_under(n, kept)}
            format = "mixed" if kept else choice.format
            choice = dataclasses.replace(choice, format=format, layouts=others | own)
        else:
            choice = dataclasses.replace(stored, format=self._saved_format())
        given = [slot for slot in choice.slots if not _is_unread(slot.tensor)]
        skipped = choice.skipped | {slot.name: "passed in, and left as it is" for slot in given}
        layouts = choice.layouts | layouts_in_place(given)
        return dataclasses.replace(choice, layouts=layouts, skipped=skipped)

    def _saved_format(self) -> str | None:
        packed = (each.source for each in self.models.values() if each.source.packed)
        formats = {read_note(StoredFile(each.weight_files()[0]))["format"] for each in packed}
        return "mixed" if len(formats) > 1 else next(iter(formats), None)


@contextmanager
def _without_bars() -> Iterator[None]:
    """diffusers would count the components that it loads, though it is handed the large ones."""
    bars = diffusers.utils.logging
    was_on = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            bars.enable_progress_bar()


def _is_under(name: str, prefixes: list[str]) -> bool:
    return "" in prefixes or name.partition(".")[0] in prefixes


def _is_unread(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, LazyTensor)


def _is_stored_as(tensor: torch.Tensor, layout: object) -> bool:
    weight = whole_weight(original_values(tensor))
    return weight is not None and weight.layout == layout


def _convert_to_cache(request: _Request, plan: _Plan) -> cache_entries.Cached | None:
    """None if nothing is to be converted, or the cap on the disk leaves no room for the file."""
    if not plan.split.needs.stored_bytes:
        return None
    choice, label = plan.choice, request.repository.label
    contents = choice.file_contents(label, plan.uncached)

    def write(path: Path) -> None:
        title = f"Converting to {choice.format or 'tiers'}"
        with progress_bar(title, contents.data_bytes, request.options.progress) as advance:
            contents.write(path, advance)

    key: Mapping[str, Any] = {
        "source": label,
        "identity": {name: each.source.identity() for name, each in request.models.items()},
        "layouts": cache_entries.plain({name: choice.layouts[name] for name in contents.tensors}),
    }
    return cache_entries.fetch(CacheEntry(request.budget.folder, key), contents.file_bytes(), write)
