"""Triton reads the formats that have no quantizer."""

import importlib.util
import os
import subprocess
import sys

import imported_cases
import pytest
import torch

from torch_tiers.kernels.layout import IMPORTED_GRIDS

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton"),
    pytest.mark.skipif(not importlib.util.find_spec("gguf"), reason="gguf gives the right values"),
]


def run_cases(*arguments, **env):
    command = [sys.executable, imported_cases.__file__, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_interpreted_kernels_give_the_values_of_a_codebook_and_of_a_plane():
    run_cases("interpret", "float16", "iq2_xs", "nvfp4", TRITON_INTERPRET="1")


@pytest.mark.slow
def test_the_interpreted_kernels_give_the_values_of_every_format():
    run_cases("interpret", "float16", TRITON_INTERPRET="1")


@pytest.mark.slow
def test_the_kernels_of_every_format_compile_without_spills(tmp_path):
    run_cases("build", tmp_path, 86, "bfloat16")


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("format", IMPORTED_GRIDS)
def test_the_compiled_kernels_give_the_values_of_every_format(format, dtype):
    imported_cases.check(format, dtype, "cuda")
