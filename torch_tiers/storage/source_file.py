"""Somebody else's file, which has no checksums and may be one of hundreds of shards."""

from __future__ import annotations

import threading
import weakref
from pathlib import Path

from torch_tiers._base.system import system
from torch_tiers.errors import StorageError
from torch_tiers.storage.direct import DirectFile

# The rest of the process's descriptors are left to the program.
_SHARE_OF_DESCRIPTORS = 4

# Those that hold a descriptor, oldest first, and the lock that guards them.
_open: weakref.WeakKeyDictionary[SourceFile, DirectFile] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class SourceFile:
    """A file that is read as it was when it was opened, or not at all.

    It stays open while descriptors are plentiful, and is otherwise opened again by name. With
    `may_change`, its owner is free to write to it, and reads see what it then holds.
    """

    def __init__(self, path: Path, *, may_change: bool = False) -> None:
        self.path, self._may_change = path, may_change
        file = self.file()
        self.size = file.size()
        self._version = _version(file)

    @property
    def direct(self) -> bool:
        return self.file().direct

    def fingerprint(self) -> str | None:
        return None if self._may_change else f"{self.path.resolve()} {self._version}"

    def file(self) -> DirectFile:
        """It closes when the caller lets go, if it has lost its place by then."""
        with _lock:
            if (file := _open.get(self)) is None:
                for oldest in list(_open)[: max(len(_open) + 1 - _most_open(), 0)]:
                    del _open[oldest]
                file = _open[self] = DirectFile.open(self.path)
            return file

    def read_blocks(self, offset: int, blocks: memoryview, needed_bytes: int) -> None:
        file = self.file()
        file.read_blocks(offset, blocks, needed_bytes)
        # Asked afterwards, since a write marks the file before it changes a byte.
        if not self._may_change and _version(file) != self._version:
            raise StorageError(f"{self.path} has changed since it was opened. Load it again.")


def _version(file: DirectFile) -> tuple[int, ...]:
    # Not the change time, which also moves when the file is renamed or deleted.
    status = file.status()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _most_open() -> int:
    return max(system.descriptor_limit() // _SHARE_OF_DESCRIPTORS, 1)


system.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
