"""How `make gpu-check` runs a step. test_gpu_simulation.py rehearses the whole of it."""

import importlib.util
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "gpu_check.py"


@pytest.fixture
def check():
    spec = importlib.util.spec_from_file_location("gpu_check", SCRIPT)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def run_step(check, folder, step, code):
    (folder / "tree").mkdir(exist_ok=True)
    report = check.Report(folder, "A card")
    has_passed = check.run_step(step, [(sys.executable, "-c", code)], folder, report)
    return has_passed, (folder / "report.md").read_text()


def test_output_reaches_the_report_and_the_terminal_while_the_step_runs(
    check, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(check, "MOST_SECONDS", 30)
    code = (
        "import time; print('a table')\n"
        "while 'a table' not in open('../report.md').read(): time.sleep(0.05)"
    )
    has_passed, report = run_step(check, tmp_path, "decode", code)
    assert has_passed and "| decode | passed |" in report
    assert capsys.readouterr().out.count("a table") == 1


def test_a_failure_stays_in_the_report_of_a_later_run(check, tmp_path):
    assert not run_step(check, tmp_path, "kernels", "raise ValueError('no launch')")[0]
    _, report = run_step(check, tmp_path, "decode", "")
    assert "| kernels | FAILED |" in report and "ValueError: no launch" in report


def test_a_step_that_runs_too_long_fails_even_if_it_then_ends_well(check, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "MOST_SECONDS", 2)
    code = "import time\ntry: time.sleep(60)\nexcept KeyboardInterrupt: print('last words')"
    has_passed, report = run_step(check, tmp_path, "suites", code)
    assert not has_passed and "Stopped after 2 s." in report and "last words" in report
