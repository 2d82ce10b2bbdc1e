"""A weight's bytes, each chunk of them on some tier."""

from __future__ import annotations

import bisect
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from torch_tiers.memory import events
from torch_tiers.memory.heap import trim_heap
from torch_tiers.memory.pool import MemoryPool
from torch_tiers.quant.blob import Blob, Use
from torch_tiers.storage import Extent, pages
from torch_tiers.tiers.plan.placement import Item, Kind, Tier
from torch_tiers.tiers.runtime.reader import Read

if TYPE_CHECKING:
    from torch_tiers.tiers.runtime.store import Store

Span = tuple[int, int, int]
"""The index of a chunk, and a range of the handle's bytes that lies within it."""

_serials = itertools.count()


class Handle(Blob):
    """Memory is a write-back cache over the disk. The store's lock guards every change.

    Readers take no lock. They hold the tensor of a chunk, and a chunk reaches the disk before it
    leaves memory, so whichever copy they find is right.
    """

    def __init__(
        self, store: Store, name: str, item: Item, position: int, source: Extent | None
    ) -> None:
        super().__init__(item.nbytes, item.granule_bytes, store.device)
        self.store, self.name, self.item, self.position = store, name, item, position
        self.serial = next(_serials)
        self.cuts = store.split.cuts(item)
        self.tiers = [Tier.DISK] * (len(self.cuts) - 1)
        self.heat = [0.0] * len(self.tiers)
        self._source = source
        self._scratch: Extent | None = None
        self._held: dict[int, torch.Tensor] = {}
        self._dirty: set[int] = set()
        self._rewritten: set[int] = set()
        """Chunks whose copy on disk is in the scratch space, not in the source."""
        self._versions = [0] * len(self.tiers)
        self._borrowed = False
        self._counted = dict.fromkeys(Tier, 0)
        weakref.finalize(self, store.ledger.strike, self._counted).atexit = False
        self._count()

    @property
    def pool(self) -> MemoryPool:
        return self.store.pool

    @property
    def source(self) -> Extent | None:
        return None if self._dirty or self._rewritten else self._source

    @property
    def lacks_scratch(self) -> bool:
        """Whether it has bytes that are only in memory, and no space claimed for them on disk."""
        return bool(self._dirty) and self._scratch is None

    def tier_bytes(self, tier: Tier) -> int:
        return self._counted[tier]

    def adopt(self, data: torch.Tensor, *, borrowed: bool) -> None:
        """Starts out as `data`. Memory that is `borrowed` is copied if it stays resident."""
        self._hold_whole(data)
        self._borrowed = borrowed
        if self._source is None:
            self._dirty.update(self._held)
        self.tiers = [Tier.RAM] * len(self.tiers)
        self._count()

    def pieces(self, start: int, stop: int, use: Use) -> Iterator[tuple[int, torch.Tensor]]:
        if (resident := self.resident) is not None:
            if self.item.kind is Kind.ROUTED:
                self._note_use(self.spans(start, stop), use)
            yield start, resident[start:stop]
            return
        spans, store = self.spans(start, stop), self.store
        if self.item.kind is Kind.ROUTED:
            self._note_use(spans, use)
        store.schedule.begin(self, start, stop, use)
        for done, span in enumerate(spans, start=1):
            found = self._find(span)
            if isinstance(found, Read):
                upcoming = itertools.chain(self.reads(spans[done:]), store.schedule.upcoming(use))
                found = store.prefetcher.take(found, upcoming)
            yield span[1], found

    def read(self, start: int, stop: int) -> torch.Tensor:
        if (resident := self.resident) is not None:
            return resident[start:stop]
        found = (self._find(span, staged=False) for span in self.spans(start, stop))
        parts = [part.run() if isinstance(part, Read) else part for part in found]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def write(self, start: int, data: torch.Tensor) -> None:
        with self.store.lock:
            for index, low, high in self.spans(start, start + data.numel()):
                part = data[low - start : high - start]
                if (held := self._held.get(index)) is None:
                    self._write_out(index, low, part)
                else:
                    self._dirty.add(index)
                    held[low - self.cuts[index] : high - self.cuts[index]].copy_(part)

    def like(self, nbytes: int, granule_bytes: int) -> Blob:
        slices = self.nbytes // self.item.slice_bytes if self.item.slice_bytes else 0
        aligned = slices and nbytes % (slices * granule_bytes) == 0
        item = Item(nbytes, granule_bytes, self.item.kind, nbytes // slices if aligned else 0)
        return self.store.allocate(self.name, item, self.position)

    def holds(self, start: int, stop: int) -> bool:
        return all(self.tiers[index] is self.store.near for index, _, _ in self.spans(start, stop))

    def announce(self, ranges: Iterable[tuple[int, int]]) -> None:
        if self.resident is None:
            self.store.announce(self.store.schedule.with_next_stack(self, ranges))

    def make_room(self, nbytes: int) -> None:
        self.store.governor.make_room(self.store, nbytes)

    def settle(self) -> None:
        self.store.settle()

    def spans(self, start: int, stop: int) -> list[Span]:
        cuts = self.cuts
        indices = range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, stop))
        return [(i, max(start, cuts[i]), min(stop, cuts[i + 1])) for i in indices]

    def reads(self, spans: Sequence[Span]) -> Iterator[Read]:
        """The fetches that these spans need."""
        return (found for found in map(self._find, spans) if isinstance(found, Read))

    def shed(self, tiers: Sequence[Tier], spare_bytes: int) -> None:
        """Lets go of the chunks that `tiers` puts on disk.

        Those that stay cannot be views of a whole. If they are not on disk yet and fit in
        `spare_bytes` beside it, they are copied. Otherwise they leave too, until the next `fill`.
        """
        leaving = [index for index in self._held if tiers[index] is Tier.DISK]
        if not leaving:
            return
        staying_bytes = sum(self._held[index].numel() for index in self._dirty.difference(leaving))
        if self.resident is not None and staying_bytes > spare_bytes:
            leaving = list(self._held)
        try:
            for index in self._dirty.intersection(leaving):
                self._write_out(index, self.cuts[index], self._held[index])
                self._dirty.discard(index)
            if self.resident is not None:
                if self._dirty:
                    trim_heap()  # The spare bytes may still be with the heap.
                self._held = {index: _copy(self._held[index]) for index in self._dirty}
                self.resident = self.bound = None
                self._borrowed = False
            for index in leaving:
                self._held.pop(index, None)
        finally:
            self._note_moves()

    def fill(self, tiers: Sequence[Tier]) -> None:
        """Fetches the chunks that `tiers` keeps in memory."""
        try:
            if Tier.DISK not in tiers and (self._borrowed or not self._held):
                self._hold_whole(self._load_whole())
                self._borrowed = False
            for index, tier in enumerate(tiers):
                if tier is not Tier.DISK and index not in self._held:
                    self._held[index] = self._load(index, self.cuts[index], self.cuts[index + 1])
        finally:
            self._note_moves()

    def _find(self, span: Span, *, staged: bool = True) -> torch.Tensor | Read:
        index, start, stop = span
        if (held := self._held.get(index)) is not None:
            return held[start - self.cuts[index] : stop - self.cuts[index]]
        key = self.serial, self._versions[index], start, stop
        extent = self._extent(index)
        if extent is None:
            return pages(stop - start)
        run = functools.partial(self.store.reader.read, self.name, extent, start, stop, staged)
        return Read(key, self.name, run)

    def _extent(self, index: int) -> Extent | None:
        """Where a chunk is on disk. One that has never been written is nowhere."""
        return self._scratch if index in self._rewritten else self._source

    def _load(self, index: int, start: int, stop: int) -> torch.Tensor:
        if (extent := self._extent(index)) is None:
            return pages(stop - start)
        return self.store.reader.read(self.name, extent, start, stop, staged=False)

    def _load_whole(self) -> torch.Tensor:
        if self.resident is not None:
            return _copy(self.resident)
        if len(self._rewritten) in (0, len(self.tiers)):
            return self._load(0, 0, self.nbytes)
        whole = pages(self.nbytes)
        for index, start, stop in self.spans(0, self.nbytes):
            whole[start:stop] = self._load(index, start, stop)
        return whole

    def _hold_whole(self, data: torch.Tensor) -> None:
        with torch.inference_mode(False):
            self._held = {i: data[start:stop] for i, start, stop in self.spans(0, self.nbytes)}
        self.resident, self.bound = data, None

    def _write_out(self, index: int, start: int, data: torch.Tensor) -> None:
        if self._scratch is None:
            self._scratch = self.store.scratch.allocate(self.nbytes)
        low, high = self.cuts[index], self.cuts[index + 1]
        data = data.cpu()
        with events.span("write", self.name, bytes=data.numel()):
            if index not in self._rewritten and data.numel() < high - low and self._source:
                self._scratch.write(low, self._load(index, low, high))
            self._scratch.write(start, data)
        self._rewritten.add(index)
        self._versions[index] += 1
        self.store.bytes_written += data.numel()

    def _note_use(self, spans: list[Span], use: Use) -> None:
        if use is not Use.COPY:
            for index, start, stop in spans:
                self.heat[index] += 1
                self.store.routed_bytes[self.tiers[index]] += stop - start

    def _note_moves(self) -> None:
        before = self._counted[Tier.RAM]
        self.tiers = [Tier.RAM if i in self._held else Tier.DISK for i in range(len(self.tiers))]
        self._count()
        if change := self._counted[Tier.RAM] - before:
            events.moved(self.name, abs(change), *("disk", "ram")[:: 1 if change > 0 else -1])

    def _count(self) -> None:
        now = dict.fromkeys(Tier, 0)
        for index, tier in enumerate(self.tiers):
            now[tier] += self.cuts[index + 1] - self.cuts[index]
        self.store.ledger.enter({tier: now[tier] - self._counted[tier] for tier in Tier})
        self._counted.update(now)


def _copy(data: torch.Tensor) -> torch.Tensor:
    return pages(data.numel()).copy_(data)
