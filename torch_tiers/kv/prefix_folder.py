"""The folder in which prefixes outlive the process.

An entry is one stored file, which never changes and whose name is never used again. So processes
need no lock to share the folder, and an entry may name pages of earlier ones in place of copies.
"""

from __future__ import annotations

import os
import re
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from json import dumps
from typing import Any

import numpy as np
import torch

from torch_tiers._base.units import format_size
from torch_tiers.errors import BudgetError, StorageError
from torch_tiers.kv.pool import Prefix, Reserve, reusable
from torch_tiers.kv.stored_prefix import Decoder, encode
from torch_tiers.storage import StoredFile, StoredWriter, stored_bytes
from torch_tiers.storage.prompt_cache import PromptCache, check_private
from torch_tiers.tiers.runtime.pages import Page, PageSpace

VERSION = 1
Place = tuple[str, str]
"""Of a page: the name of an entry, and of a tensor in that."""

_ENTRY = re.compile(r"[0-9a-f]{32}-[0-9a-f]{24}\.prefix\.safetensors")
_MOST_ENTRIES, _MOST_PENDING = 1024, 64
# A smaller gain is computed sooner than a file is read.
_FEWEST_TOKENS = 16
# Reading and summing both release the GIL.
_READ_THREADS, _BATCH_PAGES = 4, 8
# The last four are for a file that passes its checksums and is no entry all the same.
_UNUSABLE = StorageError, OSError, LookupError, TypeError, ValueError, RuntimeError


class PrefixFolder:
    """It only saves time, so what goes wrong is told in `note`, and fails no answer."""

    def __init__(self, setting: PromptCache, space: PageSpace, note: dict[str, Any]) -> None:
        assert setting.folder is not None
        self._path, self._most_bytes = setting.folder, setting.most_bytes
        self._space, self._note = space, note
        note.update(loaded_tokens=0, stored_bytes=0, unusable_entries=0)
        note.update(prefix_not_read=None, prefix_not_kept=None)
        self._known: dict[str, tuple[np.ndarray, list[int]]] = {}
        """The tokens and marks of the entries that have been looked at."""
        self._places: weakref.WeakKeyDictionary[Page, Place] = weakref.WeakKeyDictionary()
        self._pages: weakref.WeakValueDictionary[Place, Page] = weakref.WeakValueDictionary()
        self._writers: list[threading.Thread] = []

    def find(
        self, scope: str, tokens: Sequence[int], better_than: int, reserve: Reserve
    ) -> Prefix | None:
        try:
            for count, name in self._ranked(scope, tokens):
                if count < better_than + _FEWEST_TOKENS:
                    break
                try:
                    return self._read(name, scope, count, reserve)
                except _UNUSABLE as error:
                    self._discard(name, error)
        except (StorageError, BudgetError, OSError) as error:
            self._note["prefix_not_read"] = str(error)
        return None

    def add(self, prefix: Prefix) -> None:
        """Returns at once. The thread that writes is no daemon, so a clean exit waits for it."""
        earlier = self._writers = [each for each in self._writers if each.is_alive()]
        if len(earlier) >= _MOST_PENDING:
            self._note["prefix_not_kept"] = f"{_MOST_PENDING} others were waiting for the disk."
        elif len(prefix.tokens) >= _FEWEST_TOKENS:
            writer = threading.Thread(target=self._store, args=(prefix, earlier[-1:]), daemon=False)
            try:
                writer.start()
                self._writers.append(writer)
            except RuntimeError:  # The process is ending, or may have no more threads.
                writer.run()

    def wait(self) -> None:
        """Until all that has been added is written."""
        for writer in self._writers:
            writer.join()

    def _listing(self) -> dict[str, os.stat_result]:
        """The one that has been idle longest is first."""
        check_private(self._path)
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        found, owner = {}, self._path.stat().st_uid
        for each in os.scandir(self._path):
            if _ENTRY.fullmatch(each.name) and each.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):  # Another process has just removed it.
                    if (status := each.stat()).st_uid == owner:
                        found[each.name] = status
        return dict(sorted(found.items(), key=lambda pair: pair[1].st_mtime_ns))

    def _ranked(self, scope: str, tokens: Any) -> list[tuple[int, str]]:
        """The entries of a scope, each with the tokens that it saves. The best is first."""
        listing, tokens = self._listing(), np.asarray(tokens)
        # The writing thread comes here too, so the table is replaced and never changed.
        known = {name: each for name, each in self._known.items() if name in listing}
        for name in listing.keys() - known.keys():
            if name.startswith(scope):
                try:
                    file = self._open(name)
                    marks = [mark for mark, _ in file.metadata["snapshots"]]
                    known[name] = _whole(file, "tokens").view(torch.int32).numpy().copy(), marks
                except _UNUSABLE as error:
                    self._discard(name, error)
        self._known = known
        own = (name for name in known if name.startswith(scope))
        return sorted(((reusable(*known[name], tokens), name) for name in own), reverse=True)

    def _open(self, name: str) -> StoredFile:
        if _ENTRY.fullmatch(name):
            file = StoredFile(self._path / name)
            if (file.metadata.get("prefix"), file.metadata.get("name")) == (VERSION, name):
                return file
        raise StorageError(f"{self._path / name} is not the entry that its name says.")

    def _discard(self, name: str, error: Exception) -> None:
        self._note["unusable_entries"] += 1
        self._note["prefix_not_read"] = str(error)
        # A lack of descriptors, say, is no fault of the entry.
        if not isinstance(cause := error.__cause__, OSError) or type(cause) is FileNotFoundError:
            (self._path / name).unlink(missing_ok=True)

    def _read(self, name: str, scope: str, count: int, reserve: Reserve) -> Prefix:
        """Only as much of an entry as its first `count` tokens need."""
        file, decoder = self._open(name), Decoder(self._space, count)
        stored = file.metadata
        layers = decoder.decode(stored["layers"])
        snapshots = {at: decoder.decode(each) for at, each in stored["snapshots"] if at == count}
        places = [(stored["files"][index], tensor) for index, tensor in stored["pages"]]
        devices = {places[n]: device for _, numbers, device in decoder.lacking for n in numbers}
        pages = {place: page for place in devices if (page := self._pages.get(place)) is not None}
        missing: dict[str, list[Place]] = {}
        for place in (place for place in devices if place not in pages):
            missing.setdefault(place[0], []).append(place)
        with reserve(count):
            for source, own in missing.items():
                for place, data in self._load(file if source == name else self._open(source), own):
                    page = self._space.holding(data.to(devices[place]))
                    pages[place], self._pages[place], self._places[page] = page, page, place
        for lacking, numbers, _ in decoder.lacking:
            lacking += (pages[places[number]] for number in numbers)
        tokens = _whole(file, "tokens").view(torch.int32)[:count].numpy().copy()
        self._touch(stored["files"])
        self._note["loaded_tokens"] += count
        return Prefix(scope, tokens, layers, snapshots)

    def _load(self, file: StoredFile, places: list[Place]) -> Iterator[tuple[Place, torch.Tensor]]:
        """It reads a batch ahead. Earlier pages spill to make room, as those of a prompt do."""
        ready: Iterable[tuple[Place, torch.Tensor]] = ()
        with ThreadPoolExecutor(_READ_THREADS, "torch_tiers-prefix") as threads:
            for start in range(0, len(places), _BATCH_PAGES):
                names = [name for _, name in places[start : start + _BATCH_PAGES]]
                self._space.make_room(2 * sum(file.tensors[name].extent.nbytes for name in names))
                reads = threads.map(_whole, [file] * len(names), names)
                yield from ready
                ready = zip(places[start:], reads, strict=False)
            yield from ready

    def _store(self, prefix: Prefix, earlier: list[threading.Thread]) -> None:
        for writer in earlier:  # It may be writing pages that this one shares.
            writer.join()
        try:
            count, name = next(iter(self._ranked(prefix.scope, prefix.tokens)), (0, ""))
            if count == len(prefix.tokens):
                self._touch(self._open(name).metadata["files"])
            # With the entries that it would build on it may be too large, and yet fit by itself.
            elif not (self._write(prefix, self._listing()) or self._write(prefix, {})):
                size = format_size(self._most_bytes)
                self._note["prefix_not_kept"] = f"It is larger than the prompt cache's {size}."
        except (StorageError, BudgetError, OSError) as error:
            self._note["prefix_not_kept"] = str(error)

    def _write(self, prefix: Prefix, usable: dict[str, os.stat_result]) -> bool:
        """It names the pages that `usable` entries hold. False if the cap leaves no room."""
        name = f"{prefix.scope}-{time.time_ns():016x}{os.urandom(4).hex()}.prefix.safetensors"
        numbers: dict[Page, int] = {}
        files, places, new = {name: 0}, [], {}

        def number(page: Page) -> int:
            return numbers.setdefault(page, len(numbers))

        layers = encode(prefix.layers, number)
        snapshots = [(mark, encode(each, number)) for mark, each in prefix.snapshots.items()]
        for page, index in numbers.items():
            if (place := self._places.get(page)) is None or place[0] not in usable:
                place, new[str(index)] = (name, str(index)), page
            places.append((files.setdefault(place[0], len(files)), place[1]))
        stored = {"prefix": VERSION, "name": name, "files": [*files], "pages": places}
        stored |= {"layers": layers, "snapshots": snapshots}
        tensors = {key: (torch.uint8, (page.nbytes,)) for key, page in new.items()}
        tensors["tokens"] = torch.int32, (len(prefix.tokens),)
        nbytes = stored_bytes(tensors, metadata_bytes := len(dumps(stored)))
        needed_bytes = nbytes + sum(usable[each].st_size for each in files if each != name)
        if needed_bytes > self._most_bytes or len(files) > _MOST_ENTRIES:
            return False
        self._touch([each for each in files if each != name])
        self._trim(self._most_bytes - nbytes)
        with StoredWriter(self._path / name, tensors, metadata_bytes, mode=0o600) as writer:
            for page in new.values():
                writer.write(page.read())
            writer.write(torch.from_numpy(prefix.tokens.astype(np.int32)).view(torch.uint8))
            writer.commit(stored)
        for key, page in new.items():
            self._places[page], self._pages[name, key] = (name, key), page
        self._note["stored_bytes"] += nbytes
        self._touch([*files])
        self._trim(self._most_bytes)  # Another process may have written meanwhile.
        return True

    def _touch(self, names: list[str]) -> None:
        """The newest goes first, so that an entry outlasts those that name its pages."""
        for name in sorted(filter(_ENTRY.fullmatch, names), reverse=True):
            with suppress(FileNotFoundError):
                os.utime(self._path / name, ns=(time.time_ns(),) * 2)

    def _trim(self, most_bytes: int) -> None:
        sizes = {name: status.st_size for name, status in self._listing().items()}
        while sum(sizes.values()) > most_bytes or len(sizes) > _MOST_ENTRIES:
            del sizes[oldest := next(iter(sizes))]
            (self._path / oldest).unlink(missing_ok=True)


def _whole(file: StoredFile, name: str) -> torch.Tensor:
    extent = file.tensors[name].extent
    return extent.read(0, extent.nbytes)
