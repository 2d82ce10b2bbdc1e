"""The models in a folder or repository of diffusers, built with weights that are not yet read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import accelerate
import diffusers
import torch
import transformers
from torch import nn

from torch_tiers._base import diffusers_private
from torch_tiers._base.logs import get_logger
from torch_tiers._base.paths import PathLike, names_gguf
from torch_tiers._base.text import read_json
from torch_tiers.checkpoints.importers import find_importer
from torch_tiers.errors import StorageError, TiersError
from torch_tiers.integrations.diffusers.single_file import SingleFile
from torch_tiers.integrations.huggingface.source import expected, skeleton
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.repository import Repository, one_line
from torch_tiers.loading.config_sizes import check_sizes
from torch_tiers.tiers.module.install import set_tensor

_logger = get_logger()


@dataclass(frozen=True, eq=False)
class _DiffusersFiles(Source):
    """Its config is a plain dictionary."""

    weight_stems: ClassVar = ("diffusion_pytorch_model", "diffusion_pytorch_model")

    def plain_config(self) -> dict[str, Any]:
        return dict(self.config)


@dataclass(frozen=True)
class Component:
    """One model of diffusers, or of transformers in a pipeline."""

    source: Source
    model_class: type

    @classmethod
    def open(
        cls, repository: Repository, model_class: Any, load_options: Mapping[str, Any]
    ) -> Component:
        """Without a `model_class`, it is the one of diffusers that the config names."""
        if (path := repository.file("config.json")) is None:
            raise StorageError(f"{repository.label} has no config.json. {repository.remedy}")
        if model_class is not None and issubclass(model_class, transformers.PreTrainedModel):
            config = model_class.config_class.from_pretrained(repository.name, **repository.options)
            source = Source.open(
                repository.name, config=config, **repository.options, **load_options
            )
            return cls(source, model_class)
        config = read_json(path)
        check_sizes(config, repository.label, is_main=False)
        quantization = config.pop("quantization_config", None)
        find_importer(quantization, repository.label)
        named = config.get(diffusers_private.CLASS_KEY)
        model_class = model_class or find_class("diffusers", named)
        if not diffusers_private.is_model_class(model_class):
            raise StorageError(
                f"{path} is of the class {named!r}, which is no model of diffusers "
                f"{diffusers.__version__}. Upgrade diffusers, or pass its model_class."
            )
        source = _DiffusersFiles(repository, config, quantization, dict(load_options), {})
        return cls(source, model_class)

    def from_file(self, name: PathLike) -> Component:
        """The same model with the weights of one file."""
        if names_gguf(name) and not self._is_of_diffusers:
            raise TiersError(
                f"{name} cannot stand for a {self.model_class.__name__}, since only the models of "
                "diffusers are read from GGUF. Name its safetensors file, and set format= for it."
            )
        return replace(
            self, source=SingleFile.of(self.source, name, self.source.repository.options)
        )

    @property
    def _is_of_diffusers(self) -> bool:
        return diffusers_private.is_model_class(self.model_class)

    def outline(self, dtype: torch.dtype) -> nn.Module:
        """As `build` if that downloads nothing, and else on `meta`."""
        if self.source.has_weights_at_hand():
            return self.build(dtype)
        if self._is_of_diffusers:
            return self._construct(dtype)
        return expected.outline(self.source, dtype=dtype, model_class=self.model_class)

    def build(self, dtype: torch.dtype) -> nn.Module:
        """The model with a `LazyTensor` for each stored tensor."""
        if not self._is_of_diffusers:
            return skeleton.build(self.source, dtype=dtype, model_class=self.model_class)
        model, stored = self._construct(dtype), self.source.tensors()
        wanted, label = model.state_dict(keep_vars=True), self.source.repository.label
        if isinstance(self.source, SingleFile):
            label = self.source.file_name
            stored = _renamed(model, stored, label)
        diffusers_private.rename_old_keys(model, stored)
        made: dict[int, torch.Tensor] = {}
        for name, own in wanted.items():
            if (tensor := stored.get(name)) is None or tensor.shape != own.shape:
                found = "nothing" if tensor is None else f"the shape {tuple(tensor.shape)}"
                raise StorageError(
                    f"For {name}, {label} has {found}, where its config asks for "
                    f"{tuple(own.shape)}. Fetch the checkpoint again, or correct the config."
                )
            if id(tensor) not in made:
                is_kept = diffusers_private.stays_float32(model, name)
                cast = tensor.to(torch.float32 if is_kept else dtype)
                value = cast if tensor.is_floating_point() else tensor
                is_parameter = isinstance(own, nn.Parameter)
                made[id(tensor)] = nn.Parameter(value, own.requires_grad) if is_parameter else value
            set_tensor(model, name, made[id(tensor)])
        if (unused := stored.keys() - wanted.keys()) and not self.source.packed:
            _logger.warning("%s has %s, which its config has no place for.", label, min(unused))
        return model

    def _construct(self, dtype: torch.dtype) -> Any:
        """Parameters are on `meta`. Buffers are computed, in `dtype` as diffusers has them."""
        label, usual = self.source.repository.label, torch.get_default_dtype()
        builder: Any = self.model_class
        with skeleton.building(), accelerate.init_empty_weights(include_buffers=False):
            torch.set_default_dtype(dtype)
            try:
                model = builder.from_config(dict(self.source.config))
            # Each constructor objects in its own way to a config that it cannot use.
            except Exception as error:
                raise StorageError(
                    f"Cannot build {builder.__name__} from the config of {label}: "
                    f"{one_line(error)}."
                ) from error
            finally:
                torch.set_default_dtype(usual)
        diffusers_private.set_origin(model, self.source.name)
        return model.eval()


def _renamed(model: Any, stored: dict[str, Any], label: str) -> dict[str, Any]:
    try:
        return diffusers_private.from_original_names(model, stored)
    # Each conversion fails in its own way on the file of another model.
    except (LookupError, RuntimeError, ValueError) as error:
        raise StorageError(
            f"{label} does not hold a {type(model).__name__} ({type(error).__name__}: "
            f"{one_line(error)}). Name the file of this very model."
        ) from error


def find_class(library: object, name: object) -> Any:
    """What an index names, if it is in transformers, diffusers or one of its pipelines."""
    homes = {"diffusers": diffusers, "transformers": transformers}
    home = homes.get(str(library)) or getattr(diffusers.pipelines, str(library), None)
    return getattr(home, str(name), None)


def open_components(
    repository: Repository, index: Mapping[str, Any], load_options: Mapping[str, Any]
) -> dict[str, Component]:
    """The models that a pipeline's index lists. Those with code of their own are left out."""
    files, variant, found = repository.names(), load_options.get("variant"), {}
    for name, entry in index.items():
        kind = find_class(*entry) if isinstance(entry, list) and len(entry) == 2 else None
        known = (diffusers.ModelMixin, transformers.PreTrainedModel)
        if not (name.isidentifier() and isinstance(kind, type) and issubclass(kind, known)):
            continue
        folder = repository.inside(name)
        # The earliest pipelines have their one model beside the index.
        if folder.file("config.json") is None and "config.json" in files:
            folder = repository
        # As in diffusers, a model that lacks the variant has its usual weights loaded.
        has_variant = any(f".{variant}" in file for file in folder.names())
        own = {**load_options, "variant": variant if has_variant else None}
        found[name] = Component.open(folder, kind, own)
    if variant and not any(each.source.load_options["variant"] for each in found.values()):
        raise TiersError(f"{repository.label} has no weights of variant={variant!r}. Drop it.")
    return found
