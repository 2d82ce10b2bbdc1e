"""A Hugging Face model as its config and the names of its files."""

from __future__ import annotations

import copy
import functools
import hashlib
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import transformers

from torch_tiers._base import diffusers_private, transformers_private
from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.text import read_json
from torch_tiers.checkpoints.importers import PACKED, Importer, Quantization, find_importer
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.checkpoints.state_dicts import Versions, file_versions, shard_files
from torch_tiers.errors import StorageError, TiersError, option
from torch_tiers.integrations.huggingface.source import file_names
from torch_tiers.integrations.huggingface.source.gguf_file import GgufRepository, open_model
from torch_tiers.integrations.huggingface.source.repository import (
    HUB_OPTIONS,
    Repository,
    one_line,
    open_repository,
)
from torch_tiers.loading.config_sizes import check_sizes
from torch_tiers.tiers.module.weights_file import WEIGHTS_NAME

if TYPE_CHECKING:
    from torch_tiers.integrations.huggingface.gguf.model import GgufModel

_LOAD_OPTIONS = (
    "variant",
    "use_safetensors",
    "trust_remote_code",
    "code_revision",
    "generation_config",
    "ignore_mismatched_sizes",
    "key_mapping",
    "use_kernels",
)
# These choose among the ways in which transformers holds a file, and none of those is used.
_IDLE_OPTIONS = ("low_cpu_mem_usage", "weights_only", "disable_mmap", "offload_state_dict")
_REFUSED_OPTIONS = {
    "device_map": "Use device=, gpu= and ram=",
    "max_memory": "Use gpu=, ram= and disk=",
    "quantization_config": "Use format=",
    "load_in_4bit": 'Use format="q4"',
    "load_in_8bit": 'Use format="int8"',
    "state_dict": "Save the model to a folder, or use `offload` on it",
    "proxies": "Set HTTPS_PROXY",
    "output_loading_info": "A missing weight is an error",
}
# These say how a model runs or what its outputs mean, and take no part in reading a weight.
# A table of positions that has another length is told by its layout.
_RUN_SETTINGS = re.compile(
    r"_?name_or_path|use_cache|return_dict|output_(attentions|hidden_states|router_logits)|"
    r"(bos|eos|pad|sep|decoder_start)_token_id|id2label|label2id|problem_type|"
    r"max_position_embeddings|(use_)?sliding_window|rope_(parameters|scaling|theta)|"
    r"(\w+_)?(dropout(_prob|_rate)?|pdrop|norm_eps(ilon)?)|router_aux_loss_coef|"
    r"num_experts_per_tok|transformers_version|transformers\.js_config"
)
PIPELINE_INDEX = "model_index.json"


class OfDiffusers(StorageError):
    """The source is for another loader. Calls that have none pass this on to their caller."""

    def __init__(self, repository: Repository) -> None:
        super().__init__(
            f"{repository.label} is a pipeline or model of diffusers. Open it in Python, with "
            "torch_tiers.from_pretrained."
        )
        self.repository = repository


@dataclass(frozen=True, eq=False)
class Source:
    """Where a model comes from. Opening one reads its config and nothing else.

    `quantization` is what the config said of its weights, and is None for floats. `load_options`
    steer the loading, and `model_arguments` go to the model's constructor.

    >>> source = Source.open("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
    >>> source.config.hidden_size, [path.name for path in source.weight_files()]  # doctest: +SKIP
    (576, ['model.safetensors'])
    """

    repository: Repository
    config: Any = field(repr=False)
    quantization: Quantization | None
    load_options: dict[str, Any]
    model_arguments: dict[str, Any]
    chosen_files: tuple[Path, ...] = ()
    """The files of weights, where another loader has picked them."""
    adapter: Repository | None = None
    """Holds the adapter that transformers would add to these weights."""
    weight_stems: ClassVar = ("model", "pytorch_model")
    """What files of safetensors are called, and those of `torch.save`."""

    @classmethod
    def open(cls, source: PathLike, **options: Any) -> Source:
        """Opens a hub name, a folder or a GGUF file, with the options of transformers."""
        for name, remedy in _REFUSED_OPTIONS.items():
            if options.pop(name, None) not in (None, False):
                raise TiersError(f"{name}= is not an option of torch_tiers. {remedy}.")
        _take(options, _IDLE_OPTIONS)
        hub_options, load_options = _take(options, HUB_OPTIONS), _take(options, _LOAD_OPTIONS)
        subfolder = str(options.pop("subfolder", None) or "")
        repository = open_model(source, subfolder, options.pop("gguf_file", None), **hub_options)
        adapter = repository if repository.file(file_names.ADAPTER_CONFIG) else None
        repository = repository if adapter is None else _base_of(adapter, hub_options)
        config = options.pop("config", None)
        if isinstance(config, transformers.PreTrainedConfig):
            config = copy.deepcopy(config)
        elif config is None and isinstance(repository, GgufRepository):
            config, options = _gguf_config(repository, options)
        else:
            holder = repository if config is None else _config_holder(config, hub_options)
            config, options = _read_config(holder, load_options, options)
        if "attn_implementation" in options:
            attention = options.pop("attn_implementation")
            transformers_private.set_attention_implementation(config, attention)
        if "experts_implementation" in options:
            experts = options.pop("experts_implementation")
            transformers_private.set_experts_implementation(config, experts)
        config.name_or_path = repository.name
        if isinstance(repository, GgufRepository) and not load_options.get("generation_config"):
            load_options["generation_config"] = repository.model.generation_config()
        quantization = _take_quantization(config, repository.label) or _modelopt(repository)
        return cls(repository, config, quantization, load_options, options, adapter=adapter)

    @property
    def gguf(self) -> GgufModel | None:
        return self.repository.model if isinstance(self.repository, GgufRepository) else None

    @property
    def importer(self) -> Importer:
        if isinstance(self.repository, GgufRepository):
            return self.repository.importer
        return find_importer(self.quantization)

    @property
    def packed(self) -> bool:
        """Whether torch_tiers saved it."""
        return self.importer is PACKED

    @property
    def name(self) -> str:
        """The hub name, or the folder or file as an absolute path."""
        return self.repository.name

    @functools.cached_property
    def generation_config(self) -> Any:
        """The one passed in, else that of generation_config.json, else None."""
        if (given := self.load_options.get("generation_config")) is not None:
            return given
        path = self.file(file_names.GENERATION_CONFIG)
        return None if path is None else read_generation_config(path)

    def file(self, name: str) -> Path | None:
        """A file beside the config, downloaded if need be; None where there is none."""
        return self.repository.file(name)

    def restore_dtype(self) -> None:
        """Gives a config that was passed in the checkpoint's dtype, in place of one asked for."""
        if (path := self.file("config.json")) is not None:
            stored = read_json(path)
            self.config.dtype = stored.get("dtype") or stored.get("torch_dtype")

    def stored_vocab_size(self) -> int | None:
        """What the checkpoint says, whatever config was passed in."""
        path = self.file("config.json")
        stored = self.gguf.fields if self.gguf else read_json(path) if path else {}
        return (stored.get("text_config") or stored).get("vocab_size")

    def weight_files(self) -> list[Path]:
        """The files of the one kind of weights that transformers would choose, downloaded."""
        return list(self._weight_files)

    def has_weights_at_hand(self) -> bool:
        """Whether `weight_files` would find them all without a download."""
        try:
            return bool(replace(self, repository=self.repository.offline()).weight_files())
        except StorageError:
            return False  # A load reports why, once it has tried to fetch them.

    def tensors(self) -> dict[str, LazyTensor]:
        """The checkpoint's weights by name, downloaded and not yet read."""
        return self.importer.read(self.weight_files(), self.quantization or {})

    def side_files(self) -> dict[str, Path]:
        """The config, tokenizer, processor, chat template and code files by name, downloaded."""
        names = filter(file_names.is_side_file, self.repository.names())
        return {name: path for name in names if (path := self.file(name)) is not None}

    def adapter_folder(self) -> Path | None:
        """Where its adapter is, downloaded with what was saved beside that."""
        if self.adapter is None:
            return None
        for name in {*self.adapter.names(), *file_names.ADAPTER, "README.md"}:
            if file_names.is_side_file(name) or name in (*file_names.ADAPTER, "README.md"):
                self.adapter.file(name)
        config = self.adapter.file(file_names.ADAPTER_CONFIG)
        return config and config.parent

    def identity(
        self, versions: Versions = file_versions, *, weights_only: bool = False
    ) -> dict[str, Any]:
        """JSON that changes when the config or a weight file does."""
        weights, config = versions(self.weight_files()), self.plain_config()
        config = _without_run_settings(config) if weights_only else config
        settings = [config, self.model_arguments, self.load_options.get("key_mapping")]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=repr).encode())
        return {"name": self.repository.label, "config": digest.hexdigest(), "weights": weights}

    def plain_config(self) -> dict[str, Any]:
        config = json.loads(self.config.to_json_string(use_diff=False))
        config.pop("transformers_version", None)
        return config

    @functools.cached_property
    def _weight_files(self) -> list[Path]:
        if self.chosen_files:
            return list(self.chosen_files)
        if isinstance(self.repository, GgufRepository):
            return self.repository.downloaded().checkpoint.paths
        names = self._weight_names()
        for name in names:
            if (path := self.file(name)) is not None:
                files = [path]
                if name.endswith(".json"):
                    files = shard_files(
                        path, self.file, self.repository.label, self.repository.remedy
                    )
                extras = map(self.file, getattr(type(self.config), "extra_files", ()))
                return files + [extra for extra in extras if extra and extra not in files]
        raise StorageError(
            f"{self.repository.label} has no weights: found none of {', '.join(names)}. "
            f"{self.repository.remedy}"
        )

    def _weight_names(self) -> list[str]:
        if self.packed:
            return [WEIGHTS_NAME]
        if named := getattr(self.config, "transformers_weights", None):
            return [str(named)]
        safe = self.load_options.get("use_safetensors")
        variant = self.load_options.get("variant")
        kinds = [(self.weight_stems[0], "safetensors")] if safe is not False else []
        kinds += [] if safe else [(self.weight_stems[1], "bin")]
        tag = f".{variant}" if variant else ""
        return [
            name
            for stem, suffix in kinds
            for name in (f"{stem}{tag}.{suffix}", f"{stem}.{suffix}.index{tag}.json")
        ]


def _without_run_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_run_settings(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not _RUN_SETTINGS.fullmatch(name)
    }


def _take(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def read_generation_config(path: Path) -> Any:
    try:
        return transformers.GenerationConfig.from_dict(read_json(path))
    except (TypeError, ValueError) as error:
        raise StorageError(f"{path} is not valid: {one_line(error)}.") from error


def _base_of(adapter: Repository, hub_options: dict[str, Any]) -> Repository:
    """As in transformers: a local folder's own model, or else the one that its adapter names."""
    if Path(adapter.name).is_absolute() and adapter.file("config.json") is not None:
        return adapter
    path = adapter.file(file_names.ADAPTER_CONFIG)
    config = read_json(path) if path else {}
    way_out = "Load the model that it was trained on, and add the adapter to that."
    if not (name := config.get("base_model_name_or_path")):
        raise StorageError(f"{adapter.label} is a PEFT adapter that names no base model. {way_out}")
    hub_options = hub_options | {"revision": config.get("revision")}
    try:
        return open_model(name, **hub_options)
    except StorageError as error:
        raise StorageError(f"{adapter.label} is an adapter of {name}. {error} {way_out}") from error


def _config_holder(config: PathLike, hub_options: dict[str, Any]) -> Repository | Path:
    """What `config=` names: a JSON file, a folder or a model on the hub."""
    if as_path(config).is_file():
        return as_path(config)
    return open_repository(config, **hub_options)


def _read_config(
    holder: Repository | Path, load_options: dict[str, Any], overrides: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The config with its overrides applied, and the options that were not overrides."""
    if isinstance(holder, Path):
        path, name, where = holder, str(holder), {}
    elif (found := holder.file("config.json")) is not None:
        path, name, where = found, holder.name, holder.options
    elif holder.file(PIPELINE_INDEX) is not None:
        raise OfDiffusers(holder)
    else:
        raise StorageError(f"{holder.label} has no config.json. {holder.remedy}")
    content = read_json(path)
    is_of_diffusers = diffusers_private.CLASS_KEY in content and "model_type" not in content
    if is_of_diffusers and isinstance(holder, Repository):
        raise OfDiffusers(holder)
    check_sizes(content | overrides, name)
    trusted = bool(load_options.get("trust_remote_code"))
    model_type = overrides.get("model_type", content.get("model_type"))
    unknown = isinstance(model_type, str) and model_type not in transformers.CONFIG_MAPPING
    if unknown and not content.get("auto_map"):
        raise StorageError(
            f"{path} is of model type {model_type!r}, which transformers "
            f"{transformers.__version__} does not know. Upgrade transformers."
        )
    if unknown and not trusted:
        raise untrusted(name)
    try:
        config, unused = transformers.AutoConfig.from_pretrained(
            name,
            return_unused_kwargs=True,
            trust_remote_code=trusted,
            code_revision=load_options.get("code_revision"),
            **where,
            **overrides,
        )
    # A config class checks its fields as it likes.
    except Exception as error:
        given = f" with {', '.join(overrides)} as given" if overrides else ""
        raise StorageError(f"{path} is not a valid config{given}: {one_line(error)}.") from error
    return config, {key: value for key, value in unused.items() if key in overrides}


def _gguf_config(file: GgufRepository, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    try:
        return file.model.config(**overrides)
    # A config class checks its fields as it likes.
    except Exception as error:
        given = f" with {', '.join(overrides)} as given" if overrides else ""
        raise StorageError(f"{file.name} has no valid config{given}: {one_line(error)}.") from error


def untrusted(name: str) -> StorageError:
    return StorageError(
        f"{name} needs to run its own Python code. Read it, then pass "
        f"{option('trust_remote_code', True)}."
    )


def _take_quantization(config: Any, label: str) -> Quantization | None:
    """Removes the config's `quantization_config` and returns it, if an importer can read it."""
    found = None
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if not (entry := getattr(part, "quantization_config", None)):
            continue
        entry = entry.to_dict() if hasattr(entry, "to_dict") else entry
        found = dict(entry) if isinstance(entry, dict) else {}
        method = found.get("quant_method")
        found["quant_method"] = getattr(method, "value", method)
        find_importer(found, label)
        vars(part).pop("quantization_config")
        vars(part).pop("transformers_weights", None)
    return found


def _modelopt(repository: Repository) -> Quantization | None:
    """ModelOpt's older exports keep their settings in a file of their own."""
    if (path := repository.file(file_names.MODELOPT_CONFIG)) is None:
        return None
    if not isinstance(settings := read_json(path).get("quantization"), dict):
        raise StorageError(f'{path} has no "quantization" settings. Fetch it again.')
    found = settings | {"quant_method": "modelopt"}
    find_importer(found, repository.label)
    return found if found.get("quant_algo") else None
