"""A handle's chunks as plain data, which the native library multiplies, reads and caches."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Collection

import torch

from torch_tiers._base.torch_private import storage_users, view_base
from torch_tiers.kernels.chunks import Chunk, Chunks
from torch_tiers.tiers.runtime.disk_copy import DiskCopy

COOLING = 0.97
"""What a token leaves of an expert's heat, as in csrc/program/expert_cache.h."""

_DOUBLES_A_CHUNK, _PLACE_OF_HEAT = ctypes.sizeof(Chunk) // 8, Chunk.heat.offset // 8


class ChunkTable:
    """While it is lent, the library may give the memory of one chunk to another.

    `held` is the handle's, and lags behind until `catch_up`. The lock of the handle's group guards
    all of this, and a native call holds that lock.
    """

    def __init__(self, count: int) -> None:
        memory = array("d", [0]) * (count * _DOUBLES_A_CHUNK)
        self._chunks = (Chunk * count).from_buffer(memory)
        self.heat = memoryview(memory)[_PLACE_OF_HEAT::_DOUBLES_A_CHUNK]
        """Each chunk's uses, which fade. The library and Python count in this one place."""
        self.header = Chunks(self._chunks)
        self.address = ctypes.addressof(self.header)
        self.is_lent = False
        self._by_buffer: dict[int, torch.Tensor] = {}
        self._counted = 0, 0

    def change_heat(self, left: float = 1.0, added: float = 0.0) -> None:
        """Leaves a share of every chunk's heat, and adds the same to each."""
        self.heat[:] = array("d", [heat * left + added for heat in self.heat])

    def lend(
        self, owner: int, disk: DiskCopy, held: dict[int, torch.Tensor], clean: Collection[int]
    ) -> None:
        """The library may replace the chunks that are `clean`."""
        for index, chunk in enumerate(self._chunks):
            start, stop = disk.cuts[index : index + 2]
            chunk.owner, chunk.start, chunk.nbytes = owner, start, stop - start
            chunk.data = chunk.buffer = 0
            locate(chunk, disk, index)
            if (data := held.get(index)) is None:
                continue
            chunk.data, memory = data.data_ptr(), data.untyped_storage()
            # Whoever holds another view of it is still computing on those bytes.
            own_users = 1 + (view_base(data) is not data)
            if index in clean and storage_users(data) <= own_users:
                chunk.buffer, chunk.buffer_bytes = memory.data_ptr(), memory.nbytes()
                self._by_buffer[chunk.buffer] = data
        self.is_lent, self.header.count = True, len(self._chunks)

    def catch_up(self, held: dict[int, torch.Tensor]) -> None:
        """A chunk whose read has failed has a buffer and no data. That buffer is let go."""
        before, self._by_buffer = self._by_buffer, {}
        for index, chunk in enumerate(self._chunks):
            if not chunk.data:
                held.pop(index, None)
                chunk.buffer = 0
            elif chunk.buffer:
                with torch.inference_mode(False):
                    place = (chunk.nbytes,), (1,), chunk.data - chunk.buffer
                    data = before[chunk.buffer].as_strided(*place)
                held[index] = self._by_buffer[chunk.buffer] = data

    def take_back(self) -> None:
        self.is_lent, self._by_buffer, self.header.count = False, {}, 0

    def new_uses(self) -> tuple[int, int]:
        """The picked bytes that were in memory, and that were not, since this was last asked."""
        before, self._counted = self._counted, (self.header.found_bytes, self.header.missed_bytes)
        return self._counted[0] - before[0], self._counted[1] - before[1]


def locate(chunk: Chunk, disk: DiskCopy, index: int) -> None:
    """Lets the library read the chunk by itself, if its bytes need no check."""
    extent = disk.extent(index)
    place = extent and extent.place(chunk.start, chunk.start + chunk.nbytes)
    # The descriptor goes last, since another thread may be about to read the same chunk.
    descriptor, chunk.offset, chunk.version = place or (-1, 0, 0)
    chunk.descriptor = descriptor
