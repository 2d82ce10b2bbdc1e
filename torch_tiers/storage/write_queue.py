"""Writes that go on behind their caller. None is lost, and none overtakes another."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from torch_tiers._base.system import system

_queues: weakref.WeakSet[WriteQueue] = weakref.WeakSet()


class PendingWrite:
    """Bytes `start:stop` of an extent. It keeps its data until that is on the disk."""

    def __init__(self, start: int, stop: int, write: Callable[[], None], held_bytes: int) -> None:
        self.start, self.stop, self.held_bytes = start, stop, held_bytes
        self._write: Callable[[], None] | None = write
        self._lock = threading.Lock()  # Held during an attempt.

    @property
    def is_done(self) -> bool:
        return self._write is None

    def finish(self) -> None:
        """Waits for an attempt that is under way, or makes one. After a failure, the next may."""
        with self._lock:
            if self._write is not None:
                self._write()
                self._write = None


class WriteQueue:
    """One thread attempts each write once. Whoever needs one that has failed meets its error."""

    def __init__(self) -> None:
        self._restart()
        _queues.add(self)

    def _restart(self) -> None:
        self._lock = threading.RLock()  # Guards `_writes`.
        self._writes: deque[tuple[PendingWrite, Future[None]]] = deque()
        self._thread = ThreadPoolExecutor(1, "torch_tiers-write")

    def submit(self, write: PendingWrite) -> None:
        with self._lock:
            try:
                attempt = self._thread.submit(write.finish)
            except RuntimeError:  # The interpreter is exiting.
                write.finish()
            else:
                self._writes.append((write, attempt))

    def drain(self, kept_bytes: int = 0) -> None:
        """Waits until the writes that are left hold no more memory than `kept_bytes`."""
        with self._lock:
            while sum(write.held_bytes for write, _ in self._writes) > kept_bytes:
                self._writes[0][0].finish()
                self._writes.popleft()

    def _before_fork(self) -> None:
        """A child has no thread to end an attempt. It is refused the bytes of one that failed."""
        self._lock.acquire()
        for _, attempt in self._writes:
            attempt.exception()


_forking = threading.local()


def _before_fork() -> None:
    _forking.queues = list(_queues)
    for queue in _forking.queues:
        queue._before_fork()


def _after_fork_in_parent() -> None:
    for queue in vars(_forking).pop("queues"):
        queue._lock.release()


def _after_fork_in_child() -> None:
    for queue in vars(_forking).pop("queues"):
        queue._restart()


system.at_fork(
    before=_before_fork,
    after_in_parent=_after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
