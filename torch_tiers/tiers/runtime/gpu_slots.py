"""Fixed places on a GPU for the chunks that every pass streams, at which graphs can point."""

from __future__ import annotations

import bisect
import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from torch_tiers._base.units import round_up
from torch_tiers.memory.device_base import Event
from torch_tiers.memory.device_link import Arrival
from torch_tiers.quant.holds import Hold
from torch_tiers.tiers.runtime.gpu_copy_queue import Fetch, GpuCopyQueue
from torch_tiers.tiers.runtime.read_queue import Read

_ALIGNMENT = 256


class Place(NamedTuple):
    """The bytes of a chunk within its load."""

    load: int
    start: int
    stop: int


class Loads:
    """A pass's chunks in the order of use. A load is a run of them that fills one slot."""

    def __init__(self, queue: GpuCopyQueue) -> None:
        self.queue = queue
        self.chunks: list[tuple[Fetch, Place]] = []

    def add(self, fetch: Fetch) -> Place:
        load, _, end = self.chunks[-1][1] if self.chunks else (0, 0, 0)
        start = round_up(end, _ALIGNMENT)
        if start and start + fetch.nbytes > self.queue.slot_bytes:
            load, start = load + 1, 0
        self.chunks.append((fetch, place := Place(load, start, start + fetch.nbytes)))
        return place


class Slots:
    """Each load always lands in the same slot, as soon as the one before it there has been used.

    After the last load come the first of the next pass.
    """

    def __init__(self, loads: Loads) -> None:
        self._queue, self._chunks = loads.queue, loads.chunks
        self._device = self._queue.link.device
        ends = {place.load: place.stop for _, place in self._chunks}
        # With rounds of even length, no slot is used twice in a row, not even across two passes.
        rounds = -(-len(ends) // self._queue.slot_count)
        starts = [len(ends) * index // rounds for index in range(rounds + 1)]
        self._slot_of = [slot for a, b in itertools.pairwise(starts) for slot in range(b - a)]
        sizes = [0] * (max(self._slot_of) + 1)
        for load, slot in enumerate(self._slot_of):
            sizes[slot] = max(sizes[slot], ends[load])
        self.nbytes = sum(sizes)
        self._memory = [*map(self._device.allocate, sizes)]
        self._loads = [place.load for _, place in self._chunks]
        self._targets = [self.memory_of(place) for _, place in self._chunks]
        self._reads = {
            index: fetch.source
            for index, (fetch, _) in enumerate(self._chunks)
            if isinstance(fetch.source, Read)
        }
        self._on_disk = [*self._reads]
        self._free: dict[int, Event] = {}
        """By slot, the end of its last use, unless a load has filled it since."""
        self._next = 0
        """The first chunk whose copy has not started."""
        self._sent: deque[Arrival] = deque()
        """The last copy of each load that is wholly on its way."""
        self._in_use: int | None = None

    @classmethod
    def lent_to(cls, hold: Hold, loads: Loads) -> Slots:
        """They take the room of the queue's ring, which lets go of `hold` when it needs that."""
        loads.queue.trim()
        slots = cls(loads)
        loads.queue.lend(hold, slots.nbytes)
        return slots

    def memory_of(self, place: Place) -> Tensor:
        return self._memory[self._slot_of[place.load]][place.start : place.stop]

    def turn_to(self, load: int) -> None:
        """Later computation finds this load in its slot, and is done with the one before."""
        last, self._in_use = self._in_use, None  # So that any error makes the next turn start anew.
        used = self._device.record()
        if last is not None and load == (last + 1) % len(self._slot_of):
            self._free[self._slot_of[last]] = used
        else:
            self._free = dict.fromkeys(self._slot_of, used)
            self._next = bisect.bisect_left(self._loads, load)
            self._sent.clear()
        while self._send_next(waits=not self._sent):
            pass
        if self._on_disk:
            self._queue.expect_reads(self._reads_from(self._next))
        self._sent.popleft().result()  # Copies end in order.
        self._in_use = load

    def _send_next(self, *, waits: bool) -> bool:
        """False if its slot is taken, or if it is still being read and nobody `waits` for it."""
        index, following = self._next, (self._next + 1) % len(self._chunks)
        fetch, place = self._chunks[index]
        if (is_free := self._free.get(slot := self._slot_of[place.load])) is None:
            return False
        arrival = Arrival(self._queue.link, fetch.nbytes, (self._targets[index], is_free))
        if waits:
            self._queue.start(arrival, fetch, self._reads_from(index + 1))
        elif not self._queue.start_if_ready(arrival, fetch):
            return False
        self._next = following
        if not following or self._loads[following] != place.load:
            self._sent.append(arrival)
            del self._free[slot]
        return True

    def _reads_from(self, chunk: int) -> Iterator[Read]:
        first, count = bisect.bisect_left(self._on_disk, chunk), len(self._on_disk)
        indices = itertools.chain(range(first, count), range(first))
        return (self._reads[self._on_disk[index]] for index in indices)
