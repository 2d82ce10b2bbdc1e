"""`TiersConfig`: our options as a `quantization_config`. Importing this registers it."""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_tiers._base.paths import PathLike
from torch_tiers._base.units import Size
from torch_tiers.checkpoints.packed import QUANT_METHOD
from torch_tiers.decode.optimize import optimize_module
from torch_tiers.errors import TiersError
from torch_tiers.integrations import distributed
from torch_tiers.integrations.huggingface import export, loader
from torch_tiers.integrations.huggingface.calibrate import calibrator as calibrating
from torch_tiers.integrations.huggingface.load import auto_format, load_plan
from torch_tiers.integrations.huggingface.source.corpus import Corpus
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quant import parameters
from torch_tiers.quant.quantize import convert
from torch_tiers.quant.selection import Formats, Skip
from torch_tiers.quant.tensor import weight_of, wrap
from torch_tiers.quant.weight import Weight
from torch_tiers.storage import check_folder
from torch_tiers.tiers.machine import BudgetOptions, DeviceLike
from torch_tiers.tiers.module.install import attach_store
from torch_tiers.tiers.module.needs import item_of
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.plan.policies import Policy
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.tiers.runtime.store import Store

_MADV_PAGEOUT = 21


@register_quantization_config(QUANT_METHOD)
class TiersConfig(QuantizationConfigMixin):
    """The options of `from_pretrained`, for transformers' own loader.

    That loader hands over whole tensors, so the load may pass the budget by the largest of them.
    Only a calibration is cached: each load converts the other weights again.

        config = tt.TiersConfig(format="q4", ram="2GiB")
        model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
    """

    def __init__(
        self,
        format: Formats | None = "auto",
        *,
        gpu: Size | None = None,
        ram: Size | None = None,
        disk: Size | None = None,
        device: DeviceLike | None = None,
        offload_folder: PathLike | None = None,
        policy: Policy | None = None,
        batch: int = 1,
        context: int = 1024,
        training: bool = False,
        skip: Skip = (),
        calibration: Any = None,
        bits: float | None = None,
        optimize: bool = True,
    ) -> None:
        self.quant_method = QUANT_METHOD
        self.format, self.skip, self.optimize = format, skip, optimize
        self.gpu, self.ram, self.disk = gpu, ram, disk
        self.device, self.offload_folder, self.policy = device, offload_folder, policy
        self.batch, self.context, self.training = batch, context, training
        self.calibration, self.bits = Corpus.of(calibration), bits
        self._wishes().check()
        self._options().resolve(described=True)

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        if "version" in config_dict:
            raise TiersError("This folder is packed. Open it with torch_tiers.from_pretrained.")
        own = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(own, return_unused_kwargs, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        """The options as JSON can hold them. A policy, a predicate or data is left out."""
        plain = {k: v for k, v in vars(self).items() if not callable(v) and k != "policy"}
        plain["calibration"] = (
            True if self.calibration and self.calibration.is_self_written else None
        )
        return {k: str(v) if isinstance(v, (Path, torch.device)) else v for k, v in plain.items()}

    def _wishes(self) -> load_plan.Wishes:
        extent = self.batch, self.context, None, self.training
        return load_plan.Wishes(self.format, *extent, self.skip, self.calibration, self.bits)

    def _options(self) -> BudgetOptions:
        return BudgetOptions(
            self.gpu, self.ram, self.disk, self.device, self.offload_folder, self.policy
        )


@register_quantizer(QUANT_METHOD)
class _Quantizer(HfQuantizer):
    """Keeps its state only while a model loads, so that the model can be copied and freed."""

    _load: _Load | None = None
    _files: Sequence[str] | None = None

    def update_device_map(self, device_map: Any) -> None:
        places = device_map.values() if isinstance(device_map, dict) else [device_map]
        if any(place not in (None, "auto") and str(place) != "cpu" for place in places):
            raise TiersError("With TiersConfig, its gpu, ram and device take device_map's place.")

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._files = options.get("checkpoint_files") or ()

    def _started(self, model: Any) -> _Load:
        # Not any earlier: while transformers builds a model, no other can be built and run.
        self._load = self._load or _Load(model, self.quantization_config, self._files or ())
        return self._load

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return self._files is not None and param_name in self._started(model).stored_as

    def get_quantize_ops(self) -> ConversionOps:
        return _Convert(self)

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        load, self._load, self._files = self._started(model), None, None
        load.finish(model)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


class _Convert(ConversionOps):
    def __init__(self, quantizer: _Quantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], **options: Any) -> dict[str, torch.Tensor]:
        load, found = self._quantizer._load, {}
        assert load is not None
        for name, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            found[name] = load.take(name, tensor) if name in load.stored_as else tensor
        return found


class _Load:
    """One model's way through transformers' loader."""

    def __init__(self, model: Any, config: TiersConfig, files: Sequence[str]) -> None:
        self._config = config
        self._wishes = config._wishes()
        budget = config._options().resolve()
        self._meter = Meter(budget.ram_bytes)
        tied = dict(model.all_tied_weights_keys)
        with parameters.standing_in(
            model, {a: model.get_parameter_or_buffer(b) for a, b in tied.items()}
        ):
            self._drawn = auto_format.draw(model, self._wishes, budget, model.dtype)
            self._calibrated: dict[str, torch.Tensor] = {}
            if (outcome := _calibrate(model, self._wishes, self._drawn, files)) is not None:
                losses = outcome.result.losses
                drawn = auto_format.draw(model, self._wishes, budget, model.dtype, losses)
                self._drawn, self._calibrated = outcome.applied(drawn)
        division = self._drawn.division
        division.check()
        if division.totals[Tier.DISK]:
            check_folder(budget.folder, division.file_bytes)
        self._store = Store(division)
        moving = [slot for slot in self._drawn.slots if slot.name in self._drawn.layouts]
        self.stored_as = {name: slot.name for slot in moving for name in slot.names}
        self._waiting = {
            slot.name: self._store.add(slot.name, item_of(slot, self._drawn.layouts[slot.name]), i)
            for i, slot in enumerate(moving)
        }
        self._used = dict(self._waiting)
        self._store.settle()
        self._files = {str(Path(file).resolve()) for file in files}
        self._others = set(self._mappings())

    def take(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        first = self.stored_as[name]
        layout = self._drawn.layouts[first]
        if tuple(tensor.shape) != layout.shape:
            return tensor
        # A checkpoint may hold both names of a tie, and transformers then compares the two.
        handle = self._waiting.pop(first, None)
        new_blob = self._used[first].like if handle is None else lambda *_: handle
        if (weight := weight_of(self._calibrated.get(first))) is not None:
            blob = weight.blob.copy_to(new_blob(layout.nbytes, layout.panel_bytes))
            weight = Weight(layout, blob, dataclasses.replace(weight.record), fixed=True)
        else:
            weight = convert(tensor, layout, name, fixed=layout.format.packed, new_blob=new_blob)
        self._drop_mapped_pages()
        return torch.nn.Parameter(wrap(weight, tensor.dtype), requires_grad=not weight.fixed)

    def finish(self, model: Any) -> None:
        self._waiting.clear()
        self._used.clear()
        skipped, small = dict(self._drawn.skipped), []
        for slot in parameters.slots(model):
            if (weight := weight_of(slot.tensor)) is None:
                # A copy, or the whole checkpoint would stay mapped.
                small.append((slot, slot.tensor.detach().to(self._store.device, copy=True)))
                if slot.name in self.stored_as:
                    skipped[slot.name] = "new, and so left to be trained"
            elif weight.fixed:
                weight.record.trainable = True
        parameters.replace(small)
        for buffer in model.buffers():
            buffer.data = buffer.data.clone()
        self._store.settle()
        attach_store(model, self._store, self._meter)
        drawn = dataclasses.replace(self._drawn, skipped=skipped)
        loader.finish(model, self._store, drawn, self._wishes)
        if self._config.optimize and not self._config.training:
            optimize_module(model, compile=False)
        export.adapt(model)
        distributed.adapt(model)

    def _mappings(self) -> list[str]:
        if sys.platform != "linux":
            return []
        lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
        fields = (line.split(maxsplit=5) for line in lines)
        return [found[0] for found in fields if found[-1] in self._files]

    def _drop_mapped_pages(self) -> None:
        """The loader maps the checkpoint, and every page that it has read would stay resident."""
        for addresses in set(self._mappings()) - self._others:
            start, stop = (int(address, 16) for address in addresses.split("-"))
            # A kernel that refuses this advice reclaims the pages itself when memory is short.
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(stop - start), _MADV_PAGEOUT
            )
        trim_heap()


def _calibrate(
    model: Any, wishes: load_plan.Wishes, drawn: load_plan.Blueprint, files: Sequence[str]
) -> calibrating.Outcome | None:
    """Reads the checkpoint our own way, before transformers hands any of it over."""
    if wishes.calibration is None:
        return None
    if not files:
        raise TiersError("calibration needs a checkpoint in files, not a state_dict.")
    config, device = copy.deepcopy(model.config), drawn.division.budget.device
    vars(config).pop("quantization_config", None)
    opened = loader.Opened.open(
        Path(files[0]).parent, wishes, device, type(model), {"config": config}
    )
    if not {Path(file).name for file in files} <= {p.name for p in opened.source.weight_files()}:
        raise TiersError(
            f"Through TiersConfig, calibration reads a folder's default weights, not {files[0]}. "
            "Use torch_tiers.from_pretrained, which takes variant= and use_safetensors=."
        )
    job = calibrating.Job.of(opened, opened.draw(opened.build(), drawn.division.budget))
    if job is None:
        return None
    # The hub's cache may hold the weights and not yet the tokenizer.
    job.tokenizer = lambda: calibrating.load_tokenizer(model.config.name_or_path, {})
    return job.run(None)
