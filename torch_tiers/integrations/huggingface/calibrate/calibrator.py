"""Calibrating a Hugging Face model within its budget, once, into a cache entry of its own.

The model is loaded up to twice, and dropped again: in int8 to write a sample, and with its original
weights to be measured. The entry holds only the calibrated weights, and the loss of each.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

from torch_tiers._base.units import KiB, MiB
from torch_tiers.errors import BudgetError, StorageError, TiersError
from torch_tiers.integrations.huggingface.calibrate import self_sample
from torch_tiers.integrations.huggingface.load import cache_entries, load_plan, placement
from torch_tiers.integrations.huggingface.load.footprint import footprint
from torch_tiers.integrations.huggingface.load.load_plan import Blueprint, Wishes, original_values
from torch_tiers.integrations.huggingface.source import corpus
from torch_tiers.integrations.huggingface.source.corpus import Corpus, Example
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.repository import one_line
from torch_tiers.quality import calibration
from torch_tiers.quality.calibration import Calibrated
from torch_tiers.quality.modules import quantize_calibrated, too_small
from torch_tiers.quality.recording import frozen
from torch_tiers.quality.spool import ScratchBlob, Spool
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.selection import Formats, Skip
from torch_tiers.quant.tensor import whole_weight, wrap
from torch_tiers.storage import Scratch
from torch_tiers.tiers.module.weights_file import FileContents, TensorToWrite
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.training import Adaptive, RecomputeAll, checkpoint

if TYPE_CHECKING:
    from torch_tiers.integrations.huggingface.loader import Opened

# Measured: the code of autograd and LAPACK, and the pages that a dropped tokenizer leaves behind.
_OVERHEAD_BYTES = 80 * MiB
_BYTES_PER_CALL = 2 * KiB


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Calibrated weights as tensors over their cache entry."""

    tensors: dict[str, torch.Tensor]
    result: Calibrated
    data: str

    def applied(self, drawn: Blueprint) -> tuple[Blueprint, dict[str, torch.Tensor]]:
        """The blueprint with a note for the report, and the weights that it has use for."""
        weights = self.result.weights
        used = {n: x for n, x in self.tensors.items() if drawn.layouts.get(n) == weights[n].layout}
        note = self.result.note(self.data, drawn.layouts)
        return dataclasses.replace(drawn, calibration=note), used


class Job:
    """What calibration would take for `drawn`. Making one reads no weights."""

    def __init__(self, opened: Opened, drawn: Blueprint, data: Corpus) -> None:
        config = copy.deepcopy(opened.source.config)
        # Only there does each expert make a product of its own.
        config._experts_implementation = "eager"
        source = dataclasses.replace(opened.source, config=config)
        self._budget = budget = drawn.division.budget
        # The same whatever dtype is asked for, since the result is shared.
        dtype = load_plan.activation_dtype(None, opened.stored_dtype, None, budget.device)
        self._original = dataclasses.replace(opened, source=source, dtype=dtype)
        self._writer = dataclasses.replace(opened, dtype=dtype)
        self._data = data
        self.tokenizer: Callable[[], Any] = lambda: tokenizer_of(source)
        self.targets = calibration.worth_calibrating(drawn.slots, drawn.narrowest or drawn.layouts)
        self._bytes = sum(layout.nbytes for layout in self.targets.values())
        recipe = calibration.METHOD_VERSION, data.identity, str(opened.model_class)
        text = json.dumps([recipe, cache_entries.plain(self.targets)])
        self._key = hashlib.sha256(text.encode()).hexdigest()

    @classmethod
    def of(cls, opened: Opened, drawn: Blueprint) -> Job | None:
        """None if none was asked for, or if it would gain nothing."""
        data = opened.wishes.calibration
        if data is None or (opened.wishes.format == "auto" and drawn.narrowest is None):
            return None
        job = cls(opened, drawn, data)
        return job if job.targets else None

    def known_losses(self) -> dict[str, float] | None:
        """Those of an earlier run, as far as can be told without the source's files."""
        known = cache_entries.earlier(self._original.source, self._budget.folder)
        return next((_losses(told) for told in known if told.get("key") == self._key), None)

    def problem(self, least_ram_bytes: int = 0) -> BudgetError | None:
        """Why the budget will not do. The model itself takes `least_ram_bytes` afterwards."""
        model, budget = self._original.outline(), self._budget
        stages = [self._measuring(model)]
        if self._data.own_tokens(model):
            self_sample.check_can_write(model)
            stages.append(self._writing(model, 1))
        divisions = [stage.division for stage in stages]
        # The calibrated weights are in scratch space until their entry is whole.
        streamed_bytes = max(division.file_bytes for division in divisions)
        needs = {
            "gpu": (budget.gpu_bytes, max(d.least_gpu_bytes for d in divisions)),
            "ram": (
                budget.ram_bytes,
                max(least_ram_bytes, *(d.least_ram_bytes for d in divisions)),
            ),
            "disk": (
                budget.disk_bytes,
                streamed_bytes + 2 * self._bytes + self._inputs_bytes(model),
            ),
        }
        for tier, (has_bytes, needed_bytes) in needs.items():
            if has_bytes is not None and has_bytes < needed_bytes:
                return too_small(budget.spelled[tier], tier, needed_bytes, "calibrate")
        return None

    def run(self, progress: bool | None) -> Outcome:
        source = self._original.source
        entry = cache_entries.entry_for(source, self._budget.folder, {}, calibration=self._key)
        cached = cache_entries.fetch(entry, self._bytes, lambda path: self._write(path, progress))
        weights = {name: whole_weight(tensor) for name, tensor in cached.tensors.items()}
        told, left_out = cached.metadata, cached.metadata.get("left_out")
        if not isinstance(left_out, dict):
            raise StorageError(f"{cached.path} is no calibration. Run torch-tiers cache clear.")
        result = Calibrated({n: w for n, w in weights.items() if w}, _losses(told), left_out)
        result.unmeasured = told.get("unmeasured")
        return Outcome(cached.tensors, result, str(told.get("data")))

    def _write(self, path: Path, progress: bool | None) -> None:
        if (error := self.problem()) is not None:
            raise error
        outline, device = self._original.outline(), self._budget.device
        tokens = self._data.own_tokens(outline)
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            # Before any weight is in memory, since a tokenizer is not small.
            given = self._data.examples(outline, self.tokenizer, device)
            with placement.passing_through() as place:
                written = self._sample(tokens, place, progress) if tokens else []
            with placement.passing_through() as place:
                result = self._measure(given + written, place, progress)
        dtype = self._original.stored_dtype
        tensors = {
            name: TensorToWrite(wrap(weight, dtype)) for name, weight in result.weights.items()
        }
        metadata = {
            "source": self._original.source.name,
            "format": f"{next(iter(self.targets.values())).format.name}, calibrated",
            "key": self._key,
            "data": corpus.describe(given, written),
            "losses": result.losses,
            "left_out": result.left_out,
            "unmeasured": result.unmeasured,
        }
        FileContents(tensors, {}, metadata).write(path)

    def _sample(self, tokens: int, place: placement.Place, progress: bool | None) -> list[Example]:
        """In int8, whose products give each row the same bits in a batch of any size."""
        meter, model = Meter(self._budget.ram_bytes), self._writer.build()
        batch = self_sample.shape(model, tokens)[0]
        while (drawn := self._writing(model, batch)).division.problem() and batch > 1:
            batch = batch * 3 // 4
        place(model, drawn, meter, progress)
        return self_sample.write_sample(model, tokens, batch, progress)

    def _measure(
        self, examples: list[Example], place: placement.Place, progress: bool | None
    ) -> Calibrated:
        budget = self._budget
        meter = Meter(budget.ram_bytes)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # For a head that starts fresh.
            model = self._original.build()
        drawn = self._measuring(model)
        free_bytes = budget.ram_bytes - drawn.division.least_ram_bytes
        drawn = placement.with_room(drawn, ram_bytes=min(budget.ram_bytes // 8, free_bytes))
        values = {slot.name: original_values(slot.tensor) for slot in drawn.slots}
        place(model, drawn, meter, progress)
        division, use = drawn.division, drawn.footprint
        near = Tier.GPU if budget.gpu_bytes else Tier.RAM
        spare = [
            max(division.weight_limits[t] - division.totals[t], 0) // 2 for t in (near, Tier.RAM)
        ]
        if division.totals[Tier.DISK]:
            spare = [0, 0]
        if spare[0] < 2 * use.block_bytes * use.blocks:
            is_tight = spare[0] < 2 * max(use.block_bytes, MiB)
            checkpoint(model, RecomputeAll() if is_tight else Adaptive(spare[0] // 2))
        disk_bytes = budget.disk_bytes and budget.disk_bytes - division.file_bytes - self._bytes
        scratch = Scratch(budget.folder)
        return calibration.calibrate(
            model,
            examples,
            self.targets,
            lambda: Spool(spare[1], budget.folder, disk_bytes),
            lambda slot, layout: ScratchBlob(scratch, layout),
            values=values,
            progress=progress,
        )

    def _writing(self, model: Any, batch: int) -> Blueprint:
        length = self_sample.shape(model, self._data.own_tokens(model))[1]
        drawn = self._draw(model, Wishes("int8", batch, length))
        # One token is computed at a time, but a growing cache leaves its old copies in the heap.
        step = footprint(model, batch=batch, context=1, dtype=model.dtype)
        more_bytes = step.activation_bytes + drawn.footprint.kv_bytes // 2
        return placement.with_room(
            drawn,
            activation_bytes=more_bytes - drawn.footprint.activation_bytes,
            ram_bytes=_OVERHEAD_BYTES,
        )

    def _measuring(self, model: Any) -> Blueprint:
        length = corpus.window(model)
        example = max(self._data.inputs, key=calibration.example_size, default=None)
        drawn = self._draw(model, Wishes(None, 1, length, example, training=True))
        planned_bytes = activation_bytes = drawn.footprint.activation_bytes
        if corpus.is_causal(model) and model.base_model is not model and example is None:
            # There is no loss to compute, only the logits and their gradient to hold.
            body = footprint(
                model.base_model, batch=1, context=length, dtype=model.dtype, training=True
            )
            activation_bytes = body.activation_bytes
        if (head := model.get_output_embeddings()) is not None:
            activation_bytes += 2 * length * head.weight.shape[0] * model.dtype.itemsize
        count, tokens = self._data.extent(model)
        slices = sum(_slices(layout) for layout in self.targets.values())
        notes_bytes = count * slices * _BYTES_PER_CALL + tokens * (len(self.targets) * 4 + slices)
        rounding_bytes = calibration.rounding_bytes(self.targets)
        if not self._budget.gpu_bytes:
            # Backward leaves as much again idle in the heap, when no weight can give way to it.
            activation_bytes *= 2
            # The module has finished its work by then.
            rounding_bytes -= activation_bytes
        ram_bytes = _OVERHEAD_BYTES + notes_bytes + max(rounding_bytes, 0)
        return placement.with_room(
            drawn, activation_bytes=activation_bytes - planned_bytes, ram_bytes=ram_bytes
        )

    def _inputs_bytes(self, model: Any) -> int:
        """Twice the inputs of the widest weight: the least that a recording can do with."""
        return 4 * self._data.extent(model)[1] * max(x.cols for x in self.targets.values())

    def _draw(self, model: Any, wishes: Wishes) -> Blueprint:
        return load_plan.draw(model, wishes, self._budget, self._original.stored_dtype)


def quantize_model(model: Any, format: Formats, skip: Skip, data: Any) -> None:
    """`quantize` for a transformers model, which takes texts and `True` as well."""
    data, name = Corpus.of(data), model.config.name_or_path
    given = data.examples(model, lambda: load_tokenizer(name, {}), model.device)
    with frozen(model):
        tokens = data.own_tokens(model)
        written = self_sample.write_sample(model, tokens, 8, None) if tokens else []
    with _each_expert_by_itself(model):
        about = corpus.describe(given, written)
        quantize_calibrated(model, format, skip, given + written, about)


def tokenizer_of(source: Source) -> Any:
    trust = {"trust_remote_code": bool(source.load_options.get("trust_remote_code"))}
    return load_tokenizer(source.name, source.repository.options | trust)


def load_tokenizer(name: str, hub_options: Any) -> Any:
    remedy = "Save one in its folder, or pass token ids"
    if not name:
        raise TiersError("This model has no name to find a tokenizer by. Pass token ids.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub_options)
    # Each kind of tokenizer fails in its own way without its files.
    except Exception as error:
        raise TiersError(
            f"{name} has no usable tokenizer ({one_line(error)}). {remedy}."
        ) from error
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise TiersError(f"{name} has no tokenizer. {remedy}.")
    return tokenizer


@contextlib.contextmanager
def _each_expert_by_itself(model: Any) -> Iterator[None]:
    config = model.config.get_text_config()
    own, config._experts_implementation = config._experts_implementation, "eager"
    try:
        yield
    finally:
        config._experts_implementation = own


def _slices(layout: Layout) -> int:
    return layout.shape[0] if len(layout.shape) == 3 and layout.shape[-1] == layout.cols else 1


def _losses(metadata: Any) -> dict[str, float]:
    losses = metadata.get("losses")
    pairs = losses.items() if isinstance(losses, dict) else ()
    return {name: x for name, x in pairs if isinstance(x, float) and math.isfinite(x)}
