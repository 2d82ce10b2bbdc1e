"""Files that hold named tensors: safetensors, and those of `torch.save`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from torch_tiers._base.units import KiB
from torch_tiers.checkpoints.expressions import Stored, contiguous_strides, shared
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.checkpoints.torch_pickle import read_pickled
from torch_tiers.errors import StorageError
from torch_tiers.storage import DiskFile, read_safetensors

_POINTER = b"version https://git-lfs"


def read_tensors(files: Iterable[Path]) -> dict[str, LazyTensor]:
    """Every tensor as it is stored, by name. Only headers are read.

    As in transformers, a name that is in two files is taken from the later one.
    """
    return {name: x for path in files for name, x in read_state_dicts(Path(path))[""].items()}


def read_state_dicts(path: Path) -> dict[str, dict[str, LazyTensor]]:
    """A file's own tensors under "", and those of each dictionary inside it under its key."""
    _refuse_pointer(path)
    found = {"": _read_safetensors(path)} if path.suffix == ".safetensors" else read_pickled(path)
    return {key: {name: LazyTensor(x) for name, x in each.items()} for key, each in found.items()}


def _refuse_pointer(path: Path) -> None:
    """A repository cloned without Git LFS has a few lines of text in place of each large file."""
    file = DiskFile(path)
    if file.size < KiB and bytes(file.extent(0, file.size).read(0, file.size)).startswith(_POINTER):
        raise StorageError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")


def _read_safetensors(path: Path) -> dict[str, Stored]:
    entries, _ = read_safetensors(path)
    return {
        name: Stored(
            shared(entry.shape), entry.dtype, entry.extent, contiguous_strides(entry.shape)
        )
        for name, entry in entries.items()
    }
