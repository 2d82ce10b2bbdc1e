"""`TiersConfig`: our options as a `quantization_config`. Importing this registers it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_tiers._base.paths import PathLike
from torch_tiers._base.transformers_private import QuantizerHooks
from torch_tiers._base.units import Size
from torch_tiers.checkpoints.packed import QUANT_METHOD
from torch_tiers.decode.optimize import deoptimize_module
from torch_tiers.errors import TiersError
from torch_tiers.integrations import distributed
from torch_tiers.integrations.huggingface import export, loader
from torch_tiers.integrations.huggingface.load.handover import Handover
from torch_tiers.integrations.huggingface.load.options import LoadOptions
from torch_tiers.integrations.huggingface.source.corpus import Corpus
from torch_tiers.quant import parameters
from torch_tiers.quant.selection import Formats, Skip
from torch_tiers.tiers.machine import DeviceLike
from torch_tiers.tiers.module.offload import materialize_module
from torch_tiers.tiers.plan.policies import Policy

_KEYWORDS = (
    *("format", "skip", "calibration", "bits", "batch", "context", "training", "optimize"),
    *("gpu", "ram", "disk", "device", "offload_folder", "policy", "kv_format"),
)


@register_quantization_config(QUANT_METHOD)
class TiersConfig(QuantizationConfigMixin):
    """The options of `from_pretrained`, for transformers' own loader.

    That loader hands over whole tensors, so the load may pass the budget by the largest of them.
    Only a calibration is cached: each load converts the other weights again.

        config = tt.TiersConfig(format="q4", ram="2GiB")
        model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
    """

    kv_format: str | None = None
    """Also for a config that was pickled without one."""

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
        kv_format: str | None = None,
    ) -> None:
        self.quant_method = QUANT_METHOD
        self.format, self.skip, self.optimize = format, skip, optimize
        self.gpu, self.ram, self.disk = gpu, ram, disk
        self.device, self.offload_folder, self.policy = device, offload_folder, policy
        self.batch, self.context, self.training = batch, context, training
        self.calibration, self.bits = Corpus.of(calibration), bits
        self.kv_format = kv_format
        self._options().limits.resolve(described=True)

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

    def _options(self) -> LoadOptions:
        return LoadOptions.of(**{name: getattr(self, name) for name in _KEYWORDS})


@register_quantizer(QUANT_METHOD)
class _Quantizer(QuantizerHooks, HfQuantizer):
    """Keeps its state only while a model loads, so that the model can be copied and freed."""

    _load: Handover | None = None
    _files: Sequence[str] | None = None

    def update_device_map(self, device_map: Any) -> None:
        places = device_map.values() if isinstance(device_map, dict) else [device_map]
        if any(place not in (None, "auto") and str(place) != "cpu" for place in places):
            raise TiersError("With TiersConfig, its gpu, ram and device take device_map's place.")

    def before_weights(self, files: Sequence[str]) -> None:
        self._files = files

    def _started(self, model: Any) -> Handover:
        # Not any earlier: while transformers builds a model, no other can be built and run.
        if self._load is None:
            options = self.quantization_config._options()
            self._load = loader.start_handover(model, options, self._files or ())
        return self._load

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return self._files is not None and param_name in self._started(model).stored_as

    def get_quantize_ops(self) -> ConversionOps:
        return _Convert(self)

    def after_weights(self, model: Any) -> None:
        load, self._load, self._files = self._started(model), None, None
        loader.finish_handover(model, load, self.quantization_config._options())
        parameters.unite(model.parameters())

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """What `materialize` does."""
        materialize_module(model)
        deoptimize_module(model)
        distributed.release(model)
        export.release(model)
        return model if dtype is None else model.to(dtype)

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
