"""A transformers model as a source for the loader."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiers._base import transformers_private
from torch_tiers._base.notes import notes
from torch_tiers._base.paths import PathLike
from torch_tiers.checkpoints.state_dicts import Versions
from torch_tiers.engine import drafting
from torch_tiers.errors import BudgetError, FormatError, TiersError
from torch_tiers.fusion.optimize import optimize_module
from torch_tiers.integrations import distributed
from torch_tiers.integrations.huggingface import draft, mtp, patches
from torch_tiers.integrations.huggingface.calibrate.calibrator import Calibrator, targets_of
from torch_tiers.integrations.huggingface.load.expert_tensors import note_importer
from torch_tiers.integrations.huggingface.load.model_plan import plan_load, token_cost
from torch_tiers.integrations.huggingface.loss import use_chunked_loss
from torch_tiers.integrations.huggingface.pieces import use_pieces
from torch_tiers.integrations.huggingface.scoring import use_chunked_scoring
from torch_tiers.integrations.huggingface.source import expected, skeleton
from torch_tiers.integrations.huggingface.source.model_source import OfDiffusers, Source
from torch_tiers.integrations.huggingface.source.tokenizer import tokenizer_of
from torch_tiers.integrations.huggingface.traits import Traits, resolve_traits
from torch_tiers.integrations.peft import recording
from torch_tiers.integrations.peft.adapter import Adapter
from torch_tiers.loading import auto_format, cache_entries
from torch_tiers.loading.footprint.measure import measure_example
from torch_tiers.loading.for_training import ready_for_training
from torch_tiers.loading.format_choice import FormatChoice, as_stored
from torch_tiers.loading.load_plan import LoadPlan
from torch_tiers.loading.loader import check_budget as check_budget
from torch_tiers.loading.loader import load, load_opened
from torch_tiers.loading.options import DTYPE_OPTIONS, LoadOptions, activation_dtype
from torch_tiers.loading.source import LoadSource
from torch_tiers.quant.selection import label
from torch_tiers.storage import StoredFile, prompt_cache
from torch_tiers.tiers.module.weights_file import read_note
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.forecast import Plan
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.tiers.runtime.store import Store


@dataclass(frozen=True)
class TransformersSource(LoadSource):
    """What holds wherever the weights of such a model come from."""

    stored_dtype: torch.dtype

    def choose_formats(
        self, model: Any, measured: Mapping[str, float] | None = None
    ) -> FormatChoice:
        options, plan = self.options, functools.partial(self.measure, model)
        history = functools.partial(cache_entries.earlier, self)
        return auto_format.choose_formats(
            model, options, self.budget, plan, self.stored_dtype, measured, history
        )

    def measure(self, model: Any, choice: FormatChoice) -> LoadPlan:
        return plan_load(model, choice, self.options, self.budget)

    def finish(self, model: Any, store: Store, plan: LoadPlan) -> None:
        super().finish(model, store, plan)
        options = self.options
        if options.training:
            if options.optimize and store.device.type == "cpu" and not plan.footprint.in_pieces:
                from torch_tiers.fusion.training.block import fuse_training

                fuse_training(model)
            ready_for_training(model, store, plan, options)
            if plan.footprint.in_pieces:
                use_pieces(model)
            if model.get_output_embeddings() is not None:
                use_chunked_loss(model)
        elif options.example is not None and plan.footprint.is_bound:
            # This tells an example that needs its data from one that is wrong.
            measure_example(model, options.example)
        use_chunked_scoring(model)
        if options.optimize and not options.training:
            optimize_module(model, compile=False)
        plan.install_prefill(model, store)
        if options.prompt_cache is not None:
            vars(model)[prompt_cache.KEY] = options.prompt_cache
        if not options.speculate:
            vars(model)[drafting.KEY] = drafting.Drafting(is_on=False)
        recording.mark_auto(model, options.format == "auto" and options.bits is None)
        patches.apply(model)
        distributed.adapt(model)


@dataclass(frozen=True)
class LoadRequest(TransformersSource):
    """A checkpoint: all that is decided about its load before the weights are touched."""

    source: Source
    dtype: torch.dtype
    """That of the activations."""
    keeps_quantized: bool
    """Whether the checkpoint is quantized already, in a way that does for the options."""
    saved_note: dict[str, Any] | None
    """What a folder of ours says of its weights, if they are used from there as they are."""
    draft_share: draft.DraftShare | None = None
    """Unless None, `budget` is what the draft leaves of the user's."""
    has_outline = True

    @classmethod
    def open(cls, name: PathLike, options: LoadOptions, budget: Budget) -> LoadRequest:
        hf_options = {k: v for k, v in options.hf_options.items() if k not in DTYPE_OPTIONS}
        request = cls.of(Source.open(name, **hf_options), options.asked_dtype, options, budget)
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
        return cls.open(name, options, budget).as_trained(options.asked_dtype).beside_draft()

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
        return cls(options, budget, stored_dtype, source, dtype, keeps, note if keeps else None)

    @functools.cached_property
    def traits(self) -> Traits:
        return resolve_traits(self.source, self.options.adapter)

    @functools.cached_property
    def _add_adapter(self) -> Callable[[Any], None]:
        return adapter_step(self)

    def as_trained(self, asked_dtype: Any) -> LoadRequest:
        """This request, where `auto` under an adapter means the base that it was trained over."""
        options = self.options
        is_free = options.format == "auto" and options.bits is None and options.calibration is None
        if not is_free or (rounding := self.traits.rounding) is None:
            return self
        rounding.check(self.source.importer.is_quantized)
        options = dataclasses.replace(options, format=rounding.format)
        return self.of(self.source, asked_dtype, options, self.budget)

    def beside_draft(self) -> LoadRequest:
        """This request, in what the draft leaves of the budget, if the options name one."""
        if (name := self.options.draft) is None:
            return self
        own = draft.options_for_draft(self.options), draft.budget_for_draft(self.budget)
        try:
            request = self.open_to_run(name, *own)
        except OfDiffusers as other:
            raise TiersError(f"The draft {name} is of diffusers. Name a language model.") from other
        share = draft.DraftShare.of(request, self)
        draft.check_vocabulary(self.traits, request.traits)
        return dataclasses.replace(self, budget=share.rest, draft_share=share)

    @contextlib.contextmanager
    def with_draft(self, model: Any, meter: Meter | None) -> Iterator[None]:
        if (share := self.draft_share) is not None:
            with meter.paused() if meter else contextlib.nullcontext():
                vars(model)[drafting.KEY] = drafting.Drafting(draft=load_opened(share.source))
        try:
            yield
        except BaseException:
            vars(model).pop(drafting.KEY, None)  # The traceback keeps the model alive.
            raise

    @property
    def name(self) -> str:
        return self.source.name

    def identity(self, versions: Versions, *, weights_only: bool) -> dict[str, Any]:
        return self.source.identity(versions, weights_only=weights_only)

    @property
    def needs_download(self) -> bool:
        return self.source.gguf is not None or not self.source.has_weights_at_hand()

    def download(self) -> None:
        self.source.weight_files()
        _ = self._add_adapter  # Now, since it reads the adapter and imports peft.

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
        return super().choose_formats(model, measured)

    def calibrate(self, model: Any, choice: FormatChoice) -> FormatChoice:
        """Under an adapter, the base's weights may be those that were saved beside it."""
        if (rounding := self.traits.rounding) is not None:
            rounding.check_values(model)
            if self.options.calibration is None and not self.keeps_quantized:
                return choice.with_converted(rounding.weights(choice.layouts))
        return self.calibrate_on_data(model, choice)

    def calibrate_on_data(self, model: Any, choice: FormatChoice) -> FormatChoice:
        if (calibrator := self._calibrator(choice)) is not None:
            return calibrator.run(functools.partial(self.choose_formats, model))
        if self.options.calibration is not None:
            unused = {"data": "not used, since no weight would gain from it"}
            return dataclasses.replace(choice, calibration=unused)
        return choice

    def foresee(self, model: Any) -> tuple[LoadPlan, BudgetError | None]:
        choice, is_done = self.choose_formats(model), True
        if (calibrator := self._calibrator(choice)) is not None:
            choice, is_done = calibrator.known(functools.partial(self.choose_formats, model))
        plan = self.plan(model, choice)
        if calibrator is None or is_done:
            return plan, None
        return plan, calibrator.problem(plan.split.least_ram_bytes)

    def _calibrator(self, choice: FormatChoice) -> Calibrator | None:
        """None if no calibration was asked for, or if it would gain nothing."""
        if (data := self.options.calibration) is None or not targets_of(choice):
            return None
        config = copy.deepcopy(self.source.config)
        # Only there does each expert make a product of its own.
        transformers_private.set_experts_implementation(config, "eager")
        source = dataclasses.replace(self.source, config=config)
        # The same whatever dtype is asked for, since the result is shared.
        dtype = activation_dtype(None, self.stored_dtype, None, self.budget)
        writer = dataclasses.replace(self, dtype=dtype)
        original, tokenizer = (
            dataclasses.replace(writer, source=source),
            lambda: tokenizer_of(source),
        )
        return Calibrator(original, writer, self.stored_dtype, tokenizer, choice, data)

    def plan(self, model: Any, choice: FormatChoice) -> LoadPlan:
        plan = super().plan(model, choice)
        if (folder := self.traits.adapter) is None:
            return plan
        files = folder.glob("adapter_model.*")
        return plan.with_reserve(ram_bytes=sum(file.stat().st_size for file in files))

    def add_head(self, model: Any, plan: LoadPlan, *, is_outline: bool) -> LoadPlan:
        return mtp.planned(self.source, self.options, model, plan, is_outline=is_outline)

    def uncached(self, choice: FormatChoice) -> Set[str]:
        return frozenset() if self.saved_note is None else choice.layouts.keys()

    def forecast(self, model: Any, plan: LoadPlan) -> Plan:
        """The original size is in the checkpoint's float dtype, or as a GGUF file stores it."""
        count, gguf = sum(slot.tensor.numel() for slot in plan.choice.slots), self.source.gguf
        nbytes = count * self.stored_dtype.itemsize if gguf is None else gguf.checkpoint.nbytes
        share, options = self.draft_share, self.options
        drafts = options.speculate and options.optimize and plan.footprint.prefill is not None
        draft_bytes = 0 if share is None else share.ram_bytes
        shown = plan.forecast(nbytes, token_cost(model, draft_bytes if drafts else None))
        return shown if share is None else share.added_to(shown)

    def finish(self, model: Any, store: Store, plan: LoadPlan) -> None:
        hub_options = {k: v for k, v in self.source.repository.options.items() if k != "token"}
        notes(model)["source"] = {"name": self.name, **hub_options}
        super().finish(model, store, plan)
        mtp.attach(model, plan)

    def result(self, model: Any) -> Any:
        self._add_adapter(model)
        return model


def load_model(name: PathLike, options: LoadOptions) -> Any:
    return load(functools.partial(LoadRequest.open_to_run, name), options)


def adapter_step(request: LoadRequest) -> Callable[[Any], None]:
    """Checks the adapter, if there is one, and gives the function that puts it on the model."""
    if (folder := request.traits.adapter) is None:
        return lambda _: None
    if importlib.util.find_spec("peft") is None:
        raise TiersError(f"The adapter in {folder} needs peft. Run: pip install peft")
    from torch_tiers.integrations.peft.attach import attach

    adapter = Adapter.open(folder)

    def add(model: Any) -> None:
        attach(model, adapter, trainable=request.options.training)
        request.traits.apply(model)
        notes(model)["adapter"] = str(folder)

    return add


def _accepts_as_it_is(options: LoadOptions, saved_note: dict[str, Any] | None) -> bool:
    """Whether a quantized checkpoint needs no conversion. Only one of ours has a `saved_note`."""
    if options.bits or (options.skip and saved_note is not None):
        return False
    if options.format is None or options.format == "auto":
        return True
    return saved_note is not None and label(options.format) == saved_note["format"] != "mixed"
