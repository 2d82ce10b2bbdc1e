"""Learns the order in which weights are used, and says what will be wanted next."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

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
    before: Request | None = None
    last: Request | None = None


class AccessOrder:
    """What followed each request the last time, and the module's structure until that is known.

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

    def visit(self, request: Request) -> None:
        trail = self._trail
        if len(self._successors) > _MOST_ENTRIES:
            self._successors.clear()
        for key in ((trail.before, trail.last), trail.last):
            known = self._successors.get(key)
            self._successors[key] = request, known is None or known[0] == request
        trail.before, trail.last = trail.last, request

    def upcoming(self) -> Iterator[Request]:
        """The requests that are expected after this thread's last."""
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
