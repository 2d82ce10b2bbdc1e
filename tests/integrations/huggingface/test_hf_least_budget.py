"""Models of every kind keep their least budgets, and those budgets are not much too large."""

import json
import subprocess
import sys

import budget_cases
import pytest

MiB = 1 << 20
QUICK = ("qwen3", "large vocabulary")


def sweep(names):
    done = subprocess.run(
        [sys.executable, budget_cases.__file__, *names], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.skipif(sys.platform != "linux", reason="The peak is read from Linux.")
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(QUICK, id="a few"),
        pytest.param(tuple(budget_cases.CASES), id="all", marks=pytest.mark.slow),
    ],
)
def test_the_least_budget_is_kept_and_is_near_the_peak(names):
    results = sweep(names)
    assert {result["case"] for result in results} == set(names)
    assert [r for r in results if "error" in r or r["warnings"]] == []
    assert [r for r in results if r["peak"] > r["ram"]] == []
    assert [r for r in results if r["ram"] > 1.3 * r["peak"] + 32 * MiB] == []
