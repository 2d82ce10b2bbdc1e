"""Which reads come next: those that were announced, then those that the order of use suggests."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch_tiers._base.torch_private import in_backward
from torch_tiers.quant.blob import Use
from torch_tiers.tiers.plan.placement import Item, Kind
from torch_tiers.tiers.runtime.access_order import AccessOrder, Request


class Member(NamedTuple):
    """What a schedule knows of one handle."""

    serial: int
    position: int
    item: Item
    is_streamed: bool


class _Announced(threading.local):
    def __init__(self) -> None:
        self.requests: deque[Request] = deque()


class ReadSchedule:
    """Follows the accesses themselves, so it also sees a parent that reads a child's weight."""

    def __init__(self) -> None:
        self._order = AccessOrder()
        self._announced = _Announced()
        self._next_stack: dict[int, Member] = {}

    def set_structure(self, members: Sequence[Member]) -> None:
        """Takes all the handles, in the order of the module's structure."""
        self._next_stack = {
            first.serial: second
            for first, second in itertools.pairwise(members)
            if second.position == first.position + 1 and first.item.slices == second.item.slices > 0
        }
        dense = (member for member in members if member.item.kind is Kind.DENSE)
        self._order.set_structure([(m.serial, m.item.nbytes) for m in dense if m.is_streamed])

    def with_next_stack(
        self, serial: int, item: Item, ranges: Iterable[tuple[int, int]]
    ) -> list[Request]:
        """The ranges, and the same slices of the stack beside it: an expert spans both."""
        found = [Request(serial, start, stop) for start, stop in ranges]
        if (other := self._next_stack.get(serial)) is not None:
            size = other.item.slice_bytes
            starts = [request.start // item.slice_bytes * size for request in found]
            found += [Request(other.serial, start, start + size) for start in starts]
        return found

    def announce(self, requests: Iterable[Request]) -> None:
        """Takes the ranges that this thread is about to ask for, in order."""
        self._announced.requests = deque(requests)

    def begin(self, serial: int, item: Item, start: int, stop: int, use: Use) -> None:
        """Notes that a range is being fetched now."""
        announced, request = self._announced.requests, Request(serial, start, stop)
        # Resident ranges are never noted, so those before this one have been passed.
        while announced and announced.popleft() != request:
            pass
        if use is not Use.COPY and (item.kind is Kind.DENSE or stop - start == item.nbytes):
            backward = use is Use.GRADIENT
            recomputing = not backward and in_backward()
            self._order.visit(Request(serial, start, stop, backward, recomputing))

    def upcoming(self, use: Use) -> Iterator[Request]:
        guessed = () if use is Use.COPY else self._order.upcoming()
        return itertools.chain(self._announced.requests, guessed)
