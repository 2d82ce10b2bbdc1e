"""macOS: `F_NOCACHE`, and the footprint that Activity Monitor shows. It has never run on a Mac."""

from __future__ import annotations

import ctypes
import fcntl
import functools
import os
import struct

from torch_tiers._base.system.interface import UNSUPPORTED
from torch_tiers._base.system.posix import Posix, PosixFile

# From <sys/fcntl.h> and <sys/resource.h>.
_F_NOCACHE, _F_FULLFSYNC, _F_PUNCHHOLE = 48, 51, 99
_RUSAGE_INFO_V4 = 4


class _Usage(ctypes.Structure):
    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("before", ctypes.c_uint64 * 7),
        ("phys_footprint", ctypes.c_uint64),
        ("between", ctypes.c_uint64 * 20),
        ("lifetime_max_phys_footprint", ctypes.c_uint64),
        ("after", ctypes.c_uint64 * 6),
    )


class MacFile(PosixFile):
    def _set_direct(self, is_direct: bool) -> None:
        if is_direct:  # It refuses no transfer, so there is never a reason to clear it.
            fcntl.fcntl(self.descriptor, _F_NOCACHE, 1)

    def reserve(self, offset: int, nbytes: int) -> bool:
        return False  # `F_PREALLOCATE` counts from the end of the file, and fills no hole.

    def discard(self, offset: int, nbytes: int) -> None:
        fcntl.fcntl(self.descriptor, _F_PUNCHHOLE, struct.pack("IIqq", 0, 0, offset, nbytes))

    def sync(self) -> None:
        try:
            fcntl.fcntl(self.descriptor, _F_FULLFSYNC)  # `fsync` stops at the drive's cache.
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            super().sync()


class MacOS(Posix):
    _file = MacFile

    def trim_heap(self) -> None:
        _libc().malloc_zone_pressure_relief(None, ctypes.c_size_t(0))

    def memory_bytes(self) -> tuple[int, int]:
        import psutil

        memory = psutil.virtual_memory()
        return memory.total, memory.available

    def resident_parts(self) -> tuple[int, int]:
        # The resident size would count pages that `free` has given back, and no compressed ones.
        return _usage().phys_footprint, 0

    def peak_resident_bytes(self) -> int:
        return _usage().lifetime_max_phys_footprint


def _usage() -> _Usage:
    usage = _Usage()
    if _libc().proc_pid_rusage(os.getpid(), _RUSAGE_INFO_V4, ctypes.byref(usage)):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return usage


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
