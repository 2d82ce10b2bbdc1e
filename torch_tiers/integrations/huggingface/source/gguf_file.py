"""Which GGUF file a model's name stands for."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from torch_tiers._base.paths import PathLike, as_path, names_gguf
from torch_tiers.checkpoints.gguf.files import File, is_gguf, is_later_part
from torch_tiers.checkpoints.importers import Importer
from torch_tiers.errors import StorageError
from torch_tiers.integrations.huggingface.source.repository import Repository, open_repository
from torch_tiers.storage import DiskFile

if TYPE_CHECKING:
    from torch_tiers.integrations.huggingface.gguf.model import GgufModel

_USUAL_TYPE = "Q4_K_M"
_OTHER_WEIGHTS = re.compile(r"[^/]*\.(safetensors|bin)|model_index\.json")
# Heads that draft for a model lie beside it, under its name and type.
_DRAFTS = "mtp|dflash|dspark|eagle3?|draft"
_DRAFT_START = re.compile(rf"(.*/)?({_DRAFTS})[-_.]", re.IGNORECASE)
_DRAFT_WORD = re.compile(rf"(?<![a-z0-9])({_DRAFTS})(?![a-z0-9])", re.IGNORECASE)
_ADDRESS = re.compile(r"https?://[^/]*(?:/([^/]+/[^/?#]+))?")
_TAGGED = re.compile(r"(?:hf\.co/|huggingface\.co/)?(.{2,}):([^:]+)")


@dataclass(frozen=True)
class GgufRepository(Repository):
    """A GGUF file holds all of a model, so no file beside it counts. `name` opens it again."""

    model: GgufModel = field(repr=False)
    """Its files may still be on the hub, so it is for all but the values of its weights."""
    hub_options: dict[str, Any] = field(repr=False)
    downloaded: Callable[[], GgufModel] = field(repr=False)

    @property
    def importer(self) -> Importer:
        """A file of floats is converted as any other float checkpoint is."""
        is_quantized = self.model.checkpoint.is_quantized
        return Importer(
            "GGUF", lambda _: False, lambda *_: self.downloaded().tensors(), is_quantized
        )

    @property
    def options(self) -> dict[str, Any]:
        return self.hub_options | {"subfolder": ""}

    def file(self, name: str) -> None:
        return None

    def names(self) -> list[str]:
        return []


def open_model(
    source: PathLike, subfolder: str = "", gguf_file: PathLike | None = None, **hub_options: Any
) -> Repository:
    """As `open_repository`, and also a GGUF file: by its path, by `gguf_file`, or by `name:type`.

    A folder or repository whose only weights are GGUF files stands for the usual one of them.
    """
    if (found := open_named(source, subfolder, **hub_options)) is not None:
        if gguf_file and not found.name.endswith(Path(gguf_file).name):
            raise StorageError(f"{source} names a GGUF file already. Drop gguf_file=.")
        return found
    if gguf_file and Path(gguf_file).is_absolute():
        return _open_path(Path(gguf_file))
    repository = open_repository(source, subfolder, **hub_options)
    if gguf_file:
        return _open(repository, Path(gguf_file).as_posix())
    names = repository.known_names()
    if not (models := _models(names)) or any(map(_OTHER_WEIGHTS.fullmatch, names)):
        return repository
    return _open(repository, models[0] if len(models) == 1 else _tagged(repository, _USUAL_TYPE))


def open_named(source: PathLike, subfolder: str = "", **hub_options: Any) -> GgufRepository | None:
    """None unless the name itself says that it is a GGUF file."""
    if not isinstance(source, (str, os.PathLike)):
        return None
    name = os.fspath(source)
    path, has_suffix = os.path.expanduser(name), names_gguf(name)  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        # Ollama keeps its files under names without a suffix.
        return _open_path(as_path(path)) if has_suffix or is_gguf(DiskFile(path)) else None
    if os.path.lexists(path):
        return None
    if match := _ADDRESS.match(name):
        raise StorageError(
            f"{name} is a web address. Name a model on the hub without the host, as "
            f"{match[1] or 'org/repo'}, or download it and name the file or folder."
        )
    if match := _TAGGED.fullmatch(name):
        repository, tag = open_repository(match[1], subfolder, **hub_options), match[2]
        name = tag.removeprefix(f"{subfolder}/") if has_suffix else _tagged(repository, tag)
        return _open(repository, name)
    if has_suffix:
        raise StorageError(f"There is no file {name}. One on the hub is named org/repo:file.gguf.")
    return None


def _models(names: list[str]) -> list[str]:
    """Without projectors for pictures, drafts, importance matrices and a split file's rest."""
    firsts = (name for name in names if names_gguf(name) and not is_later_part(name))
    files = (name for name in firsts if not _DRAFT_START.match(name))
    return [name for name in files if not re.search(r"mmproj|(^|[/.])imatrix[^/.]*\.gguf", name)]


def _tagged(repository: Repository, tag: str) -> str:
    models = _models(repository.known_names())
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}[-./]", re.IGNORECASE)
    if matching := [name for name in models if pattern.search(name)]:
        # A whole model may have such a word in its name too, to say that it has that head.
        return min(matching, key=lambda name: (len(_DRAFT_WORD.findall(name)), len(name)))
    if not models:
        raise StorageError(f"{repository.label} has no GGUF files. {repository.remedy}")
    listed = ", ".join(models[:24]) + (" and more" if models[24:] else "")
    raise StorageError(
        f"{repository.label} has no GGUF file of type {tag}. After a colon, name the type or the "
        f"whole name of one of {listed}."
    )


def _open_path(path: Path) -> GgufRepository:
    return _open(Repository(str(path.parent), ""), path.name)


def _open(repository: Repository, name: str) -> GgufRepository:
    model = _read(repository, name, repository.peek)
    fetch = functools.partial(_read, repository, name, lambda part: _fetched(repository, part))
    if Path(repository.name).is_absolute():
        return GgufRepository(str(model.checkpoint.paths[0]), "", model, {}, lambda: model)
    whole_name = f"{repository.name}:{PurePosixPath(repository.subfolder, name)}"
    return GgufRepository(whole_name, "", model, repository.options, functools.cache(fetch))


def _fetched(repository: Repository, name: str) -> DiskFile | None:
    return None if (path := repository.file(name)) is None else DiskFile(path)


def _read(repository: Repository, name: str, find: Callable[[str], File | None]) -> GgufModel:
    from torch_tiers.integrations.huggingface.gguf.model import GgufModel

    if (file := find(name)) is None:
        raise StorageError(f"{repository.label} has no {name}. {repository.remedy}")
    folder = PurePosixPath(name).parent
    return GgufModel.open(file, lambda part: find(str(folder / part)))
