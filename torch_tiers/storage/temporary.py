"""Temporary files and folders that do not outlive their maker for long, even a killed one.

Each has a lock file beside it, taken before it is made and held until it is gone. So whoever
gets the lock knows that the maker is dead.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch_tiers._base.logs import get_logger
from torch_tiers.errors import StorageError
from torch_tiers.storage.locks import locked
from torch_tiers.storage.replacement import is_folder, recover

_LEFTOVER = re.compile(r"\.torch_tiers-([0-9a-f]{16})\.(?:lock|partial)")
_logger = get_logger("torch_tiers.memory")


def lock_path(folder: Path, token: str) -> Path:
    """The lock file for 16 hexadecimal digits, under a name that `sweep` knows."""
    return folder / f".torch_tiers-{token}.lock"


def is_temporary(name: str) -> bool:
    return _LEFTOVER.fullmatch(name) is not None


@contextmanager
def temporary(folder: Path) -> Iterator[Path]:
    """An unused name in `folder`. Whatever has that name at the end is removed."""
    pid = os.getpid()
    lock = lock_path(folder, os.urandom(8).hex())
    with locked(lock):
        try:
            yield lock.with_suffix(".partial")
        finally:
            if os.getpid() == pid:
                _remove(lock.with_suffix(".partial"))


def sweep(folder: Path) -> None:
    """Completes a save that was killed in `folder`, and removes what dead processes left there.

    What cannot be removed stops no work.
    """
    try:
        tokens = {
            match[1] for path in folder.iterdir() if (match := _LEFTOVER.fullmatch(path.name))
        }
    except OSError as error:
        _logger.debug("Leftovers in %s were not swept: %s", folder, error)
        return
    for token in tokens:
        lock = lock_path(folder, token)
        try:
            with locked(lock, wait=False) as maker_is_dead:
                if maker_is_dead:
                    recover(lock.with_suffix(".partial"))
                    _remove(lock.with_suffix(".partial"))
        except (OSError, StorageError) as error:
            _logger.info("A leftover stays: %s", error)


def _remove(path: Path) -> None:
    try:
        if is_folder(path):
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        # Raising would hide the failure that is being cleaned up after. The next sweep tries again.
        _logger.warning("%s could not be removed: %s", path, error)
