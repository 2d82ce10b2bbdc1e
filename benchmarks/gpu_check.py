"""Checks this checkout on a GPU, offline, with the packages that are there.

    python3 benchmarks/gpu_check.py [suites] [kernels] [decode] [runner] [--folder FOLDER]

It needs CMake, a C++ compiler and pytest. Each step ends within seven minutes and can run alone.
The folder gets report.md and a log for each step, which are written as the steps go.
With SIMULATED_GPU=1 the steps are rehearsed, in small, on the simulated GPU.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IS_SIMULATED = os.environ.get("SIMULATED_GPU") == "1"
# The simulation computes on the CPU, which the other slow tests use at the same time.
MOST_SECONDS, GRACE_SECONDS = 1200 if IS_SIMULATED else 400, 15
CORES = len(os.sched_getaffinity(0))
MOST_WORKERS = 12
PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "accelerate",
    "huggingface_hub",
    "peft",
    "bitsandbytes",
)
SUITES = "tests/tiers/gpu"
DEVICE_NAME = (
    "import torch; print(torch.cuda.get_device_name(0), torch.cuda.get_device_capability(0))"
)
# What only the log keeps: pytest's lines for tests that start, pass or skip, and CMake's progress.
PROGRESS = re.compile(
    r"(\[gw\d+\] .* (PASSED|SKIPPED) |tests/\S+::(?!.* (FAILED|ERROR))|-- |\[ *\d+%\])"
)


def suites():
    """Each worker is a process, so a test that measures memory sees only its own."""
    pytest = "pytest", "-v", "-rfEs", "--tb=short", "--durations=5", "-p", "no:cacheprovider"
    workers = ["-n", str(min(CORES, MOST_WORKERS))] if util.find_spec("xdist") else []
    chosen = [] if IS_SIMULATED else ["-m", "cuda"]
    return "env", "OMP_NUM_THREADS=1", sys.executable, "-m", *pytest, *workers, *chosen, SUITES


def kernels():
    if IS_SIMULATED:
        cases = f"{SUITES}/triton_cases.py", "interpret", "bfloat16", "q4_k"
        return "env", "TRITON_INTERPRET=1", sys.executable, *cases
    return sys.executable, "benchmarks/gpu_products.py"


def decode():
    if IS_SIMULATED:
        shape = "--layers", "4", "--width", "512", "--vocabulary", "1024"
        lengths = "--context", "70", "--tokens", "2", "--rounds", "1"
        return sys.executable, f"{SUITES}/simulated_benchmark.py", *shape, *lengths
    return sys.executable, "benchmarks/gpu.py"


def runner():
    if IS_SIMULATED:
        shape = "--layers", "1", "--width", "256", "--vocabulary", "256"
        lengths = "--context", "70", "--tokens", "3", "--seconds", str(MOST_SECONDS)
        return sys.executable, f"{SUITES}/simulated_benchmark.py", "runner", *shape, *lengths
    return sys.executable, "benchmarks/gpu_runner.py", "--tests"


STEPS = {"suites": suites, "kernels": kernels, "decode": decode, "runner": runner}


class Report:
    """The latest result of each step on one device, also of earlier runs into the same folder."""

    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self._record = folder / "results.json"
        earlier = json.loads(self._record.read_text()) if self._record.exists() else {}
        self._results = earlier.get(device, {})
        packages = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
        self.versions = f"Python {sys.version.split()[0]}, {packages}"

    def update(self, step, verdict, seconds, output):
        at = time.strftime("%Y-%m-%d %H:%M")
        self._results[step] = {"verdict": verdict, "seconds": seconds, "at": at, "output": output}
        lines = ["# GPU check", "", self.device, "", self.versions, ""]
        lines += ["| Step | Result | Seconds | At |", "|---|---|---|---|"]
        for name in ("build", *STEPS):
            found = self._results.get(name, {"verdict": "not run", "seconds": "", "at": ""})
            lines.append(f"| {name} | {found['verdict']} | {found['seconds']} | {found['at']} |")
        for name in filter(self._results.get, ("build", *STEPS)):
            lines += ["", f"## {name}", "", "````", self._results[name]["output"].strip(), "````"]
        write_whole(self._record, json.dumps({self.device: self._results}))
        write_whole(self.folder / "report.md", "\n".join(lines) + "\n")


def write_whole(path, text):
    """A run that is killed leaves the old text or the new."""
    partial = path.with_name("partial")
    partial.write_text(text)
    partial.replace(path)


def version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def run(command, work, log, deadline, on_wait):
    """Whether the command passed by the deadline. Nothing that it started outlives it."""
    tree = work / "tree"
    env = os.environ | {"PYTHONPATH": str(tree), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    env |= {"TMPDIR": str(work / "scratch"), "COLUMNS": "200"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    try:
        process = subprocess.Popen(command, cwd=tree, env=env, process_group=0, **streams)
    except FileNotFoundError:
        print(f"{command[0]} is not installed.", file=log, flush=True)
        return False
    is_late = False
    try:
        while process.poll() is None and time.monotonic() < deadline + GRACE_SECONDS:
            if not is_late and (is_late := time.monotonic() > deadline):
                print(f"\nStopped after {MOST_SECONDS} s.", file=log, flush=True)
                # An interrupted pytest still prints its failures.
                os.killpg(process.pid, signal.SIGINT)
            on_wait()
            time.sleep(0.25)
    finally:
        with suppress(ProcessLookupError):  # All of its processes have ended.
            os.killpg(process.pid, signal.SIGKILL)
    return process.wait() == 0 and not is_late


def run_step(step, commands, work, report):
    """Whether all commands passed. Their output reaches log, terminal and report as it comes."""
    path, start, shown = report.folder / f"{step}.log", time.monotonic(), []

    def publish(verdict="unfinished"):
        *lines, open_line = path.read_text(errors="replace").split("\n")
        lines += [] if verdict == "unfinished" else [open_line]
        new = [line for line in lines if line.strip() and not PROGRESS.match(line)][len(shown) :]
        if new:
            print(*new, sep="\n", flush=True)
            shown.extend(new)
        if new or verdict != "unfinished":
            report.update(step, verdict, round(time.monotonic() - start), "\n".join(shown))

    print(f"## {step}", flush=True)
    report.update(step, "unfinished", 0, "")
    path.write_text("")
    with path.open("a") as log:
        has_passed = all(run(each, work, log, start + MOST_SECONDS, publish) for each in commands)
    publish(verdict := "passed" if has_passed else "FAILED")
    print(f"{step}: {verdict} in {time.monotonic() - start:.0f} s", flush=True)
    return has_passed


def copy_sources(work):
    """The library is built into a copy, so that it never shadows that of an installed package."""
    tree, scratch = work / "tree", work / "scratch"
    for name in ("torch_tiers", "tests", "benchmarks"):
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    shutil.copy(ROOT / "pyproject.toml", tree)
    scratch.mkdir()


def build(work, library):
    native, tree = work / "native", work / "tree"
    is_native = "from torch_tiers import kernels; assert len(kernels.available_kernels()) > 1"
    check = sys.executable, "-c", is_native
    if library:
        return [("cp", library.resolve(), tree / "torch_tiers/kernels/libtorch_tiers.so"), check]
    return [
        ("cmake", "-S", ROOT / "csrc", "-B", native, "-DCMAKE_BUILD_TYPE=Release"),
        ("env", "MAKEFLAGS=", "MAKELEVEL=", "cmake", "--build", native, "--parallel", str(CORES)),
        ("cmake", "--install", native, "--prefix", tree),
        check,
    ]


def find_device():
    if IS_SIMULATED:
        return "A rehearsal on the simulated GPU. Its timings mean nothing."
    found = subprocess.run((sys.executable, "-c", DEVICE_NAME), capture_output=True, text=True)
    if found.returncode:
        problem = found.stderr.strip().rpartition("\n")[2]
        sys.exit(f"torch finds no CUDA device ({problem}). SIMULATED_GPU=1 rehearses without one.")
    return found.stdout.strip().rpartition("\n")[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)}")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--library", type=Path, help="a libtorch_tiers.so, in place of a build")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"{unknown.pop()!r} is no step. Choose from {', '.join(STEPS)}.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    device = find_device()
    (folder := arguments.folder.resolve()).mkdir(parents=True, exist_ok=True)
    report = Report(folder, device)
    print(device, report.versions, sep="\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as temporary:
        work = Path(temporary)
        copy_sources(work)
        passed = {"build": run_step("build", build(work, arguments.library), work, report)}
        for step in (arguments.steps or STEPS) if passed["build"] else ():
            passed[step] = run_step(step, [STEPS[step]()], work, report)
    failed = [step for step, has_passed in passed.items() if not has_passed]
    print(f"Failed: {', '.join(failed) or 'nothing'}. The report is {folder / 'report.md'}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
