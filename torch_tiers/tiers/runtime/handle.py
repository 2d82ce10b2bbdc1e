"""A weight's bytes, each chunk of them on some tier."""

from __future__ import annotations

import bisect
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol

import torch

from torch_tiers.memory import events
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quant.blob import Blob, Use
from torch_tiers.storage import Allocate, Extent, pages
from torch_tiers.storage.write_queue import WriteQueue
from torch_tiers.tiers.plan.placement import Item, Kind, Tier, tier_totals
from torch_tiers.tiers.runtime.chunk_table import ChunkTable
from torch_tiers.tiers.runtime.disk_copy import DiskCopy
from torch_tiers.tiers.runtime.gpu_copy_queue import GpuCopyQueue
from torch_tiers.tiers.runtime.ledger import Ledger
from torch_tiers.tiers.runtime.read_queue import Lane, Read, ReadQueue
from torch_tiers.tiers.runtime.read_schedule import ReadSchedule, Request
from torch_tiers.tiers.runtime.spare import Spare

Span = tuple[int, int, int]
"""The index of a chunk, and a range of the handle's bytes that lies within it."""

WRITE_SLOTS = 12
"""How many staging buffers may wait to be written."""

_serials = itertools.count()
_AS_IT_IS = nullcontext()


class Owner(Protocol):
    """All that a handle asks of its store, each on behalf of a caller of `Blob`."""

    def allocate(self, name: str, item: Item, position: int) -> Handle: ...

    def make_room(self, nbytes: int) -> None: ...

    def ungoverned(self) -> AbstractContextManager[None]: ...

    def settle(self) -> None: ...

    def recover(self) -> bool: ...


@dataclass(eq=False)
class HandleGroup:
    """The handles under one budget, and what they share."""

    device: torch.device
    near: Tier
    """The tier on which the weights are multiplied."""
    queue: ReadQueue
    weight_lane: Lane
    page_lane: Lane
    copy_queue: GpuCopyQueue | None
    follows_use: bool = True
    """Whether the hottest slices of stacks take the places of the coldest."""
    has_misses: bool = False
    """Whether an expert has been missed that no native call has given a place."""
    has_new_sizes: bool = False
    """Whether a weight has changed its format since the budget was split."""
    ledger: Ledger = field(default_factory=Ledger)
    spare: Spare = field(default_factory=Spare)
    writes: WriteQueue = field(default_factory=WriteQueue)
    schedule: ReadSchedule = field(default_factory=ReadSchedule)
    by_serial: weakref.WeakValueDictionary[int, Handle] = field(
        default_factory=weakref.WeakValueDictionary
    )
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Guards every change to a handle, and the state of the mover and the governors."""

    def in_order(self) -> list[Handle]:
        """The living handles, brought up to date, in the order of the module's structure."""
        with self.lock:
            handles = sorted(self.by_serial.values(), key=lambda h: (h.position, h.serial))
            for handle in handles:
                handle.catch_up()
            return handles

    def note_structure(self, handles: list[Handle]) -> None:
        """Takes all the handles, in order and newly placed, to tell what follows each."""
        for first, second in itertools.pairwise(handles):
            is_next = second.position == first.position + 1
            is_pair = is_next and first.item.slices == second.item.slices > 0
            first.next_stack = (second.serial, second.item.slice_bytes) if is_pair else None
        streamed = (h for h in handles if h.tier_bytes(self.near) < h.nbytes)
        dense = [(h.serial, h.nbytes) for h in streamed if h.item.kind is Kind.DENSE]
        self.schedule.set_structure(dense)

    def upcoming_spans(self, use: Use) -> Iterator[tuple[Handle, list[Span]]]:
        for request in self.schedule.upcoming(use):
            handle = self.by_serial.get(request.serial)
            if handle is not None and handle.table.is_lent:
                return  # From here on the native library reads ahead.
            if handle is not None and handle.resident is None:
                yield handle, handle.spans(request.start, request.stop)

    def upcoming_reads(self, use: Use) -> Iterator[Read]:
        for handle, spans in self.upcoming_spans(use):
            yield from handle.reads(spans)


class Handle(Blob):
    """Memory is a write-back cache over the disk. The group's lock guards every change.

    Readers take no lock. They hold the tensor of a chunk, and a chunk reaches the disk before it
    leaves memory, so whichever copy they find is right. Only the mover calls `move`, `hold_whole`
    and `break_up`. A stack differs: native calls exchange its chunks in the table that they are
    lent, so its readers first take that table back.
    """

    def __init__(
        self, store: Owner, group: HandleGroup, item: Item, position: int, disk: DiskCopy
    ) -> None:
        super().__init__(item.nbytes, item.granule_bytes, group.device)
        self.store, self.item, self.position = store, item, position
        self.name, self.cuts, self.serial = disk.name, disk.cuts, next(_serials)
        self.tiers = [Tier.DISK] * (len(self.cuts) - 1)
        self.is_borrowed = False
        """Whether `resident` is another's memory, which is to be copied if it stays."""
        self.next_stack: tuple[int, int] | None = None
        """The serial and the slices' size of the stack that has the rest of its experts."""
        self.disk, self.table = disk, ChunkTable(len(self.tiers))
        self.table_address = self.table.address
        self._group, self.pool = group, group.weight_lane.pool
        self._held: dict[int, torch.Tensor] = {}
        self._dirty: set[int] = set()
        self._versions = [0] * len(self.tiers)
        self._counted = dict.fromkeys(Tier, 0)
        weakref.finalize(self, group.ledger.subtract, self._counted).atexit = False
        self._count()

    @property
    def source(self) -> Extent | None:
        return None if self._dirty or self.disk.rewritten else self.disk.source

    @property
    def lacks_scratch(self) -> bool:
        """Whether it has bytes that are only in memory, and no space claimed for them on disk."""
        return bool(self._dirty) and not self.disk.has_scratch

    def tier_bytes(self, tier: Tier) -> int:
        return self._counted[tier]

    def chunk_bytes(self, indices: Iterable[int]) -> int:
        return sum(self.cuts[index + 1] - self.cuts[index] for index in indices)

    def adopt(self, data: torch.Tensor, *, borrowed: bool) -> None:
        """Starts out as `data`. Memory that is `borrowed` is copied if it stays resident."""
        self._view_whole(data)
        self.is_borrowed = borrowed
        if self.disk.source is None:
            self._dirty.update(self._held)
        self.tiers = self._tiers_now()
        self._count()

    def release_adopted(self) -> None:
        """Says that the module has let go of what was adopted. On the CPU that changes nothing."""

    def pieces(self, start: int, stop: int, use: Use) -> Iterator[tuple[int, torch.Tensor]]:
        if (resident := self.resident) is not None:
            if self.item.kind is Kind.ROUTED:
                self._note_use(self.spans(start, stop), use)
            yield start, resident[start:stop]
            return
        spans, group = self.spans(start, stop), self._group
        if self.table.is_lent or self.item.kind is Kind.ROUTED:
            with self._taken_back():
                self._note_use(spans, use)
        group.schedule.begin(self.serial, self.item, start, stop, use)
        for done, span in enumerate(spans, start=1):
            found = self._find(span)
            if isinstance(found, Read):
                upcoming = itertools.chain(self.reads(spans[done:]), group.upcoming_reads(use))
                found = group.queue.take(group.weight_lane, found, upcoming)
            yield span[1], found

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._joined(start, stop, self.device)

    def read_into_ram(self, start: int, stop: int) -> torch.Tensor:
        return self._joined(start, stop, torch.device("cpu"))

    def read_soon(self, start: int, stop: int) -> list[torch.Tensor | Future[torch.Tensor]]:
        """The range's chunks on the CPU, or their reads. It leaves the weights' lane alone."""
        found = map(self._find, self.spans(start, stop))
        return [self._group.queue.submit(x) if isinstance(x, Read) else x for x in found]

    def write(self, start: int, data: torch.Tensor) -> None:
        self._write(start, data, None)

    def write_behind(self, start: int, data: torch.Tensor) -> None:
        """As `write`, but the disk may take `data` later, which must not change from now on."""
        if self._group.near is Tier.GPU:
            self.write(start, data)
            return
        # Outside the group's lock, which every large product takes.
        self._group.writes.drain((WRITE_SLOTS - 1) * self._group.weight_lane.slot_bytes)
        self._write(start, data, self._group.writes)

    def finish_writes(self) -> None:
        """Waits for all that its group has written behind, or raises why that cannot be done."""
        self._group.writes.drain()

    def _write(self, start: int, data: torch.Tensor, behind: WriteQueue | None) -> None:
        with self._group.lock:
            self.take_back()
            self._group.spare.drop(self)
            for index, low, high in self.spans(start, start + data.numel()):
                part = data[low - start : high - start]
                if (held := self._held.get(index)) is None:
                    self._write_out(index, low, part, behind)
                else:
                    self._dirty.add(index)
                    held[low - self.cuts[index] : high - self.cuts[index]].copy_(part)

    def like(self, nbytes: int, granule_bytes: int) -> Blob:
        slices = self.item.slices
        aligned = slices and nbytes % (slices * granule_bytes) == 0
        item = Item(nbytes, granule_bytes, self.item.kind, nbytes // slices if aligned else 0)
        return self.store.allocate(self.name, item, self.position)

    def holds(self, start: int, stop: int) -> bool:
        return all(self.tiers[index] is self._group.near for index, _, _ in self.spans(start, stop))

    def announce(self, ranges: Iterable[tuple[int, int]], in_place: bool) -> None:
        """Also fetches the same slices of the stack beside it: an expert spans both."""
        if self.resident is not None or (in_place and not self._counted[Tier.DISK]):
            return
        requests = [Request(self.serial, start, stop) for start, stop in ranges]
        if (next_stack := self.next_stack) is not None:
            serial, size = next_stack
            starts = [request.start // self.item.slice_bytes * size for request in requests]
            requests += [Request(serial, start, start + size) for start in starts]
        self.prefetch(requests, Use.COMPUTE, in_place)

    def prefetch(self, requests: Iterable[Request], use: Use, in_place: bool = False) -> None:
        """Starts to fetch ranges, of any handles of its group, that this thread will ask for."""
        self._group.schedule.announce(requests)
        self._group.queue.expect(self._group.weight_lane, self._group.upcoming_reads(use))

    def make_room(self, nbytes: int) -> None:
        self.store.make_room(nbytes)

    def for_caller(self) -> AbstractContextManager[None]:
        return self.store.ungoverned() if self._group.near is Tier.RAM else _AS_IT_IS

    def offer_unpacked(self, values: torch.Tensor) -> None:
        with self._group.lock:
            self._group.spare.keep(self, values)

    def settle(self) -> None:
        self.store.settle()

    def settle_soon(self) -> None:
        self._group.has_new_sizes = True

    def spans(self, start: int, stop: int) -> list[Span]:
        cuts = self.cuts
        indices = range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, stop))
        return [(i, max(start, cuts[i]), min(stop, cuts[i + 1])) for i in indices]

    def reads(self, spans: Sequence[Span]) -> Iterator[Read]:
        """The fetches that these spans need."""
        return (found for found in map(self._find, spans) if isinstance(found, Read))

    def lend(self) -> None:
        """Fills `table`, for native calls under the group's lock."""
        if not self.table.is_lent:
            is_cache = self.item.kind is Kind.ROUTED and self._group.follows_use
            clean = self._held.keys() - self._dirty if is_cache and self.resident is None else ()
            self.table.lend(self.serial, self.disk, self._held, clean)

    def catch_up(self) -> None:
        """Takes over what native calls have done to a stack."""
        if self.item.kind is Kind.ROUTED and any(uses := self.table.new_uses()):
            self._group.ledger.routed_bytes.update({Tier.RAM: uses[0], Tier.DISK: uses[1]})
            if self.table.is_lent:
                self.table.catch_up(self._held)
                self._note_moves()

    def take_back(self) -> None:
        if self.table.is_lent:
            self.catch_up()
            self.table.take_back()

    def after_fork(self) -> None:
        """Runs in the child, whose native calls must not read its parent's scratch unchecked."""
        if self.disk.rewritten:
            self.take_back()

    def move(self, indices: Collection[int], tier: Tier) -> None:
        """Puts chunks of a handle that is not whole on `tier`. A failure loses no chunk."""
        if not indices:
            return
        with self._moving():
            if tier is Tier.DISK:
                self._flush(indices)
            for index in indices:
                if tier is Tier.DISK:
                    del self._held[index]
                else:
                    self._held[index] = self._chunk_on(tier, index)

    def hold_whole(self) -> None:
        """Puts all chunks on the near tier in one new piece, so that one call multiplies them."""
        with self._moving():
            self._view_whole(self._whole_copy())
            self.is_borrowed = False

    def break_up(self, tiers: Sequence[Tier], spare_bytes: int) -> None:
        """Frees a whole, of which `tiers` keeps only some chunks on the near tier, or none.

        Those that stay cannot be views of it. If they are not on disk yet and fit in `spare_bytes`
        beside it, they are copied. Otherwise they leave too, until the mover fetches them.
        """
        kept = {index for index in self._dirty if tiers[index] is not Tier.DISK}
        if self.chunk_bytes(kept) > spare_bytes:
            kept = set()
        with self._moving():
            self._flush(self._dirty - kept)
            if kept:
                trim_heap()  # The spare bytes may still be with the heap.
            self._held = {index: _copy(self._held[index]) for index in kept}
            self.resident = self.bound = None
            self.is_borrowed = False

    def _chunk_on(self, tier: Tier, index: int) -> torch.Tensor:
        return self.disk.load(index)

    def _whole_copy(self) -> torch.Tensor:
        return self.disk.load_whole() if self.resident is None else _copy(self.resident)

    def _find(self, span: Span, allocate: Allocate | None = None) -> torch.Tensor | Read:
        index, start, stop = span
        with self._taken_back() if self.item.kind is Kind.ROUTED else _AS_IT_IS:
            if (held := self._held.get(index)) is not None:
                return held[start - self.cuts[index] : stop - self.cuts[index]]
        key = self.serial, self._versions[index], start, stop
        if (extent := self.disk.extent(index)) is None:
            return pages(stop - start)
        return Read(self.name, extent, start, stop, allocate or self._group.weight_lane.buffer, key)

    @contextmanager
    def _taken_back(self) -> Iterator[None]:
        with self._group.lock:
            self.take_back()
            yield

    @contextmanager
    def _moving(self) -> Iterator[None]:
        """Around a change to `_held`, which is booked even if it fails half way."""
        self.take_back()
        try:
            yield
        finally:
            self._note_moves()

    def _fetch_now(self, span: Span) -> torch.Tensor:
        found = self._find(span, pages)
        return self._group.queue.read(found) if isinstance(found, Read) else found

    def _joined(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        if (resident := self.resident) is not None:
            return resident[start:stop].to(device)
        parts = [self._fetch_now(span).to(device) for span in self.spans(start, stop)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _view_whole(self, data: torch.Tensor) -> None:
        with torch.inference_mode(False):
            self._held = {i: data[start:stop] for i, start, stop in self.spans(0, self.nbytes)}
        self.resident, self.bound = data, None

    def _flush(self, indices: Iterable[int]) -> None:
        for index in sorted(self._dirty.intersection(indices)):
            self._write_out(index, self.cuts[index], self._held[index])
            self._dirty.discard(index)

    def _write_out(
        self, index: int, start: int, data: torch.Tensor, behind: WriteQueue | None = None
    ) -> None:
        self.disk.write(index, start, data, behind)
        self._versions[index] += 1
        self._group.ledger.bytes_written += data.numel()

    def _note_use(self, spans: list[Span], use: Use) -> None:
        if use is not Use.COPY and self.item.kind is Kind.ROUTED:
            for index, start, stop in spans:
                self.table.heat[index] += 1
                self._group.has_misses |= self.tiers[index] > self._group.near
                self._group.ledger.routed_bytes[self.tiers[index]] += stop - start

    def _tiers_now(self) -> list[Tier]:
        held = map(self._held.get, range(len(self.tiers)))
        return [Tier.DISK if x is None else Tier.RAM if x.is_cpu else Tier.GPU for x in held]

    def _note_moves(self) -> None:
        before, self.tiers = self.tiers, self._tiers_now()
        self._count()
        moved: Counter[tuple[Tier, Tier]] = Counter()
        for index, (was, now) in enumerate(zip(before, self.tiers, strict=True)):
            if was is not now:
                moved[was, now] += self.cuts[index + 1] - self.cuts[index]
        for (was, now), nbytes in moved.items():
            events.moved(self.name, nbytes, str(was), str(now))

    def _count(self) -> None:
        now = tier_totals([self.cuts], [self.tiers])
        self._group.ledger.add({tier: now[tier] - self._counted[tier] for tier in Tier})
        self._counted.update(now)


def _copy(data: torch.Tensor) -> torch.Tensor:
    return pages(data.numel()).copy_(data)
