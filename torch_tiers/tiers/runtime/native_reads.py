"""Lends streamed weights to one native call, which reads them ahead on threads of its own."""

from __future__ import annotations

import bisect
import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torch_tiers._base.units import round_up
from torch_tiers.kernels.chunks import Chunk, Fetch, ReaderThreads, Reading
from torch_tiers.kernels.native import Native
from torch_tiers.memory import events
from torch_tiers.quant.blob import Use
from torch_tiers.storage import READ_SLACK_BYTES
from torch_tiers.tiers.runtime.chunk_table import locate
from torch_tiers.tiers.runtime.handle import Handle, HandleGroup
from torch_tiers.tiers.runtime.reader import Reader

_ALIGNMENT = 4096


class NativeReads:
    """Of one store. Calls take turns under the group's lock, so the mover waits for a call's end.

    The library reads only what has passed its checksums in the file as it now is. Every other
    read comes back here, to the code that checks it or names its fault.
    """

    def __init__(self, group: HandleGroup, reader: Reader, slots: int, slot_bytes: int) -> None:
        self._group, self._reader = group, reader
        self._slots, self._slot_bytes = slots, slot_bytes
        self._threads: ReaderThreads | None = None

    @contextmanager
    def lend(self, native: Native, handles: Sequence[Handle]) -> Iterator[Reading]:
        """A read that fails inside the block is raised in place of the block's own error."""
        group = self._group
        with group.lock:
            if self._threads is None or self._threads.pid != os.getpid():
                self._threads = ReaderThreads(native)
            for handle in handles:
                handle.lend()
            first = handles[0]
            group.schedule.begin(first.serial, first.item, 0, first.nbytes, Use.COMPUTE)
            group.prefetcher.trim()  # The two share one ring's worth of buffers.
            buffers = [group.pool.empty(self._slot_bytes, torch.uint8) for _ in range(self._slots)]
            # Short chunks, such as experts, share a buffer, so that more can be read at once.
            largest_bytes = max(handle.disk.largest_bytes for handle in handles)
            step = round_up(largest_bytes + READ_SLACK_BYTES, _ALIGNMENT)
            starts = range(0, max(self._slot_bytes - step, 0) + 1, step)
            slots = [buffer.data_ptr() + start for buffer in buffers for start in starts]
            addresses, call = (ctypes.c_void_p * len(slots))(*slots), _Callbacks(group)
            sizes = len(slots), min(step, self._slot_bytes)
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
    def __init__(self, group: HandleGroup) -> None:
        self.errors: list[BaseException] = []
        self._handles = group.by_serial

    def fetch(self, pointer: Any, address: int) -> int | None:
        """Runs on a reading thread, while the calling thread holds the group's lock."""
        try:
            chunk: Chunk = pointer.contents
            disk = self._handles[chunk.owner].disk
            index = bisect.bisect_left(disk.cuts, chunk.start)
            data = disk.load_into(index, lambda nbytes: _memory_at(address, nbytes))
            locate(chunk, disk, index)
            return data.data_ptr()
        except BaseException as error:  # It cannot pass through the library.
            self.errors.append(error)
            return None


def _memory_at(address: int, nbytes: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_ubyte * nbytes).from_address(address), dtype=torch.uint8)
