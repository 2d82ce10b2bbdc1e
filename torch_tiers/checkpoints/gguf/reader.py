"""A GGUF checkpoint, in one file or several, as lazy tensors under llama.cpp's names."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from torch_tiers.checkpoints.expressions import Stored, contiguous_strides
from torch_tiers.checkpoints.gguf.files import File, part_names
from torch_tiers.checkpoints.gguf.header import StoredTensor, read_header, tensor_bytes
from torch_tiers.checkpoints.gguf.metadata import Metadata
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.checkpoints.scaled import rows_in, stacked
from torch_tiers.errors import FormatError, StorageError
from torch_tiers.quant.codecs import FORMATS, STORED_FORMATS, Codec
from torch_tiers.storage.failures import damaged, quoted

FLOAT_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}

# Whole numbers pick rows or experts.
_PLAIN_TYPES = FLOAT_TYPES | {GGMLQuantizationType.I32: torch.int32}
_MAX_PARTS = 9999

Runs = Callable[[torch.Tensor], torch.Tensor]
"""Reorders equal runs of a tensor's last dimension, whatever their length."""


@dataclass(frozen=True)
class GgufCheckpoint:
    """The metadata is that of the first part. No tensor has been read."""

    paths: list[Path]
    metadata: Metadata
    tensors: dict[str, StoredTensor]
    factors: dict[str, StoredTensor] = field(default_factory=dict)
    """By the name of an NVFP4 weight, the tensor that scales all of it, or each of its matrices."""

    @classmethod
    def open(cls, file: File, find_part: Callable[[str], File | None]) -> GgufCheckpoint:
        """`find_part` gives the file of that name beside the first, or None."""
        (metadata, tensors), path = read_header(file), file.path
        paths = [path]
        for index, name in enumerate(_other_parts(path, metadata), start=1):
            if (part := find_part(name)) is None:
                raise StorageError(
                    f"{path} is split, and its part {name} is missing. Fetch it too."
                )
            own, more = read_header(part)
            if own.get("split.no", None) != index or more.keys() & tensors.keys():
                raise damaged(part.path, f"it is not part {index + 1} of {path.name}")
            paths.append(part.path)
            tensors |= more
        if (count := metadata.count("split.tensors.count", len(tensors), least=0)) != len(tensors):
            raise damaged(path, f"its parts hold {len(tensors):,} tensors, and not {count:,}")
        for type, name in {stored.type: name for name, stored in tensors.items()}.items():
            if not (_format_of(type) or _can_decode(type)):
                raise FormatError(
                    f"{quoted(name)} of {path} is of ggml type {type.name}, which the gguf package "
                    "cannot decode. Take a file of another type."
                )
        return cls(paths, metadata, tensors, _take_factors(path, tensors))

    @property
    def is_quantized(self) -> bool:
        return any(stored.type not in _PLAIN_TYPES for stored in self.tensors.values())

    @property
    def nbytes(self) -> int:
        """Of the tensors, without the vocabulary."""
        return sum(tensor_bytes(stored.shape, stored.type) for stored in self.tensors.values())

    @property
    def dtype(self) -> torch.dtype:
        """That of a float file's matrices. Quantized ones decode to float32."""
        halves = {stored.type for stored in self.tensors.values()} - {GGMLQuantizationType.F32}
        halves.discard(GGMLQuantizationType.I32)
        return FLOAT_TYPES.get(halves.pop(), torch.float32) if len(halves) == 1 else torch.float32

    def tensor(self, name: str, run: int = 0, reorder: Runs = torch.detach) -> LazyTensor:
        """`reorder` moves runs of `run` columns, which keeps the codes if no block is cut."""
        stored = self.tensors[name]
        shape, type = stored.shape, stored.type
        if type in _PLAIN_TYPES:
            return _lazy(reorder(_stored(stored, shape, _PLAIN_TYPES[type])))
        blocks = _stored(stored, (*shape[:-1], tensor_bytes(shape[-1:], type)), torch.uint8)
        values = _lazy(reorder(_decoded(stored)))
        block, block_bytes = GGML_QUANT_SIZES[type]
        if name in self.factors:
            return _scaled(
                values, reorder(blocks) if run % block == 0 else None, self.factors[name]
            )
        if (own := _format_of(type)) and run % block == 0:
            return values.coded(type.name, own, _lazy(reorder(blocks)))
        # Either has a small fraction of the error that the file's own type has.
        return values.coded(type.name, FORMATS["q6_k" if 8 * block_bytes < 4 * block else "int8"])


def _other_parts(path: Path, metadata: Metadata) -> list[str]:
    count = metadata.count("split.count", 1, least=0, most=_MAX_PARTS)
    if count < 2:
        return []
    names = part_names(path.name, count)
    if index := metadata.count("split.no", least=0):
        first = f", {names[0]}" if names else ""
        raise StorageError(f"{path} is part {index + 1} of {count}. Name the first{first}.")
    if not names:
        raise StorageError(
            f"{path} is the first of {count} parts, which are found by their names. Give it back "
            f"the ending -00001-of-{count:05}.gguf."
        )
    return names[1:]


def _take_factors(path: Path, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Takes out the scales beside NVFP4 weights. Those for activations are not needed."""
    factors = {}
    for name, weight in list(tensors.items()):
        stem = name.removesuffix(".weight")
        if weight.type != GGMLQuantizationType.NVFP4 or f"{stem}.scale" not in tensors:
            continue
        factors[name] = factor = tensors.pop(f"{stem}.scale")
        tensors.pop(f"{stem}.input_scale", None)
        count = math.prod(weight.shape[:-2])
        if factor.type != GGMLQuantizationType.F32 or math.prod(factor.shape) != count:
            raise damaged(path, f"the scale of {quoted(name)} is not {count:,} of F32")
    return factors


def _scaled(values: LazyTensor, blocks: torch.Tensor | None, factor: StoredTensor) -> LazyTensor:
    """NVFP4 values times their matrix's factor. They keep their codes if `blocks` are given."""
    shape, read = values.shape, rows_in(values)

    def factors(start: int, stop: int) -> torch.Tensor:
        held = factor.extent.read(0, factor.extent.nbytes).clone().view(torch.float32)
        return held[torch.arange(start, stop, device="cpu") // shape[-2], None]

    scaled = stacked(
        shape, torch.float32, lambda start, stop: read(start, stop) * factors(start, stop)
    )
    if blocks is None:
        return scaled.coded("NVFP4", FORMATS["int8"])
    heads = stacked((*shape[:-1], 4), torch.uint8, lambda *rows: factors(*rows).view(torch.uint8))
    return scaled.coded(
        "NVFP4", STORED_FORMATS["nvfp4_scaled"], _lazy(torch.cat([heads, blocks], -1))
    )


def _format_of(type: GGMLQuantizationType) -> Codec | None:
    return next((x for x in STORED_FORMATS.values() if x.ggml_type == type.name), None)


@functools.cache
def _can_decode(type: GGMLQuantizationType) -> bool:
    if type in _PLAIN_TYPES:
        return True
    try:
        gguf.dequantize(np.zeros((1, GGML_QUANT_SIZES[type][1]), np.uint8), type)
    except NotImplementedError:
        return False
    return True


def _lazy(tensor: torch.Tensor) -> LazyTensor:
    assert isinstance(tensor, LazyTensor)
    return tensor


def _stored(stored: StoredTensor, shape: tuple[int, ...], dtype: torch.dtype) -> LazyTensor:
    return LazyTensor(Stored(shape, dtype, stored.extent, contiguous_strides(shape)))


def _decoded(stored: StoredTensor) -> torch.Tensor:
    """A stack is decoded by its rows, so that a tile of it never costs a whole matrix."""
    *stack, cols = stored.shape
    extent, width, own = stored.extent, tensor_bytes([cols], stored.type), _format_of(stored.type)

    def rows(start: int, stop: int) -> torch.Tensor:
        blocks = extent.read(start * width, stop * width).view(-1, width)
        if own is None or _can_decode(stored.type):
            return torch.from_numpy(gguf.dequantize(blocks.numpy(), stored.type))
        values = blocks.new_empty(len(blocks), cols, dtype=torch.float32)
        own.decode(own.from_ggml(blocks, cols), values)
        return values

    return LazyTensor.from_rows((math.prod(stack), cols), torch.float32, rows).view(stored.shape)
