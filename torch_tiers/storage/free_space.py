"""Whether a folder can take our files, found out before any is written."""

from __future__ import annotations

import shutil
import warnings
from pathlib import Path

from torch_tiers import hardware
from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.system import system
from torch_tiers._base.units import format_size
from torch_tiers.errors import StorageError, TiersWarning, option
from torch_tiers.storage.failures import FREE_SPACE, failing_to
from torch_tiers.storage.temporary import sweep


def check_folder(folder: PathLike, needed_bytes: int = 0) -> Path:
    """Creates `folder` if need be, sweeps it, and returns its absolute path.

    `StorageError` unless `needed_bytes` can be written there. Warns if the folder is in RAM.

        check_folder("~/offload", needed_bytes=2**30)
    """
    path = as_path(folder)
    prepare_folder(path, needed_bytes)
    if (described := hardware.describe_folder(path)).in_ram:
        warnings.warn(
            f"{path} is on {described.file_system}, which is RAM: what is offloaded there still "
            f"takes memory. Set {option('offload_folder')} or TORCH_TIERS_CACHE to a folder on a "
            "disk.",
            TiersWarning,
            stacklevel=2,
        )
    return path


def prepare_folder(folder: Path, needed_bytes: int) -> None:
    """`check_folder` without the warning, for a file whose place the user chose."""
    with failing_to("write to", folder):
        existing = nearest_folder(folder)
        if existing == folder:
            sweep(folder)
        usage = shutil.disk_usage(existing)
        # Some network and FUSE file systems keep no count, and report a size of zero.
        if usage.total and usage.free < needed_bytes:
            raise too_full(folder, needed_bytes, usage.free)
        folder.mkdir(parents=True, exist_ok=True)
        # Permission bits do not tell of read-only mounts, access lists or root's privileges.
        system.unnamed(folder).close()


def nearest_folder(folder: Path) -> Path:
    """`folder` or else the nearest of its ancestors that exists, which must not be a file."""
    existing = next((path for path in (folder, *folder.parents) if path.exists()), folder)
    if not existing.is_dir():
        raise StorageError(f"Cannot write to {folder}: {existing} is not a folder. Choose another.")
    return existing


def too_full(folder: Path, needed_bytes: int, free_bytes: int) -> StorageError:
    return StorageError(
        f"{folder} has too little disk space: "
        f"{format_size(needed_bytes, at_least=True)} is needed and "
        f"{format_size(free_bytes)} is free. {FREE_SPACE}"
    )
