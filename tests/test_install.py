"""A stranger's install: a wheel, the sdist and a git URL, in a new environment."""

import json
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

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
