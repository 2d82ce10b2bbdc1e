"""A stranger's install: a wheel, the sdist and a git URL, in a new environment."""

import json
import os
import platform
import re
import shutil
import struct
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from wheels import TOOLS, extract_library, make_wheel

from torch_tiers import kernels

ROOT = Path(__file__).parents[1]
CORE = """
import torch, torch_tiers as tt
net = tt.offload(tt.quantize(torch.nn.Linear(2048, 2048), "int8"), ram="2MiB")
assert net(torch.ones(2048)).isfinite().all() and tt.report(net).bytes_read
try:
    tt.from_pretrained("any")
except tt.TiersError as error:
    print(error)
"""
OLDER_STACK = ROOT / "tests" / "older_stack.txt"


def test_only_the_minor_releases_of_transformers_that_are_tested_are_admitted():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    (wanted,) = (each for each in map(Requirement, extras["hf"]) if each.name == "transformers")
    pins = (ROOT / "requirements.txt").read_text() + OLDER_STACK.read_text()
    minors = (f"{major}.{minor}" for major in (4, 5, 6) for minor in range(100))
    admitted = {minor for minor in minors if f"{minor}.1" in wanted.specifier}
    assert admitted == set(re.findall(r"^transformers==(\d+\.\d+)", pins, re.M))


@pytest.mark.slow
def test_the_oldest_stack_runs_without_bitsandbytes_and_with_or_without_gguf(tmp_path):
    """OLDER_PYTHON may name an interpreter that has these packages, which saves 3 GB."""
    if not (python := os.environ.get("OLDER_PYTHON")):
        venv.create(tmp_path / "old", with_pip=True)
        python = tmp_path / "old" / "bin" / "python"
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", OLDER_STACK], check=True)
    package = shutil.copytree(ROOT / "torch_tiers", tmp_path / "path" / "torch_tiers")
    for folder in kernels.__path__:
        for library in Path(folder).glob("*.so"):
            shutil.copy(library, package / "kernels")
    env = os.environ | {"PYTHONPATH": str(package.parent), "CUDA_VISIBLE_DEVICES": ""}
    for options in (["tests/test_any_stack.py", "-m", "slow"], ["tests/tiers/gpu"]):
        command = [python, "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
        subprocess.run(command, cwd=ROOT, env=env, check=True)
    extra = tmp_path / "path"
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "--no-deps", "-t", extra, "gguf"], check=True
    )
    command[-1:] = "tests/test_any_stack.py", "-m", "slow", "-k", "gguf"
    subprocess.run(command, cwd=ROOT, env=env, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "machine"), [("linux", "x86_64"), ("linux-arm", "aarch64")])
def test_a_linux_wheel_needs_no_more_of_the_system_than_its_tag_says(name, machine, tmp_path):
    wheel = make_wheel(name, tmp_path)
    assert wheel.name.endswith(f"-py3-none-manylinux_2_28_{machine}.whl")
    audit = subprocess.check_output([TOOLS / "bin" / "auditwheel", "show", wheel], text=True)
    found = re.search(rf'following\s+platform\s+tag:\s+"manylinux_2_(\d+)_{machine}"', audit)
    assert found and int(found[1]) <= 28, audit


@pytest.mark.slow
def test_the_macos_wheel_is_signed_and_needs_only_the_system_that_its_tag_says(tmp_path):
    wheel = make_wheel("macos", tmp_path)
    assert wheel.name.endswith("-py3-none-macosx_14_0_arm64.whl")
    library = extract_library(wheel, tmp_path)
    assert library.name == "libtorch_tiers.dylib"
    data = library.read_bytes()
    magic, cpu, _, _, count = struct.unpack_from("<5I", data)
    assert (magic, cpu) == (0xFEEDFACF, 0x0100000C)  # Mach-O, for 64-bit Arm.
    commands, at = {}, 32
    for _ in range(count):
        kind, size = struct.unpack_from("<2I", data, at)
        commands.setdefault(kind, []).append(data[at : at + size])
        at += size
    load_dylib, code_signature, build_version = 0x0C, 0x1D, 0x32
    linked = [each[24:].rstrip(b"\0") for each in commands[load_dylib]]
    assert linked == [b"/usr/lib/libSystem.B.dylib"] and code_signature in commands
    assert struct.unpack_from("<I", commands[build_version][0], 12) == (14 << 16,)


@pytest.mark.slow
def test_each_kind_of_install_runs_the_main_job_on_native_kernels(tmp_path):
    def run(*command, cwd=tmp_path, **environment):
        return subprocess.check_output(command, cwd=cwd, text=True, env=os.environ | environment)

    wheel = make_wheel("linux-arm" if platform.machine() == "aarch64" else "linux", tmp_path)
    code = f"from scikit_build_core import build; build.build_sdist({str(tmp_path)!r})"
    run(sys.executable, "-c", code, cwd=ROOT)
    (sdist,) = tmp_path.glob("*.tar.gz")
    venv.create(tmp_path / "new", with_pip=True)
    python, command = (tmp_path / "new" / "bin" / name for name in ("python", "torch-tiers"))
    install = python, "-m", "pip", "install", "-q"
    no_compiler = {"PATH": str(python.parent), "CC": "", "CXX": "", "PYTHONPATH": ""}

    run(*install, f"torch=={version('torch').partition('+')[0]}", wheel, **no_compiler)
    assert "torch-tiers[hf]" in run(python, "-c", CORE, **no_compiler)
    run(*install, f"{wheel}[hf]", **no_compiler)
    job = "run HuggingFaceTB/SmolLM2-135M-Instruct --format q4 --ram 128MiB --max-new-tokens 12"
    question = "-p", "What is the capital of France?"
    for source in (wheel, sdist, f"git+file://{ROOT}"):
        if source != wheel:
            run(*install, "--force-reinstall", "--no-deps", source)
        found = json.loads(run(command, "detect", "--json", **no_compiler))
        assert found["kernel"] == kernels.available_kernels()[-1] != "reference"
        assert "Paris" in run(command, *job.split(), *question, **no_compiler)
