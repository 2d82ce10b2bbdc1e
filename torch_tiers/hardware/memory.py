"""How much memory this process may use, and how much it does."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.units import KiB
from torch_tiers.hardware.cgroup import Group, find_groups
from torch_tiers.hardware.sysfiles import LIVE_ROOT, read_fields, read_number

_HIGH_WATER = re.compile(rb"\nVmHWM:\s*(\d+)")
# cgroup v1 spells "no limit" as 2**63 less a page, and pages differ in size.
_NO_LIMIT = 1 << 62
# Past `memory.high` a process is not killed, but it is throttled to a crawl.
_LIMIT_FILES = {1: ("memory.limit_in_bytes",), 2: ("memory.max", "memory.high")}


@dataclass(frozen=True)
class Memory:
    """The tightest limit, the file it came from, and what can be taken now without swapping."""

    limit_bytes: int
    available_bytes: int
    source: str


def read_memory(root: PathLike = "/") -> Memory:
    """The RAM that the machine and every cgroup above this process allow.

    File cache counts as available, since the kernel drops it before it refuses memory.
    """
    top = as_path(root)
    machine = _read_meminfo(top)
    bounds = list(_cgroup_bounds(top))
    if machine is None and (top == LIVE_ROOT or not bounds):
        machine = _ask_system()
    if machine is not None:
        bounds.insert(0, machine)
    tightest = min(bounds, key=lambda bound: bound.limit_bytes)
    # A roomier ancestor can have less left than our own group, as siblings share it.
    available_bytes = min(bound.available_bytes for bound in bounds)
    return Memory(tightest.limit_bytes, available_bytes, tightest.source)


def resident_bytes() -> int:
    """This process's resident memory."""
    return resident_parts()[0]


def resident_parts() -> tuple[int, int]:
    """This process's resident memory, and the part of it that is mapped from files, if known."""
    if counts := _read_own("statm").split():
        return int(counts[1]) * mmap.PAGESIZE, int(counts[2]) * mmap.PAGESIZE
    import psutil

    return psutil.Process().memory_info().rss, 0


def peak_resident_bytes() -> int:
    """The most resident memory that this process has had. It takes about 15 microseconds."""
    # Linux carries `ru_maxrss` over an exec, so there it may be the launcher's peak.
    if found := _HIGH_WATER.search(_read_own("status")):
        return int(found[1]) * KiB
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    unit_bytes = 1 if sys.platform == "darwin" else KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def restart_peak() -> int:
    """Has the peak count from now, where Linux allows it, and returns the resident memory."""
    with contextlib.suppress(OSError):  # The peak then includes what came before.
        (LIVE_ROOT / "proc/self/clear_refs").write_text("5")
    return resident_bytes()


def thread_faulted_bytes() -> int | None:
    """The pages that this thread has faulted in, each taken as a small one. Only Linux tells."""
    if sys.platform != "linux":
        return None
    import resource

    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return (usage.ru_minflt + usage.ru_majflt) * mmap.PAGESIZE


def _read_own(name: str) -> bytes:
    """A file of `/proc/self`, or nothing on a system that has none."""
    # Opened anew each time: a kept descriptor would describe the parent after a fork.
    try:
        descriptor = os.open(f"/proc/self/{name}", os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 64 * KiB)
    finally:
        os.close(descriptor)


def _read_meminfo(root: Path) -> Memory | None:
    fields = read_fields(root / "proc/meminfo")
    if not (total := fields.get("MemTotal")):
        return None
    free = fields.get("MemFree", total) + _file_cache(fields, "Active(file)", "Inactive(file)")
    available = min(total, fields.get("MemAvailable", free))
    return Memory(total * KiB, available * KiB, "/proc/meminfo")


def _ask_system() -> Memory:
    if sys.platform == "linux":
        # psutil would read the same `/proc/meminfo`.
        total, free = (os.sysconf(f"SC_{n}_PAGES") * mmap.PAGESIZE for n in ("PHYS", "AVPHYS"))
        return Memory(total, free, "the operating system")
    import psutil

    memory = psutil.virtual_memory()
    return Memory(memory.total, memory.available, "the operating system")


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
