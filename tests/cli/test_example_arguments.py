"""The examples answer a slip with a line, before they load a model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.slow


def run(name, *arguments):
    environment = {key: value for key, value in os.environ.items() if key != "RANK"}
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_help_keeps_the_usage_on_its_own_line():
    assert "\npython examples/generate.py [MODEL [RAM]]\n" in run("generate.py", "--help").stdout


def test_two_ranks_names_its_launchers():
    done = run("two_ranks.py")
    assert done.returncode == 2 and "torchrun or accelerate launch" in done.stderr


@pytest.mark.parametrize("name", ["lora_trainer.py", "plain_loop.py"])
def test_a_short_text_is_counted_without_its_byte_order_mark(name, tmp_path):
    (tmp_path / "a.txt").write_text("one two three", encoding="utf-8-sig")
    done = run(name, "--model", MODEL, "--text", tmp_path / "a.txt")
    assert done.returncode == 2 and "only 3 tokens: lower --tokens" in done.stderr
