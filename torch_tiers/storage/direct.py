"""An open file whose reads and writes stay out of the page cache."""

from __future__ import annotations

import errno
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

from torch_tiers._base.mappings import mapping
from torch_tiers._base.system import UNSUPPORTED, File, system
from torch_tiers._base.units import KiB, MiB, round_up
from torch_tiers.storage.buffers import address_of
from torch_tiers.storage.failures import damaged, failing_to, failure

BLOCK_BYTES = 4 * KiB
"""Direct I/O wants addresses, offsets and lengths in multiples of a sector, and this covers all."""

READ_SLACK_BYTES = 2 * BLOCK_BYTES
"""The most that a read asks of its `allocate` beyond the bytes wanted: a block at either end."""

BOUNCE_BYTES = MiB

_Result = TypeVar("_Result")


class DirectFile:
    """Owns an open file, and closes it when the last user lets go. Safe from many threads."""

    def __init__(self, file: File, path: Path) -> None:
        self.path = path
        self._file = file
        self.close = weakref.finalize(self, file.close)
        self.close.atexit = False  # A daemon thread may still be reading.
        self._edge_lock = threading.Lock()  # Guards a block that a write changes only in part.

    @classmethod
    def open(cls, path: Path) -> DirectFile:
        with failing_to("open", path):
            return cls(system.open(path), path)

    @classmethod
    def create(cls, path: Path, known_as: Path, mode: int = 0o666) -> DirectFile:
        with failing_to("write", known_as):
            return cls(system.create(path, mode), known_as)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"The open file {self.path} cannot be pickled or copied.")

    @property
    def direct(self) -> bool:
        return self._file.direct

    @property
    def native_handle(self) -> int:
        return self._file.native_handle

    def fileno(self) -> int:
        return self._file.descriptor

    def status(self) -> os.stat_result:
        return self._do("read", os.fstat, self._file.descriptor)

    def version(self) -> int:
        """A number that any write changes."""
        return self._do("read", self._file.version)

    def size(self) -> int:
        return self.status().st_size

    def occupied_bytes(self) -> int:
        """The disk space that the file takes, which holes do not."""
        return self._do("read", self._file.occupied_bytes)

    def free_bytes(self) -> int | None:
        """The space left on this file's disk, if its file system keeps count."""
        total_bytes, free_bytes = self._do("read", self._file.disk_bytes)
        return free_bytes if total_bytes else None

    def read_blocks(self, offset: int, blocks: memoryview, needed_bytes: int) -> None:
        """Reads into aligned `blocks`. The file may end within them, after `needed_bytes`."""
        done = 0
        while done < needed_bytes:
            piece = blocks[done : done + self._file.call_bytes]
            count = self._do("read", self._file.read, offset + done, piece)
            done += count
            if count < len(piece) and done < needed_bytes:
                size, stop = self.size(), offset + needed_bytes
                if count == 0 or size < stop:
                    raise damaged(self.path, f"it is cut short, at {size:,} bytes of {stop:,}")

    def read(self, offset: int, nbytes: int) -> memoryview:
        """Any run of bytes, in memory of its own."""
        if nbytes == 0:
            return memoryview(b"")
        skew = offset % BLOCK_BYTES
        blocks = memoryview(mapping(round_up(skew + nbytes, BLOCK_BYTES)))
        self.read_blocks(offset - skew, blocks, skew + nbytes)
        return blocks[skew : skew + nbytes]

    def write_blocks(self, offset: int, blocks: memoryview) -> None:
        """Writes whole blocks, from aligned memory to an aligned offset."""
        done = 0
        while done < len(blocks):
            count = self._do("write", self._file.write, offset + done, blocks[done:])
            if count == 0:
                raise failure("write", self.path, OSError(errno.ENOSPC, "No byte was taken"))
            done += count

    def write(self, offset: int, data: memoryview) -> None:
        """Writes any run of bytes. A block that it covers in part must exist already."""
        head = min(-offset % BLOCK_BYTES, len(data))
        tail = head + (len(data) - head) // BLOCK_BYTES * BLOCK_BYTES
        self._patch(offset, data[:head])
        if body := data[head:tail]:
            if body.readonly or (self.direct and address_of(body) % BLOCK_BYTES):
                self._bounce(offset + head, body)
            else:
                self.write_blocks(offset + head, body)
        self._patch(offset + tail, data[tail:])

    def reserve(self, offset: int, nbytes: int) -> bool:
        """Claims disk space without writing. False where the file system cannot."""
        return self._do("write", self._file.reserve, offset, nbytes)

    def write_zeros(self, offset: int, nbytes: int) -> None:
        """Claims whole blocks of disk space by writing them."""
        zeros = memoryview(mapping(min(nbytes, BOUNCE_BYTES)))
        for done in range(0, nbytes, len(zeros)):
            self.write_blocks(offset + done, zeros[: nbytes - done])

    def discard(self, offset: int, nbytes: int) -> None:
        """Gives blocks in the middle of the file back, where the system can."""
        try:
            self._file.discard(offset, nbytes)
        except OSError as error:
            # Splitting a run of blocks can itself need a block; they then stay, for reuse.
            if error.errno not in UNSUPPORTED and error.errno != errno.ENOSPC:
                raise failure("shrink", self.path, error) from error

    def truncate(self, nbytes: int) -> None:
        self._do("write", self._file.truncate, nbytes)

    def sync(self) -> None:
        self._do("write", self._file.sync)

    def _patch(self, offset: int, data: memoryview) -> None:
        if data:
            skew = offset % BLOCK_BYTES
            with self._edge_lock:
                block = self.read(offset - skew, BLOCK_BYTES)
                block[skew : skew + len(data)] = data
                self.write_blocks(offset - skew, block)

    def _bounce(self, offset: int, data: memoryview) -> None:
        bounce = memoryview(mapping(min(len(data), BOUNCE_BYTES)))
        for done in range(0, len(data), len(bounce)):
            piece = data[done : done + len(bounce)]
            bounce[: len(piece)] = piece
            self.write_blocks(offset + done, bounce[: len(piece)])

    def _do(self, action: str, call: Callable[..., _Result], *arguments: object) -> _Result:
        """As `failing_to`, without the cost of a context manager in each read."""
        try:
            return call(*arguments)
        except OSError as error:
            raise failure(action, self.path, error) from error
