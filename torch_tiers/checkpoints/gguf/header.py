"""The start of one GGUF file: its metadata and where its tensors lie.

The `gguf` package's reader makes several numpy arrays for each token and trusts every count, so a
real vocabulary takes it seconds and a damaged count all memory. This one steps over strings and
arrays, and reads them when they are asked for.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from torch_tiers._base.units import KiB, MiB, format_size, round_up
from torch_tiers.checkpoints.gguf.files import File, is_gguf
from torch_tiers.checkpoints.gguf.metadata import NUMBER_CODES, Metadata, Unread, read_bytes
from torch_tiers.errors import FormatError, StorageError
from torch_tiers.storage import Extent
from torch_tiers.storage.failures import damaged, quoted

VERSION = 3

# Gemma 4 has the largest header that we know: 15 MiB, with 1.3 million items in its arrays.
MAX_HEADER_BYTES = 128 * MiB
MAX_ITEMS = 1 << 22
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 16
MAX_NAME_BYTES = 256
_MAX_DIMENSIONS = 4
_MAX_SIZE = 2**31 - 1
_WINDOW_BYTES = 256 * KiB
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class StoredTensor:
    """`shape` is in torch's order, so that ggml's blocks run along its last size."""

    shape: tuple[int, ...]
    type: GGMLQuantizationType
    file: File
    offset: int

    @property
    def extent(self) -> Extent:
        extent: Extent = self.file.extent(self.offset, tensor_bytes(self.shape, self.type))
        return extent

    def rows(self, start: int, stop: int) -> StoredTensor:
        """A slice of the first dimension."""
        rest = self.shape[1:]
        offset = self.offset + tensor_bytes((start, *rest), self.type)
        return StoredTensor((stop - start, *rest), self.type, self.file, offset)


def tensor_bytes(shape: Sequence[int], type: GGMLQuantizationType) -> int:
    block, block_bytes = GGML_QUANT_SIZES[type]
    return math.prod(shape) // block * block_bytes


def read_header(file: File) -> tuple[Metadata, dict[str, StoredTensor]]:
    """Checks all that can be checked without reading a tensor."""
    if not is_gguf(file):
        raise StorageError(
            f"{file.path} does not start as a GGUF file does. Download it again; in a cloned "
            "repository, run `git lfs pull`."
        )
    cursor = _Cursor(file)
    _, version = cursor.take("4sI")
    if version not in (2, VERSION):
        kind = "big-endian" if version and not version % 2**16 else f"of version {version}"
        raise FormatError(
            f"{file.path} is {kind}, and torch_tiers reads little-endian GGUF of versions 2 and 3. "
            "Convert the original model again."
        )
    tensor_count, key_count = cursor.count("tensors", MAX_TENSORS), cursor.count("keys", MAX_KEYS)
    values: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.new_name(values)
        values[key] = cursor.value(key)
    metadata = Metadata(file.path, values)
    listed: dict[str, tuple[tuple[int, ...], GGMLQuantizationType, int]] = {}
    for _ in range(tensor_count):
        name = cursor.new_name(listed)
        listed[name] = cursor.tensor(name)
    alignment = metadata.count("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    return metadata, _placed(file, listed, round_up(cursor.position, alignment))


def _placed(
    file: File, listed: dict[str, tuple[tuple[int, ...], GGMLQuantizationType, int]], base: int
) -> dict[str, StoredTensor]:
    spans = {
        name: (base + offset, tensor_bytes(shape, type))
        for name, (shape, type, offset) in listed.items()
    }
    needed_bytes = max(map(sum, spans.values()), default=0)
    if needed_bytes > file.size:
        raise damaged(file.path, f"it is cut short, at {file.size:,} bytes of {needed_bytes:,}")
    for first, second in itertools.pairwise(sorted(spans, key=spans.__getitem__)):
        if sum(spans[first]) > spans[second][0]:
            raise damaged(file.path, f"{quoted(first)} overlaps {quoted(second)}")
    return {
        name: StoredTensor(shape, type, file, spans[name][0])
        for name, (shape, type, _) in listed.items()
    }


class _Cursor:
    """Walks through a header, holding one window of it."""

    def __init__(self, file: File) -> None:
        self.position = 0
        self._file = file
        self._window, self._window_start = b"", 0
        self._items_left = MAX_ITEMS

    def take(self, codes: str) -> tuple[Any, ...]:
        nbytes = struct.calcsize(f"<{codes}")
        start = self._advance(nbytes)
        if self.position > self._window_start + len(self._window):
            extent = self._file.extent(start, min(_WINDOW_BYTES, self._file.size - start))
            self._window, self._window_start = read_bytes(extent), start
        return struct.unpack_from(f"<{codes}", self._window, start - self._window_start)

    def count(self, what: str, most: int, code: str = "Q") -> int:
        (count,) = self.take(code)
        if count > most:
            raise self._damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return int(count)

    def new_name(self, taken: dict[str, Any]) -> str:
        (raw,) = self.take(f"{self.count('bytes for a name', MAX_NAME_BYTES)}s")
        name: str = raw.decode(errors="replace")
        if name in taken:
            raise self._damaged(f"it has {quoted(name)} twice")
        return name

    def value(self, key: str) -> Any:
        (type,) = self.take("I")
        if type in NUMBER_CODES:
            return self.take(NUMBER_CODES[type])[0]
        count = None
        if type == GGUFValueType.ARRAY:
            (type,) = self.take("I")
            count = self.count(f"items in {quoted(key)}", self._items_left)
            self._items_left -= count
        start = self.position
        if type == GGUFValueType.STRING:
            self._skip_strings(1 if count is None else count)
        elif type in NUMBER_CODES and count is not None:
            self._advance(count * struct.calcsize(f"<{NUMBER_CODES[type]}"))
        else:
            raise self._damaged(f"{quoted(key)} holds values of the unknown type {type}")
        return Unread(GGUFValueType(type), count, self._file.extent(start, self.position - start))

    def tensor(self, name: str) -> tuple[tuple[int, ...], GGMLQuantizationType, int]:
        dimensions = self.count(f"dimensions for {quoted(name)}", _MAX_DIMENSIONS, "I")
        *sizes, type, offset = self.take(f"{dimensions}QIQ")
        shape = tuple(reversed(sizes))
        if type not in GGML_QUANT_SIZES:
            raise FormatError(
                f"{quoted(name)} of {self._file.path} is of ggml type {type}, which the gguf "
                "package does not know. Upgrade gguf, or take a file of another type."
            )
        type = GGMLQuantizationType(type)
        is_sized = shape and all(0 < size <= _MAX_SIZE for size in shape)
        if not is_sized or shape[-1] % GGML_QUANT_SIZES[type][0]:
            raise self._damaged(f"{quoted(name)} cannot have the shape {shape} in {type.name}")
        return shape, type, offset

    def _skip_strings(self, count: int) -> None:
        while count:
            self._advance(self.take("Q")[0])
            count -= 1
            # The lengths that the window holds already, without a call for each.
            window, at = self._window, self.position - self._window_start
            last = len(window) - _LENGTH.size
            while count and at <= last:
                at += _LENGTH.size + _LENGTH.unpack_from(window, at)[0]
                count -= 1
            self._advance(self._window_start + at - self.position)

    def _advance(self, nbytes: int) -> int:
        start, self.position = self.position, self.position + nbytes
        if self.position > MAX_HEADER_BYTES:
            raise self._damaged(f"its header passes the limit of {format_size(MAX_HEADER_BYTES)}")
        if self.position > self._file.size:
            raise self._damaged(f"it is cut short, at {self._file.size:,} bytes, in its header")
        return start

    def _damaged(self, reason: str) -> StorageError:
        return damaged(self._file.path, reason)
