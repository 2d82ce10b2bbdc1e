"""Whether this package is being imported as the `torch-tiers` command."""

from __future__ import annotations

import sys
from pathlib import PurePath


def is_starting() -> bool:
    first = sys.argv[0] if sys.argv else ""
    if first == "-m":  # Python is still looking for the module, whose name precedes its arguments.
        return sys.orig_argv[-len(sys.argv) :][:1] == ["torch_tiers"]
    return PurePath(first).name in ("torch-tiers", "torch-tiers.exe")
