"""Lock files, which exclude other threads and processes and are released if the holder dies."""

from __future__ import annotations

import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch_tiers.storage.failures import failing_to

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_NO_LOCKS = frozenset({errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP})
_BUSY = frozenset({errno.EAGAIN, errno.EACCES})
_POLL_INTERVAL_S = 0.05

# A lock belongs to its descriptor, so a forked child closes its copies: it must not keep the
# lock of a dead parent. `_guard` keeps a fork from coming between opening one and noting it.
_descriptors: set[int] = set()
_guard = threading.RLock()


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Holds the lock file `path`, which exists only meanwhile, and yields whether it does.

    It does not if the lock is taken and `wait` is False, or if the file system has no locks.
    """
    pid = os.getpid()
    while True:
        with failing_to("write to", path.parent), _guard:
            descriptor = _open(path)
            _descriptors.add(descriptor)
        held = False
        try:
            with failing_to("lock", path):
                got = _acquire(descriptor, wait)
                # The previous holder removed the file that was waited for, so it excludes nobody.
                if got and not _still_named(descriptor, path):
                    continue
            held = got or wait
            yield got
            return
        finally:
            if os.getpid() == pid:
                _release(descriptor, path, remove=held)


def _open(path: Path) -> int:
    no_follow = getattr(os, "O_NOFOLLOW", 0)
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | no_follow, 0o666)
    except PermissionError:
        if not path.is_file():
            raise
        # Another user's lock in a shared folder. Only NFS needs write access to lock it.
        return os.open(path, os.O_RDONLY | no_follow)


def _acquire(descriptor: int, wait: bool) -> bool:
    while True:
        try:
            if sys.platform == "win32":
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
        except OSError as error:
            if error.errno in _NO_LOCKS or (error.errno in _BUSY and not wait):
                return False
            if error.errno not in _BUSY:
                raise
        time.sleep(_POLL_INTERVAL_S)


def _still_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _release(descriptor: int, path: Path, remove: bool) -> None:
    # The name goes while the lock is held, except on Windows, which removes only a file that
    # nobody has open. A lock file that stays is empty and excludes nobody.
    try:
        if remove and sys.platform != "win32":
            with suppress(OSError):
                path.unlink()
    finally:
        with _guard:
            _descriptors.discard(descriptor)
            os.close(descriptor)
    if remove and sys.platform == "win32":
        with suppress(OSError):
            path.unlink()


def _after_fork_in_child() -> None:
    _guard.release()
    while _descriptors:
        os.close(_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_guard.acquire, after_in_parent=_guard.release, after_in_child=_after_fork_in_child
    )
