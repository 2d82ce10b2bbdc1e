"""Fits torch's threads and libraries to the machine, and puts them back."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from torch_tiers.hardware.cores import Cores, binding_variable, read_cores
from torch_tiers.hardware.cpu import read_processors
from torch_tiers.hardware.pinning import Pins
from torch_tiers.hardware.sysfiles import LIVE_ROOT

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Change:
    """One setting that `tune` changed. `undo` restores it if it is `reversible`."""

    setting: str
    before: object
    after: object
    reversible: bool = True


_Step = tuple[Change, Callable[[], None] | None]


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


def tune(cores: Cores, device: torch.device, cpu_features: frozenset[str]) -> Tuning:
    return Tuning([*_fit_threads(cores), *_pin(cores), *_set_libraries(device, cpu_features)])


def _fit_threads(cores: Cores) -> Iterator[_Step]:
    # torch does not record who set a count. Its own choice is one of these, so any other is the
    # user's. It never starts below the usable cores by mistake, so counts are only lowered.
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


def _set_libraries(device: torch.device, cpu_features: frozenset[str]) -> Iterator[_Step]:
    # Either option lets a library choose among algorithms that round differently.
    if torch.are_deterministic_algorithms_enabled():
        return
    cudnn, onednn = torch.backends.cudnn, torch.backends.mkldnn
    on_cudnn = device.type == "cuda" and cudnn.is_available() and cudnn.enabled
    if on_cudnn and not cudnn.deterministic and not cudnn.benchmark:
        cudnn.benchmark = True
        yield Change("cudnn_benchmark", False, True), partial(setattr, cudnn, "benchmark", False)
    on_onednn = device.type == "cpu" and onednn.is_available() and onednn.enabled
    if on_onednn and "avx512f" in cpu_features and not torch.jit.onednn_fusion_enabled():
        torch.jit.enable_onednn_fusion(True)
        yield Change("onednn_fusion", False, True), partial(torch.jit.enable_onednn_fusion, False)
