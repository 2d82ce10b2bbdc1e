"""The errors and the warning that this package raises on purpose."""

from __future__ import annotations

import re

# Control characters, but for tabs and line ends, and the undecodable bytes that stand for them.
_CONTROLS = re.compile("[\0-\b\v\f\x0e-\x1f\x7f-\x9f\udc80-\udc9f]|\r(?!\n)")


def printable(text: str) -> str:
    """`text`, with whatever a terminal would obey spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


class _Message(Exception):
    """It may quote a name that came from a file."""

    def __str__(self) -> str:
        return printable(super().__str__())


class TiersError(_Message):
    """Base of every error that torch_tiers raises on purpose."""


class BudgetError(TiersError):
    """A budget is mistyped, or too small for the work.

    `needed_bytes` is the smallest budget that would do, where that is known.
    """

    def __init__(self, message: str, needed_bytes: int | None = None) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes


class FormatError(TiersError):
    """A format is unknown, or a tensor cannot be held in it."""


class StorageError(TiersError):
    """A file or folder is missing, damaged, full or not writable."""


class TiersWarning(_Message, UserWarning):
    """The work goes on, but not as the caller would assume."""
