"""A model's weights in one GGUF or safetensors file, with its config from elsewhere."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from torch_tiers._base.paths import PathLike, as_path, names_gguf
from torch_tiers.checkpoints.importers import FLOATS, Importer
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.checkpoints.state_dicts import StateDicts
from torch_tiers.errors import StorageError
from torch_tiers.integrations.huggingface.source.model_source import Source
from torch_tiers.integrations.huggingface.source.repository import Repository, open_repository

_ON_HUB = re.compile(r"([^:]{2,}):([^:]+)")
_KEPT_ON_ANOTHER_REPOSITORY = "token", "cache_dir", "local_files_only"


@dataclass(frozen=True, eq=False)
class SingleFile(Source):
    """`repository` has the config, and `home` has the weights."""

    home: Repository = field(kw_only=True)
    file_name: str = field(kw_only=True)

    @classmethod
    def of(cls, configured: Source, name: PathLike, hub_options: Mapping[str, Any]) -> SingleFile:
        """`name` is a path, or `org/repo:file`."""
        if (path := as_path(name)).is_file():
            home, file_name = Repository(str(path.parent), ""), path.name
        elif match := _ON_HUB.fullmatch(os.fspath(name)):
            options = {k: v for k, v in hub_options.items() if k in _KEPT_ON_ANOTHER_REPOSITORY}
            home, file_name = open_repository(match[1], **options), match[2]
        else:
            raise StorageError(f"There is no file {name}. One on the hub is named org/repo:file.")
        own = {each.name: getattr(configured, each.name) for each in fields(Source)}
        own["quantization"] = None
        return cls(**own, home=home, file_name=file_name)

    @property
    def importer(self) -> Importer:
        if not names_gguf(self.file_name):
            return FLOATS
        return replace(FLOATS, name="GGUF", read=lambda *_: self._of_gguf(), is_quantized=True)

    def plain_config(self) -> dict[str, Any]:
        config = dict(self.config) if isinstance(self.config, dict) else super().plain_config()
        return config | {"weights": f"{self.home.label}/{self.file_name}"}

    def has_weights_at_hand(self) -> bool:
        return self.home.offline().file(self.file_name) is not None

    @functools.cached_property
    def _weight_files(self) -> list[Path]:
        if (path := self.home.file(self.file_name)) is None:
            raise StorageError(f"{self.home.label} has no {self.file_name}. {self.home.remedy}")
        return [path]

    def _of_gguf(self) -> dict[str, LazyTensor]:
        return StateDicts.open(self.weight_files()[0]).by_key[""]
