"""Which reads come next: those that were announced, then those that the order of use suggests."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch_tiers._base.torch_private import in_backward
from torch_tiers.quant.blob import Use
from torch_tiers.tiers.plan.placement import Item, Kind

_MOST_ENTRIES = 1 << 16
_MOST_STEPS = 64


class Request(NamedTuple):
    """Bytes `start:stop` of a handle. Each phase of a step has an order of its own."""

    serial: int
    start: int
    stop: int
    backward: bool = False
    recomputing: bool = False


class _Trail(threading.local):
    """A thread's last two requests, and those that it has announced."""

    def __init__(self) -> None:
        self.before: Request | None = None
        self.last: Request | None = None
        self.announced: deque[Request] = deque()


class ReadSchedule:
    """What followed each request the last time, and the module's structure until that is known.

    It follows the accesses themselves, so it also sees a parent that reads a child's weight.
    A successor that has changed is not trusted until it repeats, so a router causes no wasted
    reads. There is no lock: a lost update costs one wrong guess.
    """

    def __init__(self) -> None:
        self._successors: dict[Hashable, tuple[Request, bool]] = {}
        self._neighbours: dict[tuple[int, bool], Request] = {}
        self._trail = _Trail()

    def set_structure(self, streamed: Sequence[tuple[int, int]]) -> None:
        """Takes the serial and size of each weight that every pass reads, in order."""
        neighbours = {}
        for index, (serial, _) in enumerate(streamed):
            for backward, step in ((False, 1), (True, -1)):
                other, nbytes = streamed[(index + step) % len(streamed)]
                neighbours[serial, backward] = Request(other, 0, nbytes, backward)
        if neighbours != self._neighbours:
            self._neighbours = neighbours
            # What has been learnt would leap over the weights that were resident until now.
            self._successors.clear()

    def announce(self, requests: Iterable[Request]) -> None:
        """Takes the ranges that this thread is about to ask for, in order."""
        self._trail.announced = deque(requests)

    def begin(self, serial: int, item: Item, start: int, stop: int, use: Use) -> None:
        """Notes that a range is being fetched now."""
        trail, request = self._trail, Request(serial, start, stop)
        # Resident ranges are never noted, so those before this one have been passed.
        while trail.announced and trail.announced.popleft() != request:
            pass
        if use is Use.COPY or (item.kind is not Kind.DENSE and stop - start < item.nbytes):
            return
        backward = use is Use.GRADIENT
        request = Request(serial, start, stop, backward, not backward and in_backward())
        if len(self._successors) > _MOST_ENTRIES:
            self._successors.clear()
        for key in ((trail.before, trail.last), trail.last):
            known = self._successors.get(key)
            self._successors[key] = request, known is None or known[0] == request
        trail.before, trail.last = trail.last, request

    def upcoming(self, use: Use) -> Iterator[Request]:
        return itertools.chain(self._trail.announced, () if use is Use.COPY else self._guessed())

    def _guessed(self) -> Iterator[Request]:
        before, last = self._trail.before, self._trail.last
        for _ in range(_MOST_STEPS):
            if last is None:
                return
            known = self._successors.get((before, last)) or self._successors.get(last)
            if known is not None:
                request = known[0] if known[1] else None
            elif request := self._neighbours.get((last.serial, last.backward)):
                request = request._replace(recomputing=last.recomputing)
            if request is not None:
                yield request
            before, last = last, request
