"""Which reads come next: those that were announced, then those that the order of use suggests."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from torch_tiers._base.torch_private import in_backward
from torch_tiers.quant.blob import Use
from torch_tiers.tiers.plan.placement import Kind, Tier
from torch_tiers.tiers.runtime.access_order import Order, Request
from torch_tiers.tiers.runtime.reader import Read

if TYPE_CHECKING:
    from torch_tiers.tiers.runtime.handle import Handle, Span


class _Announced(threading.local):
    def __init__(self) -> None:
        self.requests: deque[Request] = deque()


class Schedule:
    """Follows the accesses themselves, so it also sees a parent that reads a child's weight."""

    def __init__(self, handles: Mapping[int, Handle]) -> None:
        self._handles = handles
        self._order = Order()
        self._announced = _Announced()
        self._next_stack: dict[int, int] = {}

    def set_structure(self, handles: Sequence[Handle], near: Tier) -> None:
        self._next_stack = {
            first.serial: second.serial
            for first, second in itertools.pairwise(handles)
            if second.position == first.position + 1 and _slices(first) == _slices(second) > 0
        }
        dense = (handle for handle in handles if handle.item.kind is Kind.DENSE)
        self._order.set_structure(
            [(h.serial, h.nbytes) for h in dense if h.tier_bytes(near) < h.nbytes]
        )

    def with_next_stack(
        self, handle: Handle, ranges: Iterable[tuple[int, int]]
    ) -> list[tuple[Handle, int, int]]:
        """The ranges, and the same slices of the stack beside it: an expert spans both."""
        found = [(handle, start, stop) for start, stop in ranges]
        if (other := self._handles.get(self._next_stack.get(handle.serial, -1))) is not None:
            size = other.item.slice_bytes
            starts = [start // handle.item.slice_bytes * size for _, start, _ in found]
            found += [(other, start, start + size) for start in starts]
        return found

    def announce(self, ranges: Iterable[tuple[Handle, int, int]]) -> None:
        """Takes the ranges that this thread is about to ask for, in order."""
        self._announced.requests = deque(Request(h.serial, a, b) for h, a, b in ranges)

    def begin(self, handle: Handle, start: int, stop: int, use: Use) -> None:
        """Notes that a range is being fetched now."""
        announced, request = self._announced.requests, Request(handle.serial, start, stop)
        # Resident ranges are never noted, so those before this one have been passed.
        while announced and announced.popleft() != request:
            pass
        if use is not Use.COPY and (
            handle.item.kind is Kind.DENSE or stop - start == handle.nbytes
        ):
            backward = use is Use.GRADIENT
            recomputing = not backward and in_backward()
            self._order.visit(Request(handle.serial, start, stop, backward, recomputing))

    def upcoming(self, use: Use) -> Iterator[Read]:
        for handle, spans in self.upcoming_spans(use):
            yield from handle.reads(spans)

    def upcoming_spans(self, use: Use) -> Iterator[tuple[Handle, list[Span]]]:
        guessed = () if use is Use.COPY else self._order.upcoming()
        for request in itertools.chain(self._announced.requests, guessed):
            handle = self._handles.get(request.serial)
            if handle is not None and handle.resident is None:
                yield handle, handle.spans(request.start, request.stop)


def _slices(handle: Handle) -> int:
    return handle.nbytes // handle.item.slice_bytes if handle.item.slice_bytes else 0
