"""Lock files, which exclude other threads and processes and are released if the holder dies."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from torch_tiers._base.system import system
from torch_tiers.storage.failures import failing_to

_NO_LOCKS = frozenset({errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP})


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Holds the lock file `path`, which exists only meanwhile, and yields whether it does.

    It does not if the lock is taken and `wait` is False, or if the file system has no locks.
    A forked child neither holds its parent's lock nor releases it.
    """
    # Any user of a shared folder may wait for it. A soft lock would outlive a killed holder.
    lock, pid = filelock.FileLock(path, mode=0o666, fallback_to_soft=False), os.getpid()
    with failing_to("write to", path.parent):
        is_held = _acquire(lock, wait)
    try:
        yield is_held
    finally:
        if os.getpid() == pid:
            # The name goes while the lock is held. One that stays is empty and excludes nobody.
            if is_held or wait:
                with suppress(OSError):
                    system.remove_lock_file(path)
            lock.release()


def _acquire(lock: filelock.BaseFileLock, wait: bool) -> bool:
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True
