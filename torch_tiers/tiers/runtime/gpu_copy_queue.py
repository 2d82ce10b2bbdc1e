"""The way to a GPU: a ring of copies that runs ahead of the computation, fed by a ring of reads."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch

from torch_tiers.memory import events
from torch_tiers.memory.caches import register_cache
from torch_tiers.memory.device_link import Arrival, DeviceLink, PinnedPool, PinnedSlices
from torch_tiers.quant.holds import Hold
from torch_tiers.tiers.plan.budget_split import BudgetSplit
from torch_tiers.tiers.runtime.read_queue import Lane, Read, ReadQueue

# We look so many times as far ahead as we copy: less often, and early enough for a slow disk.
_HORIZON = 8


class Fetch(NamedTuple):
    """Bytes that are wanted on the GPU, and are in RAM or have to be read. Keys are as a read's."""

    key: Hashable
    name: str
    nbytes: int
    source: torch.Tensor | Read


class GpuCopyQueue:
    """Only the threads that compute call the device, and a copy starts once its read is done.

    The CPU runs ahead of a GPU. It is held back only where it would run out of staging buffers.
    """

    def __init__(self, link: DeviceLink, queue: ReadQueue, lane: Lane, split: BudgetSplit) -> None:
        self.link = link
        self.bytes_sent = 0
        self.slices = PinnedSlices(link.device, split.staging_bytes)
        """The RAM of stacks' chunks, which change places with those on the GPU."""
        self.repacking_bytes = split.budget.gpu_bytes // 64
        """What chunks may take twice while they change slabs. It is half the governor's margin."""
        self.slot_count, self.slot_bytes = split.slots, split.slot_bytes
        self._results = PinnedPool(link.device, split.slot_bytes)
        self._reads_ahead = True
        """Whether anything is on disk, and so worth looking further ahead for."""
        self._queue, self._lane = queue, lane
        self._depth = split.depth
        # One staging buffer is being read into for the chunk at hand.
        self._most_leases = split.slots - split.read_depth - 1
        self._expected: deque[Fetch] = deque()
        """What will be asked for next. It is worked out anew only if it errs or runs low."""
        self._least_expected = 0
        self._ahead: dict[Hashable, Arrival] = {}
        """Memory for the first `_depth` of those."""
        self._unsent: deque[Fetch] = deque()
        """Those of them whose copy has not started."""
        self._reads: dict[Hashable, Read] = {}
        """All that are expected and are still on disk, in order."""
        self._are_reads_stale = False
        """Whether the read queue has yet to hear of a change to them."""
        self._lent: tuple[weakref.ref[Hold], int] | None = None
        """What holds fixed slots in the ring's place, and their bytes."""
        self._lock = threading.RLock()  # Guards all of the above.
        register_cache(self)

    @property
    def ahead_bytes(self) -> int:
        """What the ring, or the slots in its place, hold on the GPU."""
        if (lent := self._lent) and (hold := lent[0]()) and hold.memory:
            return lent[1]
        return sum(arrival.nbytes for arrival in self._ahead.copy().values())

    def lend(self, hold: Hold, nbytes: int) -> None:
        """After a `trim`, gives the ring's room to slots. `hold` is let go when that is needed."""
        with self._lock:
            self._lent = weakref.ref(hold), nbytes

    def take(self, fetch: Fetch, upcoming: Callable[[], Iterable[Fetch]]) -> torch.Tensor:
        """The bytes on the GPU. The rings move on to what follows, which `upcoming` can tell."""
        with self._lock:
            if self._lent:
                self.trim()
            try:
                arrival = self._ahead.pop(fetch.key, None) or Arrival(self.link, fetch.nbytes)
                expected = self._expected
                if len(expected) > self._least_expected and expected[0].key == fetch.key:
                    expected.popleft()
                    new = [expected[self._depth - 1]]
                else:
                    new = self._expect(upcoming())
                if not arrival.has_started:
                    self._send_now(arrival, fetch)
                self._send_ahead(new)
            except BaseException:
                self._expected.clear()
                raise
        return arrival.result()

    def expect(self, upcoming: Iterable[Fetch]) -> None:
        """Moves the rings on to the first of `upcoming`."""
        with self._lock:
            if self._lent:
                self.trim()
            try:
                self._send_ahead(self._expect(upcoming))
            except BaseException:
                self._expected.clear()
                raise

    def start(self, arrival: Arrival, fetch: Fetch, upcoming: Iterable[Read]) -> None:
        """Starts a copy, after waiting for its read. The disk moves on to `upcoming`."""
        source = fetch.source
        data = (
            self._queue.take(self._lane, source, upcoming) if isinstance(source, Read) else source
        )
        self._start(arrival, fetch, data)

    def start_if_ready(self, arrival: Arrival, fetch: Fetch) -> bool:
        found = fetch.source
        data = self._queue.take_if_done(self._lane, found) if isinstance(found, Read) else found
        if data is not None:
            self._start(arrival, fetch, data)
        return data is not None

    def expect_reads(self, upcoming: Iterable[Read]) -> None:
        self._queue.expect(self._lane, upcoming)

    def send(self, result: torch.Tensor) -> torch.Tensor:
        """A contiguous tensor on the GPU. A plain copy would wait for all that is queued there."""
        data = result.view(-1).view(torch.uint8)
        arrival = Arrival(self.link, data.numel())
        arrival.start(self._results.empty(data.numel(), torch.uint8).copy_(data))
        return arrival.result().view(result.dtype).view(result.shape)

    def end_moves(self, *, has_disk: bool) -> None:
        """Says that chunks have been placed anew, and whether any are on disk."""
        self._reads_ahead = has_disk
        self.slices.trim()

    def trim(self) -> None:
        """Drops what has been sent ahead, and lets go of every source."""
        with self._lock:
            for held in (self._expected, self._ahead, self._unsent, self._reads):
                held.clear()
            if self._lent and (hold := self._lent[0]()):
                hold.memory = None
            self._lent = None
            self.link.drain()

    def _expect(self, upcoming: Iterable[Fetch]) -> list[Fetch]:
        """Starts afresh from `upcoming`, and returns those that are near and not on their way."""
        found: dict[Hashable, Fetch] = {}
        for fetch in itertools.islice(upcoming, self._depth * _HORIZON):
            if found.setdefault(fetch.key, fetch) is not fetch:
                break
        self._expected = deque(found.values())
        self._least_expected = max(self._depth, len(found) // 2 * self._reads_ahead)
        near = dict(itertools.islice(found.items(), self._depth))
        for key in list(self._ahead):
            if key not in near and self._ahead[key].has_started:
                # Once the computation has waited for a wrong guess, its memory serves the next.
                self._ahead[key].result()
                del self._ahead[key]
            elif key not in near:
                del self._ahead[key]
            elif self._ahead[key].has_started:
                del near[key], found[key]
        self._unsent.clear()
        self._reads = {key: f.source for key, f in found.items() if isinstance(f.source, Read)}
        self._are_reads_stale = True
        return list(near.values())

    def _send_now(self, arrival: Arrival, fetch: Fetch) -> None:
        if self._unsent and self._unsent[0].key == fetch.key:
            self._unsent.popleft()
        self._reads.pop(fetch.key, None)
        self.start(arrival, fetch, self._reads.values())

    def _send_ahead(self, new: list[Fetch]) -> None:
        unsent = self._unsent
        for fetch in new:
            if fetch.key not in self._ahead:
                self._ahead[fetch.key] = Arrival(self.link, fetch.nbytes)
            unsent.append(fetch)
        while unsent and self.start_if_ready(self._ahead[unsent[0].key], unsent[0]):
            unsent.popleft()
        if self._are_reads_stale:
            self._are_reads_stale = False
            self.expect_reads(self._reads.values())

    def _start(self, arrival: Arrival, fetch: Fetch, data: torch.Tensor) -> None:
        is_staged = data is not fetch.source
        arrival.start(data, counted=is_staged)
        self.bytes_sent += fetch.nbytes
        if is_staged:
            self._reads.pop(fetch.key, None)
            self._are_reads_stale = True
            with events.span("wait", fetch.name):
                self.link.limit(self._most_leases)
