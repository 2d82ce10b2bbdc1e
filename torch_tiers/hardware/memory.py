"""How much memory this process may use, and how much it does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.system import system
from torch_tiers._base.units import KiB
from torch_tiers.hardware.cgroup import Group, find_groups
from torch_tiers.hardware.sysfiles import LIVE_ROOT, read_fields, read_number

# cgroup v1 spells "no limit" as 2**63 less a page, and pages differ in size.
_NO_LIMIT = 1 << 62
# Past `memory.high` a process is not killed, but it is throttled to a crawl.
_LIMIT_FILES = {1: ("memory.limit_in_bytes",), 2: ("memory.max", "memory.high")}
_READING_THREADS = 6


@dataclass(frozen=True)
class Memory:
    """The tightest limit, the file it came from, and what can be taken now without swapping."""

    limit_bytes: int
    available_bytes: int
    source: str


def read_memory(root: PathLike = "/") -> Memory:
    """The RAM that the machine, every cgroup above this process and its `ulimit` allow.

    File cache counts as available, since the kernel drops it before it refuses memory.
    """
    top = as_path(root)
    machine = _read_meminfo(top)
    bounds = list(_cgroup_bounds(top))
    if machine is None and (top == LIVE_ROOT or not bounds):
        machine = Memory(*system.memory_bytes(), "the operating system")
    if machine is not None:
        bounds.insert(0, machine)
    if top == LIVE_ROOT:
        bounds += _process_bounds()
    tightest = min(bounds, key=lambda bound: bound.limit_bytes)
    # A roomier ancestor can have less left than our own group, as siblings share it.
    available_bytes = min(bound.available_bytes for bound in bounds)
    return Memory(tightest.limit_bytes, available_bytes, tightest.source)


def resident_bytes() -> int:
    """This process's resident memory."""
    return resident_parts()[0]


def resident_parts() -> tuple[int, int]:
    """This process's resident memory, and the part of it that is mapped from files, if known."""
    return system.resident_parts()


def peak_resident_bytes() -> int:
    """The most resident memory that this process has had. It takes about 15 microseconds."""
    return system.peak_resident_bytes()


def restart_peak() -> int:
    """Has the peak count from now, where Linux allows it, and returns the resident memory."""
    system.restart_peak()
    return resident_bytes()


def thread_faulted_bytes() -> int | None:
    """The pages that this thread has faulted in, each taken as a small one. Only Linux tells."""
    return system.thread_faulted_bytes()


def _read_meminfo(root: Path) -> Memory | None:
    fields = read_fields(root / "proc/meminfo")
    if not (total := fields.get("MemTotal")):
        return None
    free = fields.get("MemFree", total) + _file_cache(fields, "Active(file)", "Inactive(file)")
    available = min(total, fields.get("MemAvailable", free))
    return Memory(total * KiB, available * KiB, "/proc/meminfo")


def _process_bounds() -> Iterator[Memory]:
    threads = torch.get_num_threads() + _READING_THREADS
    for name, (limit_bytes, taken_bytes) in system.process_limits(threads).items():
        yield Memory(limit_bytes, max(limit_bytes - taken_bytes, 0), name)


def _cgroup_bounds(root: Path) -> Iterator[Memory]:
    groups = find_groups(root, "memory")
    limits = [
        (group, name, read_number(group.folder / name))
        for group in groups
        for name in _LIMIT_FILES[group.version]
    ]
    if v1 := [group for group in groups if group.version == 1]:
        # Only here does a container learn of a limit on an ancestor above its mount.
        inherited = read_fields(v1[-1].folder / "memory.stat").get("hierarchical_memory_limit")
        limits.append((v1[-1], "memory.stat", inherited))
    for group, name, limit in limits:
        if limit is not None and limit < _NO_LIMIT:
            yield Memory(limit, max(0, limit - _held_bytes(group)), group.source(name))


def _held_bytes(group: Group) -> int:
    """What the group and its descendants use and the kernel cannot simply drop."""
    stat = read_fields(group.folder / "memory.stat")
    usage = "memory.current" if group.version == 2 else "memory.usage_in_bytes"
    prefix = "total_" if "total_inactive_file" in stat else ""
    # The `file` and `cache` totals would take in tmpfs and shared memory, which cannot be dropped.
    cache = _file_cache(stat, f"{prefix}active_file", f"{prefix}inactive_file")
    return max(0, (read_number(group.folder / usage) or 0) - cache)


def _file_cache(fields: dict[str, int], active: str, inactive: str) -> int:
    return fields.get(active, 0) + fields.get(inactive, 0)
