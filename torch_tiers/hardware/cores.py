"""Which CPUs this process may run on, and how many threads that is worth."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch_tiers.hardware.cgroup import find_groups
from torch_tiers.hardware.cpu import Processors
from torch_tiers.hardware.sysfiles import (
    LIVE_ROOT,
    parse_cpu_list,
    parse_number,
    read_number,
    read_text,
)

_CPUSET_FILES = {
    1: ("cpuset.effective_cpus", "cpuset.cpus"),
    2: ("cpuset.cpus.effective", "cpuset.cpus"),
}
_EXCLUSIVE_FILE = {1: "cpuset.cpu_exclusive", 2: "cpuset.cpus.partition"}
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


@dataclass(frozen=True)
class Cores:
    """The machine's cores and our share of them."""

    logical: int
    physical: int
    threads: int
    """One for each physical core that we may use, within the quota."""
    source: str
    quota: float | None = None
    allowed: frozenset[int] = frozenset()
    one_per_core: frozenset[int] = frozenset()
    """The first allowed CPU of each physical core."""
    exclusive: bool = False
    """Whether `allowed` is a whole cpuset, and one that no other container runs on."""


def read_cores(root: Path, processors: Processors) -> Cores:
    online, source = _online_cpus(root, processors)
    cpuset, cpuset_source, marked_exclusive = _cpuset(root)
    masks = [mask for mask in ((cpuset, cpuset_source), _affinity(root)) if mask[0]]
    quota, quota_source = min(_quotas(root), key=lambda found: found[0], default=(None, ""))
    if not online and masks:
        online, source = max(masks, key=lambda mask: len(mask[0]))
    if not online:
        return _ask_system(quota, quota_source)

    allowed = online
    for cpus, name in masks:
        # A mask can name CPUs that are offline.
        if frozenset() < allowed & cpus < allowed:
            allowed, source = allowed & cpus, name
    core_of = {cpu: _core(root, cpu, processors.get(cpu, {})) for cpu in online}
    one_per_core = frozenset({core_of[cpu]: cpu for cpu in sorted(allowed, reverse=True)}.values())
    threads = len(one_per_core)
    if quota is not None and math.ceil(quota) < threads:
        threads, source = math.ceil(quota), quota_source
    # Kubernetes marks no cpuset as exclusive, but gives such a one a quota of just its size.
    exclusive = cpuset == allowed != online and (marked_exclusive or quota == len(cpuset))
    physical = len(set(core_of.values()))
    return Cores(len(online), physical, threads, source, quota, allowed, one_per_core, exclusive)


def count_numa_nodes(root: Path) -> int:
    folder = root / "sys/devices/system/node"
    if online := parse_cpu_list(read_text(folder / "online")):
        return len(online)
    try:
        return max(1, sum(1 for _ in folder.glob("node[0-9]*")))
    except OSError:
        return 1


def binding_variable() -> str | None:
    """The variable, if any, by which the user told OpenMP where to put its threads."""
    return next((name for name in _BINDING_VARIABLES if os.environ.get(name)), None)


def _online_cpus(root: Path, processors: Processors) -> tuple[frozenset[int], str]:
    if online := parse_cpu_list(read_text(root / "sys/devices/system/cpu/online")):
        return online, "/sys/devices/system/cpu/online"
    return frozenset(processors), "/proc/cpuinfo"


def _affinity(root: Path) -> tuple[frozenset[int], str]:
    status = read_text(root / "proc/self/status")
    listed = re.search(r"^Cpus_allowed_list:(.*)$", status, re.MULTILINE)
    cpus = parse_cpu_list(listed[1]) if listed else frozenset()
    if root == LIVE_ROOT and hasattr(os, "sched_getaffinity"):
        cpus = cpus or frozenset(os.sched_getaffinity(0))
        # A binding OpenMP confines the main thread to one core, and its workers to the others.
        if binding_variable() and len({_core(root, cpu, {}) for cpu in cpus}) == 1:
            cpus = frozenset()
    return cpus, "the affinity mask"


def _core(root: Path, cpu: int, fields: dict[str, str]) -> object:
    """A value that is equal for the hardware threads of one core, and for no others."""
    if "core id" in fields:
        return fields.get("physical id"), fields["core id"]
    siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    return parse_cpu_list(read_text(siblings)) or cpu


def _cpuset(root: Path) -> tuple[frozenset[int], str, bool]:
    """The CPUs of the nearest cpuset, its file, and whether it is marked as exclusive."""
    # Ancestors add nothing: the kernel has applied them, and their lists omit our partition.
    for group in find_groups(root, "cpuset"):
        for name in _CPUSET_FILES[group.version]:
            if cpus := parse_cpu_list(read_text(group.folder / name)):
                mark = read_text(group.folder / _EXCLUSIVE_FILE[group.version])
                return cpus, group.source(name), mark in ("1", "root", "isolated")
    return frozenset(), "", False


def _quotas(root: Path) -> Iterator[tuple[float, str]]:
    """Each group's CPU time, in CPUs."""
    for group in find_groups(root, "cpu"):
        if group.version == 2:
            name = "cpu.max"
            first, _, second = read_text(group.folder / name).partition(" ")
            quota, period = parse_number(first), parse_number(second)
        else:
            name = "cpu.cfs_quota_us"
            quota = read_number(group.folder / name)
            period = read_number(group.folder / "cpu.cfs_period_us")
        if quota and period:
            yield quota / period, group.source(name)


def _ask_system(quota: float | None, quota_source: str) -> Cores:
    import psutil

    logical = os.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    if quota is not None and math.ceil(quota) < physical:
        return Cores(logical, physical, math.ceil(quota), quota_source, quota)
    return Cores(logical, physical, physical, "the operating system", quota)
