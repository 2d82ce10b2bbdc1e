"""Each test that takes `rig` runs on the simulated GPU, and under `-m cuda` on a real one.

The simulated device would stay with the process and change what torch does for other tests. So
those cases exist only under `SIMULATED_GPU=1`, in the process that test_gpu_simulation.py starts.
"""

import gc
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import torch_tiers as tt
from torch_tiers import hardware
from torch_tiers._base.units import MiB
from torch_tiers.hardware.accelerators import Gpu
from torch_tiers.memory.device import open_device
from torch_tiers.tiers import machine as this_machine
from torch_tiers.tiers.runtime.meter import Meter

LEAST_MEASURED_BYTES = 192 * MiB
IS_SIMULATED = os.environ.get("SIMULATED_GPU") == "1"
if IS_SIMULATED:
    import simulated_gpu
    import simulated_ops
    import simulated_triton

    simulated_ops.install()
    simulated_triton.install()


@dataclass
class Rig:
    device: torch.device
    backend: object
    machine: object = None
    """The simulation's state, if it is one."""
    start_bytes: int = 0

    def watch(self):
        """From here on, `peak_bytes` counts."""
        gc.collect()
        self.backend.reset_peak_memory_stats(self.device)
        self.start_bytes = self.backend.memory_allocated(self.device)
        if self.machine is not None:
            self.machine.peak_pinned_bytes = self.machine.pinned_bytes

    @property
    def used_bytes(self):
        return self.backend.memory_allocated(self.device) - self.start_bytes

    @property
    def peak_bytes(self):
        return self.backend.max_memory_allocated(self.device) - self.start_bytes


def pytest_generate_tests(metafunc):
    if "rig" in metafunc.fixturenames:
        real = pytest.param("cuda", marks=pytest.mark.cuda)
        metafunc.parametrize("rig", ["simulated"] if IS_SIMULATED else [real], indirect=True)


def pytest_collection_modifyitems(items):
    def belongs(item):
        names = getattr(item, "fixturenames", ())
        return "rig" in names if IS_SIMULATED else "machine" not in names

    here = Path(__file__).parent
    items[:] = [item for item in items if not item.path.is_relative_to(here) or belongs(item)]


def pytest_runtest_logreport(report):
    """For a run that may be cut off before its summary."""
    is_main = "PYTEST_XDIST_WORKER" not in os.environ
    if (
        is_main
        and os.environ.get("SHOW_FAILURES_AT_ONCE")
        and (report.failed or report.when == "call")
    ):
        details = f"\n{report.longreprtext}\n{report.caplog}" * report.failed
        print(
            f"\n{report.outcome} in {report.duration:.0f} s: {report.head_line}{details}",
            flush=True,
        )


def pytest_collection_finish():
    if IS_SIMULATED:
        gc.freeze()  # Each test collects twice, and need not walk what the imports made.


def pytest_sessionfinish():
    gc.unfreeze()


def measure_ram(monkeypatch, machine):
    """RAM is really measured, unless a budget is so small that the heap's noise would fill it."""
    start = Meter.__init__

    def start_or_count(meter, budget_bytes, known_bytes=0):
        start(meter, budget_bytes, known_bytes)
        if budget_bytes < LEAST_MEASURED_BYTES:
            meter.read = lambda known_bytes, *_, **__: known_bytes
            meter.take_peak = lambda *_: 0

    monkeypatch.setattr(Meter, "__init__", start_or_count)
    if machine is not None:  # Its memory is RAM too, and is left out.
        parts = hardware.resident_parts

        def without_the_gpu():
            total_bytes, file_bytes = parts()
            return total_bytes - machine.used_bytes, file_bytes

        monkeypatch.setattr(hardware, "resident_parts", without_the_gpu)
        monkeypatch.setattr(Meter, "take_peak", lambda meter, *_: meter.used_bytes)


@pytest.fixture
def rig(request, monkeypatch):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        rig = Rig(torch.device("cuda", 0), torch.cuda)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    else:
        machine, device = simulated_gpu.gpu, torch.device(simulated_gpu.NAME, 0)
        machine.reset()
        found = Gpu(device, "The simulated GPU", machine.capacity_bytes, None, True)
        monkeypatch.setattr(this_machine, "find_gpus", lambda: (found,))
        rig = Rig(device, simulated_gpu.backend, machine)
    measure_ram(monkeypatch, rig.machine)
    open_device.cache_clear()
    open_device(rig.device)
    rig.watch()
    yield rig
    gc.collect()
    tt.empty_cache()
    rig.backend.synchronize(rig.device)
    assert rig.machine is None or not rig.machine.faults


@pytest.fixture
def machine(rig):
    """For what only a simulation can show."""
    return rig.machine
