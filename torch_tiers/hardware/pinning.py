"""Pins torch's threads to physical cores."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from pathlib import Path

Cpus = frozenset[int]


class Pins:
    """Gives each OpenMP worker one of `cores`, so that none shares a core or changes socket.

    Every other thread, the caller included, may use any of `cores`: new threads and child
    processes inherit their maker's mask, and would crowd onto a single core. Threads whose
    mask is not `allowed` were placed by someone else, and stay where they are.
    """

    def __init__(self, allowed: Cpus, cores: Cpus) -> None:
        self._allowed, self._cores = allowed, cores
        order = sorted(cores)
        workers = _openmp_workers(len(order))
        self._own = {thread: frozenset({order[rank]}) for thread, rank in workers.items() if rank}
        moved = [_swap(thread, allowed, self._own.get(thread, cores)) for thread in _threads()]
        self.changed = any(moved)
        # Nothing balances the load in an isolated partition, so step onto the core left free.
        caller, free = threading.get_native_id(), frozenset(order[:1])
        if _swap(caller, cores, free):
            _swap(caller, free, cores)

    def release(self) -> None:
        """Frees the pinned threads, and those that have since inherited a pin."""
        for thread in _threads():
            _swap(thread, self._own.get(thread, self._cores), self._allowed)


def _threads() -> list[int]:
    return [int(task.name) for task in Path("/proc/self/task").glob("[0-9]*")]


def _swap(thread: int, old: Cpus, new: Cpus) -> bool:
    # A thread may end meanwhile, and a sandbox may forbid the call.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if old != new and os.sched_getaffinity(thread) == old:
            os.sched_setaffinity(thread, new)
            return True
    return False


def _openmp_workers(count: int) -> dict[int, int]:
    """The rank of each thread in the caller's OpenMP team, by thread ID. Empty without OpenMP."""
    # torch loads its OpenMP runtime globally. GNU's, Intel's and LLVM's all have this entry point.
    process = ctypes.CDLL(None)
    if not hasattr(process, "GOMP_parallel"):
        return {}
    ranks: dict[int, int] = {}

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def enrol(_: int | None) -> None:
        ranks[threading.get_native_id()] = process.omp_get_thread_num()

    process.GOMP_parallel(enrol, None, count, 0)
    return ranks
