"""The terminal: typed lines, Ctrl-C, and output that it cannot mistake for commands."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    contextmanager,
    nullcontext,
    redirect_stdout,
    suppress,
)
from threading import Event
from typing import Any

from torch_tiers.errors import printable


class _TextOnly:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def text_only_stdout() -> AbstractContextManager[Any]:
    """A model or a file's name may hold escapes. A pipe gets them as they are."""
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    return redirect_stdout(_TextOnly(sys.stdout)) if is_terminal else nullcontext()


def typed_lines() -> Iterator[str]:
    """What the user types, until Ctrl-D."""
    if is_shown := sys.stdout.isatty():
        # Importing it gives `input` arrow keys and a history. Windows has those without it.
        with suppress(ImportError):
            import readline  # noqa: F401
    while True:
        if not is_shown:
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            text = input("> " if is_shown else "").strip()
        except EOFError:
            print(file=sys.stderr)
            return
        if text:
            yield text


@contextmanager
def deferred_interrupt(
    *others: signal.Signals, then: Callable[[], object] = bool
) -> Iterator[Event]:
    """The first Ctrl-C only sets the event and calls `then`, so that no pass is left half done.

    A second raises. Each of the `others` is treated alike.
    """
    pressed = Event()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, *others)}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(*_: object) -> None:
        restore()
        pressed.set()
        then()

    for number in before:
        signal.signal(number, note)
    try:
        yield pressed
    finally:
        restore()
