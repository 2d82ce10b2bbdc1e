"""Runs the suites on the simulated GPU, and shows that they miss no wait and no lease."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torch_tiers
from torch_tiers import kernels

HERE = Path(__file__).parent
CORE = "test_gpu_device or test_gpu_modules or test_gpu_experts or test_gpu_cache"
# An editable install's finder would pass over a copy of the package.
PYTEST = """
import sys, pytest
if {copy!r}:
    sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in type(each).__module__]
    sys.path.insert(0, {copy!r})
sys.exit(pytest.main(sys.argv[1:]))
"""


def run_simulated(*arguments, copy=""):
    code = PYTEST.format(copy=str(copy))
    command = [sys.executable, "-P", "-c", code, "-q", "-p", "no:cacheprovider"]
    env = os.environ | {"SIMULATED_GPU": "1"}
    result = subprocess.run([*command, *arguments], env=env, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize(
    "chosen",
    [CORE, pytest.param(f"not ({CORE})", marks=pytest.mark.slow)],
    ids=["core", "others"],
)
def test_the_suites_pass_on_the_simulated_gpu(chosen):
    code, output = run_simulated(HERE, "-k", chosen)
    assert code == 0, output


@pytest.mark.slow
def test_the_slow_suites_pass_on_the_simulated_gpu():
    code, output = run_simulated(HERE, "-m", "slow")
    assert code == 0, output


@pytest.mark.slow
def test_the_whole_check_of_a_gpu_is_rehearsed(tmp_path):
    command = [
        sys.executable,
        HERE.parents[2] / "benchmarks" / "gpu_check.py",
        "--folder",
        tmp_path,
    ]
    code = subprocess.run(command, env=os.environ | {"SIMULATED_GPU": "1"}).returncode
    report = (tmp_path / "report.md").read_text()
    assert code == 0 and report.count("| passed |") == 5 and "| accelerate |" in report, report
    assert len(list(tmp_path.iterdir())) == 7


CUDA, LINK = "memory/device_cuda.py", "memory/device_link.py"
OFFLOADER = "training/recompute/activation_offload.py"
QUEUE, HANDLE = "tiers/runtime/gpu_copy_queue.py", "tiers/runtime/gpu_handle.py"
MOVER, SLOTS = "tiers/runtime/mover.py", "tiers/runtime/gpu_slots.py"
# By what is taken away: the file, its text, what replaces that, and the tests that notice.
REMOVALS = {
    "a copy's wait for the computation": (CUDA, "self._copies.wait_event(after)", "", "device"),
    "the computation's wait for a copy": (CUDA, "stream.wait_event(event)", "", "device"),
    "another stream's claim": (CUDA, "tensor.record_stream(stream)", "", "device"),
    "the wait for what has arrived": (LINK, "self._link.device.wait(", "(", "device"),
    "the lease on an upload's source": (LINK, "(done, source,", "(done, None,", "device"),
    "the lease on an upload's target": (LINK, "self._target, counted", "None, counted", "device"),
    "the lease on a download's target": (LINK, "(done, target,", "(done, None,", "device"),
    "the lease on a download's source": (LINK, "source, is_counted", "None, is_counted", "device"),
    "the query before a lease ends": (LINK, " and self._leases[0].done.query()", "", "device"),
    "the wait before a lease ends": (LINK, "leases[0].done.synchronize()", "", "device"),
    "a dying link's wait": (LINK, "weakref.finalize(self, _finish,", "(", "device"),
    "the unpinning": (LINK, "device.unpin(address)", "pass", "device"),
    "the wait for staging": (QUEUE, "self.link.limit(self._most_leases)", "pass", "overlap"),
    "a wrong guess's wait": (
        QUEUE,
        "self._ahead[key].result()",
        "pass",
        "modules guesses",
    ),
    "the wait when trimming": (QUEUE, "self.link.drain()", "", "modules at_once"),
    "a write's wait": (HANDLE, "self._copy_queue.link.drain()", "pass", "modules queued"),
    "a write's new version": (HANDLE, "self._versions[index] += 1", "pass", "modules queued"),
    "a move's wait": (MOVER, "copy_queue.trim()", "pass", "modules at_once"),
    "the wait before sharing work": (
        HANDLE,
        "self._copy_queue.trim()",
        "pass",
        "modules sent_ahead",
    ),
    "the wait for a slot's load": (SLOTS, "popleft().result()", "popleft()", "slots same"),
    "the wait for a slot's last use": (
        SLOTS,
        "self._free[self._slot_of[last]] = used",
        "self._free[self._slot_of[last]] = self.__dict__.setdefault('first', used)",
        "slots same",
    ),
    "the wait after a pass that was cut short": (
        SLOTS,
        "dict.fromkeys(self._slot_of, used)",
        "dict.fromkeys(self._slot_of, self.__dict__.setdefault('first', used))",
        "slots same",
    ),
    "a load's lease on its slot": (
        SLOTS,
        "del self._free[slot]",
        "return len(self._sent) < 9",
        "slots same",
    ),
    "the ring's end before the slots": (SLOTS, "loads.queue.trim()", "", "slots room"),
    "the slots' end before the ring": (QUEUE, "hold.memory = None", "pass", "slots room"),
    "the slots' end at a write": (
        HANDLE,
        "if self.resident is None:  # What",
        "if False:  #",
        "slots write",
    ),
    "the slots' end at a move": (
        HANDLE,
        "if self.item.kind is not Kind.ROUTED:  #",
        "if False:  #",
        "slots write",
    ),
    "the activations' wait": (OFFLOADER, "self._link.limit(", "(", "training leave_the"),
    "the activations' clone": (OFFLOADER, "data.clone()", "data", "training an_edit"),
}


@pytest.mark.slow
@pytest.mark.parametrize("removal", REMOVALS)
def test_a_test_fails_without(removal, tmp_path):
    name, old, new, tests = REMOVALS[removal]
    package = shutil.copytree(Path(torch_tiers.__file__).parent, tmp_path / "torch_tiers")
    for folder in kernels.__path__:
        for library in Path(folder).glob("*.so"):
            shutil.copy(library, package / "kernels")
    text = (package / name).read_text()
    assert text.count(old) == 1
    (package / name).write_text(text.replace(old, new))
    suite, _, word = tests.partition(" ")
    file = HERE / f"test_gpu_{suite}.py"
    code, output = run_simulated(file, "-k", word, "-x", "-rfE", copy=tmp_path)
    print(*(line for line in output.splitlines() if line.startswith(("FAILED", "ERROR"))))
    assert code == pytest.ExitCode.TESTS_FAILED, output
