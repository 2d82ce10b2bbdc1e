"""Tells a checkpoint's files by what they hold, so that a `chmod` or a `touch` converts nothing."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch_tiers._base.progress import progress_bar
from torch_tiers._base.units import GiB, MiB
from torch_tiers.checkpoints.state_dicts import file_versions
from torch_tiers.storage import DiskFile, results
from torch_tiers.storage.buffers import bytes_of
from torch_tiers.storage.checksums import RunningSums

_READ_BYTES = 2 * MiB
_LEAST_SHOWN_BYTES = GiB


def file_digests(files: Iterable[Path], progress: bool | None) -> list[Any]:
    """A file is read only if its size or one of its times is new to the model's results."""
    paths, kept = list(files), results.current()
    keys = {path: ["file", str(path.resolve()), *file_versions([path])] for path in paths}
    digests = {path: kept and kept.get(keys[path]) for path in paths}
    unread = [path for path in digests if digests[path] is None]
    nbytes = sum(path.stat().st_size for path in unread)
    shown = progress if nbytes >= _LEAST_SHOWN_BYTES else False
    with progress_bar("Checking the checkpoint", nbytes, shown) as advance:
        for path in unread:
            digests[path] = _digest(DiskFile(path), advance)
            if kept is not None:
                kept.put(keys[path], digests[path])
    return [[path.name, digests[path]] for path in paths]


def _digest(file: DiskFile, advance: Callable[[int], object]) -> str:
    """Of a CRC for each piece, which keeps up with a disk where SHA-256 of it all would not."""
    sums, whole = RunningSums(_READ_BYTES), file.extent(0, file.size)
    for start in range(0, file.size, _READ_BYTES):
        data = whole.read(start, min(start + _READ_BYTES, file.size))
        sums.add(bytes_of(data))
        advance(len(data))
    return hashlib.sha256(str((file.size, sums.sums)).encode()).hexdigest()[:32]
