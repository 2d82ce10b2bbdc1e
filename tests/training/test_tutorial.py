"""docs/fine-tuning.md, as a reader would follow it."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "fine-tuning.md"
CHECKS = """
assert tt.report(model).disk_bytes > 0, "nothing was streamed"
assert tt.report(model).peak_bytes <= 200 << 20
"""


@pytest.mark.slow
def test_the_tutorial_teaches_the_model_its_name(tmp_path):
    def run(*arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        assert not re.search("TiersWarning|^warning", done.stderr, re.M | re.I), done.stderr
        return done.stdout

    text = PAGE.read_text()
    printed = run(
        "-c", "\n".join([*re.findall(r"^```python\n(.*?)^```", text, re.M | re.S), CHECKS])
    )
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", printed).groups())
    assert after < before / 4
    commands = map(shlex.split, re.findall(r"^torch-tiers (.*)", text, re.M))
    outputs = [(command[0], run("-m", "torch_tiers", *command)) for command in commands]
    answers = [output for command, output in outputs if command == "run"]
    assert len(answers) == 2 and all("Pip" in answer for answer in answers), answers
