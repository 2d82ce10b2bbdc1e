"""What our calls leave on a module for its report: plain data, so it copies and pickles."""

from __future__ import annotations

from typing import Any

from torch import nn

_KEY = "_tiers_notes"


def notes(module: nn.Module) -> dict[str, Any]:
    """The module's own notes, created if it has none."""
    return module.__dict__.setdefault(_KEY, {})


def read_notes(module: nn.Module) -> dict[str, Any]:
    """The module's own notes, without leaving a trace on one that has none."""
    return module.__dict__.get(_KEY, {})


def drop_notes(module: nn.Module, *keys: str) -> None:
    """Removes `keys`, and the notes themselves once they are empty."""
    for key in keys:
        read_notes(module).pop(key, None)
    if not read_notes(module):
        module.__dict__.pop(_KEY, None)
