"""Thread counts and masks belong to the process, so each case that sets them runs in its own."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch
from made_up_machine import GiB, machine

from torch_tiers.hardware import detect

APP = "sys/fs/cgroup/pod/app"
ONE_CORE = {f"{APP}/cpu.max": "100000 100000"}
CPUS = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
ONEDNN_CACHE = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
needs_two_cores = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs, on Linux")

SCRIPT = """
import json, os, sys, threading, torch
{setup}
def state():
    masks = [sorted(os.sched_getaffinity(int(task))) for task in os.listdir("/proc/self/task")]
    return dict(
        threads=torch.get_num_threads(),
        interop=torch.get_num_interop_threads(),
        main=sorted(os.sched_getaffinity(0)),
        masks=sorted(masks),
    )
start = state()
from torch_tiers.hardware import detect
hardware = detect(sys.argv[1])
detected = state()
with hardware.tune() as tuning:
    assert torch.ones(1 << 20).sum() == 1 << 20
    tuned = state()
    again = hardware.tune().changes
changes = {{change.setting: change.reversible for change in tuning.changes}}
print(json.dumps([start, detected, tuned, state(), changes, len(again)]))
"""


def run(root, setup="", **variables):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OMP", "MKL", "KMP", "GOMP"))}
    command = [sys.executable, "-c", SCRIPT.format(setup=setup), str(root)]
    output = subprocess.check_output(command, env=kept | {"CUDA_VISIBLE_DEVICES": ""} | variables)
    start, detected, tuned, undone, changes, again = json.loads(output)
    assert detected == start, "importing and detecting must change nothing"
    assert again == 0, "a second tune has nothing left to change"
    return start, tuned, undone, changes


def in_cpuset(root, files, siblings=False):
    """A larger machine, on which our cpuset is two CPUs that really exist."""
    pair = f"{CPUS[0]},{CPUS[1]}"
    tree = {"proc/cpuinfo": None, "proc/self/status": None, f"{APP}/cpuset.cpus.effective": pair}
    tree["sys/devices/system/cpu/online"] = f"0-{CPUS[-1] + 8}"
    for cpu in CPUS[:2] if siblings else []:
        tree[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = pair
    setup = f"os.sched_setaffinity(0, {CPUS[:2]}); torch.set_num_threads({1 if siblings else 2})"
    return machine(root, tree | files), setup


@needs_two_cores
def test_threads_drop_to_the_quota_and_come_back(tmp_path):
    start, tuned, undone, changes = run(machine(tmp_path, ONE_CORE))
    if start["threads"] == 1:
        pytest.skip("torch starts with one thread here")
    assert (tuned["threads"], tuned["interop"]) == (1, 1)
    assert (undone["threads"], undone["interop"]) == (start["threads"], 1)
    assert changes == {"threads": True, "interop_threads": False}


@needs_two_cores
@pytest.mark.parametrize("variable", ["OMP_NUM_THREADS", "MKL_NUM_THREADS"])
def test_a_count_from_the_environment_stands(tmp_path, variable):
    start, tuned, _, changes = run(machine(tmp_path, ONE_CORE), **{variable: "2"})
    assert tuned["threads"] == start["threads"]
    assert "threads" not in changes


@needs_two_cores
def test_counts_that_the_program_set_stand(tmp_path):
    count = os.cpu_count() + 1
    setup = f"torch.set_num_threads({count}); torch.set_num_interop_threads(2)"
    _, tuned, _, changes = run(machine(tmp_path, ONE_CORE), setup)
    assert (tuned["threads"], tuned["interop"], changes) == (count, 2, {})


@needs_two_cores
@pytest.mark.parametrize(
    "files", [{f"{APP}/cpuset.cpus.partition": "root"}, {f"{APP}/cpu.max": "200000 100000"}]
)
def test_workers_get_a_core_each_in_an_exclusive_cpuset(tmp_path, files):
    _, tuned, undone, changes = run(*in_cpuset(tmp_path, files))
    assert changes["pinned_cpus"]
    assert tuned["masks"].count(CPUS[1:2]) == 1
    assert tuned["main"] == CPUS[:2]
    assert CPUS[1:2] not in undone["masks"]


@needs_two_cores
def test_a_sibling_hardware_thread_is_left_idle(tmp_path):
    files = {f"{APP}/cpuset.cpus.partition": "root"}
    _, tuned, undone, _ = run(*in_cpuset(tmp_path, files, siblings=True))
    assert (tuned["main"], undone["main"]) == (CPUS[:1], CPUS[:2])


@needs_two_cores
@pytest.mark.parametrize(
    ("partition", "variables"),
    [("root invalid (Parent is not a partition root)", {}), ("root", {"OMP_PROC_BIND": "false"})],
)
def test_no_pins_in_a_shared_cpuset_or_against_the_user(tmp_path, partition, variables):
    files = {f"{APP}/cpuset.cpus.partition": partition}
    _, tuned, _, changes = run(*in_cpuset(tmp_path, files), **variables)
    assert "pinned_cpus" not in changes
    assert all(len(mask) > 1 for mask in tuned["masks"])


@needs_two_cores
def test_openmp_binding_the_main_thread_does_not_hide_the_other_cores():
    code = "from torch_tiers.hardware import detect; print(detect().cores)"
    bound = os.environ | {"OMP_PROC_BIND": "true"}
    assert int(subprocess.check_output([sys.executable, "-c", code], env=bound)) >= detect().cores


def roomy(tmp_path, **fields):
    """Hardware with more cores than any machine, so that tuning leaves threads alone."""
    return dataclasses.replace(detect(machine(tmp_path)), cores=1 << 20, **fields)


@pytest.mark.parametrize("deterministic", [False, True])
def test_cudnn_benchmarks_unless_runs_must_repeat(tmp_path, monkeypatch, deterministic):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "is_available", lambda: True)
    monkeypatch.setattr(cudnn, "deterministic", deterministic)
    with roomy(tmp_path, device=torch.device("cuda")).tune():
        assert cudnn.benchmark != deterministic
    assert not cudnn.benchmark


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("ram_limit", "chosen", "expected"),
    [(GiB, None, "256"), (GiB, "9", "9"), (8 * GiB, None, None)],
)
def test_onednn_keeps_less_code_in_small_ram(tmp_path, monkeypatch, ram_limit, chosen, expected):
    monkeypatch.setattr(os, "environ", {ONEDNN_CACHE: chosen} if chosen else {})
    with roomy(tmp_path, device=torch.device("cpu"), ram_limit=ram_limit).tune():
        assert os.environ.get(ONEDNN_CACHE) == expected
    assert os.environ.get(ONEDNN_CACHE) == chosen
