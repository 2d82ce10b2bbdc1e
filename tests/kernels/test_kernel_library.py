"""Finding the library, choosing a set, and living in a process."""

import functools
import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kernel_oracles import assert_product, matrix_of

from torch_tiers import hardware, kernels
from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersError, TiersWarning
from torch_tiers.kernels import library, native

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc and fork")


@pytest.fixture(autouse=True)
def unforced(monkeypatch):
    monkeypatch.delenv("TORCH_TIERS_KERNEL", raising=False)


@pytest.fixture(params=["was not built", native.FILES.ours, "interface version"])
def fault(request, monkeypatch, tmp_path):
    """A process whose library is missing, damaged or out of date."""
    for name in "_open", "_choose":
        monkeypatch.setattr(library, name, functools.cache(getattr(library, name).__wrapped__))
    if request.param == "interface version":
        monkeypatch.setattr(native, "ABI_VERSION", -1)
    else:
        monkeypatch.setattr(kernels, "__path__", [str(tmp_path)])
    if request.param == native.FILES.ours:
        (tmp_path / request.param).write_text("not a library")
    return request.param


def test_the_fastest_set_is_the_default():
    available = kernels.available_kernels()
    assert available[:2] == ("reference", "scalar")
    assert kernels.kernel_name() == available[-1]


@linux_only
def test_only_sets_that_the_cpu_has_are_offered():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    offered = {name.replace("neon_dot", "asimddp") for name in kernels.available_kernels()[2:]}
    assert offered <= flags
    # Every supported compiler builds these.
    assert flags & {"avx2", "avx512_vnni", "asimddp"} <= offered


def test_a_forced_set_is_used_and_reported(kernel):
    assert kernels.kernel_name() == hardware.detect().kernel == kernel


@pytest.mark.parametrize("name", ["avx9", *{"avx2", "neon_dot"} - {*kernels.available_kernels()}])
def test_an_unknown_or_unsupported_set_is_refused(monkeypatch, name):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", name)
    with pytest.raises(TiersError, match=f"'{name}' is not.*choose from reference, scalar"):
        kernels.quantize(torch.ones(4, 4), "q4")


def test_without_the_library_the_reference_runs_after_one_warning(fault):
    x = torch.randn(3, 40)
    with pytest.warns(TiersWarning, match=f"{fault}.*compiler") as caught:
        matrix = matrix_of(torch.randn(20, 40), "q4")
        y = matrix.linear(x)
        assert kernels.kernel_name() == "reference"
    assert len(caught) == 1
    assert kernels.available_kernels() == ("reference",)
    assert_product(y, matrix, x, rounds=False)


def test_without_the_library_only_the_reference_can_be_forced(fault, monkeypatch):
    monkeypatch.setenv("TORCH_TIERS_KERNEL", "reference")
    assert kernels.kernel_name() == "reference"
    monkeypatch.setenv("TORCH_TIERS_KERNEL", "scalar")
    with pytest.raises(TiersError, match=fault):
        kernels.kernel_name()


@linux_only
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_child_multiplies_without_its_parents_threads(set_threads):
    set_threads(2)
    matrix, x = matrix_of(torch.randn(2000, 600), "q4"), torch.randn(2, 600)
    expected = matrix.linear(x).tolist()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(matrix.linear(x).tolist() != expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


MANY_TOKENS = """
import torch
from torch_tiers import hardware, kernels

tokens, cols = 40_000, 2048
data = kernels.quantize(torch.ones(16, cols), "q4").data
plain = torch.ones(16 * cols, dtype=torch.bfloat16).view(torch.uint8)
flat, out = torch.ones(cols).expand(tokens, cols), torch.ones(tokens, 16)
nested = torch.ones(200, 1, cols).expand(200, 200, cols)
matrices = kernels.Matrix(data, "q4", 16, cols), kernels.Matrix(plain, "bf16", 16, cols)
for matrix in matrices:
    matrix.linear(nested[:2, :2])
before = hardware.resident_bytes()
for matrix in matrices:
    matrix.linear(flat, out=out)
    matrix.linear(nested, out=out)
print(hardware.peak_resident_bytes() - before)
"""


@linux_only
def test_working_memory_does_not_grow_with_the_tokens():
    # Rounded all at once, these activations would take 117 MiB.
    added_bytes = int(subprocess.check_output([sys.executable, "-c", MANY_TOKENS]))
    assert added_bytes < 8 * MiB
