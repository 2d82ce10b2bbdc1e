"""The Triton kernels: interpreted and compiled without a GPU, and run on one."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
import triton_cases

from torch_tiers.errors import TiersWarning
from torch_tiers.kernels import gpu
from torch_tiers.kernels.layout import FIRST_FORMATS, GRIDS

SLOW = pytest.mark.slow
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float16", marks=SLOW), pytest.param("bfloat16", marks=SLOW)]
)
def test_the_interpreted_kernels_match_the_reference(dtype):
    command = [sys.executable, triton_cases.__file__, dtype]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_compiled_kernels_match_the_reference():
    assert gpu.kernel_name(torch.device("cuda", 0)) == "triton"
    triton_cases.check_all("cuda")


def builds():
    """The default run has each architecture, format and type once."""
    for a, architecture in enumerate((75, 80, 90)):
        for f, format in enumerate(FIRST_FORMATS):
            for d, dtype in enumerate(("fp16", "bf16", "fp32")):
                yield pytest.param(architecture, format, dtype, marks=[] if a == f == d else SLOW)


@pytest.mark.parametrize(("architecture", "format", "dtype"), list(builds()))
def test_the_kernels_compile_to_cubins(architecture, format, dtype, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from torch_tiers.kernels import triton_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for kernel in (triton_kernels.unpack_kernel, triton_kernels.product_kernel):
        product = kernel is triton_kernels.product_kernel
        constants = triton_kernels.constants(GRIDS[format], 4096, product=product)
        constants |= {"HAS_BIAS": 1} if product else {}
        types = {"data": "*u8"} | dict.fromkeys(("x", "bias", "out"), f"*{dtype}")
        types |= dict.fromkeys(constants, "constexpr")
        source = ASTSource(kernel, {n: types.get(n, "i32") for n in kernel.arg_names}, constants)
        built = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
        assert built.asm["cubin"].startswith(b"\x7fELF")
        assert f"sm_{architecture}" in built.asm["ptx"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_triton_that_cannot_launch_warns_and_gives_way_to_plain_torch():
    with pytest.warns(TiersWarning, match="plain torch on cuda:7"):
        assert gpu.kernel_name(torch.device("cuda", 7)) == "reference"
