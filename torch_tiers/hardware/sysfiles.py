"""Reads the small text files of `/proc` and `/sys`, any of which may be absent or garbled."""

from __future__ import annotations

import os
import re
from pathlib import Path

LIVE_ROOT = Path("/")

_NUMBER = re.compile(r"\d{1,20}", re.ASCII)
_FIELD = re.compile(r"^([^\s:]+):?[ \t]+(\d{1,20})(?: kB)?$", re.ASCII | re.MULTILINE)
_CPU_RANGE = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?", re.ASCII)


def read_text(path: Path) -> str:
    """The file's stripped text; empty where it cannot be read."""
    try:
        data = path.read_bytes()
    except (OSError, ValueError):  # ValueError: a NUL in a path taken from a garbled file.
        return ""
    return data.decode(errors="surrogateescape").strip()


def exists(path: Path) -> bool:
    """Like `Path.exists`, which raises below a folder that we may not enter."""
    return os.access(path, os.F_OK)


def parse_number(text: str) -> int | None:
    """A whole number; None for anything else, such as the `max` and `-1` that mean no limit."""
    return int(text) if _NUMBER.fullmatch(text) else None


def read_number(path: Path) -> int | None:
    return parse_number(read_text(path))


def read_fields(path: Path) -> dict[str, int]:
    """The `name 12` and `Name: 12 kB` lines of a file, in the file's own unit."""
    return {name: int(number) for name, number in _FIELD.findall(read_text(path))}


def parse_cpu_list(text: str) -> frozenset[int]:
    """The members of a list such as `0-3,8`; none if any part of it is garbled."""
    members: set[int] = set()
    for part in text.split(","):
        if not (match := _CPU_RANGE.fullmatch(part.strip())):
            return frozenset()
        members.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(members)


def spell_path(path: Path, root: Path) -> str:
    """`path` as the machine under `root` would name it."""
    return f"/{path.relative_to(root).as_posix()}"
