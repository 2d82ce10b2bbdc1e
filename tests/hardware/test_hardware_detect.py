import ctypes
import dataclasses
import io
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from made_up_machine import GiB, cpuinfo, machine

from torch_tiers.errors import TiersWarning
from torch_tiers.hardware import describe_folder, detect, peak_resident_bytes, resident_bytes

ID = "3f" * 32


def mount(root, point, file_system="ext4", device="999:1"):
    return f"40 25 {device} {root} {point} rw - {file_system} /dev/sda1 rw"


def fake_gpus(monkeypatch, backend, *gpus):
    found = [SimpleNamespace(name="Card", total_memory=8 * GiB, **gpu) for gpu in gpus]
    monkeypatch.setattr(backend, "is_available", lambda: bool(found))
    monkeypatch.setattr(backend, "device_count", lambda: len(found))
    monkeypatch.setattr(backend, "get_device_properties", found.__getitem__)


@pytest.fixture(autouse=True)
def no_real_gpus(monkeypatch):
    for backend in (torch.cuda, torch.xpu, torch.backends.mps):
        monkeypatch.setattr(backend, "is_available", lambda: False)


@pytest.fixture
def no_proc(monkeypatch):
    def refusing(real):
        def call(path, *args, **kwargs):
            if str(path).startswith(("/proc", "/sys")):
                raise FileNotFoundError(path)
            return real(path, *args, **kwargs)

        return call

    monkeypatch.setattr(Path, "read_bytes", refusing(Path.read_bytes))
    monkeypatch.setattr(io, "open", refusing(io.open))
    monkeypatch.setattr(os, "open", refusing(os.open))
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)


@pytest.mark.parametrize(
    ("files", "container"),
    [
        ({}, None),
        ({".dockerenv": ""}, "docker"),
        ({"proc/self/cgroup": f"0::/system.slice/docker-{ID}.scope"}, "docker"),
        ({"proc/self/mountinfo": mount(f"/docker/containers/{ID}/hosts", "/etc/hosts")}, "docker"),
        ({"run/.containerenv": ""}, "podman"),
        ({"proc/self/cgroup": f"0::/machine.slice/libpod-{ID}.scope"}, "podman"),
        ({"proc/self/cgroup": "4:memory:/kubepods/pod1/a", ".dockerenv": ""}, "kubernetes"),
        ({"var/run/secrets/kubernetes.io/serviceaccount/namespace": "a"}, "kubernetes"),
        ({"proc/self/cgroup": "0::/system.slice/docker.service"}, None),
        ({"proc/self/mountinfo": mount("/", f"/var/lib/docker/containers/{ID}/shm")}, None),
    ],
)
def test_the_container_is_named_and_its_host_is_not(tmp_path, monkeypatch, files, container):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "only-counts-for-the-real-root")
    assert detect(machine(tmp_path, files)).container == container


@pytest.mark.parametrize("content", [None, b"", b"\xff\x00:::\n- - -\nprocessor: x\n0::"])
def test_an_empty_or_garbled_root_reports_less(tmp_path, content):
    names = ["cpuinfo", "meminfo", "self/status", "self/cgroup", "self/mountinfo"]
    found = detect(machine(tmp_path, {f"proc/{name}": content for name in names}))
    assert (found.cpu_name, found.cpu_features, found.container) == ("unknown", set(), None)
    assert found.cores >= 1
    assert 0 < found.ram_available <= found.ram_limit
    assert found.ram_source == found.cores_source == "the operating system"


@pytest.mark.skipif(sys.platform == "win32", reason="macOS's file needs fcntl")
def test_on_a_made_up_mac_psutil_torch_and_its_c_library_answer(monkeypatch, no_proc):
    from torch_tiers._base.system import macos

    def usage(pid, flavor, result):
        words = (ctypes.c_uint64 * 37).from_buffer(result._obj)  # rusage_info_v4
        words[2 + 7], words[2 + 28] = 5, 7

    capabilities = {"cpu_name": "Apple M2", "neon": True, "dot": True, "sve": False, "cores": 8}
    memory = SimpleNamespace(total=16 * GiB, available=GiB)
    disks = [SimpleNamespace(mountpoint="/", fstype="apfs")]
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 6)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: disks)
    monkeypatch.setattr(macos, "_libc", lambda: SimpleNamespace(proc_pid_rusage=usage))
    monkeypatch.setattr("torch_tiers.hardware.memory.system", macos.MacOS())
    found, resident, peak = detect(), resident_bytes(), peak_resident_bytes()
    assert (found.cpu_name, found.cpu_features) == ("Apple M2", {"asimd", "asimddp"})
    assert (found.cores, found.ram_limit, found.ram_available) == (6, 16 * GiB, GiB)
    assert (found.spill_folder.file_system, resident, peak) == ("apfs", 5, 7)


def test_this_machine_is_within_what_psutil_sees(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_CACHE", str(tmp_path / "cache"))
    found = detect()
    assert 1 <= found.cores <= psutil.cpu_count()
    assert 0 < found.ram_available <= found.ram_limit <= psutil.virtual_memory().total
    assert found.spill_folder.path == tmp_path / "cache"
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.cores = 1


def test_gpus_reach_the_table_and_the_json(tmp_path, monkeypatch):
    fake_gpus(monkeypatch, torch.cuda, {"major": 9, "minor": 0}, {"major": 7, "minor": 5})
    found = detect(machine(tmp_path))
    assert found.device == torch.device("cuda")
    assert "Card, 8.00 GiB, capability 9.0, bf16" in str(found)
    assert ("RAM limit", "64.0 GiB (from /proc/meminfo)") in found._rows()
    plain = found.to_dict()
    assert json.loads(json.dumps(plain)) == plain
    assert plain["cpu_features"] == ["fpu", "sse2"]
    assert plain["gpus"][1] == {
        "device": "cuda:1",
        "name": "Card",
        "memory_bytes": 8 * GiB,
        "capability": [7, 5],
        "bf16": False,
    }


def test_a_broken_driver_warns_and_leaves_the_cpu(monkeypatch):
    def fail(index):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    fake_gpus(monkeypatch, torch.cuda, {})
    monkeypatch.setattr(torch.cuda, "get_device_properties", fail)
    with pytest.warns(TiersWarning, match="CUDA .* forked subprocess"):
        assert detect().device == torch.device("cpu")


def test_an_apple_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M2")
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10 * GiB)
    found = detect()
    assert found.device == torch.device("mps")
    assert [(gpu.name, gpu.memory_bytes) for gpu in found.gpus] == [("Apple M2", 10 * GiB)]


def test_ipex_is_reported_without_importing_it(tmp_path, monkeypatch):
    folder = tmp_path / "intel_extension_for_pytorch-2.8.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: intel_extension_for_pytorch\nVersion: 2.8.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert detect().ipex == "2.8.0"


@pytest.mark.parametrize(
    ("flags", "dtype"),
    [
        ("avx512f avx512_vnni f16c", torch.float32),
        ("amx_bf16 avx512_fp16", torch.bfloat16),
        ("asimdhp", torch.float16),
    ],
)
def test_cpu_autocast_uses_a_native_dtype_or_none(tmp_path, flags, dtype):
    with detect(machine(tmp_path, {"proc/cpuinfo": cpuinfo(2, flags=flags)})).autocast():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == dtype


@pytest.mark.parametrize(
    ("kind", "gpus", "dtype"),
    [
        ("cuda", [{"major": 8, "minor": 0}], torch.bfloat16),
        ("cuda", [{"major": 8, "minor": 0}, {"major": 7, "minor": 5}], torch.float16),
        ("cuda", [{"major": 6, "minor": 1}], None),
        ("xpu", [{"has_bfloat16_conversions": True}], torch.bfloat16),
    ],
)
def test_gpu_autocast_suits_the_oldest_gpu(monkeypatch, kind, gpus, dtype):
    fake_gpus(monkeypatch, getattr(torch, kind), *gpus)
    monkeypatch.setattr(torch, "autocast", lambda kind, dtype, enabled: (kind, dtype, enabled))
    assert detect().autocast() == (kind, dtype, dtype is not None)


@pytest.mark.skipif(sys.platform != "linux", reason="needs mountinfo")
def test_a_folder_is_described_by_the_mount_that_it_would_be_on(tmp_path, monkeypatch):
    tmp_path = tmp_path.resolve()
    for name in ("my ram", "my ram2", "covered"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "my ram")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    number = tmp_path.stat().st_dev
    device = f"{os.major(number)}:{os.minor(number)}"
    lines = [
        mount("/", "/", "xfs", device),
        mount("/", f"{tmp_path}/covered", "ramfs"),
        mount("/", f"{tmp_path}/my\\040ram", "ext4", device),
        mount("/", f"{tmp_path}/my\\040ram", "tmpfs", device),
    ]
    monkeypatch.setattr(Path, "read_bytes", lambda _: "\n".join(lines).encode())
    found = describe_folder(tmp_path / "link" / "not" / "yet")
    assert (found.file_system, found.in_ram) == ("tmpfs", True)
    assert found.free_bytes == pytest.approx(psutil.disk_usage(tmp_path).free, abs=4 * GiB)
    for name in ("my ram2", "covered", "loop/below"):
        found = describe_folder(tmp_path / name)
        assert (found.file_system, found.in_ram) == ("xfs", False)


@pytest.mark.parametrize(("total_bytes", "free_bytes"), [(0, None), (GiB, 0)])
def test_a_disk_that_keeps_no_count_is_not_full(total_bytes, free_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=total_bytes, free=0))
    assert describe_folder(tmp_path).free_bytes == free_bytes
