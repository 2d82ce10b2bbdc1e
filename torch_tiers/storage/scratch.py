"""Disk space for this process alone, in a file that has no name and so cannot be left behind."""

from __future__ import annotations

import bisect
import operator
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.system import system
from torch_tiers._base.units import MiB, format_size, round_up
from torch_tiers.errors import BudgetError, option, worded
from torch_tiers.storage.direct import BLOCK_BYTES, DirectFile
from torch_tiers.storage.extent import Extent
from torch_tiers.storage.failures import failing_to
from torch_tiers.storage.forks import Children
from torch_tiers.storage.free_space import check_folder, too_full

# Free blocks are kept for reuse up to this much, or a quarter of what is in use if that is more.
_IDLE_BYTES = 64 * MiB

# Guards the block map of every scratch file, so that a fork has one lock to take.
_lock = threading.RLock()
_children = Children()
_files: weakref.WeakSet[DirectFile] = weakref.WeakSet()


class Scratch:
    """Hands out writable extents, and reuses the space of each once it has died.

    The file closes with its last extent, which frees all of its space at once. Short of that,
    spare blocks go back to the disk at the next call. A forked child can read the extents that it
    inherits until the parent overwrites them, and allocates in a file of its own.

        extent = Scratch("~/offload").allocate(data.numel())
        extent.write(0, data)
    """

    def __init__(self, folder: PathLike, limit_bytes: int | None = None) -> None:
        self.folder = as_path(folder)
        self.limit_bytes = limit_bytes
        self._checked = False
        self._blocks: _BlockMap | None = None

    @property
    def used_bytes(self) -> int:
        """The space of the live extents that this process allocated, in whole 4 KiB blocks."""
        with _lock:
            if self._blocks is None or (file := self._blocks.own_file()) is None:
                return 0
            self._blocks.collect(file)
            return self._blocks.used_bytes

    def has_room(self, sizes: Iterable[int]) -> bool:
        """Whether extents of all these sizes would be within `limit_bytes`."""
        spans = (round_up(nbytes, BLOCK_BYTES) for nbytes in sizes)
        return self.limit_bytes is None or self.used_bytes + sum(spans) <= self.limit_bytes

    def allocate(self, nbytes: int) -> Extent:
        """A writable extent with undefined contents, whose disk space is already claimed.

        Raises `BudgetError` past `limit_bytes`, and `StorageError` if the disk is full.
        """
        if (nbytes := operator.index(nbytes)) < 0:
            raise ValueError(f"Cannot allocate {nbytes} bytes.")
        if not self._checked:
            check_folder(self.folder)
            self._checked = True
        with _lock:
            needed_bytes = self.used_bytes + round_up(nbytes, BLOCK_BYTES)
            if self.limit_bytes is not None and needed_bytes > self.limit_bytes:
                raise BudgetError(
                    f"{worded('disk=', '--disk ')}{format_size(self.limit_bytes)} is too small: "
                    f"the scratch space in {self.folder} needs at least "
                    f"{format_size(needed_bytes, at_least=True)}. "
                    f"Raise {option('disk')} or {option('ram')}.",
                    needed_bytes,
                )
            if self._blocks is None or (file := self._blocks.own_file()) is None:
                file = unnamed_file(self.folder)
                self._blocks = _BlockMap(file)
            return self._blocks.lease(file, nbytes, self.limit_bytes)


class _Lease(weakref.ref):
    """Watches an extent. The callback is a deque's own `append`, so no Python runs in it."""

    __slots__ = ("forks", "start", "stop")
    forks: int
    start: int
    stop: int


class _BlockMap:
    """Who has which blocks of one file. Only extents keep the file open, not this map."""

    def __init__(self, file: DirectFile) -> None:
        self.used_bytes = 0
        self._file = weakref.ref(file)
        self._pid = os.getpid()
        self._leases: dict[int, _Lease] = {}
        self._ended: deque[_Lease] = deque()
        # Ended leases that a forked child may still be reading.
        self._inherited: list[_Lease] = []
        # Sorted runs that touch neither each other nor `_end`, from which on all is free.
        self._free: list[tuple[int, int]] = []
        self._end = 0

    def own_file(self) -> DirectFile | None:
        return self._file() if self._pid == os.getpid() else None

    def lease(self, file: DirectFile, nbytes: int, limit_bytes: int | None) -> Extent:
        if nbytes == 0:
            return Extent(file, 0, 0, writable=True)
        span = round_up(nbytes, BLOCK_BYTES)
        self._make_way(file, span, limit_bytes)
        start = self._take(span)
        try:
            if not file.reserve(start, span):
                file.write_zeros(start, span)
        except BaseException:
            self._give(start, start + span)
            self._shrink(file)
            raise
        extent = Extent(file, start, nbytes, writable=True)
        lease = _Lease(extent, self._ended.append)
        lease.start, lease.stop, lease.forks = start, start + span, _children.count
        self._leases[id(lease)] = lease
        self.used_bytes += span
        return extent

    def collect(self, file: DirectFile) -> None:
        """Books the leases that have ended, and gives blocks back if many are idle."""
        if not self._ended and not self._inherited:
            return
        ended, self._inherited = self._inherited, []
        while self._ended:
            lease = self._ended.popleft()
            del self._leases[id(lease)]
            self.used_bytes -= lease.stop - lease.start
            ended.append(lease)
        newest_child = _children.newest_alive()
        for lease in ended:
            if lease.forks < newest_child:
                self._inherited.append(lease)
            else:
                self._give(lease.start, lease.stop)
        freed_some = len(ended) > len(self._inherited)
        if freed_some and self._idle_bytes(file) > max(_IDLE_BYTES, self.used_bytes // 4):
            self._shrink(file)

    def _idle_bytes(self, file: DirectFile) -> int:
        inherited_bytes = sum(lease.stop - lease.start for lease in self._inherited)
        return max(file.occupied_bytes() - self.used_bytes - inherited_bytes, 0)

    def _make_way(self, file: DirectFile, span: int, limit_bytes: int | None) -> None:
        """Sees that `span` more bytes fit the limit and the disk, even if no idle block serves."""
        free_bytes = file.free_bytes()
        is_tight = free_bytes is not None and free_bytes < span
        if is_tight or (limit_bytes is not None and file.occupied_bytes() + span > limit_bytes):
            self._shrink(file)
        # Asking first spares other programs the moment in which a failing claim fills the disk.
        if is_tight and (room_bytes := (file.free_bytes() or 0) + self._idle_bytes(file)) < span:
            raise too_full(file.path, span, room_bytes)

    def _take(self, span: int) -> int:
        for index, (start, stop) in enumerate(self._free):
            if stop - start >= span:
                self._free[index : index + 1] = [(start + span, stop)] * (stop - start > span)
                return start
        self._end += span
        return self._end - span

    def _give(self, start: int, stop: int) -> None:
        index = bisect.bisect(self._free, (start, stop))
        if index < len(self._free) and self._free[index][0] == stop:
            stop = self._free.pop(index)[1]
        if index and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        if stop == self._end:
            self._end = start
        else:
            self._free.insert(index, (start, stop))

    def _shrink(self, file: DirectFile) -> None:
        file.truncate(self._end)
        for start, stop in self._free:
            file.discard(start, stop - start)


def unnamed_file(folder: Path) -> DirectFile:
    with failing_to("write to", folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = DirectFile(system.unnamed(folder), folder)
    _files.add(file)
    return file


def _before_fork() -> None:
    _lock.acquire()
    if _files:
        _children.before_fork()


def _after_fork_in_parent() -> None:
    _children.after_fork_in_parent()
    _lock.release()


def _after_fork_in_child() -> None:
    _children.after_fork_in_child()
    _lock.release()


system.at_fork(
    before=_before_fork,
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
