"""The header of anybody's safetensors file, trusted in nothing until it is validated."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.errors import StorageError
from torch_tiers.storage.direct import DirectFile
from torch_tiers.storage.extent import Extent
from torch_tiers.storage.failures import damaged, quoted
from torch_tiers.storage.source_file import SourceFile

MAX_HEADER_BYTES = 100_000_000
"""The same as in the safetensors library, which can therefore open all that we write."""

MAX_TENSORS = 1_000_000
MAX_DIMENSIONS = 64
MAX_NESTING = 64
LENGTH_BYTES = 8
METADATA_KEY = "__metadata__"

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    # torch counts pairs along the last dimension, where safetensors counts values.
    "F4": torch.float4_e2m1fn_x2,
}

_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
# A tensor is an object and two lists.
_MAX_CONTAINERS = 3 * MAX_TENSORS + 2


class Invalid(Exception):
    """Why a header is refused. Whoever knows the file's name turns it into a `StorageError`."""


@dataclass(frozen=True)
class Entry:
    """A tensor in a file: `extent.read(0, extent.nbytes).view(dtype).view(shape)`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    extent: Extent


@dataclass(frozen=True)
class Placed:
    """A tensor's line in a header. Offsets count from the end of the header."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    stop: int


def read_safetensors(path: PathLike) -> tuple[dict[str, Entry], dict[str, str]]:
    """The tensors of a safetensors file, in the order of their data, and its metadata.

    Only the header is read. A file that is not valid raises `StorageError`.

        tensors, metadata = read_safetensors("model.safetensors")
    """
    file = SourceFile(as_path(path))
    try:
        header, data_bytes = read_header(file.file())
        tensors, metadata = validate(parse_json(header[LENGTH_BYTES:]), data_bytes)
    except Invalid as reason:
        raise damaged(file.path, str(reason)) from None
    return {
        name: Entry(at.dtype, at.shape, Extent(file, len(header) + at.start, at.stop - at.start))
        for name, at in tensors.items()
    }, metadata


def read_header(file: DirectFile) -> tuple[bytes, int]:
    """All that precedes the data, the length field included, and the size of the data."""
    size = file.size()
    if size <= LENGTH_BYTES:
        raise Invalid(f"it is cut short, at {size} bytes")
    opening = bytes(file.read(0, LENGTH_BYTES + 1))
    length = int.from_bytes(opening[:LENGTH_BYTES], "little")
    if opening[-1] not in b"{ \t\r\n":
        raise StorageError(
            f"{file.path} is damaged, or not a safetensors file: it starts with {opening!r}. "
            "Check the path, or download, convert or save it again."
        )
    if length > MAX_HEADER_BYTES:
        raise Invalid(f"its header claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    if LENGTH_BYTES + length > size:
        raise Invalid(f"it is cut short, at {size:,} bytes, inside a header of {length:,}")
    return bytes(file.read(0, LENGTH_BYTES + length)), size - LENGTH_BYTES - length


def parse_json(text: bytes) -> dict[str, Any]:
    """A JSON object with no key given twice, of bounded depth and size."""
    _check_nesting(text)
    try:
        value = json.loads(text.decode(), object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"its header is not JSON ({str(error)[:120]})") from None
    if not isinstance(value, dict):
        raise Invalid("its header is not a JSON object")
    return value


def validate(fields: dict[str, Any], data_bytes: int) -> tuple[dict[str, Placed], dict[str, str]]:
    """The tensors and metadata of a parsed header, whose tensors must tile the data exactly."""
    metadata = {} if fields.get(METADATA_KEY) is None else fields[METADATA_KEY]
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise Invalid("its metadata is not a map of strings")
    if (count := len(fields) - (METADATA_KEY in fields)) > MAX_TENSORS:
        raise Invalid(f"it lists {count:,} tensors, and the limit is {MAX_TENSORS:,}")
    tensors = [(name, _placed(name, line)) for name, line in fields.items() if name != METADATA_KEY]
    tensors.sort(key=lambda item: (item[1].start, item[1].stop))
    end = 0
    for name, at in tensors:
        if at.start != end:
            fault = "overlaps another" if at.start < end else "follows a hole"
            raise Invalid(f"the tensor {quoted(name)} {fault}")
        end = at.stop
    if end > data_bytes:
        raise Invalid(f"it is cut short, with {data_bytes:,} of {end:,} bytes of data")
    if end < data_bytes:
        raise Invalid(f"{data_bytes - end:,} bytes follow its last tensor")
    return dict(tensors), metadata


def is_shape(sizes: object) -> bool:
    """Whether torch can hold these sizes. Even beside a zero, their product makes a stride."""
    return (
        isinstance(sizes, (list, tuple))
        and len(sizes) <= MAX_DIMENSIONS
        and all(map(_is_count, sizes))
        and math.prod(max(size, 1) for size in sizes) < 2**60
    )


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _placed(name: str, line: object) -> Placed:
    def invalid(fault: str) -> Invalid:
        return Invalid(f"the tensor {quoted(name)} {fault}")

    if not isinstance(line, dict):
        raise invalid("has no description")
    code, shape, offsets = line.get("dtype"), line.get("shape"), line.get("data_offsets")
    if not isinstance(code, str) or code not in DTYPES:
        raise invalid(f"has the dtype {quoted(code)}, which torch does not have")
    if not isinstance(shape, list) or not is_shape(shape):
        raise invalid(f"has the shape {quoted(shape)}")
    if not isinstance(offsets, list) or len(offsets) != 2 or not all(map(_is_count, offsets)):
        raise invalid(f"has the offsets {quoted(offsets)}")
    if code == "F4":
        if not shape or shape[-1] % 2:
            raise invalid(f"has 4-bit rows that are not whole bytes, in the shape {quoted(shape)}")
        shape = [*shape[:-1], shape[-1] // 2]
    nbytes = math.prod(shape) * DTYPES[code].itemsize
    if offsets[1] - offsets[0] != nbytes:
        raise invalid(f"needs {nbytes:,} bytes and has the offsets {offsets}")
    return Placed(DTYPES[code], tuple(shape), *offsets)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise Invalid(f"its header has {quoted(key)} twice")
        fields[key] = value
    return fields


def _check_nesting(text: bytes) -> None:
    """The JSON parser recurses in C, and overflows its stack where the recursion limit is high."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Most strings hold no bracket, and removing a pair of quotes moves no bracket in or out of one.
    marks = unescaped.translate(_AS_SQUARE, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = re.sub(rb'"[^"]*"', b"", marks, count=MAX_TENSORS)
    if len(brackets) > 2 * _MAX_CONTAINERS:
        raise Invalid(f"its header lists more than the limit of {MAX_TENSORS:,} tensors")
    for _ in range(MAX_NESTING):
        brackets = brackets.replace(b"[]", b"")
    if brackets:
        raise Invalid(f"its header is not JSON, or is nested more than {MAX_NESTING} deep")
