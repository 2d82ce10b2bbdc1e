"""Lends streamed weights and spilled pages to one native call, which reads them ahead."""

from __future__ import annotations

import bisect
import ctypes
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch

from torch_tiers._base.system import HUGE_PAGE_BYTES
from torch_tiers._base.units import round_up
from torch_tiers.kernels.chunks import Chunk, Fetch, ReaderThreads, Reading
from torch_tiers.kernels.native import Native
from torch_tiers.memory import events
from torch_tiers.quant.blob import Use
from torch_tiers.storage import READ_SLACK_BYTES, Extent
from torch_tiers.storage import pages as fresh_pages
from torch_tiers.tiers.plan.budget_split import PAGES_IN_FLIGHT
from torch_tiers.tiers.runtime.chunk_table import locate
from torch_tiers.tiers.runtime.handle import Handle, HandleGroup
from torch_tiers.tiers.runtime.read_queue import Read, ReadQueue

_ALIGNMENT = 4096
# A call with this many weights goes through several blocks, and so pays for buffers of its own.
_MANY_WEIGHTS = 32
# A token's weights flush the interpreter from the CPU's caches, so loops over them run in C.
_is_lent, _largest_bytes = attrgetter("table.is_lent"), attrgetter("disk.largest_bytes")
_owner, _page_bytes = attrgetter("owner"), attrgetter("extent.nbytes")


class PageCopy:
    """A sealed page of a KV cache, on disk."""

    __slots__ = "chunk", "extent", "owner", "reads"
    NAME = "KV cache"

    def __init__(self, serial: int, extent: Extent, reads: NativeReads) -> None:
        self.owner, self.extent, self.reads = -1 - serial, extent, reads
        place = extent.place(0, extent.nbytes) or (-1, 0, 0)
        self.chunk = bytes(Chunk(self.owner, 0, extent.nbytes, 0, 0, 0, *place))


class NativeReads:
    """Hands a store's read queue to the library, whose threads then fill the staging buffers.

    Calls take turns under the group's lock, so the mover waits for a call's end. The library reads
    only what has passed its checksums in the file as it now is. Every other read comes back to
    the queue, to the code that checks it or names its fault.
    """

    def __init__(self, group: HandleGroup, slots: int) -> None:
        self._group, self._slots = group, slots
        self._threads: ReaderThreads | None = None
        self._checked = _CheckedReads(group.queue, group.by_serial)
        self._reading = Reading(fetch=Fetch(self._checked.fetch))
        self._sizes = 0, 0, False
        """What `_reading` has its slots for: the largest chunk and page, and a long call."""

    @contextmanager
    def lend(
        self, native: Native, handles: Sequence[Handle], pages: Sequence[PageCopy] = ()
    ) -> Iterator[Reading]:
        """A read that fails inside the block is raised in place of the block's own error."""
        group, reading, checked = self._group, self._reading, self._checked
        with group.lock:
            if not all(map(_is_lent, handles)):
                for handle in handles:
                    handle.lend()
            chunk_bytes = max(map(_largest_bytes, handles), default=0)
            page_bytes = max(map(_page_bytes, pages), default=0)
            sizes = chunk_bytes, page_bytes, len(handles) >= _MANY_WEIGHTS
            # This name keeps them to the end of the call, whatever other threads do to the queue.
            buffers = group.queue.native_buffers
            if not buffers or sizes != self._sizes:
                del buffers
                buffers = self._take_over(native, handles, *sizes)
                self._sizes = sizes
            checked.pages = dict(zip(map(_owner, pages), pages, strict=True))
            reading.is_traced, reading.bytes_read = events.tracing(), 0
            try:
                yield reading
            except BaseException:
                group.has_misses = True  # A read that failed has left its place empty.
                for handle in handles:
                    handle.take_back()
                if checked.errors:
                    raise checked.errors[0] from checked.errors[0].__cause__
                raise
            finally:
                checked.pages, checked.errors = {}, []
                with group.queue.count_lock:
                    group.queue.bytes_read += reading.bytes_read

    def _take_over(
        self,
        native: Native,
        handles: Sequence[Handle],
        chunk_bytes: int,
        page_bytes: int,
        is_long: bool,
    ) -> list[torch.Tensor]:
        """Stops the queue's lanes, and cuts their staging buffers into slots for the library."""
        group, reading = self._group, self._reading
        if self._threads is None or self._threads.pid != os.getpid():
            self._threads = ReaderThreads(native)
            reading.reader = self._threads.address
        for first in handles[:1]:  # The lanes learn to stop short of it.
            group.schedule.begin(first.serial, first.item, 0, first.nbytes, Use.COMPUTE)
        group.queue.trim()
        # Short chunks, such as experts, share a buffer, so that more can be read at once.
        step = round_up(max(chunk_bytes, page_bytes) + READ_SLACK_BYTES, _ALIGNMENT)
        lane, count, nbytes = group.weight_lane, self._slots, group.weight_lane.slot_bytes
        if page_bytes + READ_SLACK_BYTES > nbytes:
            lane, count, nbytes = group.page_lane, PAGES_IN_FLIGHT, step
        if is_long and nbytes < HUGE_PAGE_BYTES <= count * nbytes:
            # Together they fill huge pages, into which a disk has read at twice the rate.
            lane.pool.trim()
            buffers = list(fresh_pages(count * nbytes).split(nbytes))
        else:
            buffers = [lane.buffer(nbytes) for _ in range(count)]
        starts = range(0, max(nbytes - step, 0) + 1, step)
        slots = [buffer.data_ptr() + start for buffer in buffers for start in starts]
        reading.slots = (ctypes.c_void_p * len(slots))(*slots)
        reading.slot_count, reading.slot_bytes = len(slots), min(step, nbytes)
        group.queue.native_buffers = buffers
        return buffers


class _CheckedReads:
    def __init__(self, queue: ReadQueue, handles: Mapping[int, Handle]) -> None:
        self._queue, self._handles = queue, handles
        self.pages: dict[int, PageCopy] = {}
        self.errors: list[BaseException] = []

    def fetch(self, pointer: Any, address: int) -> int | None:
        """Runs on a reading thread, while the calling thread holds the group's lock."""
        try:
            chunk: Chunk = pointer.contents
            allocate = functools.partial(_memory_at, address)
            if (page := self.pages.get(chunk.owner)) is not None:
                read = Read(page.NAME, page.extent, 0, chunk.nbytes, allocate)
                return self._queue.read(read).data_ptr()
            handle = self._handles[chunk.owner]
            index = bisect.bisect_left(handle.cuts, chunk.start)
            data = handle.disk.load_into(index, allocate)
            locate(chunk, handle.disk, index)
            return data.data_ptr()
        except BaseException as error:  # It cannot pass through the library.
            self.errors.append(error)
            return None


def _memory_at(address: int, nbytes: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_ubyte * nbytes).from_address(address), dtype=torch.uint8)
