"""Keeps torch's small ops between two native calls from waiting for a core that is busy."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from torch_tiers.kernels import library
from torch_tiers.kernels.native import FILES, torch_library


class TorchThreads:
    """While the kernels find torch's threads held up, has this thread run torch's ops alone.

    Each of those ops would wait a time slice for a thread that has lost its core. The kernels go on
    with as many threads of their own, which wait for nobody.
    """

    def __init__(self) -> None:
        self._count, self._is_alone = torch.get_num_threads(), False
        self._functions = _functions() if self._count > 1 and library.load() else None

    def adapt(self) -> None:
        self._ask(self._count)

    def restore(self) -> None:
        self._ask(0)

    def _ask(self, threads: int) -> None:
        if self._functions is not None:
            leave_pool, set_threads = self._functions
            if (is_alone := bool(leave_pool(threads))) != self._is_alone:
                self._is_alone = is_alone
                set_threads(1 if is_alone else self._count)


@functools.cache
def _functions() -> tuple[Callable[[int], int], Callable[[int], object]] | None:
    """None where torch's pool is not OpenMP's. `torch.set_num_threads` reaches other threads."""
    try:
        set_threads = torch_library(FILES.openmp).omp_set_num_threads
    except (OSError, AttributeError):
        return None
    return library.opened().tt_leave_pool, set_threads
