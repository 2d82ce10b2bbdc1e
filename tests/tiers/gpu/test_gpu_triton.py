"""The Triton kernels: interpreted and compiled without a GPU, and run on one."""

import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton_cases

from torch_tiers.errors import TiersWarning
from torch_tiers.kernels import PACKED_FORMATS, gpu

SLOW = pytest.mark.slow
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


# Between them these have both planes, sub-scales, minimums, a table and exponents.
DIVERSE = ("q5_k", "mxfp4")


def run_cases(*arguments, **env):
    command = [sys.executable, triton_cases.__file__, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_interpreted_kernels_match_the_reference():
    run_cases("interpret", "float32", *DIVERSE, TRITON_INTERPRET="1")


@SLOW
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_interpreted_kernels_match_the_reference_in_every_format(dtype):
    run_cases("interpret", dtype, TRITON_INTERPRET="1")


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("format", PACKED_FORMATS)
def test_the_compiled_kernels_match_the_reference(format, dtype):
    assert gpu.kernel_name(torch.device("cuda", 0)) == "triton"
    triton_cases.check_all("cuda", [dtype], [format])
    triton_cases.check_tokens_apart(format, getattr(torch, dtype), "cuda")


def test_the_kernels_compile_and_their_arguments_reach_the_driver(tmp_path):
    run_cases("launch", tmp_path, 80, "float16", "q4")


@pytest.mark.parametrize("format", ["q4", "q4_k"])
def test_a_token_takes_at_most_one_and_a_half_instructions_a_weight(format, tmp_path):
    assert float(run_cases("count", tmp_path, 86, format)) <= 1.5


@SLOW
@pytest.mark.parametrize(
    ("architecture", "dtype"), [(75, "float16"), (86, "bfloat16"), (90, "float32")]
)
def test_the_kernels_compile_without_spills_in_every_format(architecture, dtype, tmp_path):
    run_cases("launch", tmp_path, architecture, dtype)


@SLOW
@pytest.mark.parametrize(
    "case",
    [
        "90 bfloat16 8b plain 1 8 16 32",
        "86 bfloat16 8b plain 1 8 16 32",
        "86 bfloat16 'deepseek v3' plain 1",
        "75 float32 'deepseek v3' plain 1",
        "90 float16 'lfm2 moe' plain 1",
        "86 bfloat16 gpt_oss q4+exact 1",
        "86 bfloat16 qwen3_5 int8 1",
        "75 float16 qwen3_moe plain 1",
        "75 float32 gemma2 fp16 1",
    ],
)
def test_a_models_programs_compile_without_spills(case, tmp_path):
    command = [sys.executable, Path(__file__).with_name("program_builds.py"), tmp_path]
    result = subprocess.run([*command, *shlex.split(case)], capture_output=True, text=True)
    builds = [line for line in result.stdout.splitlines() if "_kernel REG" in line]
    assert len(builds) > 8 and all(line.endswith(" STACK:0") for line in builds), result


def test_a_missing_triton_warns_and_gives_way_to_plain_torch(monkeypatch):
    for name in ("triton", "torch_tiers.kernels.triton_launch"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.warns(TiersWarning, match="plain torch on cuda:6.* Run: pip install triton"):
        assert gpu.kernel_name(torch.device("cuda", 6)) == "reference"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_triton_that_cannot_launch_warns_and_gives_way_to_plain_torch():
    with pytest.warns(TiersWarning, match="plain torch on cuda:7"):
        assert gpu.kernel_name(torch.device("cuda", 7)) == "reference"
