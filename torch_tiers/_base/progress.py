"""A progress bar that shows on a terminal and nowhere else."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch_tiers.errors import printable

Advance = Callable[[int], object]


def is_wanted(progress: bool | None) -> bool:
    """Unless the caller has chosen: whether someone is watching and has not silenced bars."""
    if progress is not None:
        return progress
    silenced = os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS", "").lower() in ("1", "true", "yes")
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return is_watched and not silenced


@contextmanager
def progress_bar(title: str, total: int, progress: bool | None) -> Iterator[Advance]:
    """Yields a function that moves the bar on. The bar is wiped when the block ends."""
    if not is_wanted(progress):
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(escape(printable(title)), total=total)
        yield lambda amount: bar.advance(task, amount)
