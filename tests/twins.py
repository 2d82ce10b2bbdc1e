"""Ways to treat a module, and the plain twin that it must then match."""

import copy
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn

import torch_tiers as tt

KERNEL_TOLERANCE = 0.01


def to_disk(module, **options):
    """Offloads with no weight resident, however small the module is."""
    return tt.offload(module, **{"ram": "256MiB", "policy": tt.OffloadToDisk(0), **options})


TREATMENTS = {
    "Q": lambda module: tt.quantize(module, "q4"),
    "O": to_disk,
    "QO": lambda module: to_disk(tt.quantize(module, "int8")),
    "OQ": lambda module: tt.quantize(to_disk(module), "q4_min"),
}


def values(tensor):
    return tensor.dequantize() if type(tensor).__module__.startswith("torch_tiers") else tensor


def treated(module, treatment):
    """The treated module, and an untouched copy that holds its dequantized weights."""
    twin = copy.deepcopy(module)
    TREATMENTS[treatment](module)
    with torch.no_grad():
        for ours, theirs in zip(module.parameters(), twin.parameters(), strict=True):
            theirs.copy_(values(ours))
    return module, twin


def relative_error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.detach().double(), expected.detach().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_matches(actual, expected, treatment="Q", products=1):
    """Within float rounding for offloading alone, else the kernels' tolerance for each product."""
    rounding = 50 * torch.finfo(expected.dtype).eps if expected.dtype.itemsize > 2 else 0.02
    limit = rounding + (treatment != "O") * KERNEL_TOLERANCE * products**0.5
    assert relative_error(actual, expected) < limit


def mlp(width=128, layers=3, seed=0):
    torch.manual_seed(seed)
    parts = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*parts[:-1])


def run_python(code, *arguments, timeout=240):
    """Runs code in a new process that can import this folder, and returns what it printed."""
    header = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    done = subprocess.run(
        [sys.executable, "-c", header + textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0 and "Exception ignored" not in done.stderr, done.stderr[-3000:]
    return done.stdout
