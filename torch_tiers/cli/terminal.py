"""A chat's keyboard: typed lines, and Ctrl-C."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event


def typed_lines() -> Iterator[str]:
    """What the user types, until Ctrl-D."""
    if is_shown := sys.stdout.isatty():
        # Importing it gives `input` arrow keys and a history. Windows has those without it.
        with suppress(ImportError):
            import readline  # noqa: F401
    end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
    print(f"Type a message. Ctrl-C stops an answer, and {end} ends the chat.", file=sys.stderr)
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
def deferred_interrupt() -> Iterator[Event]:
    """The first Ctrl-C only sets the event, so that no pass is left half done. A second raises."""
    pressed = Event()

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, before)
        pressed.set()

    before = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, before)
