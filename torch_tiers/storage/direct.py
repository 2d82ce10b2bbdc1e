"""An open file whose reads and writes stay out of the page cache."""

from __future__ import annotations

import ctypes
import errno
import functools
import io
import os
import shutil
import stat
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from torch_tiers._base.mappings import mapping
from torch_tiers._base.units import KiB, MiB, round_up
from torch_tiers.errors import StorageError
from torch_tiers.storage.buffers import address_of
from torch_tiers.storage.failures import damaged, failing_to, failure

if sys.platform != "win32":
    import fcntl

BLOCK_BYTES = 4 * KiB
"""Direct I/O wants addresses, offsets and lengths in multiples of a sector, and this covers all."""

READ_SLACK_BYTES = 2 * BLOCK_BYTES
"""The most that a read asks of its `allocate` beyond the bytes wanted: a block at either end."""

BOUNCE_BYTES = MiB

# One system call moves no more than this: Ctrl-C waits for it, and the page cache holds it.
_DIRECT_CALL_BYTES = 64 * MiB
_BUFFERED_CALL_BYTES = 4 * MiB
_UNSUPPORTED = frozenset({errno.EINVAL, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS})
_KEEP_SIZE_AND_PUNCH_HOLE = 0x01 | 0x02
_BINARY = getattr(os, "O_BINARY", 0)


class DirectFile:
    """Owns a descriptor, and closes it when the last user lets go. Safe from many threads."""

    def __init__(self, descriptor: int, path: Path) -> None:
        self.path = path
        self.direct = False
        self._descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False  # A daemon thread may still be reading.
        self._seek_lock = threading.Lock()  # Guards the position, where there is no `preadv`.
        self._edge_lock = threading.Lock()  # Guards a block that a write changes only in part.
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            self.close()
            raise StorageError(f"{path} is not a file. Check the path.")
        self._bypass_cache()

    @classmethod
    def open(cls, path: Path) -> DirectFile:
        with failing_to("open", path):
            # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            return cls(os.open(path, os.O_RDONLY | _BINARY | getattr(os, "O_NONBLOCK", 0)), path)

    @classmethod
    def create(cls, path: Path, known_as: Path, mode: int = 0o666) -> DirectFile:
        with failing_to("write", known_as):
            return cls(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | _BINARY, mode), known_as)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"The open file {self.path} cannot be pickled or copied.")

    def fileno(self) -> int:
        return self._descriptor

    def status(self) -> os.stat_result:
        try:
            return os.fstat(self._descriptor)
        except OSError as error:
            raise failure("read", self.path, error) from error

    def size(self) -> int:
        return self.status().st_size

    def occupied_bytes(self) -> int:
        """The disk space that the file takes, which holes do not."""
        status = self.status()
        return status.st_blocks * 512 if hasattr(status, "st_blocks") else status.st_size

    def free_bytes(self) -> int | None:
        """The space left on this file's disk, if its file system keeps count."""
        with failing_to("read", self.path):
            # The folder may have been removed or renamed; the descriptor still knows its disk.
            usage = shutil.disk_usage(self.path if sys.platform == "win32" else self._descriptor)
        return usage.free if usage.total else None

    def read_blocks(self, offset: int, blocks: memoryview, needed_bytes: int) -> None:
        """Reads into aligned `blocks`. The file may end within them, after `needed_bytes`."""
        done = 0
        while done < needed_bytes:
            piece = blocks[done : done + self._call_bytes()]
            count = self._transfer("read", self._read_at, offset + done, piece)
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
            piece = blocks[done : done + self._call_bytes()]
            count = self._transfer("write", self._write_at, offset + done, piece)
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
        if sys.platform != "linux":
            return False
        try:
            fallocate(self._descriptor, 0, offset, nbytes)
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                return False
            raise failure("write", self.path, error) from error
        return True

    def write_zeros(self, offset: int, nbytes: int) -> None:
        """Claims whole blocks of disk space by writing them."""
        zeros = memoryview(mapping(min(nbytes, BOUNCE_BYTES)))
        for done in range(0, nbytes, len(zeros)):
            self.write_blocks(offset + done, zeros[: nbytes - done])

    def discard(self, offset: int, nbytes: int) -> None:
        """Gives blocks in the middle of the file back, where the system can."""
        if sys.platform != "linux":
            return
        try:
            fallocate(self._descriptor, _KEEP_SIZE_AND_PUNCH_HOLE, offset, nbytes)
        except OSError as error:
            # Splitting a run of blocks can itself need a block; they then stay, for reuse.
            if error.errno not in _UNSUPPORTED and error.errno != errno.ENOSPC:
                raise failure("shrink", self.path, error) from error

    def truncate(self, nbytes: int) -> None:
        with failing_to("write", self.path):
            os.ftruncate(self._descriptor, nbytes)

    def sync(self) -> None:
        with failing_to("write", self.path):
            os.fsync(self._descriptor)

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

    def _call_bytes(self) -> int:
        return _DIRECT_CALL_BYTES if self.direct else _BUFFERED_CALL_BYTES

    def _transfer(
        self, action: str, call: Callable[[int, memoryview], int], offset: int, piece: memoryview
    ) -> int:
        try:
            if self.direct:
                try:
                    return call(offset, piece)
                except OSError as error:
                    # Some file systems take the flag and then refuse the transfer.
                    if error.errno not in _UNSUPPORTED:
                        raise
                self._use_cache()
            count = call(offset, piece[:_BUFFERED_CALL_BYTES])
            if hasattr(os, "posix_fadvise") and count:
                if action == "write":
                    os.fdatasync(self._descriptor)  # Dirty pages cannot be dropped.
                self._drop_cached(offset, count)
            return count
        except OSError as error:
            raise failure(action, self.path, error) from error

    def _drop_cached(self, offset: int, nbytes: int) -> None:
        # The kernel drops only the pages that lie wholly inside the range, and one may be huge.
        start = offset - offset % (2 * MiB)
        stop = round_up(offset + nbytes, 2 * MiB)
        os.posix_fadvise(self._descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)

    def _read_at(self, offset: int, piece: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [piece], offset)
        with self._seek_lock, io.FileIO(self._descriptor, closefd=False) as file:
            file.seek(offset)
            return file.readinto(piece) or 0

    def _write_at(self, offset: int, piece: memoryview) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self._descriptor, piece, offset)
        with self._seek_lock:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.write(self._descriptor, piece)

    def _bypass_cache(self) -> None:
        if sys.platform == "darwin":
            fcntl.fcntl(self._descriptor, fcntl.F_NOCACHE, 1)
        elif hasattr(os, "O_DIRECT"):
            try:
                fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT)
                self.direct = True
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                self._use_cache()

    def _use_cache(self) -> None:
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)
        # Read-ahead would cache pages beyond the range that is dropped after each read.
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        self.direct = False


def fallocate(descriptor: int, mode: int, offset: int, nbytes: int) -> None:
    """The system call. Where it is missing, `posix_fallocate` would write to every block."""
    while _libc_fallocate()(descriptor, mode, offset, nbytes):
        if (code := ctypes.get_errno()) != errno.EINTR:
            raise OSError(code, os.strerror(code))


@functools.cache
def _libc_fallocate() -> Callable[[int, int, int, int], int]:
    function = ctypes.CDLL(None, use_errno=True).fallocate
    function.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    return function
