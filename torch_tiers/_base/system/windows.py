"""Windows: unbuffered handles that share their names, `VirtualAlloc` and the working set."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import shutil
import signal
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from ctypes import byref, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_tiers._base.system.interface import File, NotAFileError, System

assert sys.platform == "win32"

import msvcrt  # noqa: E402

import numpy as np  # noqa: E402

if TYPE_CHECKING:
    import torch

_READ, _WRITE, _DELETE = 0x8000_0000, 0x4000_0000, 0x1_0000
# Without the third, nobody could remove or rename a file that a model runs from.
_SHARE_READ_WRITE_DELETE = 0x7
_CREATE_NEW, _OPEN_EXISTING = 1, 3
# The calls on a handle that is not overlapped take turns, so the disk would see one at a time.
_OVERLAPPED, _NO_BUFFERING, _DELETE_ON_CLOSE = 0x4000_0000, 0x2000_0000, 0x400_0000
_OPEN_LINK_ITSELF = 0x20_0000
_BASIC_INFO, _STANDARD_INFO, _END_OF_FILE_INFO, _RENAME_INFO_EX = 0, 1, 6, 22
_REPLACE_WITH_POSIX_SEMANTICS = 0x1 | 0x2
_SET_SPARSE, _SET_ZERO_DATA = 0x900C4, 0x980C8
_COMMIT_AND_RESERVE, _RELEASE, _PAGE_READWRITE = 0x3000, 0x8000, 0x4
_TICK_NS = 100
_INVALID_HANDLE = c_void_p(-1).value
_ERROR_HANDLE_EOF, _ERROR_IO_PENDING = 38, 997
# ERROR_INVALID_FUNCTION, _NOT_SUPPORTED, _INVALID_PARAMETER and _CALL_NOT_IMPLEMENTED.
_UNSUPPORTED = frozenset({1, 50, 87, 120})
# ERROR_ACCESS_DENIED, _LOCK_VIOLATION, _HANDLE_DISK_FULL, _DISK_FULL and _FILE_TOO_LARGE.
_ERRNO = {5: errno.EACCES, 33: errno.EACCES, 39: errno.ENOSPC, 112: errno.ENOSPC, 223: errno.EFBIG}
# A virus scanner or an indexer holds a new file for a moment.
_RETRY_DELAYS_S = (0.01, 0.05, 0.2, 0.7)

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_kernel32, name)
    function.restype, function.argtypes = result, arguments
    return function


_P, _DWORD = c_void_p, c_uint32
_create_file = _function("CreateFileW", _P, c_wchar_p, _DWORD, _DWORD, _P, _DWORD, _DWORD, _P)
_reopen_file = _function("ReOpenFile", _P, _P, _DWORD, _DWORD, _DWORD)
_close_handle = _function("CloseHandle", c_int, _P)
_read_file = _function("ReadFile", c_int, _P, _P, _DWORD, _P, _P)
_write_file = _function("WriteFile", c_int, _P, _P, _DWORD, _P, _P)
_control = _function("DeviceIoControl", c_int, _P, _DWORD, _P, _DWORD, _P, _DWORD, _P, _P)
_create_event = _function("CreateEventW", _P, _P, c_int, c_int, _P)
_overlapped_result = _function("GetOverlappedResult", c_int, _P, _P, _P, c_int)
_get_information = _function("GetFileInformationByHandleEx", c_int, _P, c_int, _P, _DWORD)
_set_information = _function("SetFileInformationByHandle", c_int, _P, c_int, _P, _DWORD)
_volume_root = _function("GetVolumePathNameW", c_int, c_wchar_p, _P, _DWORD)
_volume_information = _function("GetVolumeInformationW", c_int, _P, _P, _DWORD, *[_P] * 4, _DWORD)
_virtual_alloc = _function("VirtualAlloc", _P, _P, c_size_t, _DWORD, _DWORD)
_virtual_free = _function("VirtualFree", c_int, _P, c_size_t, _DWORD)
_process_memory = _function("K32GetProcessMemoryInfo", c_int, _P, _P, _DWORD)
_memory_status = _function("GlobalMemoryStatusEx", c_int, _P)
_THIS_PROCESS = _function("GetCurrentProcess", _P)()


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": tuple(fields.items())})


_Overlapped = _structure(status=c_size_t, count=c_size_t, offset=c_uint64, event=c_void_p)
_BasicInfo = _structure(
    created=c_int64, accessed=c_int64, written=c_int64, changed=c_int64, attributes=_DWORD
)
_StandardInfo = _structure(allocated=c_int64, size=c_int64, links=_DWORD, marks=_DWORD)
_MemoryStatus = _structure(
    nbytes=_DWORD,
    load=_DWORD,
    total=c_uint64,
    available=c_uint64,
    commit_limit=c_uint64,
    commit_left=c_uint64,
    addresses=c_uint64 * 3,
)
# PROCESS_MEMORY_COUNTERS_EX2. Before the updates of 2023, Windows leaves the last two alone.
_Counters = _structure(
    nbytes=_DWORD,
    faults=_DWORD,
    peak=c_size_t,
    resident=c_size_t,
    quotas=c_size_t * 7,
    private_resident=c_size_t,
    shared_commit=c_uint64,
)


class WindowsFile(File):
    def __init__(self, path: Path, access: int, creation: int, flags: int = 0) -> None:
        self._access, self._folder, self._is_sparse = access, path.parent, False
        self._buffered: list[int] = []
        try:
            handle, self.direct = _open(path, access, creation, flags | _NO_BUFFERING), True
        except OSError as error:
            if error.winerror not in _UNSUPPORTED:
                raise
            handle, self.direct = _open(path, access, creation, flags), False
        self._handle, self.descriptor = handle, _descriptor(handle)

    def use_cache(self) -> None:
        # The first handle stays open, since other threads may be in a call on it.
        handle = _reopen_file(self._handle, self._access, _SHARE_READ_WRITE_DELETE, _OVERLAPPED)
        if handle == _INVALID_HANDLE:
            raise _failure()
        self._buffered.append(handle)
        self._handle, self.direct = handle, False

    def read_at(self, offset: int, blocks: memoryview) -> int:
        return self._call(_read_file, offset, _address(blocks), len(blocks))

    def write_at(self, offset: int, blocks: memoryview) -> int:
        return self._call(_write_file, offset, _address(blocks), len(blocks))

    def _call(self, function: Any, offset: int, *arguments: Any) -> int:
        """Starts an overlapped call, waits for it, and returns how many bytes it moved."""
        handle, count = self._handle, _DWORD()
        request = _Overlapped(offset=offset, event=_create_event(None, True, False, None))
        if not request.event:
            raise _failure()
        try:
            ctypes.set_last_error(0)
            try:
                is_done = function(handle, *arguments, byref(count), byref(request))
            finally:
                # Even Ctrl-C waits, since the system writes to the request until it ends.
                if ctypes.get_last_error() == _ERROR_IO_PENDING:
                    is_done = _overlapped_result(handle, byref(request), byref(count), True)
            if not is_done and ctypes.get_last_error() != _ERROR_HANDLE_EOF:
                raise _failure()
            return request.count if is_done else 0
        finally:
            _close_handle(request.event)

    @property
    def native_handle(self) -> int:
        return self._handle

    def version(self) -> int:
        # `st_ctime` is the time of creation here.
        times = self._information(_BASIC_INFO, _BasicInfo())
        return (self._sizes().size + _TICK_NS * (times.written + times.changed)) % 2**63

    def reserve(self, offset: int, nbytes: int) -> bool:
        # All of a plain file's length is allocated, and none of a sparse one's.
        if not self._is_sparse and offset + nbytes > self._sizes().size:
            self.truncate(offset + nbytes)
        return not self._is_sparse

    def discard(self, offset: int, nbytes: int) -> None:
        if not self._is_sparse:
            self._call(_control, 0, _SET_SPARSE, None, 0, None, 0)
            self._is_sparse = True
        span = struct.pack("qq", offset, offset + nbytes)
        self._call(_control, 0, _SET_ZERO_DATA, span, len(span), None, 0)

    def truncate(self, nbytes: int) -> None:
        if not _set_information(self._handle, _END_OF_FILE_INFO, byref(c_int64(nbytes)), 8):
            raise _failure()

    def occupied_bytes(self) -> int:
        return self._sizes().allocated

    def disk_bytes(self) -> tuple[int, int]:
        folder = next(path for path in (self._folder, *self._folder.parents) if path.exists())
        total, _, free = shutil.disk_usage(folder)
        return total, free

    def close(self) -> None:
        while self._buffered:
            _close_handle(self._buffered.pop())
        super().close()

    def _sizes(self) -> Any:
        return self._information(_STANDARD_INFO, _StandardInfo())

    def _information(self, kind: int, result: Any) -> Any:
        if not _get_information(self._handle, kind, byref(result), ctypes.sizeof(result)):
            raise _failure()
        return result


class Pages(np.ndarray):
    """Private memory. `mmap` would give a shared section, which the meter takes for a file."""


class _Region:
    _address = None
    _free = _virtual_free  # The module's names may be gone when the interpreter ends.

    def __init__(self, nbytes: int) -> None:
        if not 0 < nbytes <= sys.maxsize:  # ctypes would cut it to 64 bits.
            raise OverflowError("that is no size of a mapping")
        self._address = _virtual_alloc(None, nbytes, _COMMIT_AND_RESERVE, _PAGE_READWRITE)
        if not self._address:
            raise ctypes.WinError(ctypes.get_last_error())
        self.__array_interface__ = {
            "data": (self._address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self, release: int = _RELEASE) -> None:
        if self._address:
            self._free(self._address, 0, release)


class Windows(System):
    end_of_input = "Ctrl-Z and Enter"
    stop_signals = signal.SIGTERM, signal.SIGBREAK
    passes_descriptors = False

    def open(self, path: Path) -> File:
        if not stat.S_ISREG(path.stat().st_mode):
            raise NotAFileError
        return WindowsFile(path, _READ, _OPEN_EXISTING, _OVERLAPPED)

    def create(self, path: Path, mode: int) -> File:
        return WindowsFile(path, _READ | _WRITE, _CREATE_NEW, _OVERLAPPED)

    def unnamed(self, folder: Path) -> File:
        path = _unused_name(folder, "scratch")
        file = WindowsFile(path, _READ | _WRITE, _CREATE_NEW, _OVERLAPPED | _DELETE_ON_CLOSE)
        # NTFS drops the name at once. Elsewhere it stays until the file is closed.
        with suppress(PermissionError):
            path.unlink()
        return file

    def mapped(self, folder: Path, nbytes: int, pieces: Iterable[memoryview]) -> torch.Tensor:
        import torch

        path = _unused_name(folder, "scratch")
        handle = _open(path, _READ | _WRITE, _CREATE_NEW, _DELETE_ON_CLOSE)
        with os.fdopen(_descriptor(handle), "r+b") as file:
            file.writelines(pieces)
            file.flush()
            return torch.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype=torch.uint8)

    def replace(self, source: Path, target: Path) -> None:
        for delay_s in _RETRY_DELAYS_S:
            with suppress(PermissionError):
                return _replace(source, target)
            time.sleep(delay_s)
        _replace(source, target)

    def remove(self, path: Path) -> None:
        # Except on NTFS, a file that is deleted keeps its name for as long as it is open.
        with suppress(FileNotFoundError):
            path.rename(_unused_name(path.parent, "replaced")).unlink()

    def sync_file(self, path: Path) -> None:
        with path.open("rb+") as file:
            os.fsync(file.fileno())

    def sync_folder(self, folder: Path) -> None:
        """NTFS has renames in its journal, and no call that syncs a folder."""

    def remove_lock_file(self, path: Path) -> None:
        """filelock removes it after the release. Before, a second holder could make another."""

    def is_foreign(self, status: os.stat_result) -> bool:
        return False  # Access lists decide, and `stat` shows none of them.

    def is_shared(self, status: os.stat_result) -> bool:
        return False

    def file_system(self, path: Path) -> str | None:
        # psutil would ask every drive, and wait for one whose network is gone.
        root, name = (ctypes.create_unicode_buffer(len(str(path)) + 64) for _ in range(2))
        is_known = _volume_root(str(path), root, len(root)) and _volume_information(
            root, None, 0, None, None, None, name, len(name)
        )
        return name.value if is_known else None

    def descriptor_limit(self) -> int:
        return 8192  # The C library's table.

    def pages(self, kind: type[Any], nbytes: int, is_sparse: bool) -> Any:
        return np.asarray(_Region(nbytes)).view(kind)

    def trim_heap(self) -> None:
        ctypes.cdll.ucrtbase._heapmin()

    def memory_bytes(self) -> tuple[int, int]:
        status = _MemoryStatus(ctypes.sizeof(_MemoryStatus))
        if not _memory_status(byref(status)):
            raise _failure()
        # Windows does not overcommit, so it can refuse memory while RAM is free.
        return status.total, min(status.available, status.commit_left)

    def resident_parts(self) -> tuple[int, int]:
        counters = _counters()
        total, private = counters.resident, counters.private_resident
        return total, max(total - private, 0) if private else 0

    def peak_resident_bytes(self) -> int:
        return _counters().peak

    def at_fork(self, **hooks: Callable[[], object]) -> None:
        """No process forks."""


def _open(path: Path, access: int, creation: int, flags: int) -> int:
    if "\0" in (name := os.fspath(path)):
        raise ValueError("embedded null character")
    handle = _create_file(name, access, _SHARE_READ_WRITE_DELETE, None, creation, flags, None)
    if handle == _INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    return handle


def _descriptor(handle: int) -> int:
    """It takes the handle over."""
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except BaseException:
        _close_handle(handle)
        raise


def _unused_name(folder: Path, suffix: str) -> Path:
    return folder / f".torch_tiers-{os.urandom(8).hex()}.{suffix}"


def _replace(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except PermissionError:
        if not target.is_file():
            raise
        # An ordinary rename refuses a target that is open, however it is shared.
        if not _replace_as_posix(source, target):
            _replace_in_two_steps(source, target)


def _replace_as_posix(source: Path, target: Path) -> bool:
    """False where the file system cannot, as on FAT and network shares."""
    name = os.fspath(target.absolute()).encode("utf-16-le", "surrogatepass")
    request = struct.pack("IPI", _REPLACE_WITH_POSIX_SEMANTICS, 0, len(name)) + name + bytes(4)
    handle = _open(source, _DELETE, _OPEN_EXISTING, _OPEN_LINK_ITSELF)
    try:
        if _set_information(handle, _RENAME_INFO_EX, request, len(request)):
            return True
        if (code := ctypes.get_last_error()) in _UNSUPPORTED:
            return False
        raise ctypes.WinError(code)
    finally:
        _close_handle(handle)


def _replace_in_two_steps(source: Path, target: Path) -> None:
    """The target is missing for a moment, and never in part."""
    aside = _unused_name(target.parent, "replaced")
    try:
        target.rename(aside)
        source.rename(target)
    finally:
        if aside.exists():
            aside.unlink() if target.exists() else aside.rename(target)


def _address(blocks: memoryview) -> int:
    return np.frombuffer(blocks, np.uint8).__array_interface__["data"][0]


def _counters() -> Any:
    counters = _Counters()
    for nbytes in (ctypes.sizeof(_Counters), _Counters.private_resident.offset):
        counters.nbytes = nbytes
        if _process_memory(_THIS_PROCESS, byref(counters), nbytes):
            return counters
    raise _failure()


def _failure() -> OSError:
    """The last error. Python would call every code that it does not know an invalid argument."""
    code = ctypes.get_last_error()
    number = errno.ENOTSUP if code in _UNSUPPORTED else _ERRNO.get(code, errno.EIO)
    return OSError(number, ctypes.FormatError(code).rstrip(". "))
