"""A handle that computes on a GPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NoReturn

import torch

from torch_tiers.errors import TiersError
from torch_tiers.memory.device_link import pinned
from torch_tiers.memory.slabs import Slabs
from torch_tiers.quant import holds
from torch_tiers.quant.blob import Use
from torch_tiers.tiers.plan.placement import Item, Kind, Tier
from torch_tiers.tiers.runtime.disk_copy import DiskCopy
from torch_tiers.tiers.runtime.gpu_copy_queue import Fetch, GpuCopyQueue
from torch_tiers.tiers.runtime.handle import Handle, HandleGroup, Owner, Span
from torch_tiers.tiers.runtime.read_queue import Read
from torch_tiers.tiers.runtime.read_schedule import Request


class _LeftInParent(dict[int, torch.Tensor]):
    """A handle's chunks in a forked child, where pinned RAM reads as zeros."""

    def __getitem__(self, *_: object) -> NoReturn:
        raise TiersError(
            "A forked child cannot use weights that are offloaded for a GPU, since pinned RAM "
            "stays with the parent. Use the spawn start method, or load the model in the child."
        )

    get = __getitem__


class GpuHandle(Handle):
    """A held chunk is on the GPU or in pinned RAM. `resident` is all of them, on the GPU.

    Only the copy queue's copies run beside the computation. Moves and writes block.
    """

    def __init__(
        self, store: Owner, group: HandleGroup, item: Item, position: int, disk: DiskCopy
    ) -> None:
        super().__init__(store, group, item, position, disk)
        self._all_spans = super().spans(0, self.nbytes)
        assert group.copy_queue is not None
        self._copy_queue = group.copy_queue
        self._gpu = group.copy_queue.link.device
        self._slabs = Slabs(self._gpu, group.copy_queue.repacking_bytes)
        self._unpinned: set[int] = set()
        """Chunks that, if they are in RAM, are still views of what was adopted."""
        self._is_adopted = False
        """Whether the module may still hold the memory that the chunks on the GPU are views of."""
        self._is_shared = False
        """Whether others use that memory too. Its copy has to wait for `release_adopted`."""

    def adopt(self, data: torch.Tensor, *, borrowed: bool) -> None:
        super().adopt(data, borrowed=False)
        if data.is_cpu:
            self.resident, self._unpinned = None, set(self._held)
        self._is_adopted, self._is_shared = not data.is_cpu, borrowed

    def release_adopted(self) -> None:
        """Copies what is left of adopted memory: it may be shared, and in RAM it is not pinned."""
        self.move([i for i in self._indices_on(Tier.RAM) if i in self._unpinned], Tier.RAM)
        was_adopted, self._is_adopted = self._is_adopted, False
        if was_adopted and self.resident is None:
            self._copy_round()
        elif was_adopted and self._is_shared:
            self.hold_whole()

    def pieces(self, start: int, stop: int, use: Use) -> Iterator[tuple[int, torch.Tensor]]:
        if self.resident is not None:
            yield from super().pieces(start, stop, use)
            return
        spans, group = self.spans(start, stop), self._group
        is_whole = spans is self._all_spans
        if self.item.kind is Kind.ROUTED:
            self._note_use(spans, use)
        if (is_whole and self._counted[Tier.GPU] < self.nbytes) or not self.holds(start, stop):
            group.schedule.begin(self.serial, self.item, start, stop, use)
        for done, span in enumerate(spans, start=1):
            found = self._locate(span)
            if isinstance(found, Fetch):
                upcoming = functools.partial(self._upcoming, spans, done, use)
                found = self._copy_queue.take(found, upcoming)
            yield span[1], found

    def pieces_in_place(self, start: int, stop: int) -> Iterator[tuple[int, torch.Tensor]]:
        # What was sent ahead for many tokens would keep staging buffers from the reads.
        if self.item.kind is not Kind.ROUTED or self._counted[Tier.DISK]:
            self._copy_queue.trim()
        return super().pieces(start, stop, Use.COMPUTE)

    def picked(self, indices: list[int]) -> list[torch.Tensor]:
        """The chunks that a router has picked, each on the GPU or in RAM."""
        spans, held = [self._all_spans[index] for index in indices], self._held
        self._note_use(spans, Use.COMPUTE)
        return [self._fetch_now(s) if (found := held.get(s[0])) is None else found for s in spans]

    def chunks(self) -> list[tuple[int, torch.Tensor | Fetch]]:
        """Each one's offset, and its memory on the GPU or its way there, for a `Hold` to keep."""
        return [(span[1], self._locate(span)) for span in self._all_spans]

    @property
    def copy_queue(self) -> GpuCopyQueue:
        return self._copy_queue

    def spans(self, start: int, stop: int) -> list[Span]:
        return self._all_spans if stop - start == self.nbytes else super().spans(start, stop)

    def prefetch(self, requests: Iterable[Request], use: Use, in_place: bool = False) -> None:
        if in_place:
            return super().prefetch(requests, use)
        self._group.schedule.announce(requests)
        return self._copy_queue.expect(_fetches(self._group.upcoming_spans(use)))

    def send(self, result: torch.Tensor) -> torch.Tensor:
        return self._copy_queue.send(result)

    def note_even_use(self, share: float) -> None:
        self.table.change_heat(added=share)
        self._group.ledger.routed_bytes[Tier.GPU] += round(share * self.nbytes)

    def recover(self) -> bool:
        return self.store.recover()

    def write(self, start: int, data: torch.Tensor) -> None:
        with self._group.lock:
            indices = [index for index, _, _ in self.spans(start, start + data.numel())]
            if any(self.tiers[index] is Tier.RAM for index in indices):
                self._copy_queue.link.drain()  # A copy that is queued is to see the old bytes.
            try:
                super().write(start, data)
            finally:
                for index in indices:
                    self._versions[index] += 1
                if self.resident is None:  # What has been sent ahead to a slot is out of date.
                    holds.release_all()

    def move(self, indices: Collection[int], tier: Tier) -> None:
        if self.item.kind is not Kind.ROUTED or not indices:
            super().move(indices, tier)
            return
        with self._moving():
            if tier is Tier.GPU:
                for index in indices:
                    self._held[index] = self._chunk_on(tier, index)
                    self._slabs.add(self._held, index)
            else:
                try:
                    super().move(indices, tier)
                finally:
                    self._slabs.repack(self._held)

    def break_up(self, tiers: Sequence[Tier], spare_bytes: int) -> None:
        """The chunks that stay leave too, and come back at once, since the GPU may be full."""
        self.resident = self.bound = None
        for target in (Tier.DISK, Tier.RAM):
            self.move([index for index, tier in enumerate(tiers) if tier is target], target)
        if not self._is_adopted:
            self._copy_round()

    def after_fork(self) -> None:
        if self.resident is None:
            self.take_back()
            self._held = _LeftInParent(self._held)

    def _note_moves(self) -> None:
        super()._note_moves()
        if self.item.kind is not Kind.ROUTED:  # Experts are looked up anew for each token.
            holds.release_all()

    def _copy_round(self) -> None:
        """Gives each chunk on the GPU memory of its own, without ever holding it there twice."""
        staying = self._indices_on(Tier.GPU)
        self.move([index for index in staying if index in self._dirty], Tier.RAM)
        self.move([index for index in staying if index not in self._dirty], Tier.DISK)
        self.move(staying, Tier.GPU)

    def _indices_on(self, tier: Tier) -> list[int]:
        return [index for index, now in enumerate(self.tiers) if now is tier]

    def _chunk_on(self, tier: Tier, index: int) -> torch.Tensor:
        nbytes = self.cuts[index + 1] - self.cuts[index]
        if tier is Tier.GPU:
            target = self._gpu.allocate(nbytes)
        elif self.item.kind is Kind.ROUTED:
            target = self._copy_queue.slices.empty(nbytes, torch.uint8)
        else:
            target = pinned(self._gpu, nbytes)
        self._copy_into(target, index)
        self._unpinned.discard(index)
        return target

    def _whole_copy(self) -> torch.Tensor:
        whole = self._gpu.allocate(self.nbytes)
        for index, start, stop in self.spans(0, self.nbytes):
            self._copy_into(whole[start:stop], index)
        self._is_shared, self._unpinned = False, set()
        self._slabs.clear()
        return whole

    def _copy_into(self, target: torch.Tensor, index: int) -> None:
        if index in self._held or self.disk.extent(index) is not None:
            target.copy_(self._fetch_now((index, self.cuts[index], self.cuts[index + 1])))
        elif not target.is_cpu or self.item.kind is Kind.ROUTED:
            target.zero_()

    def _upcoming(self, spans: list[Span], done: int, use: Use) -> Iterator[Fetch]:
        return _fetches(itertools.chain([(self, spans[done:])], self._group.upcoming_spans(use)))

    def _locate(self, span: Span) -> torch.Tensor | Fetch:
        index, start, stop = span
        key = self.serial, self._versions[index], start, stop
        found: torch.Tensor | Read | None = self._held.get(index)
        if found is None or span is not self._all_spans[index]:
            found = self._find(span)
        if isinstance(found, Read) or found.is_cpu:
            return Fetch(key, self.name, stop - start, found)
        return found


def _fetches(ranges: Iterable[tuple[Handle, Sequence[Span]]]) -> Iterator[Fetch]:
    """The copies that these spans need."""
    for handle, spans in ranges:
        assert isinstance(handle, GpuHandle)
        for span in spans:
            if isinstance(found := handle._locate(span), Fetch):
                yield found
