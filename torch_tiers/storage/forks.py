"""Which forked children are alive, and so may still read the scratch space that they inherited.

A child holds the writing end of a pipe, as do its own children. The end of the pipe's data says
that all of them have exited or run another program. The caller's lock guards this state.
"""

from __future__ import annotations

import mmap
import os


class Overwrites:
    """Tells a forked child whether its parent has overwritten something since the fork.

    The count is kept twice: in memory that all forks share, and in memory that a fork copies.
    """

    def __init__(self) -> None:
        self._shared, self._copied = memoryview(mmap.mmap(-1, 8)).cast("Q"), 0

    def add(self) -> None:
        self._shared[0] = self._copied = self._copied + 1

    def any_since_fork(self) -> bool:
        return self._shared[0] != self._copied


class Children:
    """Forks are numbered from 1. What was allocated at `count` n is inherited by those above n."""

    def __init__(self) -> None:
        self.count = 0
        self._pipes: dict[int, int] = {}
        self._writing_end: int | None = None
        self._unwatched = 0

    def newest_alive(self) -> int:
        """The number of the latest fork whose child may be alive, or 0."""
        for number, pipe in list(self._pipes.items()):
            try:
                os.read(pipe, 1)
            except BlockingIOError:
                continue
            os.close(self._pipes.pop(number))
        return max(self._unwatched, max(self._pipes, default=0))

    def before_fork(self) -> None:
        self.newest_alive()
        self.count += 1
        try:
            self._pipes[self.count], self._writing_end = os.pipe()
        except OSError:  # Out of descriptors: this child counts as alive for ever.
            self._unwatched = self.count
        else:
            os.set_blocking(self._pipes[self.count], False)

    def after_fork_in_parent(self) -> None:
        if self._writing_end is not None:
            os.close(self._writing_end)
        self._writing_end = None

    def after_fork_in_child(self) -> None:
        self._writing_end = None  # It stays open until this process ends.
        while self._pipes:
            os.close(self._pipes.popitem()[1])
