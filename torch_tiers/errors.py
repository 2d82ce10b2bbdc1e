"""The errors and the warning that this package raises on purpose."""

from __future__ import annotations


class TiersError(Exception):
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


class TiersWarning(UserWarning):
    """The work goes on, but not as the caller would assume."""
