"""Makes the native call, with the reading and the tracing that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch_tiers.decode.weights import Binding
from torch_tiers.kernels.decoder import Observer
from torch_tiers.memory import events
from torch_tiers.memory.timeline import Event
from torch_tiers.tiers.runtime.native_reads import PageCopy

_CATEGORIES = None, "wait", "compute"


def execute(
    binding: Binding, passes: list[bytes], held: Sequence[Any], spilled: Sequence[PageCopy]
) -> None:
    """`held` is what came with the binding, and `spilled` the pages that the passes read."""
    native = binding.programs[0].native
    trace = _Trace(binding) if events.tracing() else None
    observer = trace and Observer(trace.observe)
    if not (binding.streamed or spilled):
        native.run(passes, None, observer)
    else:
        handles = [held[index] for index in binding.streamed]
        reads = handles[0].store.native_reads if handles else spilled[0].reads
        with reads.lend(native, handles, spilled) as reading:
            native.run(passes, reading, observer)
    if trace is not None and trace.interrupt is not None:
        raise trace.interrupt


class _Trace:
    def __init__(self, binding: Binding) -> None:
        self.interrupt: KeyboardInterrupt | None = None
        self._names = binding.names
        self._span: Event | None = None

    def observe(self, event: int, weight: int) -> None:
        try:
            events.end(self._span)
            category = _CATEGORIES[event]
            self._span = (category and events.begin(category, self._names[weight])) or None
        except KeyboardInterrupt as interrupt:  # It cannot pass through the library.
            self.interrupt = interrupt
