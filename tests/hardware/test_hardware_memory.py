import mmap
import os
import subprocess
import sys

import psutil
import pytest
from made_up_machine import V1_NO_LIMIT, V2_MOUNT, GiB, machine, v1_mount

from torch_tiers.hardware import detect, read_memory, resident_bytes
from torch_tiers.tiers.machine import BudgetOptions

MiB = 1 << 20
V2 = "sys/fs/cgroup"
V1 = "sys/fs/cgroup/memory"
ON_V1 = {"proc/self/cgroup": "4:memory:/pod/app", "proc/self/mountinfo": v1_mount("memory")}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def test_v2_takes_the_tightest_limit_from_an_ancestor(tmp_path):
    files = {
        f"{V2}/memory.max": 8 * GiB,
        f"{V2}/pod/memory.max": 2 * GiB,
        f"{V2}/pod/app/memory.max": "max",
        f"{V2}/other/memory.max": GiB,
    }
    found = detect(machine(tmp_path, files))
    assert found.ram_limit == 2 * GiB
    assert found.ram_source == "cgroup v2 /sys/fs/cgroup/pod/memory.max"


def test_v1_takes_the_tightest_limit_from_an_ancestor(tmp_path):
    files = {
        f"{V1}/memory.limit_in_bytes": V1_NO_LIMIT,
        f"{V1}/memory.stat": f"hierarchical_memory_limit {V1_NO_LIMIT}",
        f"{V1}/pod/memory.limit_in_bytes": 2 * GiB,
        f"{V1}/pod/app/memory.limit_in_bytes": 4 * GiB,
    }
    found = read_memory(machine(tmp_path, ON_V1 | files))
    assert found.limit_bytes == 2 * GiB
    assert found.source == "cgroup v1 /sys/fs/cgroup/memory/pod/memory.limit_in_bytes"


def test_hybrid_finds_each_limit_in_its_own_version(tmp_path):
    unified = V2_MOUNT.replace("/sys/fs/cgroup", "/sys/fs/cgroup/unified")
    files = {
        "proc/self/cgroup": "4:memory:/a\n1:name=systemd:/c\n0::/b",
        "proc/self/mountinfo": f"{v1_mount('memory')}\n{unified}",
        f"{V1}/a/memory.limit_in_bytes": 3 * GiB,
        f"{V2}/unified/b/cpu.max": "300000 100000",
    }
    found = detect(machine(tmp_path, files))
    assert (found.ram_limit, found.cores) == (3 * GiB, 3)
    assert "v1" in found.ram_source and "v2" in found.cores_source


@pytest.mark.parametrize(
    "files",
    [
        {f"{V2}/pod/app/memory.max": "max", f"{V2}/pod/app/memory.high": "max"},
        {f"{V2}/pod/app/memory.max": 128 * GiB},
        ON_V1 | {f"{V1}/pod/app/memory.limit_in_bytes": V1_NO_LIMIT},
        {f"{V2}/pod/app/memory.max": b"\xff\x00 lots"},
        {f"{V2}/pod/app/memory.max": -1},
        {f"{V2}/pod/app/memory.max/a_folder_cannot_be_read": 1},
        {"proc/self/cgroup": "0::/../sibling", f"{V2}/memory.max": GiB},
        {"proc/self/cgroup": b"0::/a\x00b"},
    ],
)
def test_without_a_limit_that_binds_us_the_machine_is_the_limit(tmp_path, files):
    found = read_memory(machine(tmp_path, files))
    assert (found.limit_bytes, found.available_bytes) == (64 * GiB, 48 * GiB)
    assert found.source == "/proc/meminfo"


def test_the_throttling_limit_counts(tmp_path):
    files = {f"{V2}/pod/app/memory.max": 4 * GiB, f"{V2}/pod/app/memory.high": 3 * GiB}
    assert read_memory(machine(tmp_path, files)).limit_bytes == 3 * GiB


@pytest.mark.parametrize("kind", ["active_file", "inactive_file"])
@pytest.mark.parametrize("version", [1, 2])
def test_file_cache_is_available_and_shared_memory_is_not(tmp_path, version, kind):
    cache = {"active_file": 0, "inactive_file": 0, kind: 800 * MiB, "shmem": 100 * MiB}
    if version == 2:
        stat = [f"{key} {value}" for key, value in (cache | {"file": 900 * MiB}).items()]
        group, names, base = f"{V2}/pod", ("max", "current"), {}
    else:
        stat = [f"{key} 0\ntotal_{key} {value}" for key, value in cache.items()]
        group, names, base = f"{V1}/pod", ("limit_in_bytes", "usage_in_bytes"), ON_V1
    files = {
        f"{group}/memory.{names[0]}": 1024 * MiB,
        f"{group}/memory.{names[1]}": 1000 * MiB,
        f"{group}/memory.stat": "\n".join(stat),
    }
    assert detect(machine(tmp_path, base | files)).ram_available == 824 * MiB


@pytest.mark.parametrize(("used", "left"), [(7 * GiB, GiB), (9 * GiB, 0)])
def test_siblings_use_up_a_roomier_ancestor(tmp_path, used, left):
    files = {
        f"{V2}/pod/memory.max": 8 * GiB,
        f"{V2}/pod/memory.current": used,
        f"{V2}/pod/app/memory.max": 4 * GiB,
        f"{V2}/pod/app/memory.current": GiB,
    }
    found = read_memory(machine(tmp_path, files))
    assert (found.limit_bytes, found.available_bytes) == (4 * GiB, left)


def test_a_busy_host_has_less_than_the_limit_leaves(tmp_path):
    found = read_memory(machine(tmp_path, {f"{V2}/pod/memory.max": 60 * GiB}))
    assert (found.limit_bytes, found.available_bytes) == (60 * GiB, 48 * GiB)


@pytest.mark.parametrize(
    ("own", "mount", "limit_file"),
    [
        ("0::/", V2_MOUNT, f"{V2}/memory.max"),
        ("0::/", V2_MOUNT.replace(" / ", " /../.. "), f"{V2}/memory.max"),
        ("0::/pod/app", V2_MOUNT.replace(" / ", " /pod "), f"{V2}/app/memory.max"),
        ("0::/a:b c", V2_MOUNT.replace("/sys/fs/", "/my\\040"), "my cgroup/a:b c/memory.max"),
        ("4:memory:/docker/ab", v1_mount("memory", "/docker/ab"), f"{V1}/memory.limit_in_bytes"),
        ("4:cpu,memory:/a", v1_mount("cpu,memory"), f"{V2}/cpu,memory/a/memory.limit_in_bytes"),
        ("0::/pod/app", None, f"{V2}/pod/app/memory.max"),
        ("4:memory:/docker/ab", "not a mount", f"{V1}/memory.limit_in_bytes"),
        (None, None, f"{V2}/memory.max"),
    ],
)
def test_the_group_is_found_however_it_is_mounted(tmp_path, own, mount, limit_file):
    files = {"proc/self/cgroup": own, "proc/self/mountinfo": mount, limit_file: GiB}
    found = read_memory(machine(tmp_path, files))
    assert found.limit_bytes == GiB
    assert found.source.endswith(f" /{limit_file}")


def test_a_mount_of_another_group_does_not_bind_us(tmp_path):
    files = {"proc/self/mountinfo": V2_MOUNT.replace(" / ", " /po "), f"{V2}/memory.max": GiB}
    assert read_memory(machine(tmp_path, files)).limit_bytes == 64 * GiB


def test_v1_reports_a_limit_above_the_mount(tmp_path):
    files = {
        "proc/self/mountinfo": v1_mount("memory", "/pod/app"),
        f"{V1}/memory.limit_in_bytes": V1_NO_LIMIT,
        f"{V1}/memory.stat": f"hierarchical_memory_limit {2 * GiB}",
    }
    assert read_memory(machine(tmp_path, ON_V1 | files)).limit_bytes == 2 * GiB


def test_meminfo_without_an_estimate_adds_free_memory_and_cache(tmp_path):
    meminfo = "MemTotal: 900 kB\nMemFree: 100 kB\nActive(file): 20 kB\nInactive(file): 3 kB"
    assert read_memory(machine(tmp_path, {"proc/meminfo": meminfo})).available_bytes == 123 * 1024


def test_a_limit_holds_without_meminfo(tmp_path):
    files = {"proc/meminfo": None, f"{V2}/pod/memory.max": 4096 * GiB}
    assert read_memory(machine(tmp_path, files)).limit_bytes == 4096 * GiB


def test_resident_bytes_agrees_with_psutil():
    assert resident_bytes() == pytest.approx(psutil.Process().memory_info().rss, abs=8 * MiB)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_sees_its_own_resident_bytes():
    resident_bytes()
    if (child := os.fork()) == 0:
        grown = 0
        try:
            before = resident_bytes()
            with mmap.mmap(-1, 64 * MiB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
                grown = resident_bytes() - before
        finally:
            os._exit(grown // MiB)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == pytest.approx(64, abs=8)


@linux_only
def test_the_peak_outlasts_a_release_and_is_not_inherited_over_exec():
    report = (
        "from torch_tiers.hardware import *; block = b'x' * (64 << 20); del block;"
        "print(peak_resident_bytes() - resident_bytes())"
    )
    launch = (
        "import os, sys; block = b'x' * (1 << 30);"
        f"os.execv(sys.executable, [sys.executable, '-c', {report!r}])"
    )
    above = int(subprocess.check_output([sys.executable, "-c", launch]))
    assert 48 * MiB < above < 128 * MiB


@linux_only
@pytest.mark.parametrize(
    ("kind", "field", "source"), [("AS", "vms", "ulimit -v"), ("DATA", "data", "ulimit -d")]
)
def test_the_default_budget_can_be_had_under_a_ulimit(kind, field, source):
    import resource

    kind = getattr(resource, f"RLIMIT_{kind}")
    before, room_bytes = resource.getrlimit(kind), read_memory().available_bytes // 2
    limit_bytes = getattr(psutil.Process().memory_info(), field) + room_bytes
    resource.setrlimit(kind, (limit_bytes, before[1]))
    try:
        budget, found = BudgetOptions(gpu=0).resolve(), read_memory()
        mmap.mmap(-1, max(budget.ram_bytes, 1), flags=mmap.MAP_PRIVATE).close()
    finally:
        resource.setrlimit(kind, before)
    assert budget.ram_bytes < room_bytes
    if limit_bytes < read_memory().limit_bytes:
        assert (found.limit_bytes, found.source) == (limit_bytes, source)
        assert source in budget.spelled["ram"]
