"""The way to a GPU: a ring of copies that runs ahead of the computation, fed by a ring of reads."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch

from torch_tiers.memory import events
from torch_tiers.memory.caches import register_cache
from torch_tiers.memory.device_link import Arrival, Link
from torch_tiers.tiers.plan.budget_split import BudgetSplit
from torch_tiers.tiers.runtime.reader import Prefetcher, Read

# A disk is slower than the bus, so its reads start this many times as far ahead.
_DISK_HORIZON = 4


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

    def __init__(self, link: Link, prefetcher: Prefetcher, split: BudgetSplit) -> None:
        self.link = link
        self.bytes_sent = 0
        self.reads_ahead = True
        """Whether anything is on disk, and so worth looking further ahead for."""
        self._prefetcher = prefetcher
        self._depth = split.depth
        # One staging buffer is being read into for the chunk at hand.
        self._most_leases = split.slots - split.read_depth - 1
        self._ahead: dict[Hashable, Arrival] = {}
        self._lock = threading.RLock()  # Guards `_ahead` and `bytes_sent`.
        register_cache(self)

    @property
    def ahead_bytes(self) -> int:
        """What the ring holds on the GPU."""
        return sum(arrival.nbytes for arrival in self._ahead.copy().values())

    def take(self, fetch: Fetch, upcoming: Iterable[Fetch]) -> torch.Tensor:
        """The bytes on the GPU. The rings move on to the first of `upcoming`."""
        wanted = self._window(upcoming)
        with self._lock:
            arrival = self._ahead.pop(fetch.key, None) or Arrival(self.link, fetch.nbytes)
            if not arrival.has_started:
                source = fetch.source
                if isinstance(source, Read):
                    source = self._prefetcher.take(source, self._reads(wanted))
                self._start(arrival, fetch, source)
                del source
            self._follow(wanted)
        return arrival.result()

    def expect(self, upcoming: Iterable[Fetch]) -> None:
        """Moves the rings on to the first of `upcoming`."""
        wanted = self._window(upcoming)
        with self._lock:
            self._follow(wanted)

    def trim(self) -> None:
        """Drops what has been sent ahead, and lets go of every source."""
        with self._lock:
            self._ahead.clear()
            self.link.drain()

    def _window(self, upcoming: Iterable[Fetch]) -> list[Fetch]:
        count = self._depth * (_DISK_HORIZON if self.reads_ahead else 1)
        return list(itertools.islice(upcoming, count))

    def _follow(self, wanted: list[Fetch]) -> None:
        near = {fetch.key: fetch for fetch in wanted[: self._depth]}
        for key in self._ahead.keys() - near.keys():
            # Once the computation has waited for a wrong guess, its memory serves the next.
            if self._ahead[key].has_started:
                self._ahead[key].result()
            del self._ahead[key]
        for key, fetch in near.items():
            if key not in self._ahead:
                self._ahead[key] = Arrival(self.link, fetch.nbytes)
        for key, fetch in near.items():
            if not self._ahead[key].has_started and not self._start_if_ready(fetch):
                break
        self._prefetcher.expect(self._reads(wanted))

    def _start_if_ready(self, fetch: Fetch) -> bool:
        source = fetch.source
        data = self._prefetcher.take_if_done(source) if isinstance(source, Read) else source
        if data is not None:
            self._start(self._ahead[fetch.key], fetch, data)
        return data is not None

    def _start(self, arrival: Arrival, fetch: Fetch, data: torch.Tensor) -> None:
        is_staged = isinstance(fetch.source, Read)
        arrival.start(data, counted=is_staged)
        self.bytes_sent += fetch.nbytes
        if is_staged:
            with events.span("wait", fetch.name):
                self.link.limit(self._most_leases)

    def _reads(self, wanted: list[Fetch]) -> Iterable[Read]:
        for fetch in wanted:
            arrival = self._ahead.get(fetch.key)
            if isinstance(fetch.source, Read) and not (arrival and arrival.has_started):
                yield fetch.source
