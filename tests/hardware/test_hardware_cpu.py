import pytest
import torch
from made_up_machine import cpuinfo, machine, v1_mount

from torch_tiers.hardware import detect, fast_half_dtypes

APP = "sys/fs/cgroup/pod/app"
ARM = "\n".join(
    f"processor\t: {cpu}\nFeatures\t: fp asimd asimdhp asimddp\n"
    "CPU implementer\t: 0x41\nCPU part\t: 0xd0c\n"
    for cpu in range(4)
)


@pytest.mark.parametrize(
    ("name", "flags", "xeon"),
    [
        ("Intel(R) Core(TM) i7-9700K CPU @ 3.60GHz", "avx2 fma", False),
        ("AMD EPYC 9654 96-Core Processor", "avx512f avx512_vnni avx512_bf16", False),
        ("Intel(R) Xeon(R) Platinum 8480+", "avx512_vnni amx_int8 amx_bf16", True),
        ("INTEL(R) XEON(R) PLATINUM 8581C", "amx_tile", True),
    ],
)
def test_only_a_xeon_is_a_xeon(tmp_path, name, flags, xeon):
    found = detect(machine(tmp_path, {"proc/cpuinfo": cpuinfo(4, name, flags)}))
    assert (found.cpu_name, found.is_xeon) == (name, xeon)
    assert found.cpu_features == set(flags.split())


def test_an_arm_cpu_has_no_model_name_or_core_ids(tmp_path):
    found = detect(machine(tmp_path, {"proc/cpuinfo": ARM}))
    assert (found.cpu_name, found.is_xeon) == ("Arm Neoverse N1", False)
    assert (found.cores, found.physical_cores) == (4, 4)
    assert "asimddp" in found.cpu_features


def test_siblings_come_from_sysfs_where_cpuinfo_has_none(tmp_path):
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {name.format(cpu): "0-1" if cpu < 2 else "2-3" for cpu in range(4)}
    assert detect(machine(tmp_path, files | {"proc/cpuinfo": ARM})).physical_cores == 2


def test_two_sockets_with_hyperthreads(tmp_path):
    files = {
        "proc/cpuinfo": cpuinfo(64, threads_per_core=2, sockets=2),
        "sys/devices/system/node/online": "0-1",
    }
    found = detect(machine(tmp_path, files))
    assert (found.cores, found.physical_cores, found.numa_nodes) == (32, 32, 2)


def test_a_cpuset_of_sibling_threads_counts_their_cores(tmp_path):
    files = {
        "proc/cpuinfo": cpuinfo(64, threads_per_core=2),
        f"{APP}/cpuset.cpus.effective": "0-3,32-35",
    }
    assert detect(machine(tmp_path, files)).cores == 4


@pytest.mark.parametrize(
    ("files", "cores", "source"),
    [
        ({f"{APP}/cpuset.cpus.effective": "0-7", f"{APP}/cpu.max": "150000 100000"}, 2, "cpu.max"),
        ({f"{APP}/cpuset.cpus.effective": "0-7", f"{APP}/cpu.max": "max 100000"}, 8, "effective"),
        ({f"{APP}/cpuset.cpus.effective": "1,3", f"{APP}/cpu.max": "4000 1000"}, 2, "effective"),
        ({f"{APP}/cpu.max": "8000 1000", f"{APP}/../cpu.max": "3000 1000"}, 3, "pod/cpu.max"),
        ({f"{APP}/cpuset.cpus": "", f"{APP}/../cpuset.cpus": "4-9"}, 6, "pod/cpuset.cpus"),
        ({f"{APP}/cpu.max": "10000 100000"}, 1, "cpu.max"),
        ({"proc/self/status": "Cpus_allowed_list:\t2,4-5"}, 3, "affinity mask"),
        ({"proc/self/status": "Cpus_allowed_list:\t0-239"}, 64, "cpuinfo"),
        ({"sys/devices/system/cpu/online": "0-9"}, 10, "online"),
        ({"proc/cpuinfo": None, f"{APP}/cpuset.cpus.effective": "0-4"}, 5, "effective"),
        ({f"{APP}/cpu.max": "100 0", f"{APP}/cpuset.cpus": "0-x"}, 64, "cpuinfo"),
        ({f"{APP}/cpu.max": b"\xff", f"{APP}/cpuset.cpus": "0-99999999999"}, 64, "cpuinfo"),
    ],
)
def test_cores_follow_the_tightest_limit(tmp_path, files, cores, source):
    found = detect(machine(tmp_path, files))
    assert found.cores == cores
    assert found.cores_source.endswith(source)


def test_a_partition_owns_cpus_that_its_parent_no_longer_lists(tmp_path):
    files = {f"{APP}/cpuset.cpus.effective": "0-7", f"{APP}/../cpuset.cpus.effective": "8-9"}
    assert detect(machine(tmp_path, files)).cores == 8


@pytest.mark.parametrize(("quota", "cores"), [(150000, 2), (-1, 8)])
def test_v1_with_controllers_mounted_together(tmp_path, quota, cores):
    files = {
        "proc/self/cgroup": "5:cpuset:/set\n3:cpu,cpuacct:/pod/app",
        "proc/self/mountinfo": f"{v1_mount('cpuset')}\n{v1_mount('cpu,cpuacct')}",
        "sys/fs/cgroup/cpuset/set/cpuset.cpus": "8-15",
        "sys/fs/cgroup/cpu,cpuacct/pod/cpu.cfs_quota_us": quota,
        "sys/fs/cgroup/cpu,cpuacct/pod/cpu.cfs_period_us": 100000,
    }
    assert detect(machine(tmp_path, files)).cores == cores


@pytest.mark.parametrize(
    ("capabilities", "dtypes"),
    [
        ({"avx512_f": True, "f16c": True, "avx512_bf16": False}, set()),
        ({"avx512_bf16": True}, {torch.bfloat16}),
        ({"amx_bf16": True, "avx512_fp16": True}, {torch.bfloat16, torch.float16}),
        ({"neon": True, "fp16_arith": True}, {torch.float16}),
    ],
)
def test_half_dtypes_need_arithmetic_not_just_conversion(monkeypatch, capabilities, dtypes):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert fast_half_dtypes() == dtypes
