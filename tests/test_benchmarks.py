"""The scripts in benchmarks/ share their parts, so a change to one can break another."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "benchmarks"


def test_every_benchmark_finds_what_it_imports():
    code = "import " + ", ".join(sorted(path.stem for path in FOLDER.glob("*.py")))
    done = subprocess.run([sys.executable, "-c", code], cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
