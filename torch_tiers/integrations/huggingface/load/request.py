"""A load that is opened: the source, the caller's options, and what follows from the two."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiers import hardware
from torch_tiers._base.paths import PathLike
from torch_tiers.errors import FormatError
from torch_tiers.integrations.huggingface.load import auto_format, cache_entries
from torch_tiers.integrations.huggingface.load.expert_tensors import note_importer
from torch_tiers.integrations.huggingface.load.format_choice import (
    FormatChoice,
    as_stored,
)
from torch_tiers.integrations.huggingface.load.load_plan import LoadPlan, plan_load
from torch_tiers.integrations.huggingface.load.options import LoadOptions
from torch_tiers.integrations.huggingface.source import expected, skeleton
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.traits import Traits, resolve_traits
from torch_tiers.integrations.peft.adapter import Adapter
from torch_tiers.quant.codecs import FLOAT_FORMATS
from torch_tiers.quant.selection import (
    Formats,
    label,
)
from torch_tiers.storage import StoredFile
from torch_tiers.tiers.module.weights_file import (
    read_note,
)
from torch_tiers.tiers.plan.budget import Budget

_DTYPE_OPTIONS = "dtype", "torch_dtype"


@dataclass(frozen=True)
class LoadRequest:
    """All that is decided about a load before its weights are touched."""

    source: Source
    options: LoadOptions
    budget: Budget
    stored_dtype: torch.dtype
    dtype: torch.dtype
    """That of the activations."""
    keeps_quantized: bool
    """Whether the checkpoint is quantized already, in a way that does for the options."""
    saved_note: dict[str, Any] | None
    """What a folder of ours says of its weights, if they are used from there as they are."""

    @classmethod
    def open(cls, name: PathLike, options: LoadOptions, budget: Budget) -> LoadRequest:
        hf_options = {k: v for k, v in options.hf_options.items() if k not in _DTYPE_OPTIONS}
        request = cls.of(Source.open(name, **hf_options), _asked_dtype(options), options, budget)
        folder = request.traits.adapter if options.model_class is None else None
        if folder is None or not (head := Adapter.open(folder).load_options()):
            return request
        kind = head.pop("model_class")
        hf_options = {**head, **options.hf_options}
        return cls.open(
            name, dataclasses.replace(options, model_class=kind, hf_options=hf_options), budget
        )

    @classmethod
    def open_to_run(cls, name: PathLike, options: LoadOptions, budget: Budget) -> LoadRequest:
        return cls.open(name, options, budget).as_trained(_asked_dtype(options))

    @classmethod
    def of(cls, source: Source, asked: Any, options: LoadOptions, budget: Budget) -> LoadRequest:
        """`asked` is the caller's dtype, if there is one."""
        stored_dtype = skeleton.checkpoint_dtype(source)
        # A quantized GGUF names no dtype. It decodes to float32, which a GPU has no need of.
        is_free = source.gguf and source.importer.is_quantized and budget.device.type != "cpu"
        usual = torch.bfloat16 if is_free else stored_dtype
        dtype = activation_dtype(asked, usual, options.format, budget)
        note = read_note(StoredFile(source.weight_files()[0])) if source.packed else None
        if note is not None and options.calibration is not None:
            raise FormatError(f"{source.name} is packed already. Calibrate the original model.")
        keeps = source.importer.is_quantized and _accepts_as_it_is(options, note)
        return cls(source, options, budget, stored_dtype, dtype, keeps, note if keeps else None)

    @functools.cached_property
    def traits(self) -> Traits:
        return resolve_traits(self.source, self.options.adapter)

    def as_trained(self, asked_dtype: Any) -> LoadRequest:
        """This request, where `auto` under an adapter means the base that it was trained over."""
        options = self.options
        is_free = options.format == "auto" and options.bits is None and options.calibration is None
        if not is_free or (rounding := self.traits.rounding) is None:
            return self
        rounding.check(self.source.importer.is_quantized)
        options = dataclasses.replace(options, format=rounding.format)
        return self.of(self.source, asked_dtype, options, self.budget)

    def outline(self) -> Any:
        """The model without weights, which says how each is stored if they are quantized."""
        kind = self.options.model_class
        model = expected.outline(self.source, dtype=self.dtype, model_class=kind)
        return note_importer(model, self.source.importer)

    def build(self) -> Any:
        """The model with a `LazyTensor` for each stored tensor."""
        model = skeleton.build(self.source, dtype=self.dtype, model_class=self.options.model_class)
        return note_importer(model, self.source.importer)

    def choose_formats(
        self, model: Any, measured: Mapping[str, float] | None = None
    ) -> FormatChoice:
        """`measured` are the sensitivities that calibration found."""
        if self.keeps_quantized:
            choice = as_stored(model, self.options.skip, self.stored_dtype)
            return dataclasses.replace(choice, **self.saved_note or {})
        history = functools.partial(cache_entries.earlier, self.source, self.budget.folder)
        return auto_format.choose_formats(
            model, self.options, self.budget, self.stored_dtype, measured, history
        )

    def original_bytes(self, choice: FormatChoice) -> int:
        """The weights in the checkpoint's float dtype, or as a GGUF file stores them."""
        if self.source.gguf is not None:
            return self.source.gguf.checkpoint.nbytes
        return sum(slot.tensor.numel() for slot in choice.slots) * self.stored_dtype.itemsize

    def plan(self, model: Any, choice: FormatChoice) -> LoadPlan:
        """The weights that do not fit are read from our own folder, or else from the cache."""
        plan = plan_load(model, choice, self.options, self.budget)
        if (folder := self.traits.adapter) is not None:
            plan = plan.with_reserve(
                ram_bytes=sum(f.stat().st_size for f in folder.glob("adapter_model.*"))
            )
        if self.saved_note is not None:
            return plan.with_needs(is_saved=True)
        return plan.with_cache_file(choice.file_contents(self.source.name).file_bytes())


def _asked_dtype(options: LoadOptions) -> Any:
    return next(filter(None, map(options.hf_options.get, _DTYPE_OPTIONS)), None)


def activation_dtype(
    asked: Any, stored_dtype: torch.dtype, format: Formats | None, budget: Budget
) -> torch.dtype:
    """The checkpoint's dtype, unless fp32 is wanted or half precision would be slow."""
    if asked not in (None, "auto"):
        dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
        if dtype not in FLOAT_FORMATS:
            raise FormatError(f"dtype={asked!r} is not float32, bfloat16 or float16.")
        return dtype
    if isinstance(format, str) and format.lower() == "fp32":
        return torch.float32
    if budget.gpu_bytes:
        # float16 would be faster there, but a model that was trained in bfloat16 may overflow it.
        is_slow = stored_dtype == torch.bfloat16 and (budget.cuda_major or 8) < 8
    else:
        is_slow = stored_dtype not in hardware.fast_half_dtypes()
    return torch.float32 if stored_dtype.itemsize == 2 and is_slow else stored_dtype


def _accepts_as_it_is(options: LoadOptions, saved_note: dict[str, Any] | None) -> bool:
    """Whether a quantized checkpoint needs no conversion. Only one of ours has a `saved_note`."""
    if options.bits or (options.skip and saved_note is not None):
        return False
    if options.format is None or options.format == "auto":
        return True
    return saved_note is not None and label(options.format) == saved_note["format"] != "mixed"
