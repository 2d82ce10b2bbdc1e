import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tiny_lm, tmp_path):
    """Runs an example on text so regular that a few steps lower the loss."""
    text = tmp_path / "text.txt"
    text.write_text("to and " * 200)
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}

    def run(name, *arguments, launcher=()):
        small = ["--model", tiny_lm, "--text", text, "--tokens", "28"]
        command = [sys.executable, *launcher, EXAMPLES / name, *small, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert "TiersWarning" not in done.stderr
        return [float(loss) for loss in re.findall(r"\bloss'?:? '?([\d.]+)", done.stdout)]

    return run


def test_lora_with_trainer_learns_and_resumes(run, tmp_path):
    losses = run("lora_trainer.py", "--steps", "10")
    assert losses[-1] < losses[0]
    assert (tmp_path / "lora/adapter_model.safetensors").exists()
    assert len(run("lora_trainer.py", "--resume", "--steps", "12")) == 2


@pytest.mark.parametrize("flags", [(), ("--spare-disk",)])
def test_the_plain_loop_learns_and_resumes(run, flags):
    losses = run("plain_loop.py", *flags, "--steps", "2", "--output", "tuned")
    losses += run("plain_loop.py", *flags, "--steps", "2", "--model", "tuned", "--resume")
    assert losses[-1] < losses[0]
    assert losses == run("plain_loop.py", *flags, "--steps", "4")


TORCHRUN = ["-m", "torch.distributed.run", "--standalone"]
TORCHRUN += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def test_two_ranks_learn_alike_under_ddp_and_fsdp(run):
    losses = run("two_ranks.py", launcher=TORCHRUN)
    assert losses[-1] < losses[0]
    assert run("two_ranks.py", "--fsdp", launcher=TORCHRUN) == pytest.approx(losses, abs=2e-3)


def test_accelerate_launches_two_ranks(run):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    losses = run("two_ranks.py", launcher=[*launcher, "--main_process_port", port])
    assert len(losses) == 10 and losses[-1] < losses[0]


def test_trainer_runs_on_two_ranks(run, tmp_path):
    losses = run("lora_trainer.py", "--steps", "10", launcher=TORCHRUN)
    assert losses[-1] < losses[0]
    assert (tmp_path / "lora/checkpoint-10/rng_state_1.pth").exists()
