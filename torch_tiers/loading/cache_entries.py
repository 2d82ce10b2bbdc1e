"""A model's entries in the cache of converted weights."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torch_tiers._base.logs import get_logger
from torch_tiers._base.units import MiB
from torch_tiers.checkpoints.state_dicts import Versions, file_versions
from torch_tiers.errors import StorageError
from torch_tiers.loading.file_digests import file_digests
from torch_tiers.loading.source import LoadSource
from torch_tiers.quant.layout import Layout
from torch_tiers.storage import CacheEntry, StoredFile, check_folder, list_entries, results
from torch_tiers.tiers.module.weights_file import read_file

_logger = get_logger()


@dataclass(frozen=True)
class Cached:
    """An entry that is whole. Its weights have not been read."""

    tensors: dict[str, torch.Tensor]
    metadata: Mapping[str, Any]
    path: Path
    is_new: bool


@contextlib.contextmanager
def keeping_results(source: LoadSource) -> Iterator[Callable[[], None]]:
    """In the block, probes and dry runs use what earlier loads of the source found.

    It gives the function that saves what is new, so that a load that is refused writes nothing.
    """
    cap_bytes = source.budget.disk_bytes
    if source.name is None or (cap_bytes is not None and cap_bytes < MiB):
        yield lambda: None
    else:
        with results.opened(source.budget.folder, source.name) as kept:
            yield kept.save


def entry_for(
    source: LoadSource, layouts: Mapping[str, Layout], *, weights_only: bool = False, **more: Any
) -> CacheEntry:
    """It is named by what the source's files hold.

    With `weights_only` it has nothing else in it, so settings for running a model do not count.
    """

    def named(versions: Versions, weights_only: bool) -> CacheEntry:
        identity = source.identity(versions, weights_only=weights_only)
        key = {"source": source.name, "identity": identity, "layouts": plain(layouts)}
        return CacheEntry(source.budget.folder, key | more)

    # Earlier releases named an entry by the files' times.
    if (entry := named(file_versions, False)).path.exists():
        return entry
    return named(functools.partial(file_digests, progress=source.options.progress), weights_only)


def plain(layouts: Mapping[str, Layout]) -> dict[str, Any]:
    return {name: [x.format.name, x.shape, x.transposed] for name, x in layouts.items()}


def fetch(entry: CacheEntry, file_bytes: int, write: Callable[[Path], None]) -> Cached:
    """The entry if it is whole, and else a new one."""
    # First, since a file whose times have changed is checked all over again.
    entry.mark_used()
    if (found := _open(entry)) is None:
        check_folder(entry.path.parent, file_bytes)
        with entry.lock():
            # Another process may have written it while this one waited.
            if (found := _open(entry)) is None:
                write(entry.path)
                file = StoredFile(entry.path)
                found = Cached(read_file(file), file.metadata, entry.path, True)
    return found


def earlier(source: LoadSource) -> Iterator[Mapping[str, Any]]:
    """The metadata of the source's entries, latest first. It needs none of the source's files."""
    for listed in list_entries(source.budget.folder):
        if source.name is not None and listed.source == source.name:
            try:
                yield StoredFile(listed.path).metadata
            except StorageError as error:
                _logger.info("A cache entry has just gone. %s", error)


def _open(entry: CacheEntry) -> Cached | None:
    if not entry.path.exists():
        return None
    try:
        file = StoredFile(entry.path)
        # Now, while it can still be made again, and not at some later token.
        file.verify()
        return Cached(read_file(file), file.metadata, entry.path, False)
    except StorageError as error:
        _logger.warning("Converting again, since the cache entry is damaged. %s", error)
        return None
