"""Pages: runs of bytes that are filled once and then only read, as those of a KV cache are.

An open page is being filled, on the device that computes. A sealed one never changes again, so it
may move to any tier, is written to disk at most once, and can be shared by copies of a cache.
"""

from __future__ import annotations

import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor

from torch_tiers._base.mappings import mapping
from torch_tiers._base.units import KiB
from torch_tiers.errors import BudgetError, StorageError
from torch_tiers.storage import Allocate, Scratch, pages
from torch_tiers.tiers.plan.placement import Tier, TierBytes
from torch_tiers.tiers.runtime.handle import HandleGroup
from torch_tiers.tiers.runtime.ledger import Ledger
from torch_tiers.tiers.runtime.native_reads import NativeReads, PageCopy
from torch_tiers.tiers.runtime.read_queue import Read

_NO_LIMITS = TierBytes(1 << 62, 1 << 62)
# Growth by less than this, in all layers together, is not worth a measurement of the process.
_NOTABLE_BYTES = 512 * KiB
_serials = itertools.count()


class Prefixes(Protocol):
    def forget_oldest(self) -> bool:
        """False if it keeps none."""


class Page:
    """`data` is None while the page is on disk. A reader holds the tensor that it has found."""

    __slots__ = (
        *("__weakref__", "_ledger", "counted_bytes", "data", "disk"),
        *("is_open", "nbytes", "serial", "tick", "tier"),
    )

    def __init__(self, data: Tensor, tick: int, ledger: Ledger | None) -> None:
        self.data: Tensor | None = data
        self.disk: PageCopy | None = None
        self.nbytes, self.is_open = data.numel(), True
        self.tick = tick
        """When it was last in use. The pages of an idle cache leave memory first."""
        self.serial, self.tier = next(_serials), Tier.RAM if data.is_cpu else Tier.GPU
        self.counted_bytes, self._ledger = 0, ledger

    def count(self, tier: Tier, nbytes: int) -> None:
        """From now on it takes `nbytes` of `tier`."""
        if self._ledger is not None:
            self._ledger.subtract({self.tier: self.counted_bytes})
            self._ledger.add({tier: nbytes})
        self.tier, self.counted_bytes = tier, nbytes

    def read(self) -> Tensor:
        """A sealed page's bytes in RAM. Any thread may ask, since it uses no lane."""
        if (data := self.data) is not None:
            return data.cpu()
        assert self.disk is not None
        return self.disk.extent.read(0, self.nbytes)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then the modules' globals may be gone.
            self.count(self.tier, 0)


class PageSpace:
    """Pages under no budget, which stay where they were made."""

    __slots__ = ()
    tick = moves = 0

    def open(self, nbytes: int, device: torch.device) -> Page:
        """A page of zeros. In RAM it takes memory only as it is filled."""
        return Page(_zeros(nbytes, device), self.tick, None)

    def holding(self, data: Tensor) -> Page:
        """A sealed page that takes over these bytes."""
        page = self.open(data.numel(), data.device)
        page.data = data
        page.count(page.tier, page.nbytes)
        self.seal([page])
        return page

    def make_room(self, nbytes: int) -> None:
        """So many bytes are about to be allocated."""

    def next_call(self) -> None:
        """Pages count as idle until they are given the new tick."""

    def is_notable(self, nbytes: int) -> bool:
        """Whether the budget should hear that pages are about to grow by so much."""
        return nbytes >= _NOTABLE_BYTES

    def seal(self, full: Iterable[Page]) -> None:
        for page in full:
            page.is_open = False

    def fetch(self, page: Page, upcoming: Iterable[Page] = ()) -> Tensor:
        """A page's bytes in some memory. Those of `upcoming` will be asked for next."""
        assert page.data is not None
        return page.data


class PageStore(PageSpace):
    """Pages under a store's budget. The group's lock guards every move."""

    # Without a `__dict__`, a search for the tensors that a cache holds ends here.
    __slots__ = (
        *("_caps", "_group", "_limits", "_make_room", "_native_reads"),
        *("_scratch", "_sealed", "_untold_bytes", "ledger", "moves", "prefixes", "tick"),
    )

    def __init__(
        self,
        group: HandleGroup,
        native_reads: NativeReads,
        scratch: Scratch,
        make_room: weakref.WeakMethod[Callable[[int], None]],
    ) -> None:
        self.ledger, self.tick, self._untold_bytes = Ledger(), 0, 0
        self.moves = 0
        """Rises before any page changes its place."""
        self.prefixes: weakref.WeakSet[Prefixes] = weakref.WeakSet()
        """Those who keep idle pages, which then get only the room that the weights leave."""
        self._group, self._make_room = group, make_room
        # A file of their own closes with the last page. A cap must see all that is written.
        self._scratch = Scratch(scratch.folder) if scratch.limit_bytes is None else scratch
        self._sealed: weakref.WeakSet[Page] = weakref.WeakSet()
        self._limits = self._caps = _NO_LIMITS
        """What the plan leaves the pages, and what measured memory does."""
        self._native_reads = native_reads

    @property
    def total_bytes(self) -> int:
        return sum(self.ledger[tier] for tier in Tier)

    @property
    def claimed_bytes(self) -> int:
        """What may push weights out of memory."""
        idle = (page for page in self._sealed if page.tick < self.tick) if self.prefixes else ()
        with self._group.lock:
            return self.total_bytes - sum(page.counted_bytes for page in idle)

    def open(self, nbytes: int, device: torch.device) -> Page:
        """Others spill first, so a full disk is found before a call has changed anything."""
        with self._group.lock:
            self._lower()
        return Page(_zeros(nbytes, device), self.tick, self.ledger)

    def make_room(self, nbytes: int) -> None:
        if (make_room := self._make_room()) is not None:
            make_room(nbytes)

    def is_notable(self, nbytes: int) -> bool:
        untold_bytes = self._untold_bytes + nbytes
        is_notable = super().is_notable(untold_bytes)
        self._untold_bytes = 0 if is_notable else untold_bytes
        return is_notable

    def seal(self, full: Iterable[Page]) -> None:
        with self._group.lock:
            for page in full:
                page.is_open = False
                self._sealed.add(page)

    def fetch(self, page: Page, upcoming: Iterable[Page] = ()) -> Tensor:
        if (data := page.data) is not None:
            return data
        lane = self._group.page_lane
        reads = (_read(each, lane.buffer) for each in upcoming if each.data is None)
        return self._group.queue.take(lane, _read(page, lane.buffer), reads)

    def next_call(self) -> None:
        self.tick += 1

    def limit(self, limits: TierBytes, growth_bytes: int) -> None:
        """From now on the pages may take so much, with `growth_bytes` that are yet to be written.

        Those in use come back if that leaves room.
        """
        near = self._group.near
        with self._group.lock:
            self._limits = limits.replacing(near, max(limits[near] - growth_bytes, 0))
            try:
                self._lower()
                if any(self.ledger[tier] for tier in Tier if tier > near):
                    self._lift()
            finally:
                self._limits = limits

    def give_way(self, tier: Tier, nbytes: int) -> None:
        """Frees `nbytes` of a tier if it can, and keeps them free until `regain`."""
        if held_bytes := self.ledger[tier]:
            self._caps = self._caps.replacing(tier, max(held_bytes - nbytes, 0))
            self._lower(is_needed=False)

    def regain(self, tier: Tier, free_bytes: int) -> bool:
        """Takes free memory at the next `limit`. Returns whether it had given any up."""
        if self._caps[tier] == _NO_LIMITS[tier]:
            return False
        cap_bytes = self.ledger[tier] + free_bytes
        is_over = cap_bytes >= min(self.total_bytes, self._limits[tier])
        self._caps = self._caps.replacing(tier, _NO_LIMITS[tier] if is_over else cap_bytes)
        return True

    def _free_bytes(self, tier: Tier) -> int:
        return min(self._limits[tier], self._caps[tier]) - self.ledger[tier]

    def _ranked(self, tier: Tier) -> list[Page]:
        """The last to leave is first. Layers grow in step, so the newest pages are of them all."""
        on_tier = (page for page in self._sealed if page.tier is tier)
        return sorted(on_tier, key=lambda page: (-page.tick, page.serial))

    def _lower(self, *, is_needed: bool = True) -> None:
        """Pages that cannot be written stay, and the governor tells of them.

        A full disk is an error only if that `is_needed` for the cache in use to go on.
        """
        for tier in Tier.GPU, Tier.RAM:
            while not self._try_to_lower(tier, is_needed):
                pass

    def _try_to_lower(self, tier: Tier, is_needed: bool) -> bool:
        """False if the disk had no room, and a prefix has been forgotten to make some."""
        leaving = self._ranked(tier) if self._free_bytes(tier) < 0 else []
        try:
            while leaving and self._free_bytes(tier) < 0:
                self._take_down(leaving[-1])
                leaving.pop()
        except (BudgetError, StorageError) as error:
            is_in_use = leaving[0].tick == self.tick
            leaving.clear()
            traceback.clear_frames(error.__traceback__)  # They hold a page too.
            if any(each.forget_oldest() for each in self.prefixes):
                return False
            if is_needed and is_in_use and not isinstance(error, BudgetError):
                raise
        return True

    def _lift(self) -> None:
        near = self._group.near
        idle = [page for page in self._ranked(near) if page.tick < self.tick]
        away = [page for tier in Tier if tier > near for page in self._ranked(tier)]
        with suppress(BudgetError, StorageError):  # These moves only save time.
            for page in (page for page in away if page.tick == self.tick):
                while idle and self._free_bytes(near) < page.nbytes:
                    if (other := idle.pop()).tier is near:
                        self._take_down(other)
                if self._free_bytes(near) >= page.nbytes:
                    # The heap may still hold what the last prompt has freed.
                    self.make_room(page.nbytes)
                if self._free_bytes(near) < page.nbytes:
                    return
                data = self._group.queue.read(_read(page)) if page.data is None else page.data
                self.moves += 1
                with torch.inference_mode(False):
                    page.data = data.to(self._group.device)
                page.count(near, page.nbytes)

    def _take_down(self, page: Page) -> None:
        """Moves a page to the next tier that has room. A failure leaves it where it is."""
        data = page.data
        assert data is not None
        self.moves += 1
        if page.tier is Tier.GPU:
            data = pages(page.nbytes).copy_(data)
            if self._free_bytes(Tier.RAM) >= page.nbytes:
                page.data = data
                return page.count(Tier.RAM, page.nbytes)
        if page.disk is None:
            extent = self._scratch.allocate(page.nbytes)
            extent.write(0, data)
            page.disk = PageCopy(page.serial, extent, self._native_reads)
            self._group.ledger.bytes_written += page.nbytes
        page.data = None
        return page.count(Tier.DISK, page.nbytes)


def _read(page: Page, allocate: Allocate = pages) -> Read:
    assert page.disk is not None
    return Read(page.disk.NAME, page.disk.extent, 0, page.nbytes, allocate, page.serial)


def _zeros(nbytes: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        if device.type == "cpu":
            return torch.frombuffer(mapping(nbytes, is_sparse=True), dtype=torch.uint8)
        return torch.zeros(nbytes, dtype=torch.uint8, device=device)
