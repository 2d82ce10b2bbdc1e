"""Calibrating a Hugging Face model within its budget, once, into a cache entry of its own.

The model is loaded up to twice, and dropped again: in int8 to write a sample, and with its original
weights to be measured. The entry holds only the calibrated weights. For `auto` a second entry holds
each weight's sensitivity, from which the formats for any size follow.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from torch_tiers import training
from torch_tiers._base.units import KiB, MiB
from torch_tiers.checkpoints.lazy_tensor import original_values
from torch_tiers.errors import BudgetError, StorageError
from torch_tiers.integrations.huggingface.calibrate import self_sample
from torch_tiers.integrations.huggingface.load.model_plan import plan_load
from torch_tiers.integrations.huggingface.load.workload import Workload, footprint
from torch_tiers.loading import cache_entries, corpus
from torch_tiers.loading.corpus import Corpus, Example
from torch_tiers.loading.format_choice import FormatChoice, as_stored, in_formats
from torch_tiers.loading.load_plan import LoadPlan
from torch_tiers.loading.options import LoadOptions
from torch_tiers.loading.placement import Place, temporary_placement
from torch_tiers.loading.source import LoadSource
from torch_tiers.quality import calibration
from torch_tiers.quality.calibration import Calibrated
from torch_tiers.quality.modules import too_small
from torch_tiers.quality.spool import ScratchBlob, Spool
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import whole_weight, wrap
from torch_tiers.quant.weight import Weight
from torch_tiers.storage import Scratch
from torch_tiers.tiers.module.weights_file import FileContents, TensorToWrite
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.training import Adaptive, RecomputeAll

# Measured: the code of autograd and LAPACK, and the pages that a dropped tokenizer leaves behind.
_OVERHEAD_BYTES = 80 * MiB
_BYTES_PER_CALL = 2 * KiB


Choose = Callable[[dict[str, float]], FormatChoice]
"""Gives the formats for measured sensitivities."""


class Calibrator:
    """Calibrates on `data`, and tells first what that takes. Making one reads no weights.

    `choice` holds the formats that were named, or those that `auto` guesses without calibration.
    `original` builds the model that is measured, and `writer` the one that writes a sample.
    """

    def __init__(
        self,
        original: LoadSource,
        writer: LoadSource,
        stored_dtype: torch.dtype,
        tokenizer: Callable[[], Any],
        choice: FormatChoice,
        data: Corpus,
    ) -> None:
        self._original, self._writer, self._budget = original, writer, original.budget
        self._stored_dtype, self._tokenizer = stored_dtype, tokenizer
        self._data, self._choice, self._is_auto = data, choice, original.options.format == "auto"
        self._recorded = choice.to_calibrate if self._is_auto else targets_of(choice)
        self._bytes = sum(layout.nbytes for layout in self._recorded.values())
        method = calibration.METHOD_VERSION, data.identity, str(original.options.model_class)
        self._key = hashlib.sha256(json.dumps([method, list(self._recorded)]).encode()).hexdigest()

    def known(self, choose: Choose) -> tuple[FormatChoice, bool]:
        """The formats as far as earlier runs tell, and whether those weights are rounded already.

        It goes by the source's name, and needs none of its files.
        """
        earlier = list(cache_entries.earlier(self._original))
        found = (m for m in earlier if m.get("key") == self._key)
        measured = next(filter(None, map(_sensitivities, found)), None)
        choice = choose(measured) if measured else self._choice
        if not measured and self._is_auto and choice.format == "mixed":
            chosen = f"{choice.chosen}; calibration will pick anew, in about as many bytes"
            choice = dataclasses.replace(choice, chosen=chosen)
        key = self._key_of(targets_of(choice))
        return choice, any(metadata.get("key") == key for metadata in earlier)

    def problem(self, least_ram_bytes: int = 0) -> BudgetError | None:
        """Why the budget will not do. The model itself takes `least_ram_bytes` afterwards."""
        model, budget = self._original.outline(), self._budget
        stages = [self._plan_measuring(model)]
        if self._data.own_tokens(model):
            self_sample.check_can_write(model)
            stages.append(self._plan_writing(model, 1))
        splits = [stage.split for stage in stages]
        # The calibrated weights are in scratch space until their entry is whole.
        streamed_bytes = max(split.file_bytes for split in splits)
        scratch_bytes = 2 * self._bytes + self._inputs_bytes(model)
        needs = {
            "gpu": (budget.gpu_bytes, max(s.least_gpu_bytes for s in splits)),
            "ram": (budget.ram_bytes, max(least_ram_bytes, *(s.least_ram_bytes for s in splits))),
            "disk": (budget.disk_bytes, streamed_bytes + scratch_bytes),
        }
        for tier, (has_bytes, needed_bytes) in needs.items():
            if has_bytes is not None and has_bytes < needed_bytes:
                needed_bytes += budget.other_ram_bytes * (tier == "ram")
                return too_small(budget.spelled[tier], tier, needed_bytes, "calibrate")
        return None

    def run(self, choose: Choose) -> FormatChoice:
        """The final formats with a note for the report, and the weights that are calibrated."""
        choice, fresh = self._choice, None

        def settle(measured: dict[str, float]) -> dict[str, Layout]:
            nonlocal choice
            choice = choose(measured)
            return targets_of(choice)

        def write_sensitivities(path: Path) -> None:
            nonlocal fresh
            fresh = self._calibrate(self._recorded, settle)
            metadata = {"format": "sensitivities", "sensitivities": fresh[0].sensitivities}
            self._write(path, self._key, {}, metadata)

        def write_weights(path: Path) -> None:
            result, data = fresh or self._calibrate(targets_of(choice))
            metadata = {"data": data, "left_out": result.left_out, "unmeasured": result.unmeasured}
            metadata["format"] = f"{choice.format}, calibrated"
            self._write(path, key, result.weights, metadata)

        found = self._fetch(self._key, 0, write_sensitivities).metadata if self._is_auto else {}
        if fresh is None:
            settle(_sensitivities(found))
        key = self._key_of(targets_of(choice))
        cached = self._fetch(key, self._bytes, write_weights)
        weights = {name: whole_weight(tensor) for name, tensor in cached.tensors.items()}
        metadata, left_out = cached.metadata, cached.metadata.get("left_out")
        if not isinstance(left_out, dict):
            raise StorageError(f"{cached.path} is no calibration. Run torch-tiers cache clear.")
        result = Calibrated({n: w for n, w in weights.items() if w}, left_out=left_out)
        result.unmeasured = metadata.get("unmeasured")
        note = result.note(str(metadata.get("data")), choice.layouts)
        return dataclasses.replace(choice, calibration=note, converted=cached.tensors)

    def _key_of(self, targets: dict[str, Layout]) -> str:
        text = json.dumps([self._key, cache_entries.plain(targets)])
        return hashlib.sha256(text.encode()).hexdigest()

    def _fetch(self, key: str, nbytes: int, write: Callable[[Path], None]) -> cache_entries.Cached:
        entry = cache_entries.entry_for(self._original, {}, calibration=key)
        return cache_entries.fetch(entry, nbytes, write)

    def _write(
        self, path: Path, key: str, weights: dict[str, Weight], more: dict[str, Any]
    ) -> None:
        dtype = self._stored_dtype
        tensors = {name: TensorToWrite(wrap(weight, dtype)) for name, weight in weights.items()}
        metadata = {"source": self._original.name, "key": key, **more}
        FileContents(tensors, {}, metadata).write(path)

    def _calibrate(
        self, layouts: dict[str, Layout], settle: calibration.Settle | None = None
    ) -> tuple[Calibrated, str]:
        """The result, and a description of the data."""
        if (error := self.problem()) is not None:
            raise error
        outline, device = self._original.outline(), self._budget.device
        tokens = self._data.own_tokens(outline)
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            # Before any weight is in memory, since a tokenizer is not small.
            given = self._data.examples(outline, self._tokenizer, device)
            with temporary_placement() as place:
                written = self._sample(tokens, place) if tokens else []
            with temporary_placement() as place:
                result = self._measure(given + written, layouts, settle, place)
        return result, corpus.describe(given, written)

    def _sample(self, tokens: int, place: Place) -> list[Example]:
        """In int8, whose products give each row the same bits in a batch of any size."""
        meter, model = Meter(self._budget.ram_bytes), self._writer.build()
        batch, progress = self_sample.shape(model, tokens)[0], self._writer.options.progress
        while (plan := self._plan_writing(model, batch)).split.problem() and batch > 1:
            batch = batch * 3 // 4
        place(model, plan, meter, progress)
        return self_sample.write_sample(model, tokens, batch, progress)

    def _measure(
        self,
        examples: list[Example],
        layouts: dict[str, Layout],
        settle: calibration.Settle | None,
        place: Place,
    ) -> Calibrated:
        budget, progress = self._budget, self._original.options.progress
        meter = Meter(budget.ram_bytes)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # For a head that starts fresh.
            model = self._original.build()
        plan = self._plan_measuring(model)
        free_bytes = budget.ram_bytes - plan.split.least_ram_bytes
        plan = plan.with_reserve(ram_bytes=min(budget.ram_bytes // 8, free_bytes))
        values = {slot.name: original_values(slot.tensor) for slot in plan.choice.slots}
        place(model, plan, meter, progress)
        split, use = plan.split, plan.footprint
        near = Tier.GPU if budget.gpu_bytes else Tier.RAM
        spare = [max(split.weight_limits[t] - split.totals[t], 0) // 2 for t in (near, Tier.RAM)]
        if split.totals[Tier.DISK]:
            spare = [0, 0]
        if spare[0] < 2 * use.block_bytes * use.blocks:
            is_tight = spare[0] < 2 * max(use.block_bytes, MiB)
            training.checkpoint(model, RecomputeAll() if is_tight else Adaptive(spare[0] // 2))
        disk_bytes = budget.disk_bytes and budget.disk_bytes - split.file_bytes - self._bytes
        scratch = Scratch(budget.folder)
        return calibration.calibrate(
            model,
            examples,
            layouts,
            lambda: Spool(spare[1], budget.folder, disk_bytes),
            lambda slot, layout: ScratchBlob(scratch, layout),
            settle=settle,
            values=values,
            progress=progress,
        )

    def _plan_writing(self, model: Any, batch: int) -> LoadPlan:
        length = self_sample.shape(model, self._data.own_tokens(model))[1]
        plan = self._plan(model, LoadOptions("int8", batch=batch, context=length))
        # One token is computed at a time, but a growing cache leaves its old copies in the heap.
        step = footprint(model, Workload(batch, 1))
        more_bytes = step.activation_bytes + plan.footprint.kv_bytes // 2
        return plan.with_reserve(
            activation_bytes=more_bytes - plan.footprint.activation_bytes,
            ram_bytes=_OVERHEAD_BYTES,
        )

    def _plan_measuring(self, model: Any) -> LoadPlan:
        length = corpus.window(model)
        example = max(self._data.inputs, key=calibration.example_size, default=None)
        options = LoadOptions(None, context=length, example=example, training=True)
        plan = self._plan(model, options)
        planned_bytes = activation_bytes = plan.footprint.activation_bytes
        if corpus.is_causal(model) and model.base_model is not model and example is None:
            # There is no loss to compute, only the logits and their gradient to hold.
            body = footprint(model.base_model, Workload(1, length, training=True))
            activation_bytes = body.activation_bytes
        if (head := model.get_output_embeddings()) is not None:
            activation_bytes += 2 * length * head.weight.shape[0] * model.dtype.itemsize
        count, tokens = self._data.extent(model)
        slices = sum(_slices(layout) for layout in self._recorded.values())
        notes_bytes = count * slices * _BYTES_PER_CALL + tokens * (len(self._recorded) * 4 + slices)
        rounding_bytes = calibration.rounding_bytes(self._recorded)
        if not self._budget.gpu_bytes:
            # Backward leaves as much again idle in the heap, when no weight can give way to it.
            activation_bytes *= 2
            # The module has finished its work by then.
            rounding_bytes -= activation_bytes
        ram_bytes = _OVERHEAD_BYTES + notes_bytes + max(rounding_bytes, 0)
        return plan.with_reserve(
            activation_bytes=activation_bytes - planned_bytes, ram_bytes=ram_bytes
        )

    def _inputs_bytes(self, model: Any) -> int:
        """Twice the inputs of the widest weight: the least that a recording can do with."""
        return 4 * self._data.extent(model)[1] * max(x.cols for x in self._recorded.values())

    def _plan(self, model: Any, options: LoadOptions) -> LoadPlan:
        format, dtype = options.format, self._stored_dtype
        choice = in_formats(model, format, (), dtype) if format else as_stored(model, (), dtype)
        return plan_load(model, choice, options, self._budget, takes_chunks=False)


def _slices(layout: Layout) -> int:
    return layout.shape[0] if len(layout.shape) == 3 and layout.shape[-1] == layout.cols else 1


def targets_of(choice: FormatChoice) -> dict[str, Layout]:
    return calibration.worth_calibrating(choice.slots, choice.to_calibrate)


def _sensitivities(metadata: Mapping[str, Any]) -> dict[str, float]:
    found = metadata.get("sensitivities")
    pairs = found.items() if isinstance(found, dict) else ()
    return {name: x for name, x in pairs if isinstance(x, float) and 0 < x < math.inf}
