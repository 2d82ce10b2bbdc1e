"""Fits torch's threads and libraries to the machine, and puts them back."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from torch_tiers._base.units import GiB
from torch_tiers.hardware.cores import Cores, binding_variable, read_cores
from torch_tiers.hardware.cpu import read_processors
from torch_tiers.hardware.pinning import Pins
from torch_tiers.hardware.sysfiles import LIVE_ROOT

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_ONEDNN_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "DNNL_PRIMITIVE_CACHE_CAPACITY")
_SMALL_RAM_BYTES = 2 * GiB


@dataclass(frozen=True)
class Change:
    """One setting that `tune` changed. `undo` restores it if it is `reversible`."""

    setting: str
    before: object
    after: object
    reversible: bool = True


_Step = tuple[Change, Callable[[], object] | None]


class Tuning:
    """What `Hardware.tune` changed. Leaving it as a context manager calls `undo`."""

    def __init__(self, steps: list[_Step]) -> None:
        self.changes = tuple(change for change, _ in steps)
        self._restores = [restore for _, restore in steps if restore is not None]

    def undo(self) -> None:
        """Restores every reversible setting. A second call does nothing."""
        while self._restores:
            self._restores.pop()()

    def __enter__(self) -> Tuning:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        listed = ", ".join(f"{c.setting}: {c.before} -> {c.after}" for c in self.changes)
        return f"Tuning({listed or 'nothing changed'})"


def tune(cores: Cores, device: torch.device, ram_limit: int) -> Tuning:
    library = _tune_cudnn() if device.type == "cuda" else _tune_onednn(ram_limit)
    return Tuning([*_fit_threads(cores), *_pin(cores), *library])


def _fit_threads(cores: Cores) -> Iterator[_Step]:
    # torch does not record who set a count. Its own choice is one of these, so any other is the
    # user's. For the same reason a count is never raised.
    live = read_cores(LIVE_ROOT, read_processors(LIVE_ROOT))
    defaults = {live.logical, live.physical, len(live.allowed), len(live.one_per_core)}

    before = torch.get_num_threads()
    chosen = before not in defaults or any(os.environ.get(name) for name in _THREAD_VARIABLES)
    if before > cores.threads and not chosen:
        torch.set_num_threads(cores.threads)
        yield Change("threads", before, cores.threads), partial(torch.set_num_threads, before)

    before = torch.get_num_interop_threads()
    if before > cores.threads:
        try:
            torch.set_num_interop_threads(cores.threads)
        except RuntimeError:
            return  # torch takes this count once, before its first use: the user's stands.
        yield Change("interop_threads", before, cores.threads, reversible=False), None


def _pin(cores: Cores) -> Iterator[_Step]:
    before, after = cores.allowed, cores.one_per_core
    if not cores.exclusive or binding_variable() or not hasattr(os, "sched_setaffinity"):
        return
    # With fewer threads than cores, the rest are probably meant for other processes.
    if os.sched_getaffinity(0) != before or torch.get_num_threads() != len(after):
        return
    pins = Pins(before, after)
    if pins.changed:
        yield Change("pinned_cpus", None, tuple(sorted(after))), pins.release


def _tune_cudnn() -> Iterator[_Step]:
    cudnn = torch.backends.cudnn
    # Benchmarking may pick another algorithm, which rounds differently, on each run.
    repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    if cudnn.is_available() and cudnn.enabled and not repeatable and not cudnn.benchmark:
        cudnn.benchmark = True
        yield Change("cudnn_benchmark", False, True), partial(setattr, cudnn, "benchmark", False)


def _tune_onednn(ram_limit: int) -> Iterator[_Step]:
    """oneDNN keeps generated code for 1,024 shapes, tens of MiB that a small container misses."""
    onednn, name = torch.backends.mkldnn, _ONEDNN_CACHE_VARIABLES[0]
    if ram_limit > _SMALL_RAM_BYTES or not (onednn.is_available() and onednn.enabled):
        return
    if not any(variable in os.environ for variable in _ONEDNN_CACHE_VARIABLES):
        os.environ[name] = "256"
        # The variable can be taken back, but oneDNN reads it only once.
        yield Change(name, None, 256, reversible=False), partial(os.environ.pop, name, None)
