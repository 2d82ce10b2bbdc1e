"""Makes the native call, with the reading and the tracing that it needs."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from torch_tiers.fusion.weights import Binding
from torch_tiers.kernels.decoder import Observer
from torch_tiers.memory import events
from torch_tiers.memory.timeline import Event
from torch_tiers.tiers.runtime.native_reads import PageCopy

_CATEGORIES = None, "wait", "compute"


def execute(
    binding: Binding, passes: Any, held: Sequence[Any], spilled: Sequence[PageCopy]
) -> None:
    """`held` is what came with the binding, and `spilled` the pages that the passes read."""
    if events.tracing():
        # Python would raise it on entering an observer, from where it cannot pass the library.
        with ctrl_c_held_back():
            _run(binding, passes, held, spilled, Observer(_Trace(binding).observe))
    else:
        _run(binding, passes, held, spilled, None)


def _run(
    binding: Binding,
    passes: Any,
    held: Sequence[Any],
    spilled: Sequence[PageCopy],
    observer: Any,
) -> None:
    native = binding.programs[0].native
    if not (binding.streamed or spilled):
        native.run(passes, None, observer)
    else:
        handles = [held[index] for index in binding.streamed]
        reads = handles[0].store.native_reads if handles else spilled[0].reads
        with reads.lend(native, handles, spilled) as reading:
            native.run(passes, reading, observer)


@contextlib.contextmanager
def ctrl_c_held_back() -> Iterator[None]:
    """It is raised at the end of the block."""
    handler = signal.getsignal(signal.SIGINT)
    caught: list[Any] = []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *args: caught.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for args in caught[:1]:
            handler(*args)


class _Trace:
    def __init__(self, binding: Binding) -> None:
        self._names = binding.names
        self._span: Event | None = None

    def observe(self, event: int, weight: int) -> None:
        events.end(self._span)
        category = _CATEGORIES[event]
        self._span = (category and events.begin(category, self._names[weight])) or None
