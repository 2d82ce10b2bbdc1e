"""A handle that computes on a GPU, and how the chunks of many change places."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from torch_tiers.memory import events
from torch_tiers.memory.device_link import pinned
from torch_tiers.quant.blob import Use
from torch_tiers.storage import Extent
from torch_tiers.tiers.plan.placement import Item, Kind, Tier
from torch_tiers.tiers.runtime.gpu_copy_queue import Fetch, GpuCopyQueue
from torch_tiers.tiers.runtime.handle import Handle, Span
from torch_tiers.tiers.runtime.reader import Read

if TYPE_CHECKING:
    from torch_tiers.tiers.runtime.store import Store


class GpuHandle(Handle):
    """A held chunk is on the GPU or in pinned RAM. `resident` is all of them, on the GPU.

    Only the conveyor's copies run beside the computation. Moves and writes block.
    """

    def __init__(
        self, store: Store, name: str, item: Item, position: int, source: Extent | None
    ) -> None:
        super().__init__(store, name, item, position, source)
        assert store.conveyor is not None
        self._conveyor: GpuCopyQueue = store.conveyor
        self._gpu = store.conveyor.link.device
        self._unpinned: set[int] = set()
        """Chunks in RAM that are still views of what was adopted."""
        self._is_adopted = False
        """Whether the module may still hold the memory that the chunks on the GPU are views of."""
        self.computes_in_ram = store.split.budget.policy._computes_in_ram

    def adopt(self, data: torch.Tensor, *, borrowed: bool) -> None:
        super().adopt(data, borrowed=borrowed)
        if data.is_cpu:
            self.resident, self._unpinned = None, set(self._held)
        self._is_adopted = not data.is_cpu
        self.tiers = [Tier.RAM if data.is_cpu else Tier.GPU] * len(self.tiers)
        self._count()

    def pieces(self, start: int, stop: int, use: Use) -> Iterator[tuple[int, torch.Tensor]]:
        if self.resident is not None:
            yield from super().pieces(start, stop, use)
            return
        spans, schedule = self.spans(start, stop), self.store.schedule
        if self.item.kind is Kind.ROUTED:
            self._note_use(spans, use)
        if any(self.tiers[index] is not Tier.GPU for index, _, _ in spans):
            schedule.begin(self, start, stop, use)
        for done, span in enumerate(spans, start=1):
            found = self._locate(span)
            if isinstance(found, Fetch):
                rest = itertools.chain([(self, spans[done:])], schedule.upcoming_spans(use))
                found = self._conveyor.take(found, fetches(rest))
            yield span[1], found

    def pieces_in_place(self, start: int, stop: int) -> Iterator[tuple[int, torch.Tensor]]:
        # What was sent ahead for many tokens would keep staging buffers from the reads.
        self._conveyor.trim()
        return super().pieces(start, stop, Use.COMPUTE)

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._joined(start, stop, self.device)

    def read_into_ram(self, start: int, stop: int) -> torch.Tensor:
        return self._joined(start, stop, torch.device("cpu"))

    def write(self, start: int, data: torch.Tensor) -> None:
        with self.store.lock:
            indices = [index for index, _, _ in self.spans(start, start + data.numel())]
            if any(self.tiers[index] is Tier.RAM for index in indices):
                self._conveyor.link.drain()  # A copy that is queued is to see the old bytes.
            try:
                super().write(start, data)
            finally:
                for index in indices:
                    self._versions[index] += 1

    def move(self, index: int, tier: Tier) -> None:
        """Puts one chunk on `tier`. A failure leaves it where it was."""
        start, stop = self.cuts[index], self.cuts[index + 1]
        if tier is Tier.DISK:
            if index in self._dirty:
                self._write_out(index, start, self._held[index])
                self._dirty.discard(index)
            del self._held[index]
        else:
            nbytes = stop - start
            room = self._gpu.allocate(nbytes) if tier is Tier.GPU else pinned(self._gpu, nbytes)
            self._held[index] = self._copy_into(room, index)
        self._unpinned.discard(index)
        self._note_move(index, tier)

    def hold_on_gpu(self) -> None:
        """Puts all chunks on the GPU in one piece, so that one call multiplies them."""
        whole = self._gpu.allocate(self.nbytes)
        for index, start, stop in self.spans(0, self.nbytes):
            self._copy_into(whole[start:stop], index)
        self._hold_whole(whole)
        self._borrowed, self._unpinned = False, set()
        for index in range(len(self.tiers)):
            self._note_move(index, Tier.GPU)

    def break_up(self) -> None:
        """Frees a whole of which only some chunks stay. They go round, as the GPU may be full."""
        if self._is_adopted:
            return
        self._borrowed = False
        staying = [index for index, tier in enumerate(self.tiers) if tier is Tier.GPU]
        for index in staying:
            self.move(index, Tier.RAM if index in self._dirty else Tier.DISK)
        for index in staying:
            self.move(index, Tier.GPU)

    def own(self) -> None:
        """Copies what is left of adopted memory: it may be shared, and in RAM it is not pinned."""
        for index in sorted(self._unpinned):
            self.move(index, Tier.RAM)
        was_adopted, self._is_adopted = self._is_adopted, False
        if was_adopted and self.resident is None:
            self.break_up()
        elif was_adopted and self._borrowed:
            self.hold_on_gpu()

    def _locate(self, span: Span) -> torch.Tensor | Fetch:
        index, start, stop = span
        key = self.serial, self._versions[index], start, stop
        found = self._find(span)
        if isinstance(found, Read) or found.is_cpu:
            return Fetch(key, self.name, stop - start, found)
        return found

    def _joined(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        if (resident := self.resident) is not None:
            return resident[start:stop].to(device)
        found = (self._find(span, staged=False) for span in self.spans(start, stop))
        parts = [(part.run() if isinstance(part, Read) else part).to(device) for part in found]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _copy_into(self, target: torch.Tensor, index: int) -> torch.Tensor:
        if index not in self._held and self._extent(index) is None:
            return target if target.is_cpu else target.zero_()
        found = self._find((index, self.cuts[index], self.cuts[index + 1]), staged=False)
        return target.copy_(found.run() if isinstance(found, Read) else found)

    def _note_move(self, index: int, tier: Tier) -> None:
        if (was := self.tiers[index]) is not tier:
            nbytes = self.cuts[index + 1] - self.cuts[index]
            self.tiers[index] = tier
            self._counted[was] -= nbytes
            self._counted[tier] += nbytes
            self.store.ledger.enter({was: -nbytes, tier: nbytes})
            events.moved(self.name, nbytes, str(was), str(tier))


def fetches(ranges: Iterable[tuple[Handle, Sequence[Span]]]) -> Iterator[Fetch]:
    """The copies that these spans need."""
    for handle, spans in ranges:
        assert isinstance(handle, GpuHandle)
        for span in spans:
            if isinstance(found := handle._locate(span), Fetch):
                yield found


Placed = Sequence[tuple[GpuHandle, Sequence[Tier]]]


def rearrange(store: Store, placed: Placed, fill: bool) -> None:
    """Takes every chunk to its tier, in an order that keeps each tier near its room.

    Without `fill`, what is on disk stays there.
    """
    assert store.conveyor is not None
    placed = [
        (handle, tiers if fill else _unread(handle, tiers))
        for handle, tiers in placed
        if handle.tiers != tiers
    ]
    if any(tier is Tier.RAM for handle, _ in placed for tier in handle.tiers):
        store.conveyor.trim()
    for handle, index in _moves(placed, Tier.RAM, Tier.DISK):
        handle.move(index, Tier.DISK)
    wholes = [(h, tiers) for h, tiers in placed if h.resident is not None and h.tiers != tiers]
    loose = [(handle, tiers) for handle, tiers in placed if handle.resident is None]
    for handle, index in _moves(loose, Tier.GPU, Tier.DISK):
        handle.move(index, Tier.DISK)
    falling = deque([*wholes, *((h, t) for h, t in loose if _moves([(h, t)], Tier.GPU, Tier.RAM))])
    rising = deque((h, t) for h, t in loose if _moves([(h, t)], Tier.RAM, Tier.GPU))
    while rising or falling:
        free_bytes = store.weight_limits.gpu_bytes - store.ledger[Tier.GPU]
        if not falling or (rising and _rising_bytes(*rising[0]) <= free_bytes):
            _rise(*rising.popleft(), (Tier.RAM,))
        else:
            _fall(*falling.popleft())
    for handle, tiers in placed:
        _rise(handle, tiers, (Tier.RAM, Tier.DISK))
    for handle, index in _moves(placed, Tier.DISK, Tier.RAM):
        handle.move(index, Tier.RAM)
    store.conveyor.reads_ahead = store.ledger[Tier.DISK] > 0


def _unread(handle: GpuHandle, tiers: Sequence[Tier]) -> list[Tier]:
    return [now if now is Tier.DISK else new for now, new in zip(handle.tiers, tiers, strict=True)]


def _moves(placed: Placed, source: Tier, target: Tier) -> list[tuple[GpuHandle, int]]:
    return [
        (handle, index)
        for handle, tiers in placed
        for index, pair in enumerate(zip(handle.tiers, tiers, strict=True))
        if pair == (source, target)
    ]


def _rising_bytes(handle: GpuHandle, tiers: Sequence[Tier]) -> int:
    rising = _moves([(handle, tiers)], Tier.RAM, Tier.GPU)
    return sum(handle.cuts[index + 1] - handle.cuts[index] for _, index in rising)


def _rise(handle: GpuHandle, tiers: Sequence[Tier], sources: Sequence[Tier]) -> None:
    if all(tier is Tier.GPU for tier in tiers) and all(now in sources for now in handle.tiers):
        handle.hold_on_gpu()
    for source in sources:
        for _, index in _moves([(handle, tiers)], source, Tier.GPU):
            handle.move(index, Tier.GPU)


def _fall(handle: GpuHandle, tiers: Sequence[Tier]) -> None:
    was_whole = handle.resident is not None
    handle.resident = handle.bound = None
    for target in (Tier.DISK, Tier.RAM):
        for _, index in _moves([(handle, tiers)], Tier.GPU, target):
            handle.move(index, target)
    if was_whole:
        handle.break_up()
