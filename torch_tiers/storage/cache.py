"""The conversion cache: one stored file for each source and set of options."""

from __future__ import annotations

import fnmatch
import hashlib
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.system import system
from torch_tiers.errors import StorageError
from torch_tiers.storage.failures import failing_to
from torch_tiers.storage.free_space import prepare_folder
from torch_tiers.storage.locks import locked
from torch_tiers.storage.stored import StoredFile
from torch_tiers.storage.temporary import lock_path, sweep

# The folder may be the user's own, and a damaged entry is known by its name alone.
_ENTRY = re.compile(r"[\w.-]+-[0-9a-f]{16}\.tiers\.safetensors", re.ASCII)
_RESULTS = re.compile(r"[\w.-]+-[0-9a-f]{16}\.tiers\.json", re.ASCII)
_READABLE_CHARACTERS = 80
_NAMING_VERSION = 1


class CacheEntry:
    """The place of one converted model. `key` is JSON-able, and `key["source"]` names the model.

    Making one touches no file.

        entry = CacheEntry(cache_folder(), {"source": "gpt2", "format": "q4"})
        with entry.lock():
            if not entry.path.exists():
                convert(entry.path)
    """

    def __init__(self, folder: PathLike, key: Mapping[str, Any]) -> None:
        # A key names its formats, so releases that share a folder meet only entries that they read.
        text = json.dumps([_NAMING_VERSION, dict(key)], sort_keys=True)
        self._digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        name = _readable(str(key["source"]))
        self.path = as_path(folder) / f"{name}-{self._digest}.tiers.safetensors"

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Waits until no other thread or process holds this entry, and counts as a use of it.

        It is not reentrant, and needs a folder that can be written. Reading needs no lock.
        """
        prepare_folder(self.path.parent, 0)
        with locked(lock_path(self.path.parent, self._digest)):
            yield
            self.mark_used()

    def mark_used(self) -> None:
        """Makes now the entry's time of last use, if it exists and is this user's to change."""
        _set_used(self.path, time.time_ns())


def results_path(folder: Path, source: str) -> Path:
    """The file for what loads of a model have worked out. It is no entry, but goes with them."""
    return CacheEntry(folder, {"source": source}).path.with_suffix(".json")


@dataclass(frozen=True)
class Listed:
    """A cache entry as found. `damage` is the reason why its header cannot be read, if so."""

    path: Path
    nbytes: int
    last_used: float
    """Seconds since the epoch."""
    source: str | None = None
    format: str | None = None
    damage: str | None = None


def list_entries(folder: PathLike) -> list[Listed]:
    """The entries in `folder`, which need not exist, most recently used first."""
    folder = as_path(folder)
    with failing_to("read", folder):
        paths = list(folder.iterdir()) if folder.exists() else []
        found = [_listed(path) for path in paths if _ENTRY.fullmatch(path.name)]
    return sorted(filter(None, found), key=lambda entry: (-entry.last_used, entry.path))


def clear_entries(folder: PathLike, matching: str | None = None) -> list[Listed]:
    """Removes and returns the entries whose source or file name contains `matching`, or all.

    `matching` ignores case and may be a glob. A model that is running keeps its open file.
    """
    removed = [entry for entry in list_entries(folder) if _matches(entry, matching)]
    paths = {entry.path for entry in removed}
    paths |= {results_path(as_path(folder), entry.source) for entry in removed if entry.source}
    if matching is None:
        paths |= {path for path in as_path(folder).glob("*.json") if _RESULTS.fullmatch(path.name)}
    for path in paths:
        with failing_to("remove", path):
            system.remove(path)
    sweep(as_path(folder))
    return removed


def _readable(source: str) -> str:
    tail = "--".join(re.split(r"[/\\]+", source.strip("/\\"))[-2:])
    plain = re.sub(r"[^\w.-]+", "_", tail, flags=re.ASCII)
    return plain[-_READABLE_CHARACTERS:].strip("._-") or "model"


def _listed(path: Path) -> Listed | None:
    try:
        status = path.stat()
    except FileNotFoundError:  # Another process cleared it just now.
        return None
    if path.is_dir():
        return None
    last_used = max(status.st_atime, status.st_mtime)
    try:
        metadata = StoredFile(path).metadata
    except StorageError as error:
        return Listed(path, status.st_size, last_used, damage=str(error))
    finally:
        _set_used(path, status.st_atime_ns)  # Being listed is not being used.
    source, format = (metadata.get(key) for key in ("source", "format"))
    return Listed(path, status.st_size, last_used, _text(source), _text(format))


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _set_used(path: Path, time_ns: int) -> None:
    # The time only informs a listing, so a read-only or shared cache does without it.
    with suppress(OSError):
        os.utime(path, ns=(time_ns, path.stat().st_mtime_ns))


def _matches(entry: Listed, matching: str | None) -> bool:
    if matching is None:
        return True
    wanted = matching.lower()
    names = (entry.path.name.lower(), (entry.source or "").lower())
    return any(wanted in name or fnmatch.fnmatchcase(name, f"*{wanted}*") for name in names)
