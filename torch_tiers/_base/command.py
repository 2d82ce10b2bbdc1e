"""What differs when the process is the `torch-tiers` command, and when it was imported."""

from __future__ import annotations

import atexit
import gc
import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

IMPORTED_NS = time.time_ns()
_memo: ContextVar[dict[Hashable, Any] | None] = ContextVar("memo", default=None)


@contextmanager
def running() -> Iterator[None]:
    token = _memo.set({})
    try:
        yield
    finally:
        _memo.reset(token)


def memo() -> dict[Hashable, Any]:
    """What the command that is running has looked up, and takes to be settled. Else it is empty."""
    return {} if (found := _memo.get()) is None else found


def is_starting() -> bool:
    first = sys.argv[0] if sys.argv else ""
    if first == "-m":  # Python is still looking for the module, whose name precedes its arguments.
        return sys.orig_argv[-len(sys.argv) :][:1] == ["torch_tiers"]
    return PurePath(first).name in ("torch-tiers", "torch-tiers.exe")


_OWNS_PROCESS = is_starting()


@contextmanager
def importing() -> Iterator[None]:
    """For a block whose objects last as long as the command. It does nothing in a program.

    Python would walk the objects of torch and transformers again and again, for about a second.
    """
    if not _OWNS_PROCESS:
        yield
        return
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # Or Triton's library would list its objects as leaks.
        if was_enabled:
            gc.enable()
