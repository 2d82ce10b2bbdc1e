"""Lends streamed weights and spilled pages to one native call, which reads them ahead."""

from __future__ import annotations

import bisect
import ctypes
import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torch_tiers._base.units import MiB, round_up
from torch_tiers.kernels.chunks import Chunk, Fetch, ReaderThreads, Reading
from torch_tiers.kernels.native import Native
from torch_tiers.memory import events
from torch_tiers.memory.pool import MemoryPool
from torch_tiers.quant.blob import Use
from torch_tiers.storage import READ_SLACK_BYTES, Extent
from torch_tiers.tiers.plan.budget_split import PAGES_IN_FLIGHT
from torch_tiers.tiers.runtime.chunk_table import locate
from torch_tiers.tiers.runtime.handle import Handle, HandleGroup
from torch_tiers.tiers.runtime.reader import Reader

_ALIGNMENT = 4096


class PageCopy:
    """A sealed page of a KV cache, on disk."""

    __slots__ = "chunk", "extent", "owner", "reads"
    NAME = "KV cache"

    def __init__(self, serial: int, extent: Extent, reads: NativeReads) -> None:
        self.owner, self.extent, self.reads = -1 - serial, extent, reads
        place = extent.place(0, extent.nbytes) or (-1, 0, 0)
        self.chunk = bytes(Chunk(self.owner, 0, extent.nbytes, 0, 0, 0, *place))


class NativeReads:
    """Of one store. Calls take turns under the group's lock, so the mover waits for a call's end.

    The library reads only what has passed its checksums in the file as it now is. Every other
    read comes back here, to the code that checks it or names its fault.
    """

    def __init__(self, group: HandleGroup, reader: Reader, slots: int, slot_bytes: int) -> None:
        self._group, self._reader = group, reader
        self._slots, self._slot_bytes = slots, slot_bytes
        self._threads: ReaderThreads | None = None
        self.page_pool = MemoryPool(cache_limit=PAGES_IN_FLIGHT * 2 * MiB)
        """For pages that are larger than the weights' buffers."""

    @contextmanager
    def lend(
        self, native: Native, handles: Sequence[Handle], pages: Sequence[PageCopy] = ()
    ) -> Iterator[Reading]:
        """A read that fails inside the block is raised in place of the block's own error."""
        group = self._group
        with group.lock:
            if self._threads is None or self._threads.pid != os.getpid():
                self._threads = ReaderThreads(native)
            for handle in handles:
                handle.lend()
            for first in handles[:1]:
                group.schedule.begin(first.serial, first.item, 0, first.nbytes, Use.COMPUTE)
            group.prefetcher.trim()  # The two share one ring's worth of buffers.
            # Short chunks, such as experts, share a buffer, so that more can be read at once.
            page_bytes = max((page.extent.nbytes for page in pages), default=0)
            largest_bytes = max([page_bytes, *(handle.disk.largest_bytes for handle in handles)])
            step = round_up(largest_bytes + READ_SLACK_BYTES, _ALIGNMENT)
            pool, count, slot_bytes = group.pool, self._slots, self._slot_bytes
            if page_bytes + READ_SLACK_BYTES > slot_bytes:
                pool, count, slot_bytes = self.page_pool, PAGES_IN_FLIGHT, step
            buffers = [pool.empty(slot_bytes, torch.uint8) for _ in range(count)]
            starts = range(0, max(slot_bytes - step, 0) + 1, step)
            slots = [buffer.data_ptr() + start for buffer in buffers for start in starts]
            addresses = (ctypes.c_void_p * len(slots))(*slots)
            call = _Callbacks(group, self._reader, pages)
            sizes = len(slots), min(step, slot_bytes)
            reading = Reading(
                self._threads.address, addresses, *sizes, Fetch(call.fetch), events.tracing()
            )
            try:
                yield reading
            except BaseException:
                group.wants_placing = True  # A read that failed has left its place empty.
                for handle in handles:
                    handle.take_back()
                if call.errors:
                    raise call.errors[0] from call.errors[0].__cause__
                raise
            finally:
                self._reader.count(reading.bytes_read)


class _Callbacks:
    def __init__(self, group: HandleGroup, reader: Reader, pages: Sequence[PageCopy]) -> None:
        self.errors: list[BaseException] = []
        self._handles, self._reader = group.by_serial, reader
        self._pages = {page.owner: page.extent for page in pages}

    def fetch(self, pointer: Any, address: int) -> int | None:
        """Runs on a reading thread, while the calling thread holds the group's lock."""
        try:
            chunk: Chunk = pointer.contents
            allocate = functools.partial(_memory_at, address)
            if (extent := self._pages.get(chunk.owner)) is not None:
                return self._reader.read(
                    PageCopy.NAME, extent, 0, chunk.nbytes, allocate
                ).data_ptr()
            disk = self._handles[chunk.owner].disk
            index = bisect.bisect_left(disk.cuts, chunk.start)
            data = disk.load_into(index, allocate)
            locate(chunk, disk, index)
            return data.data_ptr()
        except BaseException as error:  # It cannot pass through the library.
            self.errors.append(error)
            return None


def _memory_at(address: int, nbytes: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_ubyte * nbytes).from_address(address), dtype=torch.uint8)
