"""Where everything lies in a stored file. docs/file-format.md is the specification."""

from __future__ import annotations

import json
import math
import operator
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from torch_tiers._base.units import KiB, round_up
from torch_tiers.errors import StorageError
from torch_tiers.storage.direct import BLOCK_BYTES
from torch_tiers.storage.failures import quoted
from torch_tiers.storage.header import (
    DTYPES,
    LENGTH_BYTES,
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    METADATA_KEY,
    Placed,
    is_shape,
)

FORMAT_VERSION = 3
"""The newest. A file states the oldest that can describe it, so that older releases open it."""

SEAL_KEY = "torch_tiers.header_crc32"
VERSION_KEY = "torch_tiers.version"
SEGMENT_KEY = "torch_tiers.segment_bytes"
SUMS_KEY = "torch_tiers.data_crc32"
CONTENT_KEY = "torch_tiers.metadata"
PADDING_PREFIX = "__padding__."

Declared = Mapping[str, tuple[torch.dtype, Sequence[int]]]
"""The dtype and shape of each tensor, in the order in which their bytes will come."""

# The header's own checksum has a fixed place, so that it is found without parsing.
_OPENING = f'{{"{METADATA_KEY}":{{"{SEAL_KEY}":"'.encode()
_SEAL_START = LENGTH_BYTES + len(_OPENING)
_SEAL_STOP = _SEAL_START + 8

_LARGE_TENSOR_BYTES = 64 * KiB
_CACHE_LINE_BYTES = 64
# Short segments keep a partial first read cheap; a cap on their number keeps the header small.
_MIN_SEGMENT_BYTES = 256 * KiB
_MAX_SEGMENTS = 1 << 16
_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class FileLayout:
    """A stored file, as far as it is known before its first byte. `tensors` includes padding."""

    tensors: dict[str, Placed]
    header_bytes: int
    data_bytes: int
    segment_bytes: int

    def header(self, sums: Sequence[int], content: str, version: int) -> bytes | None:
        """The finished header, or None if `content` overflows its room."""
        text = _header_text(self.tensors, self.segment_bytes, sums, content, version)
        length = self.header_bytes - LENGTH_BYTES
        if len(text) > length:
            return None
        header = length.to_bytes(LENGTH_BYTES, "little") + text.ljust(length)
        return header[:_SEAL_START] + _seal(header) + header[_SEAL_STOP:]


def stored_bytes(tensors: Declared, metadata_bytes: int, *, aligned: bool = True) -> int:
    """The exact size of the file that `StoredWriter` makes from the same arguments.

    >>> stored_bytes({"weight": (torch.float16, (1024, 1024))}, 100) - 2**21
    4096
    """
    layout = lay_out(tensors, metadata_bytes, aligned)
    return layout.header_bytes + layout.data_bytes


def lay_out(tensors: Declared, metadata_bytes: int, aligned: bool) -> FileLayout:
    if metadata_bytes < 0:
        raise ValueError(f"metadata_bytes={metadata_bytes} is negative.")
    placed: dict[str, Placed] = {}
    end = 0
    for name, (dtype, sizes) in tensors.items():
        shape = tuple(map(operator.index, sizes))
        _check_storable(name, dtype, shape)
        nbytes = math.prod(shape) * dtype.itemsize
        boundary = BLOCK_BYTES if nbytes >= _LARGE_TENSOR_BYTES else _CACHE_LINE_BYTES
        start = round_up(end, boundary) if aligned else end
        if start > end:
            padding = Placed(torch.uint8, (start - end,), end, start)
            placed[f"{PADDING_PREFIX}{len(placed)}"] = padding
        end = start + nbytes
        placed[name] = Placed(dtype, shape, start, end)
    segment_bytes = _MIN_SEGMENT_BYTES
    while segment_bytes * _MAX_SEGMENTS < end:
        segment_bytes *= 2
    sums = [0] * -(-end // segment_bytes)
    blank = _header_text(placed, segment_bytes, sums, "{}", FORMAT_VERSION)
    # The metadata is JSON inside a JSON string, where escapes can double it.
    header_bytes = round_up(LENGTH_BYTES + len(blank) + 2 * metadata_bytes, BLOCK_BYTES)
    if len(placed) > MAX_TENSORS or header_bytes - LENGTH_BYTES > MAX_HEADER_BYTES:
        raise StorageError(
            f"{len(placed):,} tensors with a header of {header_bytes:,} bytes do not fit in one "
            f"file: the limits are {MAX_TENSORS:,} and {MAX_HEADER_BYTES:,}. Save in parts."
        )
    return FileLayout(placed, header_bytes, end, segment_bytes)


def is_sealed(header: bytes) -> bool:
    """Whether a header, with its length field, matches its own checksum."""
    return header[LENGTH_BYTES:_SEAL_STOP] == _OPENING + _seal(header)


def _seal(header: bytes) -> bytes:
    return b"%08x" % zlib.crc32(memoryview(header)[_SEAL_STOP:], zlib.crc32(header[:_SEAL_START]))


def _header_text(
    tensors: dict[str, Placed], segment_bytes: int, sums: Sequence[int], content: str, version: int
) -> bytes:
    metadata = {
        SEAL_KEY: "0" * (_SEAL_STOP - _SEAL_START),
        VERSION_KEY: str(version),
        "format": "pt",  # Readers of safetensors look here for the framework.
        SEGMENT_KEY: str(segment_bytes),
        SUMS_KEY: struct.pack(f">{len(sums)}I", *sums).hex(),
        CONTENT_KEY: content,
    }
    lines = {name: _line(at) for name, at in tensors.items()}
    return json.dumps({METADATA_KEY: metadata, **lines}, separators=(",", ":")).encode()


def _line(at: Placed) -> dict[str, object]:
    code = _CODES[at.dtype]
    shape = (*at.shape[:-1], 2 * at.shape[-1]) if code == "F4" else at.shape
    return {"dtype": code, "shape": shape, "data_offsets": (at.start, at.stop)}


def _check_storable(name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    is_text = isinstance(name, str) and name.encode(errors="replace").decode() == name
    if not is_text or name == METADATA_KEY or name.startswith(PADDING_PREFIX):
        raise StorageError(f"A stored tensor cannot be named {quoted(name)}. Rename it.")
    if dtype not in _CODES:
        raise StorageError(f"{quoted(name)} is {dtype}, which safetensors cannot hold. Cast it.")
    if not is_shape(shape) or (_CODES[dtype] == "F4" and not shape):
        raise StorageError(f"{quoted(name)} cannot be stored as {quoted(shape)}. Reshape it.")
