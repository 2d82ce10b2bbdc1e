"""The keys of a GGUF file, each checked for the type that its reader expects."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType

from torch_tiers.errors import StorageError
from torch_tiers.storage import Extent
from torch_tiers.storage.failures import damaged, quoted

NUMBER_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
"""The `struct` code of each type that has a fixed size."""

REQUIRED: Any = object()
_MAX_COUNT = 2**31 - 1


def read_bytes(extent: Extent) -> bytes:
    return extent.read(0, extent.nbytes).numpy().tobytes()


@dataclass(frozen=True)
class Unread:
    """An array of `count` items, or one string if that is None, still in the file."""

    type: GGUFValueType
    count: int | None
    extent: Extent

    def read(self) -> Any:
        if self.type != GGUFValueType.STRING:
            return np.frombuffer(read_bytes(self.extent), f"<{NUMBER_CODES[self.type]}").tolist()
        return next(self.strings()) if self.count is None else list(self.strings())

    def strings(self) -> Iterator[str]:
        data, at = read_bytes(self.extent), 0
        while at < len(data):
            start = at + 8
            at = start + int.from_bytes(data[at:start], "little")
            yield data[start:at].decode(errors="replace")


@dataclass(frozen=True)
class Metadata:
    """A getter raises `StorageError` for a value of the wrong kind, or if it has no default."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""

    def under(self, prefix: str) -> Metadata:
        """The keys that start with `prefix` and a dot, by the rest of their names."""
        return Metadata(self.path, self.values, f"{self.prefix}{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self.prefix) for key in self.values if key.startswith(self.prefix))

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        """A number, a string or a list, whatever the file has."""
        value = self.values.get(self.prefix + key, default)
        if value is REQUIRED:
            raise damaged(self.path, f"it lacks the key {self.prefix}{key}")
        return value.read() if isinstance(value, Unread) else value

    def count(
        self, key: str, default: Any = REQUIRED, least: int = 1, most: int = _MAX_COUNT
    ) -> Any:
        value = self.get(key, default)
        if key in self and not (type(value) is int and least <= value <= most):
            raise self.wrong(key, f"a whole number from {least:,} to {most:,}")
        return value

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        """Not negative. A float32 comes back as the short decimal that it was made from."""
        value = self.get(key, default)
        if key not in self:
            return value
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.wrong(key, "a finite number of 0 or more")
        short = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        return next((x for x in short if x < 1e38 and _as_float32(x) == value), float(value))

    def flag(self, key: str, default: Any = REQUIRED) -> Any:
        return self._of_type(key, default, bool, "true or false")

    def text(self, key: str, default: Any = REQUIRED) -> Any:
        return self._of_type(key, default, str, "a string")

    def numbers(self, key: str, length: int, default: Any = REQUIRED) -> Any:
        """A list of at least `length` numbers, cut to that length."""
        if key not in self:
            return self.get(key, default)
        array = self._array(key, "numbers", is_text=False)
        if (array.count or 0) < length:
            raise self.wrong(key, f"a list of {length:,} numbers")
        return array.read()[:length]

    def whole_numbers(self, key: str) -> list[int]:
        """Empty if the key is missing."""
        items = self._array(key, "whole numbers", is_text=False).read() if key in self else []
        if any(type(item) is not int for item in items):
            raise self.wrong(key, "a list of whole numbers")
        return items

    def texts(self, key: str) -> Iterator[str]:
        return self._array(key, "strings", is_text=True).strings()

    def wrong(self, key: str, wanted: str) -> StorageError:
        value = self.values[self.prefix + key]
        is_list = isinstance(value, Unread) and value.count is not None
        found = f"a list of {value.count:,}" if is_list else quoted(self.get(key))
        return damaged(self.path, f"its {self.prefix}{key} is {found}, and not {wanted}")

    def _of_type(self, key: str, default: Any, kind: type, wanted: str) -> Any:
        value = self.get(key, default)
        if key in self and type(value) is not kind:
            raise self.wrong(key, wanted)
        return value

    def _array(self, key: str, items: str, *, is_text: bool) -> Unread:
        array = self.values[self.prefix + key] if key in self else self.get(key)
        is_list = isinstance(array, Unread) and array.count is not None
        if not is_list or (array.type == GGUFValueType.STRING) != is_text:
            raise self.wrong(key, f"a list of {items}")
        assert isinstance(array, Unread)
        return array


def _as_float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])
