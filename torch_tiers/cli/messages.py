"""What the commands say on stderr."""

from __future__ import annotations

import sys

from torch_tiers.errors import Wording


def in_flags(message: object) -> str:
    """A message of the library, with the options that it names as flags."""
    return Wording(message).for_command


def complain(kind: str, message: object, *, has_batch: bool = True) -> None:
    """One line, where `kind` is `error` or `warning`. It names no --batch that a command lacks."""
    line = " ".join(in_flags(message).splitlines())
    line = line if has_batch else line.replace("--batch or ", "")
    print(f"torch-tiers: {kind}: {line}", file=sys.stderr)
