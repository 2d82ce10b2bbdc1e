"""Anyone's checkpoint, named by a file, an index of shards or a folder, as lazy state dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_tiers._base.paths import names_gguf
from torch_tiers._base.text import read_json
from torch_tiers.checkpoints.containers import read_state_dicts, read_tensors
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.errors import StorageError
from torch_tiers.storage import DiskFile

# What a folder's checkpoint is taken to be, the likeliest first.
_KINDS = (
    ("*.safetensors.index.json",),
    ("*.safetensors",),
    ("*.bin.index.json",),
    ("*.pt", "*.pth", "*.ckpt", "*model*.bin"),
    ("*.gguf",),
)
# ComfyUI's converter reshapes a weight whose rows are no whole blocks, and notes its shape here.
_TRUE_SHAPE = "comfy.gguf.orig_shape."


@dataclass(frozen=True)
class StateDicts:
    """No tensor has been read."""

    files: list[Path]
    by_key: dict[str, dict[str, LazyTensor]]
    """The file's own tensors under "", and those of a dictionary inside it under its key."""

    @classmethod
    def open(cls, path: Path) -> StateDicts:
        path = _only_checkpoint(path) if path.is_dir() else path
        if names_gguf(path):
            return _of_gguf(path)
        if path.suffix != ".json":
            return cls([path], read_state_dicts(path))
        files = shard_files(path, lambda name: _beside(path, name), str(path.parent))
        return cls(files, {"": read_tensors(files)})


def shard_files(
    index: Path, find: Callable[[str], Path | None], label: str, remedy: str = "Fetch it too."
) -> list[Path]:
    """The files that an index names. `find` gives None for one that is not there."""
    places = read_json(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise StorageError(f'{index} has no "weight_map" from weights to files. Fetch it again.')
    shards = []
    for name in sorted(set(names)):
        if (path := find(name)) is None:
            raise StorageError(
                f"{label} lacks the shard {name}, which {index.name} names. {remedy}"
            )
        shards.append(path)
    return shards


Versions = Callable[[Iterable[Path]], list[Any]]
"""Gives JSON for some files that changes when one of them does."""


def file_versions(files: Iterable[Path]) -> list[Any]:
    """JSON that changes when a file does.

    A file's change time moves with every write, and no ordinary call can set it back.
    """
    versions = []
    for path in files:
        try:
            stat = path.stat()
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
        versions.append([path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    return versions


def _beside(path: Path, name: str) -> Path | None:
    other = path.parent / name
    return other if Path(name).name == name and other.is_file() else None


def _only_checkpoint(folder: Path) -> Path:
    for patterns in _KINDS:
        found = sorted(
            path for each in patterns for path in folder.glob(each) if path.name[0] != "."
        )
        if len(found) > 1:
            names = ", ".join(path.name for path in found[:8])
            raise StorageError(f"{folder} has {len(found)} checkpoints, such as {names}. Name one.")
        if found:
            return found[0]
    raise StorageError(
        f"{folder} has no tiers.safetensors, and no other checkpoint. Name a folder that tt.save "
        "made, or a safetensors, PyTorch or GGUF file."
    )


def _of_gguf(path: Path) -> StateDicts:
    from torch_tiers.checkpoints.gguf.reader import GgufCheckpoint  # It needs the gguf package.

    def find_part(name: str) -> DiskFile | None:
        return None if (part := _beside(path, name)) is None else DiskFile(part)

    checkpoint = GgufCheckpoint.open(DiskFile(path), find_part)
    tensors: dict[str, Any] = {name: checkpoint.tensor(name) for name in checkpoint.tensors}
    for name, tensor in tensors.items():
        if (shape := checkpoint.metadata.get(_TRUE_SHAPE + name, None)) is not None:
            try:
                tensors[name] = tensor.view(shape)
            except (RuntimeError, TypeError) as error:
                raise StorageError(f"In {path}, the shape of {name} is damaged.") from error
    return StateDicts(checkpoint.paths, {"": tensors})
