"""All that is under one budget: the handles, their mover, and a governor for each tier."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import torch

from torch_tiers._base.system import system
from torch_tiers._base.units import MiB
from torch_tiers.errors import BudgetError
from torch_tiers.memory.device import open_device
from torch_tiers.memory.device_link import DeviceLink, PinnedPool
from torch_tiers.memory.pool import MemoryPool
from torch_tiers.quant.blob import Blob, Use
from torch_tiers.storage import Extent, Scratch
from torch_tiers.tiers.plan.budget_split import PAGES_IN_FLIGHT, BudgetSplit
from torch_tiers.tiers.plan.placement import Item, Tier, TierBytes
from torch_tiers.tiers.runtime.disk_copy import DiskCopy
from torch_tiers.tiers.runtime.governor import Governor, Kept
from torch_tiers.tiers.runtime.gpu_copy_queue import GpuCopyQueue
from torch_tiers.tiers.runtime.gpu_handle import GpuHandle
from torch_tiers.tiers.runtime.handle import Handle, HandleGroup
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.tiers.runtime.mover import Mover
from torch_tiers.tiers.runtime.native_reads import NativeReads
from torch_tiers.tiers.runtime.pages import PageStore
from torch_tiers.tiers.runtime.read_queue import Lane, ReadQueue
from torch_tiers.tiers.runtime.read_schedule import Request
from torch_tiers.tiers.runtime.tier_governors import GpuGovernor, RamGovernor

_stores: weakref.WeakSet[Store] = weakref.WeakSet()


class Store:
    """Carries out a split of the budget. Handles keep it alive, and it holds them weakly."""

    def __init__(self, split: BudgetSplit) -> None:
        self._group = group = _new_group(split)
        self.device, self.pool = group.device, group.weight_lane.pool
        self.ledger, self.read_queue = group.ledger, group.queue
        self.scratch = Scratch(split.budget.folder, _scratch_limit(split))
        self.native_reads = NativeReads(group, split.slots)
        self._mover = Mover(split, group, self.scratch)
        self.pages = PageStore(
            group, self.native_reads, self.scratch, weakref.WeakMethod(self.make_room)
        )
        self._makes_room = True
        self._governors: list[Governor] = [RamGovernor(self._mover, self.pages)]
        """The near tier's is first, since what leaves that tier presses on the next."""
        if group.copy_queue is not None:
            self._governors.insert(0, GpuGovernor(self._mover, self.pages, group.copy_queue))
        _stores.add(self)

    @property
    def split(self) -> BudgetSplit:
        return self._mover.split

    @property
    def weight_limits(self) -> TierBytes:
        """What weights may take at present, which is less than planned under pressure."""
        return self._mover.weight_limits

    @property
    def bytes_read(self) -> int:
        return self.read_queue.bytes_read

    @property
    def bytes_written(self) -> int:
        return self.ledger.bytes_written

    @property
    def bytes_sent(self) -> int:
        return 0 if self._group.copy_queue is None else self._group.copy_queue.bytes_sent

    @property
    def routed_bytes(self) -> Counter[Tier]:
        self._group.in_order()  # Native calls count in each stack's table.
        return self.ledger.routed_bytes

    @property
    def peak_bytes(self) -> dict[Tier, int]:
        """By tier, the most that the model has used."""
        return {governor.tier: governor.peak_bytes() for governor in self._governors}

    def add(self, name: str, item: Item, position: int, source: Extent | None = None) -> Handle:
        """A handle that has no memory until the next `settle`."""
        group = self._group
        with group.lock:
            disk = DiskCopy(name, self.split.cuts(item), source, group.queue, self.scratch)
            kind = GpuHandle if group.near is Tier.GPU else Handle
            handle = kind(self, group, item, position, disk)
            handle.cpu_tokens = self.split.budget.cpu_tokens(item)
            handle.folder = self.scratch.folder
            group.by_serial[handle.serial] = handle
            return handle

    def allocate(self, name: str, item: Item, position: int) -> Handle:
        """An unwritten handle, which is resident if the limits allow."""
        with self._group.lock:
            handle = self.add(name, item, position)
            self._mover.place_new(handle)
            return handle

    def settle(self, ram_bytes: int | None = None) -> None:
        """Places every chunk anew. From now on weights may take `ram_bytes`, if that is given."""
        self._mover.settle(ram_bytes)

    def replan(self, split: BudgetSplit) -> None:
        """Takes on another split of the budget for the same items."""
        self._mover.replan(split)

    def release_adopted(self) -> None:
        """Says that the module has let go of the memory that handles have adopted."""
        with self._group.lock:
            for handle in self._group.in_order():
                handle.release_adopted()

    def start(self, meter: Meter | None) -> None:
        """Begins to count reads and writes, and to hold the budget: since `meter` was made."""
        self.read_queue.bytes_read = self.ledger.bytes_written = 0
        for governor in reversed(self._governors):
            governor.start(meter)

    def plan_for_training(self) -> None:
        """Says that a pass which leaves a graph will have its backward."""
        for governor in self._governors:
            governor.trains = True

    def expect_gradients(self, trainable_bytes: int) -> None:
        self._governors[0].expect_gradients(trainable_bytes)

    def expect_backward(self, adapter_bytes: int) -> None:
        """Says that the module trains, with plain parameters that it has gained since `start`."""
        self._governors[0].expect_backward(adapter_bytes)

    def expect_pass(self, activation_bytes: int, growth_bytes: int = 0) -> None:
        """Takes back from the weights the room of the coming activations and new pages."""
        split, needs = self.split, self.split.needs
        kept_bytes = (needs.activation_bytes or 0) - needs.lent_activation_bytes
        prompt_bytes = max(activation_bytes - kept_bytes, 0)
        with self._group.lock:
            cache_bytes = split.claimed_bytes(self.pages.claimed_bytes + growth_bytes)
            weights, cache = split.shares(prompt_bytes, cache_bytes)
            if self.pages.prefixes:
                cache = split.beside_weights(prompt_bytes, cache_bytes)
            if growth_bytes:
                self._group.spare.take_back()
            for governor in self._governors:
                governor.expect_pass(weights[governor.tier], activation_bytes)
            self.pages.limit(cache, growth_bytes)

    def favour(self, positions: frozenset[int], activation_bytes: int) -> None:
        """The weights at these positions are used next, and the others get what room is left."""
        mover, near = self._mover, self._group.near
        with self._group.lock:
            mover.favoured = positions
            self.expect_pass(activation_bytes)
            # This only saves time, so a cap on the disk that stops it fails no pass.
            with suppress(BudgetError):
                mover.settle(mover.weight_limits[near], near)

    def expect_outputs(self, nbytes: int) -> None:
        """This pass returns `nbytes` that its caller has asked for, outside the budget."""
        self._governors[0].output_bytes = nbytes

    def mark_job(self, is_running: bool) -> None:
        """This thread begins or ends a run of passes that gets one warning, at its end."""
        for governor in self._governors:
            governor.mark_job(is_running)

    def enter_pass(self, token: object, is_outermost: bool, input_size: Callable[[], int]) -> None:
        if self._group.has_new_sizes:
            # This only saves time, so a cap on the disk that stops it fails no pass.
            with suppress(BudgetError):
                self._mover.follow_sizes()
        for governor in self._governors:
            try:
                governor.enter(token, is_outermost, input_size)
            except torch.OutOfMemoryError:  # Weights were on their way back.
                if not self.recover():
                    raise

    def began_pass(self, token: object) -> bool:
        return self._governors[0].began_pass(token)

    def leave_pass(self, token: object, kept: Kept) -> None:
        for governor in self._governors:
            governor.leave(token, kept)

    def make_room(self, nbytes: int) -> None:
        """A result of `nbytes` is about to be allocated on the near tier."""
        for governor in self._governors if self._makes_room else ():
            governor.make_room(nbytes)
            nbytes = 0

    @contextmanager
    def ungoverned(self) -> Iterator[None]:
        """For a block whose results leave the budget, so that no weight gives way to them."""
        self._makes_room = False
        try:
            yield
        finally:
            self._makes_room = True

    def recover(self) -> bool:
        """The GPU has run out of memory. True if weights have left it."""
        governor = self._governors[0]
        return isinstance(governor, GpuGovernor) and governor.recover()

    def _after_fork(self) -> None:
        self._group.lock = threading.RLock()
        self.ledger.lock, self.pages.ledger.lock = threading.Lock(), threading.Lock()
        for handle in list(self._group.by_serial.values()):
            handle.after_fork()


def store_of(blob: Blob) -> Store | None:
    """The store whose budget these bytes are under, if there is one."""
    return blob.store if isinstance(blob, Handle) and isinstance(blob.store, Store) else None


def prefetch(ranges: Iterable[tuple[Blob, int, int]], use: Use) -> None:
    """Starts to fetch ranges of any blobs, which this thread will ask for next, in this order."""
    by_store: dict[object, tuple[Handle, list[Request]]] = {}
    for blob, start, stop in ranges:
        if isinstance(blob, Handle) and blob.resident is None:
            _, requests = by_store.setdefault(blob.store, (blob, []))
            requests.append(Request(blob.serial, start, stop))
    for handle, requests in by_store.values():
        handle.prefetch(requests, use)


def _new_group(split: BudgetSplit) -> HandleGroup:
    device = split.budget.device
    gpu = open_device(device) if split.budget.gpu_bytes else None
    if gpu is None:
        pool = MemoryPool(cache_limit=split.staging_bytes + split.needs.workspace_bytes)
    else:
        pool = PinnedPool(gpu, split.staging_bytes)
    weights = Lane(split.read_depth, pool, split.slot_bytes)
    # Pages have a pool of their own, since they may be larger than the weights' buffers.
    pages = Lane(PAGES_IN_FLIGHT - 2, MemoryPool(cache_limit=PAGES_IN_FLIGHT * 2 * MiB))
    queue = ReadQueue()  # After the pools, so that `empty_cache` takes its buffers back first.
    if gpu is None:
        return HandleGroup(device, Tier.RAM, queue, weights, pages, None)
    copy_queue = GpuCopyQueue(DeviceLink(gpu), queue, weights, split)
    return HandleGroup(device, Tier.GPU, queue, weights, pages, copy_queue)


def _scratch_limit(split: BudgetSplit) -> int | None:
    disk_bytes = split.budget.disk_bytes
    return None if disk_bytes is None else disk_bytes - split.needs.stored_bytes


def _after_fork_in_child() -> None:
    for store in _stores:
        store._after_fork()


system.at_fork(after_in_child=_after_fork_in_child)
