"""`TiersConfig`: our options as a `quantization_config`. Importing this registers it."""

from __future__ import annotations

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_tiers._base.logs import get_logger
from torch_tiers._base.paths import PathLike
from torch_tiers._base.transformers_private import FoundCheckpoint, QuantizerHooks, hand_over_loads
from torch_tiers._base.units import Size
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.checkpoints.packed import QUANT_METHOD
from torch_tiers.errors import TiersError
from torch_tiers.fusion.optimize import deoptimize_module
from torch_tiers.integrations import distributed
from torch_tiers.integrations.huggingface import patches
from torch_tiers.integrations.huggingface.load.expert_tensors import note_importer
from torch_tiers.integrations.huggingface.loader import LoadRequest, TransformersSource
from torch_tiers.integrations.huggingface.source import skeleton
from torch_tiers.integrations.huggingface.source.model_class import named_class
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.repository import HUB_OPTIONS
from torch_tiers.loading import loader
from torch_tiers.loading.corpus import Corpus
from torch_tiers.loading.options import LoadOptions
from torch_tiers.quant import parameters
from torch_tiers.quant.selection import Formats, Skip
from torch_tiers.storage.prompt_cache import PromptCache
from torch_tiers.tiers.machine import DeviceLike
from torch_tiers.tiers.module.materialize import materialize_module
from torch_tiers.tiers.module.weights_file import WEIGHTS_NAME
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.policies import Policy
from torch_tiers.tiers.runtime.meter import Meter

_logger = get_logger()
_KEYWORDS = (
    *("format", "skip", "calibration", "bits", "batch", "context", "training", "optimize"),
    *("gpu", "ram", "disk", "device", "offload_folder", "policy", "kv_format", "example"),
    *("prompt_cache", "speculate", "draft"),
)


@register_quantization_config(QUANT_METHOD)
class TiersConfig(QuantizationConfigMixin):
    """The options of `from_pretrained`, for transformers' own loader.

    Importing this name is enough for that loader to open a packed folder, within the free memory.

        config = tt.TiersConfig(format="q4", ram="2GiB")
        model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
    """

    _version: Any = None
    """That of the packed folder which is being opened, if one is."""

    kv_format: str | None = None
    example: Any = None
    prompt_cache: PromptCache | None = None
    speculate: bool = True
    draft: PathLike | None = None
    """These are also for a config that was pickled without them."""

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
        example: Any = None,
        prompt_cache: bool | PathLike | None = None,
        prompt_cache_size: Size | None = None,
        speculate: bool = True,
        draft: PathLike | None = None,
    ) -> None:
        self.quant_method = QUANT_METHOD
        self.format, self.skip, self.optimize = format, skip, optimize
        self.gpu, self.ram, self.disk = gpu, ram, disk
        self.device, self.offload_folder, self.policy = device, offload_folder, policy
        self.batch, self.context, self.training = batch, context, training
        self.calibration, self.bits = Corpus.of(calibration), bits
        self.kv_format, self.example = kv_format, example
        self.prompt_cache = PromptCache.of(prompt_cache, prompt_cache_size)
        self.speculate, self.draft = speculate, draft
        self._options().limits.resolve(described=True)

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        own = {k: v for k, v in config_dict.items() if k not in ("quant_method", "version")}
        if own.get("prompt_cache"):  # Anyone may have written the config, so it names no folder.
            own |= {"prompt_cache": True, "prompt_cache_size": None}
        own.pop("draft", None)  # Nor may it have another model downloaded.
        made = super().from_dict(own, return_unused_kwargs, **kwargs)
        if "version" in config_dict:
            (made[0] if return_unused_kwargs else made)._version = config_dict["version"]
        return made

    def to_dict(self) -> dict[str, Any]:
        """The options as JSON can hold them. A policy, a predicate or data is left out.

        So are the draft and the folder of the prompt cache.
        """
        left_out = "policy", "example", "draft", "_version"
        plain = {k: v for k, v in vars(self).items() if not callable(v) and k not in left_out}
        plain["prompt_cache"] = bool(self.prompt_cache) or None
        plain["calibration"] = (
            True if self.calibration and self.calibration.is_self_written else None
        )
        return {k: str(v) if isinstance(v, (Path, torch.device)) else v for k, v in plain.items()}

    def _options(self) -> LoadOptions:
        return LoadOptions.of(**{name: getattr(self, name) for name in _KEYWORDS})

    def _for_folder(self, stored: TiersConfig) -> TiersConfig:
        """These options, for a folder whose config has `stored`."""
        merged = copy.copy(self)
        merged._version = stored._version
        return merged


@register_quantizer(QUANT_METHOD)
class _Quantizer(QuantizerHooks, HfQuantizer):
    """Keeps its state only while a model loads, so that the model can be copied and freed."""

    _device: torch.device | None = None
    _config: Any = None
    _load: tuple[LoadRequest, Meter] | None = None

    def update_device_map(self, device_map: Any) -> None:
        """A map that names one device stands for `device`. lm-eval always passes one."""
        places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
        if places <= {None, "auto"}:
            return
        place = places.pop()
        if places or place in ("disk", "balanced", "balanced_low_0", "sequential"):
            raise TiersError("With TiersConfig, its gpu, ram and device take device_map's place.")
        if self.quantization_config.device is None and self.quantization_config.gpu is None:
            self._device = torch.device(place)

    def before_files(self, config: Any) -> None:
        self._config = own = copy.deepcopy(config)
        vars(own).pop("quantization_config")
        if (version := vars(self.quantization_config).get("_version")) is not None:
            own.quantization_config = {"quant_method": QUANT_METHOD, "version": version}
            config.transformers_weights = WEIGHTS_NAME

    def load_weights(self, model: Any, found: FoundCheckpoint) -> Any:
        options = self._options()
        budget = options.limits.resolve()
        meter = Meter(budget.ram_bytes)
        request = _request_for(model, self._config, found, options, budget)
        self._load = request, meter
        new_head = request.options.model_class is not None
        info = skeleton.fill(request.source, model, request.dtype, new_head=new_head)
        if new_head and info.missing_keys:
            names = ", ".join(sorted(info.missing_keys))
            _logger.warning("%s lacks this head, which starts afresh: %s.", request.name, names)
        note_importer(model, request.source.importer)
        return info

    def after_weights(self, model: Any) -> None:
        load, self._load, self._config = self._load, None, None
        # The model's config may be used again, for any folder.
        self.quantization_config.__dict__.pop("_version", None)
        if load is None:
            _fill_from_state_dict(model, dataclasses.replace(self._options(), progress=False))
            return
        request, meter = load
        if request.source.packed:
            del model.config.transformers_weights
        loader.fill(request, model, meter)

    def _options(self) -> LoadOptions:
        options = self.quantization_config._options()
        limits = dataclasses.replace(options.limits, device=self._device or options.limits.device)
        return dataclasses.replace(options, limits=limits)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """What `materialize` does."""
        materialize_module(model)
        deoptimize_module(model)
        distributed.release(model)
        patches.remove(model)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _request_for(
    model: Any, config: Any, found: FoundCheckpoint, options: LoadOptions, budget: Budget
) -> LoadRequest:
    """What our `from_pretrained` would have opened, so that the two share entries in the cache."""
    name = found.files[0].parent if Path(found.name).is_file() else found.name
    source = Source.open(name, config=config, **found.options)
    source = dataclasses.replace(source, chosen_files=found.files)
    source.restore_dtype()
    model_class = None if named_class(source) is type(model) else type(model)
    options = dataclasses.replace(options, model_class=model_class, adapter=_adapter(config, found))
    request = LoadRequest.of(source, found.dtype, options, budget)
    return request.as_trained(found.dtype).beside_draft()


def _adapter(config: Any, found: FoundCheckpoint) -> Path | None:
    if found.adapter is None:
        return None
    # The revision of `found` is the base's.
    given = found.options | {"revision": None} | found.adapter_options
    options = {name: given[name] for name in (*HUB_OPTIONS, "subfolder") if name in given}
    return Source.open(found.adapter, config=config, **options).adapter_folder()


@dataclasses.dataclass(frozen=True)
class _StateDict(TransformersSource):
    model: Any

    def build(self) -> Any:
        return self.model


def _fill_from_state_dict(model: Any, options: LoadOptions) -> None:
    """Its weights pass for those of a checkpoint."""
    for name in "calibration", "draft":
        if getattr(options, name) is not None:
            raise TiersError(f"{name} needs a checkpoint in files, not a state_dict.")
    for slot in parameters.slots(model):
        lazy = torch.nn.Parameter(LazyTensor.of(slot.tensor.detach()), slot.tensor.requires_grad)
        for holder, attribute in slot.holders:
            setattr(holder, attribute, lazy)
    budget = options.limits.resolve()
    loader.fill(_StateDict(options, budget, model.dtype, model), model, Meter(budget.ram_bytes))


hand_over_loads(TiersConfig, TiersConfig._for_folder)
