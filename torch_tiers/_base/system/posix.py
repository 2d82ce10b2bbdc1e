"""What Linux and macOS have in common."""

from __future__ import annotations

import errno
import mmap
import os
import resource
import signal
import stat
import sys
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_tiers._base.system.interface import UNSUPPORTED, File, NotAFileError, System

if TYPE_CHECKING:
    import torch

Pages = mmap.mmap


class PosixFile(File):
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise NotAFileError
            try:
                self._set_direct(True)
                self.direct = True
            except OSError as error:
                if error.errno not in UNSUPPORTED:
                    raise
                self.use_cache()
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _set_direct(self, is_direct: bool) -> None: ...

    def use_cache(self) -> None:
        self._set_direct(False)
        self.direct = False

    def read_at(self, offset: int, blocks: memoryview) -> int:
        return os.preadv(self.descriptor, [blocks], offset)

    def write_at(self, offset: int, blocks: memoryview) -> int:
        return os.pwrite(self.descriptor, blocks, offset)

    @property
    def native_handle(self) -> int:
        return self.descriptor

    def version(self) -> int:
        # The change time moves before any write changes a byte, and cannot be set back.
        status = os.fstat(self.descriptor)
        return (status.st_size + status.st_ctime_ns + status.st_mtime_ns) % 2**63

    def truncate(self, nbytes: int) -> None:
        os.ftruncate(self.descriptor, nbytes)

    def occupied_bytes(self) -> int:
        return os.fstat(self.descriptor).st_blocks * 512

    def disk_bytes(self) -> tuple[int, int]:
        disk = os.fstatvfs(self.descriptor)
        return disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize


class Posix(System):
    end_of_input = "Ctrl-D"
    stop_signals = (signal.SIGTERM,)
    passes_descriptors = True
    _file: Callable[[int], PosixFile]

    def open(self, path: Path) -> File:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        return self._file(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

    def create(self, path: Path, mode: int) -> File:
        return self._file(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode))

    def unnamed(self, folder: Path) -> File:
        with tempfile.TemporaryFile(buffering=0, prefix=".torch_tiers-", dir=folder) as file:
            return self._file(os.dup(file.fileno()))

    def mapped(self, folder: Path, nbytes: int, pieces: Iterable[memoryview]) -> torch.Tensor:
        import torch

        with tempfile.NamedTemporaryFile(prefix=".torch_tiers-", dir=folder) as file:
            file.writelines(pieces)
            file.flush()
            # Unlike `mmap`, this keeps no descriptor open, and a model has thousands of weights.
            return torch.from_file(file.name, True, nbytes, dtype=torch.uint8, device="cpu")

    def replace(self, source: Path, target: Path) -> None:
        source.replace(target)

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def sync_file(self, path: Path) -> None:
        with path.open("rb") as file:
            os.fsync(file.fileno())

    def sync_folder(self, folder: Path) -> None:
        if not os.access(folder, os.R_OK):
            return
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)

    def remove_lock_file(self, path: Path) -> None:
        path.unlink()

    def is_foreign(self, status: os.stat_result) -> bool:
        return status.st_uid != os.geteuid()

    def is_shared(self, status: os.stat_result) -> bool:
        return bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))

    def file_system(self, path: Path) -> str | None:
        import psutil

        try:
            partitions = psutil.disk_partitions(all=True)
        except OSError:
            return None
        above = [each for each in partitions if path.is_relative_to(each.mountpoint)]
        deepest = max(above, key=lambda each: len(each.mountpoint), default=None)
        return deepest.fstype or None if deepest else None

    def descriptor_limit(self) -> int:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return sys.maxsize if limit < 0 else limit

    def pages(self, kind: type[Any], nbytes: int, is_sparse: bool) -> Any:
        # A forked child must not share writes.
        return kind(-1, nbytes, flags=mmap.MAP_PRIVATE)

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        os.register_at_fork(**hooks)
