"""A pipeline or a model of diffusers as a source for the loader.

All the models of a pipeline are planned as one module, and converted into one entry of the cache.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from torch import nn

from torch_tiers._base import diffusers_private
from torch_tiers._base.paths import PathLike
from torch_tiers._base.text import read_json
from torch_tiers._base.units import MiB
from torch_tiers.checkpoints.lazy_tensor import LazyTensor, original_values
from torch_tiers.checkpoints.state_dicts import Versions
from torch_tiers.errors import StorageError, TiersError
from torch_tiers.integrations.diffusers.component import Component, find_class, open_components
from torch_tiers.integrations.diffusers.pipeline import Components, module_of, share_notes
from torch_tiers.integrations.diffusers.turns import measure_turns
from torch_tiers.integrations.huggingface.source.model_source import PIPELINE_INDEX
from torch_tiers.integrations.huggingface.source.repository import (
    HUB_OPTIONS,
    Repository,
    open_repository,
)
from torch_tiers.loading.footprint.dry_run import meta_twin
from torch_tiers.loading.footprint.measure import measure_example
from torch_tiers.loading.footprint.training_pass import measure_training
from torch_tiers.loading.for_training import ready_for_training
from torch_tiers.loading.format_choice import FormatChoice, as_stored, in_formats
from torch_tiers.loading.load_plan import LoadPlan, loading_needs
from torch_tiers.loading.options import DTYPE_OPTIONS, LoadOptions, activation_dtype
from torch_tiers.loading.source import LoadSource
from torch_tiers.quant.tensor import whole_weight
from torch_tiers.storage import StoredFile
from torch_tiers.tiers.module.needs import layouts_in_place
from torch_tiers.tiers.module.weights_file import read_note
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.forecast import Plan
from torch_tiers.tiers.runtime.store import Store

_NOT_FOR_DIFFUSERS = {
    "bits": "Name a format",
    "calibration": "Call quantize on one model, with its inputs",
    "kv_format": "Drop it",
    "prompt_cache": "Drop it",
    "draft": "Drop it",
    "batch": "Pass an example",
}
# For what is imported or runs between the models' passes, which the meter leaves out.
_PIPELINE_OVERHEAD_BYTES = 24 * MiB
_OTHERS = "default"
_SUFFIXES = ".gguf", ".safetensors"
_DENOISERS = "unet", "transformer"
_LOAD_OPTIONS = ("variant", "use_safetensors")
_IDLE_OPTIONS = (*HUB_OPTIONS, *DTYPE_OPTIONS, "subfolder", "low_cpu_mem_usage", "disable_mmap")


@dataclass(frozen=True)
class DiffusersSource(LoadSource):
    repository: Repository
    dtypes: dict[str, torch.dtype]
    """By the name of a model, and under "default" for the others."""
    models: dict[str, Component]
    """By name in the pipeline. A model by itself has the empty name."""
    pipeline_class: Any
    pipeline_options: dict[str, Any]

    @classmethod
    def open(cls, repository: Repository, options: LoadOptions, budget: Budget) -> DiffusersSource:
        """Every class is imported here, since a library's code is under no budget."""
        for name, remedy in _NOT_FOR_DIFFUSERS.items():
            if getattr(options, name) != getattr(LoadOptions, name):
                raise TiersError(f"{name}= does not apply to a model of diffusers. {remedy}.")
        rest = {k: v for k, v in options.hf_options.items() if k not in _IDLE_OPTIONS}
        asked = options.asked_dtype
        asked = {_OTHERS: None} | (dict(asked) if isinstance(asked, Mapping) else {_OTHERS: asked})
        dtypes = {
            n: activation_dtype(x, torch.float32, options.format, budget) for n, x in asked.items()
        }
        own = {name: rest.pop(name) for name in _LOAD_OPTIONS if name in rest}
        if (path := repository.file(PIPELINE_INDEX)) is None:
            if rest:
                raise TiersError(f"{next(iter(rest))}= is no option for a model of diffusers.")
            model = Component.open(repository, options.model_class, own)
            return cls(options, budget, repository, dtypes, {"": model}, None, {})._checked()
        index = read_json(path)
        kind = options.model_class or find_class(
            "diffusers", index.get(diffusers_private.CLASS_KEY)
        )
        # diffusers would ignore a file for a model that the pipeline lacks.
        paths = [name for name, value in rest.items() if isinstance(value, (str, os.PathLike))]
        files = {n: rest.pop(n) for n in paths if n in index or str(rest[n]).endswith(_SUFFIXES)}
        listed = {name: entry for name, entry in index.items() if name not in rest}
        models = open_components(repository, listed, own)
        if strangers := files.keys() - models.keys():
            raise TiersError(
                f"{min(strangers)}= takes no file, since it is no model with weights. This "
                f"pipeline has {', '.join(models)}."
            )
        models |= {name: models[name].from_file(file) for name, file in files.items()}
        kind = kind or diffusers.DiffusionPipeline
        return cls(options, budget, repository, dtypes, models, kind, rest)._checked()

    @classmethod
    def of_file(cls, file: PathLike, options: LoadOptions, budget: Budget) -> DiffusersSource:
        """One model, whose config is in the repository or folder that `config=` names."""
        rest = dict(options.hf_options)
        if not isinstance(config := rest.pop("config", None), (str, os.PathLike)):
            raise TiersError(
                f"{file} has weights and no config. Name the pipeline that has one, as in "
                'config="org/pipeline", subfolder="transformer".'
            )
        hub_options = {name: rest[name] for name in HUB_OPTIONS if name in rest}
        repository = open_repository(config, str(rest.get("subfolder") or ""), **hub_options)
        if repository.file(PIPELINE_INDEX) is not None:
            raise TiersError(
                f'{config} is a pipeline. Name its model, as in subfolder="transformer".'
            )
        source = cls.open(repository, dataclasses.replace(options, hf_options=rest), budget)
        return dataclasses.replace(source, models={"": source.models[""].from_file(file)})

    def _checked(self) -> DiffusersSource:
        if strangers := self.dtypes.keys() - {_OTHERS, *self.models}:
            known = ", ".join(map(repr, [*filter(None, self.models), _OTHERS]))
            raise TiersError(f"dtype= names {min(strangers)!r}, which is not loaded. Use {known}.")
        if self.options.training and self._trained is None:
            raise TiersError(
                "training=True is for a pipeline's unet or transformer, and this one has none. "
                "Load the model that trains by itself, with subfolder= and an example."
            )
        if self._trained == "" and self.options.example is None:
            raise TiersError(
                "training=True needs the size of a step. Pass the arguments of the model's forward "
                "as example."
            )
        return self

    @property
    def _trained(self) -> str | None:
        """The name of the model that is loaded for training."""
        names = ("", *_DENOISERS) if self.options.training else ()
        return next((name for name in names if name in self.models), None)

    @property
    def name(self) -> str:
        return self.repository.label

    def identity(self, versions: Versions, *, weights_only: bool) -> dict[str, Any]:
        return {
            name: each.source.identity(versions, weights_only=weights_only)
            for name, each in self.models.items()
        }

    @property
    def has_outline(self) -> bool:
        return not all(each.source.has_weights_at_hand() for each in self.models.values())

    def outline(self) -> nn.Module:
        return module_of(self._assemble(Component.outline))

    def download(self) -> None:
        for each in self.models.values():
            each.source.weight_files()

    def build(self) -> nn.Module:
        return module_of(self._assemble(Component.build))

    def _assemble(self, make: Callable[[Component, torch.dtype], nn.Module]) -> Any:
        """diffusers itself opens the tokenizers and the scheduler."""
        default = self.dtypes[_OTHERS]
        models = {
            name: make(each, self.dtypes.get(name, default)) for name, each in self.models.items()
        }
        if self.pipeline_class is None:
            return models[""]
        hub = dict(self.repository.options)
        name = self.repository.label if hub.pop("subfolder") else self.repository.name
        try:
            with _without_bars():
                return self.pipeline_class.from_pretrained(
                    name, dtype=default, **hub, **models, **self.pipeline_options
                )
        except (OSError, ValueError, AttributeError) as error:
            raise StorageError(f"diffusers cannot open {name}: {error}") from error

    def measure(self, model: Any, choice: FormatChoice) -> LoadPlan:
        example, more_bytes = self.options.example, 0
        if isinstance(model, Components):
            use, more_bytes = measure_turns(model, example, self._trained), _PIPELINE_OVERHEAD_BYTES
        elif self.options.training and isinstance(example, Mapping):
            use = measure_training(model, (), dict(example))
        elif self.options.training:
            use = measure_training(model, example if type(example) is tuple else (example,), {})
        else:
            use = measure_example(meta_twin(model), example)
        return LoadPlan.of(choice, loading_needs(model, choice, more_bytes), use, self.budget)

    def uncached(self, choice: FormatChoice) -> set[str]:
        """The weights that are in memory already, or in a packed folder."""
        return {
            slot.name
            for slot in choice.slots
            if not _is_unread(slot.tensor)
            or _is_stored_as(slot.tensor, choice.layouts.get(slot.name))
        }

    def forecast(self, model: Any, plan: LoadPlan) -> Plan:
        return dataclasses.replace(super().forecast(model, plan), tokens_per_s=None)

    def finish(self, model: Any, store: Store, plan: LoadPlan) -> None:
        super().finish(model, store, plan)
        if (name := self._trained) is not None:
            ready_for_training(model.get_submodule(name), store, plan, self.options)

    def result(self, model: Any) -> Any:
        share_notes(model)
        return model.pipeline if isinstance(model, Components) else model

    def choose_formats(self, module: nn.Module) -> FormatChoice:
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
