"""Where a weight's bytes are: the one thing that formats and tiers know of each other."""

from __future__ import annotations

import enum
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from torch_tiers._base.units import MiB
from torch_tiers.errors import StorageError
from torch_tiers.memory.pool import MemoryPool
from torch_tiers.quant import holds
from torch_tiers.storage import Extent

_PIECE_BYTES = 2 * MiB


class Use(enum.IntEnum):
    """Why bytes are wanted. Each use visits the weights in an order of its own."""

    COMPUTE = 0
    GRADIENT = 1
    COPY = 2


class Blob(ABC):
    """A run of bytes that may be cut at any multiple of `granule_bytes`."""

    pool = MemoryPool(cache_limit=16 * MiB)
    """Where buffers for unpacking come from. Blobs that are under no budget share this one."""
    cpu_tokens = 0
    """For up to so many tokens, a GPU leaves the rows that it does not hold to the CPU."""
    folder: Path | None = None
    """Where what does not fit its budget may be put. None if it is under no budget."""
    unpacked: torch.Tensor | None = None
    """Its values, while its budget has memory to spare for them."""
    table_address = 0
    """Of the `tt_chunks` through which the native library takes it, if it may be in pieces."""

    def __init__(self, nbytes: int, granule_bytes: int, device: torch.device) -> None:
        self.nbytes = nbytes
        self.granule_bytes = granule_bytes
        self.device = device
        self.resident: torch.Tensor | None = None
        """All the bytes, while they are in memory in one piece."""
        self.bound: Any = None
        """What an owner derived from `resident`. It is dropped with it."""
        self.owners: weakref.WeakSet[object] = weakref.WeakSet()
        """Copies share a blob until one of them writes."""

    def __setattr__(self, name: str, value: Any) -> None:
        is_move = name == "resident" and vars(self).get(name, value) is not value
        super().__setattr__(name, value)
        if is_move:
            holds.release_all()

    @property
    def source(self) -> Extent | None:
        """The read-only file that holds these very bytes, if there is one."""
        return None

    @abstractmethod
    def pieces(self, start: int, stop: int, use: Use) -> Iterator[tuple[int, torch.Tensor]]:
        """Bytes `start:stop` in order, each piece with its offset. Pieces are not to be kept."""

    @abstractmethod
    def read(self, start: int, stop: int) -> torch.Tensor:
        """A few bytes that nothing could have predicted."""

    @abstractmethod
    def write(self, start: int, data: torch.Tensor) -> None: ...

    def like(self, nbytes: int, granule_bytes: int) -> Blob:
        """An unwritten blob in the same place as this one."""
        return MemoryBlob.empty(nbytes, granule_bytes, self.device)

    def pieces_in_place(self, start: int, stop: int) -> Iterator[tuple[int, torch.Tensor]]:
        """As `pieces`, except that what is not on the device stays in RAM."""
        return self.pieces(start, stop, Use.COMPUTE)

    def read_into_ram(self, start: int, stop: int) -> torch.Tensor:
        """As `read`, on the CPU."""
        return self.read(start, stop).cpu()

    def holds(self, start: int, stop: int) -> bool:
        """Whether these bytes can be had without a wait."""
        return self.resident is not None

    def announce(self, ranges: Iterable[tuple[int, int]], in_place: bool) -> None:  # noqa: B027
        """Says which ranges the data has picked, and whether for `pieces_in_place`."""

    def send(self, result: torch.Tensor) -> torch.Tensor:
        """A small contiguous tensor in RAM, on the device."""
        return result.to(self.device)

    def note_even_use(self, share: float) -> None:  # noqa: B027
        """Says that this share of `resident` has been used. Only the device knows which part."""

    def recover(self) -> bool:
        """Says that the device has run out of memory. True if weights have given way."""
        return False

    def make_room(self, nbytes: int) -> None:  # noqa: B027
        """Says that a result of `nbytes` is about to be allocated."""

    def for_caller(self) -> AbstractContextManager[None]:
        """For a block that makes a copy in RAM which is the caller's, and under no budget."""
        return nullcontext()

    def offer_unpacked(self, values: torch.Tensor) -> None:  # noqa: B027
        """Says that these values, which are all that it holds, will be wanted again."""

    def settle(self) -> None:  # noqa: B027
        """Says that blobs have come and gone, and that now is the time to place them anew."""

    def settle_soon(self) -> None:  # noqa: B027
        """As `settle`, but not before the next pass, since more blobs may follow."""

    def copy_to(self, target: Blob) -> Blob:
        for offset, data in self.pieces(0, self.nbytes, Use.COPY):
            target.write(offset, data)
        return target


class ReadOnlyBlob(Blob):
    """Bytes that `read` fetches from elsewhere, on their way to a place of their own."""

    def __init__(self, nbytes: int, granule_bytes: int) -> None:
        super().__init__(nbytes, granule_bytes, torch.device("cpu"))

    def pieces(self, start: int, stop: int, use: Use) -> Iterator[tuple[int, torch.Tensor]]:
        step = max(_PIECE_BYTES // self.granule_bytes, 1) * self.granule_bytes
        for offset in range(start, stop, step):
            yield offset, self.read(offset, min(offset + step, stop))

    def write(self, start: int, data: torch.Tensor) -> None:
        raise StorageError("This weight is still being loaded, and cannot be written yet.")


class MemoryBlob(Blob):
    """Bytes that stay in the memory of one device, under no budget."""

    def __init__(self, data: torch.Tensor, granule_bytes: int) -> None:
        super().__init__(data.numel(), granule_bytes, data.device)
        self.resident = self._data = data

    @classmethod
    def empty(cls, nbytes: int, granule_bytes: int, device: torch.device) -> MemoryBlob:
        with torch.inference_mode(False):
            return cls(torch.empty(nbytes, dtype=torch.uint8, device=device), granule_bytes)

    def pieces(self, start: int, stop: int, use: Use) -> Iterator[tuple[int, torch.Tensor]]:
        yield start, self._data[start:stop]

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._data[start:stop]

    def write(self, start: int, data: torch.Tensor) -> None:
        self._data[start : start + data.numel()].copy_(data)
