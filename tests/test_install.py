"""A stranger's install: a wheel, the sdist and a git URL, in a new environment."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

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
def test_the_oldest_stack_runs_without_bitsandbytes_or_gguf(tmp_path):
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


@pytest.mark.slow
def test_each_kind_of_install_runs_the_main_job_on_native_kernels(tmp_path):
    def run(*command, cwd=tmp_path):
        return subprocess.check_output(command, cwd=cwd, text=True)

    for kind in ("wheel", "sdist"):
        code = f"from scikit_build_core import build; build.build_{kind}({str(tmp_path)!r})"
        run(sys.executable, "-c", code, cwd=ROOT)
    (wheel,), (sdist,) = tmp_path.glob("*.whl"), tmp_path.glob("*.tar.gz")
    venv.create(tmp_path / "new", with_pip=True)
    python, command = (tmp_path / "new" / "bin" / name for name in ("python", "torch-tiers"))
    install = python, "-m", "pip", "install", "-q"

    run(*install, f"torch=={version('torch').partition('+')[0]}", wheel)
    assert "torch-tiers[hf]" in run(python, "-c", CORE)
    run(*install, f"{wheel}[hf]")
    job = "run HuggingFaceTB/SmolLM2-135M-Instruct --format q4 --ram 128MiB --max-new-tokens 12"
    for source in (wheel, sdist, f"git+file://{ROOT}"):
        run(*install, "--force-reinstall", "--no-deps", source)
        assert json.loads(run(command, "detect", "--json"))["kernel"] != "reference"
        assert "Paris" in run(command, *job.split(), "-p", "What is the capital of France?")
