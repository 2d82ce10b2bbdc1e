"""Sharing work when the lent threads are held up: see threads_driver.cpp for what is checked."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
SOURCES = (
    "threads.cpp",
    "workers.cpp",
    f"system/{'macos' if sys.platform == 'darwin' else 'linux'}.cpp",
)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(
    "sanitizer",
    ["", *(pytest.param(name, marks=pytest.mark.slow) for name in ("address,undefined", "thread"))],
)
def test_late_threads_are_left_behind_and_every_step_is_done_once(tmp_path, sanitizer):
    driver = Path(__file__).with_name("threads_driver.cpp")
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"] if sanitizer else []
    build = ["c++", "-std=c++17", "-pthread", f"-I{CSRC}", *flags, "-o", tmp_path / "driver"]
    subprocess.run([*build, driver, *(CSRC / name for name in SOURCES)], check=True)
    # ThreadSanitizer allows no new threads after a fork.
    arguments = [] if sanitizer == "thread" else ["fork"]
    done = subprocess.run([tmp_path / "driver", *arguments], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
