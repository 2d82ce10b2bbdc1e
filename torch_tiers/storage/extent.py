"""Runs of bytes in open files, read into tensors."""

from __future__ import annotations

import ctypes
import operator
import os
from pathlib import Path
from typing import NoReturn

import torch

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.units import round_up
from torch_tiers.errors import StorageError
from torch_tiers.storage.buffers import Allocate, bytes_of, pages
from torch_tiers.storage.checksums import Segments
from torch_tiers.storage.direct import BLOCK_BYTES, DirectFile
from torch_tiers.storage.forks import Overwrites
from torch_tiers.storage.source_file import SourceFile
from torch_tiers.storage.write_queue import PendingWrite, WriteQueue

_WIDEST_ELEMENT_BYTES = 8


class Extent:
    """A run of bytes in a file, which it keeps open: deleting or replacing the name is harmless.

    Offsets count from the start of the run. Any number of threads may read at once, and write
    to ranges that do not overlap. An extent cannot be pickled or copied.

        rows = extent.read(0, 1024).view(torch.float32)
    """

    __slots__ = (
        *("__weakref__", "_file", "_offset", "_overwrites", "_pending"),
        *("_segments", "_writer_pid", "nbytes"),
    )

    def __init__(
        self,
        file: DirectFile | SourceFile,
        offset: int,
        nbytes: int,
        *,
        segments: Segments | None = None,
        writable: bool = False,
    ) -> None:
        self.nbytes = nbytes
        self._file = file
        self._offset = offset
        self._segments = segments
        self._writer_pid = os.getpid() if writable else None
        self._overwrites: Overwrites | None = None
        self._pending: list[PendingWrite] = []

    @property
    def path(self) -> Path:
        """The name under which the file was opened, for messages; for scratch, its folder."""
        return self._file.path

    @property
    def writable(self) -> bool:
        """True for scratch space, in the process that allocated it."""
        return self._writer_pid == os.getpid()

    @property
    def direct(self) -> bool:
        """Whether reads go around the page cache."""
        return self._file.direct

    def read(self, start: int, stop: int, allocate: Allocate = pages) -> torch.Tensor:
        """Bytes `start` to `stop`, as a uint8 view into one buffer from `allocate`.

        The view's address and storage offset equal `start` modulo 8, wherever the run lies in its
        file, so `.view(dtype)` works whenever `start` is a multiple of the element's size.
        """
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.read(start, stop, allocate)
        start, stop = self._checked(start, stop)
        offset, nbytes = self._offset + start, stop - start
        if nbytes == 0:
            return pages(0)
        self._finish_writes(start, stop)
        skew = offset % BLOCK_BYTES
        place = start % _WIDEST_ELEMENT_BYTES if self._offset % _WIDEST_ELEMENT_BYTES else skew
        buffer = _allocated(allocate, round_up(max(skew, place) + nbytes, BLOCK_BYTES))
        blocks = bytes_of(buffer)[: round_up(skew + nbytes, BLOCK_BYTES)]
        self._file.read_blocks(offset - skew, blocks, skew + nbytes)
        if self._overwrites and not self.writable and self._overwrites.any_since_fork():
            raise StorageError(
                f"This process was forked from one that has since changed a weight in {self.path}, "
                "and the old values are gone. Fork after the change, or use the spawn start method."
            )
        if self._segments is not None:
            self._segments.check(offset, blocks[skew : skew + nbytes])
        if place != skew:
            ctypes.memmove(buffer.data_ptr() + place, buffer.data_ptr() + skew, nbytes)
        return buffer[place : place + nbytes]

    def place(self, start: int, stop: int) -> tuple[int, int, int] | None:
        """A descriptor, an offset and a version, if the bytes may be read without `read`.

        What is read there is right if the file still has that version afterwards. 0 is any version.
        """
        self._finish_writes(start, stop)
        file, offset = self._file, self._offset + start
        if not (isinstance(file, DirectFile) and file.direct) or offset % _WIDEST_ELEMENT_BYTES:
            return None
        if self._overwrites and not self.writable:
            return None
        version = self._segments.passed_version(offset, stop - start) if self._segments else 0
        return None if version is None else (file.native_handle, offset, version)

    def fingerprint(self) -> str | None:
        """What tells these bytes from others in any process without a read, if anything does."""
        if self._segments is not None:
            return self._segments.fingerprint(self._offset, self.nbytes)
        file = self._file.fingerprint() if isinstance(self._file, SourceFile) else None
        return file and f"{file} {self._offset}"

    def expect_overwrites(self) -> None:
        """Says, before the first write, that some later ones will be `overwrites`."""
        self._overwrites = Overwrites()

    def write(
        self,
        start: int,
        data: torch.Tensor,
        *,
        overwrites: bool = False,
        behind: WriteQueue | None = None,
    ) -> None:
        """Stores a uint8 CPU tensor at `start`. Fastest when both are aligned to 4 KiB.

        After a write that `overwrites`, reads fail in the children that were forked before it.
        A write `behind` returns at once, and `data` must not change. Reads and writes of its range
        wait for it. One thread at a time may write so to an extent.
        """
        self._writable_file()
        view = bytes_of(data)
        start, stop = self._checked(start, start + len(view))
        self._finish_writes(start, stop)
        if overwrites:
            assert self._overwrites is not None
            self._overwrites.add()

        def write() -> None:
            self._writable_file().write(self._offset + start, view)

        if behind is None:
            write()
            return
        pending = PendingWrite(start, stop, write, data.untyped_storage().nbytes())
        # A new list, since other threads go through the old one.
        self._pending = [*(each for each in self._pending if not each.is_done), pending]
        behind.submit(pending)

    def _writable_file(self) -> DirectFile:
        if not (self.writable and isinstance(self._file, DirectFile)):
            why = "is open for reading" if self._writer_pid is None else "belongs to the parent"
            raise StorageError(
                f"Cannot write to {self.path}: this extent {why}. Allocate scratch space instead."
            )
        return self._file

    def _finish_writes(self, start: int, stop: int) -> None:
        for pending in self._pending:
            if pending.start < stop and start < pending.stop:
                pending.finish()

    def __reduce__(self) -> NoReturn:
        # A copy would outlive the scratch space that the original holds.
        raise TypeError(f"{self!r} cannot be pickled or copied. Share it, or read its bytes.")

    def __repr__(self) -> str:
        return f"<Extent of {self.nbytes:,} bytes at {self._offset:,} in {self.path}>"

    def _checked(self, start: int, stop: int) -> tuple[int, int]:
        start, stop = operator.index(start), operator.index(stop)
        if not 0 <= start <= stop <= self.nbytes:
            raise IndexError(f"Bytes {start:,} to {stop:,} are outside {self!r}.")
        return start, stop


class DiskFile:
    """Any file, open for reading. Unless it `may_change`, a change makes later reads fail.

    >>> DiskFile(__file__).extent(0, 3).read(1, 3).shape
    torch.Size([2])
    """

    def __init__(self, path: PathLike, *, may_change: bool = False) -> None:
        self.path = as_path(path)
        self._file = SourceFile(self.path, may_change=may_change)
        self.size = self._file.size

    def extent(self, offset: int, nbytes: int) -> Extent:
        """The `nbytes` at `offset`; `StorageError` unless the file has them."""
        offset, nbytes = operator.index(offset), operator.index(nbytes)
        if not 0 <= offset <= offset + nbytes <= self.size:
            raise StorageError(
                f"{self.path} has {self.size:,} bytes, so not {nbytes:,} at offset {offset:,}. "
                "Check the offset and size, and that the file is whole."
            )
        return Extent(self._file, offset, nbytes)


def _allocated(allocate: Allocate, nbytes: int) -> torch.Tensor:
    buffer = allocate(nbytes)
    is_flat = buffer.dim() == 1 and buffer.is_contiguous()
    if not is_flat or buffer.numel() < nbytes or buffer.data_ptr() % BLOCK_BYTES:
        raise ValueError(f"allocate({nbytes}) must give a page-aligned 1-D tensor of that length.")
    return buffer
