"""What the package asks of an operating system. Every failure is an `OSError` with an `errno`."""

from __future__ import annotations

import errno
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_tiers._base.units import MiB

if TYPE_CHECKING:
    import torch

HUGE_PAGE_BYTES = 2 * MiB

UNSUPPORTED = frozenset({errno.EINVAL, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS})
"""The ways in which a file system says that it lacks a feature."""

# One system call moves no more than this: Ctrl-C waits for it, and the page cache holds it.
_DIRECT_CALL_BYTES = 64 * MiB
_BUFFERED_CALL_BYTES = 4 * MiB


class File(ABC):
    """An open file that stays out of the page cache. Its name may be removed or replaced meanwhile.

    Any number of threads may use it. While it is `direct`, addresses, offsets and lengths must be
    multiples of a sector.
    """

    descriptor: int
    direct: bool

    def read(self, offset: int, blocks: memoryview) -> int:
        """Fills the start of `blocks`, and says how many bytes that is: 0 at the file's end."""
        return self._transfer(self.read_at, offset, blocks, is_write=False)

    def write(self, offset: int, blocks: memoryview) -> int:
        """Writes the start of `blocks`, and says how many bytes that is."""
        return self._transfer(self.write_at, offset, blocks, is_write=True)

    def _transfer(
        self, call: Callable[[int, memoryview], int], offset: int, data: memoryview, is_write: bool
    ) -> int:
        if self.direct:
            try:
                return call(offset, data[:_DIRECT_CALL_BYTES])
            except OSError as error:
                # Some file systems take the flag and then refuse the transfer.
                if error.errno not in UNSUPPORTED:
                    raise
            self.use_cache()
        if count := call(offset, data[:_BUFFERED_CALL_BYTES]):
            self.drop_cached(offset, count, is_dirty=is_write)
        return count

    @property
    def call_bytes(self) -> int:
        """The most that one `read` or `write` moves."""
        return _DIRECT_CALL_BYTES if self.direct else _BUFFERED_CALL_BYTES

    @abstractmethod
    def read_at(self, offset: int, blocks: memoryview) -> int:
        """One system call, which neither uses nor moves a position."""

    @abstractmethod
    def write_at(self, offset: int, blocks: memoryview) -> int:
        """One system call, which neither uses nor moves a position."""

    @abstractmethod
    def use_cache(self) -> None:
        """Stops being `direct`."""

    def drop_cached(self, offset: int, nbytes: int, *, is_dirty: bool = False) -> None:  # noqa: B027
        """Takes these bytes out of the page cache, where the system can."""

    @property
    @abstractmethod
    def native_handle(self) -> int:
        """What the native library reads through."""

    @abstractmethod
    def version(self) -> int:
        """A number that any write changes. The native library works out the same one."""

    @abstractmethod
    def reserve(self, offset: int, nbytes: int) -> bool:
        """Claims disk space without writing. False where the file system cannot."""

    @abstractmethod
    def discard(self, offset: int, nbytes: int) -> None:
        """Gives blocks in the middle of the file back."""

    @abstractmethod
    def truncate(self, nbytes: int) -> None: ...

    @abstractmethod
    def occupied_bytes(self) -> int:
        """The disk space that the file takes, which holes do not."""

    @abstractmethod
    def disk_bytes(self) -> tuple[int, int]:
        """The size of the file's disk and the space left, even if its folder has gone."""

    def sync(self) -> None:
        os.fsync(self.descriptor)

    def close(self) -> None:
        os.close(self.descriptor)


class System(ABC):
    end_of_input: str
    """The keys that end a terminal's input."""
    stop_signals: tuple[signal.Signals, ...]
    """Those that ask a server to end, beside Ctrl-C."""
    passes_descriptors: bool
    """Whether a process that is being spawned can be handed an open file."""

    @abstractmethod
    def open(self, path: Path) -> File:
        """For reading. It never waits, and refuses what is not a plain file."""

    @abstractmethod
    def create(self, path: Path, mode: int) -> File:
        """A new file, for reading and writing."""

    @abstractmethod
    def unnamed(self, folder: Path) -> File:
        """A new file that is gone once it is closed, even by a kill."""

    @abstractmethod
    def mapped(self, folder: Path, nbytes: int, pieces: Iterable[memoryview]) -> torch.Tensor:
        """The `pieces` as one uint8 tensor, whose memory is a file that lasts as long as it."""

    @abstractmethod
    def replace(self, source: Path, target: Path) -> None:
        """Renames a file over another. Whoever has that one open reads on in it."""

    @abstractmethod
    def sync_file(self, path: Path) -> None:
        """Makes a closed file durable."""

    @abstractmethod
    def sync_folder(self, folder: Path) -> None:
        """Makes a rename in `folder` durable, where folders can be synced."""

    @abstractmethod
    def remove_lock_file(self, path: Path) -> None:
        """Called by its holder, just before the lock is released."""

    @abstractmethod
    def is_foreign(self, status: os.stat_result) -> bool:
        """Whether the file is known to be another user's."""

    @abstractmethod
    def is_shared(self, status: os.stat_result) -> bool:
        """Whether other users are known to be able to write to the file."""

    @abstractmethod
    def descriptor_limit(self) -> int:
        """How many files this process may have open."""

    @abstractmethod
    def pages(self, kind: type[Any], nbytes: int, is_sparse: bool) -> Any:
        """Private, page-aligned zeros, as a `kind` of `Pages`. They go back with the object."""

    def hide_from_forks(self, pages: Any) -> None:  # noqa: B027
        """Has a forked child see zeros there and take no copy, where the system can."""

    @abstractmethod
    def trim_heap(self) -> None:
        """Gives the heap's free pages back to the operating system, where the C library can."""

    def bypass_heap_from(self, nbytes: int) -> None:  # noqa: B027
        """Has the C library map blocks of this size and more, where it can be told to."""

    @abstractmethod
    def memory_bytes(self) -> tuple[int, int]:
        """The machine's RAM, and how much of it can be had now."""

    def process_limits(self, threads: int) -> dict[str, tuple[int, int]]:
        """By name, each limit on this process's own memory, and what of it is taken.

        That includes what so many more threads would take without touching it.
        """
        return {}

    @abstractmethod
    def resident_parts(self) -> tuple[int, int]:
        """This process's resident memory, and the part that is mapped from files, if known."""

    @abstractmethod
    def peak_resident_bytes(self) -> int: ...

    def restart_peak(self) -> None:  # noqa: B027
        """Has the peak count from now, where the system can."""

    def thread_faulted_bytes(self) -> int | None:
        """The pages that this thread has faulted in, each taken as a small one, if known."""
        return None

    @abstractmethod
    def at_fork(self, **hooks: Callable[[], object]) -> None:
        """`os.register_at_fork`, where processes fork."""


class NotAFileError(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EISDIR, "it is not a file")
