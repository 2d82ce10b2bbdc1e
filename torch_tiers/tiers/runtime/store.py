"""The handles under one budget, and the means to move their chunks."""

from __future__ import annotations

import dataclasses
import math
import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Mapping

import torch

from torch_tiers.memory import events
from torch_tiers.memory.device import open_device
from torch_tiers.memory.device_link import Link, PinnedPool
from torch_tiers.memory.heap import trim_heap
from torch_tiers.memory.pool import MemoryPool
from torch_tiers.quant.blob import Use
from torch_tiers.storage import Extent, Scratch, pages
from torch_tiers.tiers.plan.budget_split import BudgetSplit
from torch_tiers.tiers.plan.placement import Item, Kind, Tier, TierBytes
from torch_tiers.tiers.plan.policies import Heat
from torch_tiers.tiers.runtime.governor import Governor
from torch_tiers.tiers.runtime.gpu_copy_queue import GpuCopyQueue
from torch_tiers.tiers.runtime.gpu_governor import GpuGovernor
from torch_tiers.tiers.runtime.gpu_handle import GpuHandle, fetches, rearrange
from torch_tiers.tiers.runtime.handle import Handle
from torch_tiers.tiers.runtime.read_schedule import Schedule
from torch_tiers.tiers.runtime.reader import Prefetcher

# A resident slice keeps its place against one that is up to this much hotter.
_INCUMBENCY = 1.25
_COOLING = 0.8

_stores: weakref.WeakSet[Store] = weakref.WeakSet()


class Ledger:
    """The bytes on each tier. A change only appends to a deque, so a finalizer may make one."""

    def __init__(self) -> None:
        self._totals = dict.fromkeys(Tier, 0)
        self._changes: deque[tuple[Tier, int]] = deque()
        self.lock = threading.Lock()  # Guards `_totals`.

    def enter(self, changes: Mapping[Tier, int]) -> None:
        for tier, change in changes.items():
            if change:
                self._changes.append((tier, change))
                events.tier_bytes(str(tier), change)

    def strike(self, counts: Mapping[Tier, int]) -> None:
        self.enter({tier: -nbytes for tier, nbytes in counts.items()})

    def __getitem__(self, wanted: Tier) -> int:
        with self.lock:
            while self._changes:
                tier, change = self._changes.popleft()
                self._totals[tier] += change
            return self._totals[wanted]


class Reader:
    """Reads from disk, and counts."""

    def __init__(self, pool: MemoryPool, slot_bytes: int) -> None:
        self.bytes_read = 0
        self.lock = threading.Lock()  # Guards `bytes_read`.
        self._pool = pool
        self._slot_bytes = slot_bytes

    def read(self, name: str, extent: Extent, start: int, stop: int, staged: bool) -> torch.Tensor:
        """The bytes in a staging buffer, or else in memory of their own."""
        with events.span("read", name, bytes=stop - start):
            data = extent.read(start, stop, self._slot if staged else pages)
        with self.lock:
            self.bytes_read += stop - start
        return data

    def _slot(self, nbytes: int) -> torch.Tensor:
        # With one size for all, every buffer serves every read.
        return self._pool.empty(max(nbytes, self._slot_bytes), torch.uint8)


class Store:
    """Carries out a split of the budget. Handles keep it alive, and it holds them weakly."""

    def __init__(self, split: BudgetSplit) -> None:
        budget = split.budget
        self.split = split
        self.device = budget.device
        self.weight_limits = split.weight_limits
        """What weights may take at present, which is less than planned under pressure."""
        self.lock = threading.RLock()  # Guards the rooms, and every change to a handle.
        self.ledger = Ledger()
        self.bytes_written = 0
        self.adapter_bytes = 0
        """Plain parameters that the module has gained since it was put under the budget."""
        self.routed_bytes: Counter[Tier] = Counter()
        """The slices of stacks that were used, by the tier on which they were found."""
        self.near = Tier.GPU if budget.gpu_bytes else Tier.RAM
        """The tier on which the weights are multiplied."""
        self._computes_in_ram = budget.policy._computes_in_ram
        self.prefetcher = Prefetcher(split.read_depth)
        self.conveyor: GpuCopyQueue | None = None
        if self.near is Tier.GPU:
            gpu = open_device(self.device)
            self.pool: MemoryPool = PinnedPool(gpu, split.staging_bytes)
            self.conveyor = GpuCopyQueue(Link(gpu), self.prefetcher, split)
            self.governor: Governor = GpuGovernor(budget, gpu)
        else:
            cache_bytes = split.staging_bytes + split.needs.workspace_bytes
            self.pool = MemoryPool(cache_limit=cache_bytes)
            self.governor = Governor(budget)
        self.scratch = Scratch(budget.folder, _scratch_limit(split))
        self.reader = Reader(self.pool, split.slot_bytes)
        self._handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
        self.schedule = Schedule(self._handles)
        _stores.add(self)

    def add(self, name: str, item: Item, position: int, source: Extent | None = None) -> Handle:
        """A handle that has no memory until the next `settle`."""
        with self.lock:
            kind = GpuHandle if self.near is Tier.GPU else Handle
            handle = kind(self, name, item, position, source)
            self._handles[handle.serial] = handle
            return handle

    def allocate(self, name: str, item: Item, position: int) -> Handle:
        """An unwritten handle, which is resident if there is room for it."""
        with self.lock:
            handle = self.add(name, item, position)
            if isinstance(handle, GpuHandle):
                left = TierBytes(
                    *(self.weight_limits[t] - self.ledger[t] for t in (Tier.GPU, Tier.RAM))
                )
                (tiers,) = self.split.budget.policy._place([item], [handle.cuts], left, {})
                rearrange(self, [(handle, tiers)], fill=True)
            elif self.ledger[Tier.RAM] + item.nbytes <= self.weight_limits.ram_bytes:
                handle.fill([Tier.RAM] * len(handle.tiers))
            return handle

    def handles(self) -> list[Handle]:
        """The living handles, in the order of the module's structure."""
        with self.lock:
            return sorted(self._handles.values(), key=lambda h: (h.position, h.serial))

    def announce(self, ranges: Iterable[tuple[Handle, int, int]], use: Use = Use.COMPUTE) -> None:
        """Starts to fetch ranges that this thread will ask for next, in this order."""
        self.schedule.announce(ranges)
        if self.conveyor is None or (use is Use.COMPUTE and self._computes_in_ram):
            self.prefetcher.expect(self.schedule.upcoming(use))
        else:
            self.conveyor.expect(fetches(self.schedule.upcoming_spans(use)))

    def settle(
        self, room_bytes: int | None = None, tier: Tier = Tier.RAM, *, fill: bool = True
    ) -> None:
        """Places every chunk anew, with `room_bytes` on `tier`. Chunks leave before others come."""
        with self.lock:
            if room_bytes is not None:
                self.weight_limits = self.weight_limits._replace(
                    **{f"{tier}_bytes": max(room_bytes, 0)}
                )
            handles = self.handles()
            items, cuts = [h.item for h in handles], [h.cuts for h in handles]
            wanted = self.split.budget.policy._place(
                items, cuts, self.weight_limits, self._heat(handles)
            )
            try:
                self._move(list(zip(handles, wanted, strict=True)), fill)
            finally:
                self.schedule.set_structure(handles, self.near)

    def _heat(self, handles: list[Handle]) -> Heat:
        """Where the cap on the disk leaves no space for some stacks, those keep their places."""
        lacking_bytes = (handle.nbytes for handle in handles if handle.lacks_scratch)
        is_capped = not self.scratch.has_room(lacking_bytes)
        return {
            i: [math.inf] * len(h.heat) if is_capped and h.lacks_scratch else _standing(h)
            for i, h in enumerate(handles)
            if h.item.kind is Kind.ROUTED
        }

    def _move(self, placed: list[tuple[Handle, list[Tier]]], fill: bool) -> None:
        if self.near is Tier.GPU:
            rearrange(self, [(h, t) for h, t in placed if isinstance(h, GpuHandle)], fill)
            return
        before = self.ledger[Tier.RAM]
        for handle, tiers in placed:
            handle.shed(tiers, spare_bytes=before - self.ledger[Tier.RAM])
        if self.ledger[Tier.RAM] < before:
            trim_heap()
        for handle, tiers in placed if fill else ():
            handle.fill(tiers)

    def replan(self, split: BudgetSplit) -> None:
        """Takes on other rooms for the same items. Chunks and staging keep their sizes."""
        split.check()
        with self.lock:
            slot_bytes, slots = self.split.slot_bytes, self.split.slots
            self.split = dataclasses.replace(split, slot_bytes=slot_bytes, slots=slots)
            self.weight_limits = split.weight_limits
            self.settle()

    def follow_use(self) -> None:
        """Gives the hottest slices of stacks the places of the coldest, and lets all cool."""
        has_missed = any(self.routed_bytes[tier] for tier in Tier if tier > self.near)
        if not (has_missed and self.split.budget.policy._follows_use):
            return
        self.settle()
        for handle in self.handles():
            handle.heat = [heat * _COOLING for heat in handle.heat]

    def _after_fork(self) -> None:
        self.lock = threading.RLock()
        self.ledger.lock, self.reader.lock = threading.Lock(), threading.Lock()


def _standing(handle: Handle) -> list[float]:
    return [
        heat * _INCUMBENCY ** (Tier.DISK - tier) + (Tier.DISK - tier)
        for heat, tier in zip(handle.heat, handle.tiers, strict=True)
    ]


def _scratch_limit(split: BudgetSplit) -> int | None:
    disk_bytes = split.budget.disk_bytes
    return None if disk_bytes is None else disk_bytes - split.needs.stored_bytes


def _after_fork_in_child() -> None:
    for store in _stores:
        store._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
