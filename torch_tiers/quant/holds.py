"""Lets a loop hold the memory of many weights between its calls, and learn at once if one moves."""

from __future__ import annotations

import weakref
from typing import Any

_holds: set[weakref.ref[Hold]] = set()


class Hold:
    """`memory` is let go as soon as any weight takes other bytes, or bytes take another place."""

    def __init__(self) -> None:
        self.memory: list[Any] | None = []
        _holds.add(weakref.ref(self, _holds.discard))


def release_all() -> None:
    for reference in _holds.copy():
        if (hold := reference()) is not None:
            hold.memory = None
