"""The operating system's errors, as a `StorageError` that names the file and the way out."""

from __future__ import annotations

import errno
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch_tiers.errors import StorageError

NO_ROOM = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG})
FREE_SPACE = "Free some space, or choose a folder on another disk."

_WAYS_OUT = {
    **dict.fromkeys(NO_ROOM, FREE_SPACE),
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Check its permissions, or choose another path."),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "Raise the limit on open files (ulimit -n)."),
    errno.EROFS: "Choose a folder that can be written.",
    errno.EIO: "Check the disk, or use another one.",
}


def failure(action: str, path: Path, error: OSError) -> StorageError:
    way_out = _WAYS_OUT.get(error.errno or 0, "Check the path.")
    return StorageError(f"Cannot {action} {path}: {error.strerror or error}. {way_out}")


@contextmanager
def failing_to(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(action, path, error) from error


def damaged(path: Path, reason: str) -> StorageError:
    return StorageError(f"{path} is damaged: {reason}. Download, convert or save it again.")


def quoted(value: object) -> str:
    """A value from a file, on one short line whatever it holds."""
    text = ascii(value[:200]) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= 120 else text[:117] + "..."
