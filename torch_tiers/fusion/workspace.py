"""The memory in which a program keeps its rows between ops."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from torch_tiers._base.system import HUGE_PAGE_BYTES
from torch_tiers._base.units import MiB, round_up
from torch_tiers.storage import pages

_SMALL_BYTES = MiB


class _Workspaces(threading.local):
    """A thread's. They are mapped, since on the heap each would leave a hole that none fills."""

    def __init__(self) -> None:
        self._small = pages(_SMALL_BYTES)
        self._kept: Tensor | None = None
        self._blocks_left = self._untold_bytes = 0

    @contextmanager
    def shared(self, blocks: int) -> Iterator[None]:
        """The next so many blocks hand one on, which spares a small model a fifth of its time."""
        self._blocks_left = blocks
        try:
            yield
        finally:
            self.stop_sharing()

    def notable_bytes(self, nbytes: int, out_bytes: int) -> int:
        """What the budget should hear of before a call with this workspace and output, or 0.

        Outputs add up, as the heap seldom fills their holes.
        """
        missing_bytes = self._missing_bytes(nbytes)
        self._untold_bytes += out_bytes * (nbytes > _SMALL_BYTES)
        if not missing_bytes and self._untold_bytes < _SMALL_BYTES:
            return 0
        self._untold_bytes = 0
        return missing_bytes + out_bytes

    def take(self, nbytes: int) -> Tensor:
        """The caller holds it for one native call."""
        if missing_bytes := self._missing_bytes(nbytes):
            self._kept = pages(missing_bytes)
        taken = self._small if self._kept is None else self._kept
        self._blocks_left -= 1
        if self._blocks_left <= 0:
            self._kept = None
        return taken

    def stop_sharing(self) -> None:
        """A block takes the ordinary path, whose activations need that room."""
        self._kept, self._blocks_left = None, 0

    def _missing_bytes(self, nbytes: int) -> int:
        """What `take` is to map. One that is kept and too small goes first."""
        if nbytes <= _SMALL_BYTES or (self._kept is not None and nbytes <= self._kept.nbytes):
            return 0
        self._kept = None
        return round_up(nbytes, HUGE_PAGE_BYTES)  # One huge page spares hundreds of faults.


workspaces = _Workspaces()
