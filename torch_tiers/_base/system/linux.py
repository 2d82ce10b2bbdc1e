"""Linux: `O_DIRECT`, `fallocate`, huge pages, glibc's heap and `/proc/self`."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import re
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_tiers._base.system.interface import HUGE_PAGE_BYTES, UNSUPPORTED
from torch_tiers._base.system.posix import Posix, PosixFile
from torch_tiers._base.units import KiB, MiB, round_up

# Each with its column of `statm`, and a thread's share: a stack, and addresses for a heap of glibc.
_PROCESS_LIMITS = {
    "ulimit -v": (resource.RLIMIT_AS, 0, (8 + 64) * MiB),
    "ulimit -d": (resource.RLIMIT_DATA, 5, 8 * MiB),
}
_KEEP_SIZE_AND_PUNCH_HOLE = 0x01 | 0x02
_MADV_WIPEONFORK = 18
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HIGH_WATER = re.compile(rb"\nVmHWM:\s*(\d+)")


class LinuxFile(PosixFile):
    def _set_direct(self, is_direct: bool) -> None:
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_DIRECT if is_direct else 0)
        if not is_direct:
            # Read-ahead would cache pages beyond the range that is dropped after each read.
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def drop_cached(self, offset: int, nbytes: int, *, is_dirty: bool = False) -> None:
        if is_dirty:
            os.fdatasync(self.descriptor)  # Dirty pages cannot be dropped.
        # The kernel drops only the pages that lie wholly inside the range, and one may be huge.
        start = offset - offset % HUGE_PAGE_BYTES
        stop = round_up(offset + nbytes, HUGE_PAGE_BYTES)
        os.posix_fadvise(self.descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)

    def reserve(self, offset: int, nbytes: int) -> bool:
        try:
            fallocate(self.descriptor, 0, offset, nbytes)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            return False
        return True

    def discard(self, offset: int, nbytes: int) -> None:
        fallocate(self.descriptor, _KEEP_SIZE_AND_PUNCH_HOLE, offset, nbytes)


class Linux(Posix):
    _file = LinuxFile

    def pages(self, kind: type[Any], nbytes: int, is_sparse: bool) -> Any:
        pages = super().pages(kind, nbytes, is_sparse)
        # The kernel puts huge pages only wholly inside a mapping, so they never add to its size.
        if is_sparse or nbytes >= HUGE_PAGE_BYTES:
            try:
                pages.madvise(mmap.MADV_NOHUGEPAGE if is_sparse else mmap.MADV_HUGEPAGE)
            except OSError as error:
                if error.errno == errno.ENOMEM:  # Anything else says that there are no huge pages.
                    raise
        return pages

    def hide_from_forks(self, pages: Any) -> None:
        try:
            pages.madvise(_MADV_WIPEONFORK)
        except OSError as error:
            if error.errno != errno.EINVAL:  # A kernel that does not know this advice.
                raise

    def trim_heap(self) -> None:
        if (trim := _glibc("malloc_trim")) is not None:
            trim(ctypes.c_size_t(0))

    def bypass_heap_from(self, nbytes: int) -> None:
        if (mallopt := _glibc("mallopt")) is not None:
            mallopt(_M_MMAP_THRESHOLD, nbytes)
            mallopt(_M_TRIM_THRESHOLD, 2 * nbytes)

    def memory_bytes(self) -> tuple[int, int]:
        # This is asked where `/proc/meminfo` cannot be read, which psutil would read too.
        total, free = (os.sysconf(f"SC_{n}_PAGES") * mmap.PAGESIZE for n in ("PHYS", "AVPHYS"))
        return total, free

    def process_limits(self, threads: int) -> dict[str, tuple[int, int]]:
        found = {}
        for name, (kind, column, thread_bytes) in _PROCESS_LIMITS.items():
            if (limit_bytes := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                counts = _read_own("statm").split()
                taken_bytes = int(counts[column]) * mmap.PAGESIZE if counts else 0
                found[name] = limit_bytes, taken_bytes + threads * thread_bytes
        return found

    def resident_parts(self) -> tuple[int, int]:
        if counts := _read_own("statm").split():
            return int(counts[1]) * mmap.PAGESIZE, int(counts[2]) * mmap.PAGESIZE
        import psutil

        return psutil.Process().memory_info().rss, 0

    def peak_resident_bytes(self) -> int:
        # `ru_maxrss` is carried over an exec, so it may be the launcher's peak.
        if found := _HIGH_WATER.search(_read_own("status")):
            return int(found[1]) * KiB
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KiB

    def restart_peak(self) -> None:
        with contextlib.suppress(OSError):  # The peak then includes what came before.
            Path("/proc/self/clear_refs").write_text("5")

    def thread_faulted_bytes(self) -> int:
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        return (usage.ru_minflt + usage.ru_majflt) * mmap.PAGESIZE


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


@functools.cache
def _glibc(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None)


def _read_own(name: str) -> bytes:
    """A file of `/proc/self`, or nothing where that is not mounted."""
    # Opened anew each time: a kept descriptor would describe the parent after a fork.
    try:
        descriptor = os.open(f"/proc/self/{name}", os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 64 * KiB)
    finally:
        os.close(descriptor)
