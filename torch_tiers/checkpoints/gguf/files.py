"""Telling GGUF files, and the parts of a split one, from others. This needs no `gguf` package."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Protocol

MAGIC = b"GGUF"

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


class File(Protocol):
    """A `DiskFile`, or one that is elsewhere and is read in the same way."""

    path: Path
    size: int

    def extent(self, offset: int, nbytes: int) -> Any: ...


def is_gguf(file: File) -> bool:
    nbytes = min(file.size, len(MAGIC))
    return file.extent(0, nbytes).read(0, nbytes).numpy().tobytes() == MAGIC


def is_later_part(name: str) -> bool:
    return (match := _PART.fullmatch(name)) is not None and int(match[2]) != 1


def part_names(name: str, count: int) -> list[str]:
    """Those of all parts, from that of one. Empty if it is not named as a part is."""
    if (match := _PART.fullmatch(name)) is None:
        return []
    return [f"{match[1]}-{index + 1:05}-of-{count:05}{match[4]}" for index in range(count)]
