"""Writing one GGUF file, whole or not at all, with its rows in any order."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from torch_tiers._base.system import system
from torch_tiers._base.units import MiB, round_up
from torch_tiers.checkpoints.gguf.files import MAGIC
from torch_tiers.checkpoints.gguf.header import VERSION, tensor_bytes
from torch_tiers.checkpoints.gguf.metadata import NUMBER_CODES
from torch_tiers.storage.buffers import bytes_of
from torch_tiers.storage.direct import BLOCK_BYTES, DirectFile
from torch_tiers.storage.failures import failing_to
from torch_tiers.storage.free_space import prepare_folder
from torch_tiers.storage.temporary import temporary

Declared = Mapping[str, tuple[tuple[int, ...], GGMLQuantizationType]]
"""Each tensor's shape, in torch's order, and its type."""

Write = Callable[[str, int, torch.Tensor], None]
"""Stores uint8 data at a byte of the named tensor."""

# llama.cpp insists on these: unsigned for a single whole number, and signed in an array.
_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
}
_ITEM_TYPES = _TYPES | {int: GGUFValueType.INT32, np.uint64: GGUFValueType.UINT64}


@contextmanager
def writing(path: Path, metadata: Mapping[str, Any], tensors: Declared) -> Iterator[Write]:
    """The file appears under its name when the block ends without an error.

    A value of `metadata` is a bool, an int, a float, a string or a list of one of those.
    """
    sizes = (round_up(tensor_bytes(*each), GGUF_DEFAULT_ALIGNMENT) for each in tensors.values())
    *starts, data_bytes = itertools.accumulate(sizes, initial=0)
    offsets = dict(zip(tensors, starts, strict=True))
    header = header_bytes(metadata, tensors, offsets)
    base = round_up(len(header), GGUF_DEFAULT_ALIGNMENT)
    prepare_folder(path.parent, base + data_bytes + MiB)
    with temporary(path.parent) as partial:
        file = DirectFile.create(partial, known_as=path)
        try:
            file.truncate(round_up(base + data_bytes, BLOCK_BYTES))
            file.write(0, memoryview(header))
            del header
            yield lambda name, at, data: file.write(base + offsets[name] + at, bytes_of(data))
            file.truncate(base + data_bytes)
            file.sync()
        finally:
            file.close()
        with failing_to("write", path):
            system.replace(partial, path)
            system.sync_folder(path.parent)


def header_bytes(
    metadata: Mapping[str, Any], tensors: Declared, offsets: Mapping[str, int]
) -> bytearray:
    header = bytearray()
    for piece in _header(metadata, tensors, offsets):
        header += piece
    return header


def _header(
    metadata: Mapping[str, Any], tensors: Declared, offsets: Mapping[str, int]
) -> Iterator[bytes]:
    yield MAGIC + struct.pack("<IQQ", VERSION, len(tensors), len(metadata))
    for key, value in metadata.items():
        yield _packed(key, GGUFValueType.STRING)
        if isinstance(value, list):
            item_type = _ITEM_TYPES[type(value[0]) if value else str]
            yield struct.pack("<IIQ", GGUFValueType.ARRAY, item_type, len(value))
            yield from (_packed(item, item_type) for item in value)
        else:
            yield struct.pack("<I", _TYPES[type(value)]) + _packed(value, _TYPES[type(value)])
    for name, (shape, ggml_type) in tensors.items():
        yield _packed(name, GGUFValueType.STRING)
        yield struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], ggml_type, offsets[name])


def _packed(value: Any, value_type: GGUFValueType) -> bytes:
    if value_type != GGUFValueType.STRING:
        return struct.pack(f"<{NUMBER_CODES[value_type]}", value)
    data = value.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data
