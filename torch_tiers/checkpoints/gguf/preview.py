"""A GGUF file as it will be read, before any of it is written."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType

from torch_tiers.checkpoints.gguf.header import StoredTensor, read_header
from torch_tiers.checkpoints.gguf.reader import GgufCheckpoint
from torch_tiers.checkpoints.gguf.writer import header_bytes


class _InMemory:
    """Is read as a `DiskFile` is, and as one of its extents."""

    def __init__(self, path: Path, data: torch.Tensor) -> None:
        self.path, self._data = path, data
        self.size = self.nbytes = len(data)

    def extent(self, offset: int, nbytes: int) -> _InMemory:
        return _InMemory(self.path, self.read(offset, offset + nbytes))

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._data[start:stop]


def preview(
    path: Path,
    keys: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    vectors: Mapping[str, torch.Tensor] | None = None,
) -> GgufCheckpoint:
    """The keys go through their bytes. Only the float32 `vectors` have values to read."""
    header = _InMemory(path, torch.frombuffer(header_bytes(keys, {}, {}), dtype=torch.uint8))
    type = GGMLQuantizationType.F32
    nothing = header.extent(0, 0)
    tensors = {
        name: StoredTensor(shape, type, nothing, 0) for name, shape in (shapes or {}).items()
    }
    for name, vector in (vectors or {}).items():
        values = _InMemory(path, vector.view(torch.uint8))
        tensors[name] = StoredTensor(tuple(vector.shape), type, values, 0)
    return GgufCheckpoint([path], read_header(header)[0], tensors)
