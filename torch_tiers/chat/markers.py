"""Markers: the literal text with which a model sets thoughts and calls apart."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import takewhile

import regex

NAME, ID, INDEX = SLOTS = "\x01", "\x02", "\x03"
"""In a marker, these stand for a tool's name, a call's id and a call's number."""
ANY_NAME = r"[\w.-]++"
_ATOM = regex.compile(r"<[^<>\s\x01-\x03]*>|\[/?[A-Z_]+\]|\w+|.", regex.DOTALL)


def atoms(text: str) -> list[str]:
    """Tags, words and single characters. A marker is never cut within one."""
    return _ATOM.findall(text)


def common_start(*texts: str) -> str:
    return "".join(_agreed(zip(*map(atoms, texts), strict=False)))


def common_end(*texts: str) -> str:
    return "".join(_agreed(zip(*(atoms(text)[::-1] for text in texts), strict=False))[::-1])


def _agreed(columns: Iterable[tuple[str, ...]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def pattern(marker: str, names: str = ANY_NAME) -> str:
    """Matches the marker with any whitespace between its atoms, which models do not keep to."""
    slots = {
        NAME: rf"(?P<name>{names})(?=[^\w.-])",
        ID: r"[\w.:-]++",
        INDEX: r"\d++",
    }
    parts = (slots.get(x) or regex.escape(x) for x in atoms(marker) if not x.isspace())
    return r"\s*+".join(parts)


def either(patterns: Iterable[str]) -> str:
    """The longest is tried first. With none, it never matches."""
    return f"(?:{'|'.join(sorted(set(patterns), key=lambda x: (-len(x), x))) or '(?!)'})"
