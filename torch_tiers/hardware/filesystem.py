"""Mounts, and what a folder's file system is."""

from __future__ import annotations

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.system import system
from torch_tiers.hardware.sysfiles import LIVE_ROOT, exists, read_text

_IN_RAM = frozenset({"tmpfs", "ramfs", "devtmpfs"})

# ID, parent, device, root, mount point, options and tags, "-", type, source, the type's options.
_MOUNT = re.compile(r"^\d+ \d+ (\d+:\d+) (/[^ \n]*) (/[^ \n]*) .*?- (\S+) [^ \n]* (.*)$", re.M)
_ESCAPE = re.compile(r"\\([0-3][0-7]{2})")


@dataclass(frozen=True)
class Mount:
    """A line of `mountinfo`: the folder `root` of a file system appears at `point`."""

    device: str
    root: str
    point: str
    file_system: str
    options: str


@dataclass(frozen=True)
class Folder:
    """Where a folder's files would live. What cannot be found out is None."""

    path: Path
    file_system: str | None
    free_bytes: int | None
    in_ram: bool


def describe_folder(path: PathLike) -> Folder:
    """The file system and free space at `path`, which need not exist yet."""
    existing = nearest_existing(path)
    try:
        usage = shutil.disk_usage(existing)
        # Some network and FUSE file systems keep no count, and report a size of zero.
        free_bytes = usage.free if usage.free or usage.total else None
    except OSError:
        free_bytes = None
    mounts = read_mounts(LIVE_ROOT)
    file_system = _mounted_type(existing, mounts) if mounts else system.file_system(existing)
    return Folder(as_path(path), file_system, free_bytes, file_system in _IN_RAM)


def nearest_existing(path: PathLike) -> Path:
    """`path` with its links resolved, or else the nearest of its ancestors that exists."""
    # Unlike `Path.resolve`, this does not raise on a loop of links.
    real = Path(os.path.realpath(as_path(path)))
    return next((p for p in (real, *real.parents) if exists(p)), Path(real.anchor))


def read_mounts(root: Path) -> list[Mount]:
    text = read_text(root / "proc/self/mountinfo")
    return [
        Mount(device, _unescape(inner), _unescape(point), file_system, options)
        for device, inner, point, file_system, options in _MOUNT.findall(text)
    ]


def _unescape(field: str) -> str:
    """The kernel writes a space, tab, newline or backslash in a path as three octal digits."""
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), field)


def _mounted_type(path: Path, mounts: list[Mount]) -> str | None:
    ancestry = {str(p) for p in (path, *PurePosixPath(path).parents)}
    above = [mount for mount in mounts if mount.point in ancestry]
    try:
        number = path.stat().st_dev
    except OSError:
        return None
    # The device tells a visible mount from one that is covered. Btrfs subvolumes match none.
    device = f"{os.major(number)}:{os.minor(number)}"
    candidates = [mount for mount in above if mount.device == device] or above
    deepest = max(reversed(candidates), key=lambda mount: len(mount.point), default=None)
    return deepest.file_system if deepest else None
