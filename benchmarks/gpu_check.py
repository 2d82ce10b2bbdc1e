"""Checks this checkout on a GPU, offline, with the packages that are there. It writes one report.

    python3 benchmarks/gpu_check.py [STEP ...]

It needs CMake, a C++ compiler and pytest. Each step ends within eight minutes and can run alone.
With SIMULATED_GPU=1 the steps are rehearsed, in small, on the simulated GPU.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IS_SIMULATED = os.environ.get("SIMULATED_GPU") == "1"
MOST_SECONDS = 470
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
PYTEST = sys.executable, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"
DEVICE_NAME = (
    "import torch; print(torch.cuda.get_device_name(0), torch.cuda.get_device_capability(0))"
)


def kernel_step(dtype):
    if IS_SIMULATED:
        command = sys.executable, f"{SUITES}/triton_cases.py", "interpret", dtype, "q4_k"
        return "env", "TRITON_INTERPRET=1", *command
    chosen = "compiled and " + {"float16": "float16 and not bfloat16"}.get(dtype, dtype)
    return *PYTEST, "-m", "cuda", f"{SUITES}/test_gpu_triton.py", "-k", chosen


def suite_step(chosen):
    return *PYTEST, *([] if IS_SIMULATED else ["-m", "cuda"]), SUITES, "-k", chosen


def benchmark_step(part):
    if IS_SIMULATED:
        small = "--layers", "1", "--width", "128", "--gpu", "512MiB", "--tokens", "2"
        return sys.executable, f"{SUITES}/simulated_benchmark.py", part, *small
    return sys.executable, "benchmarks/gpu.py", part


STEPS = {
    "build": None,
    **{f"kernels-{dtype}": kernel_step(dtype) for dtype in ("float32", "float16", "bfloat16")},
    "modules": suite_step("not (test_gpu_triton or test_gpu_models or test_gpu_experts)"),
    "models": suite_step("test_gpu_models or test_gpu_experts"),
    **{part: benchmark_step(part) for part in ("offloaded", "lora", "resident")},
}


def run(commands, folder):
    """Whether all passed within the time of one step, and what they printed."""
    env = os.environ | {"PYTHONPATH": str(folder), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    deadline, output = time.monotonic() + MOST_SECONDS, ""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    for command in commands:
        try:
            process = subprocess.Popen(command, cwd=folder, env=env, process_group=0, **pipes)
        except FileNotFoundError:
            return False, f"{output}{command[0]} is not installed.\n"
        try:
            output += process.communicate(timeout=deadline - time.monotonic())[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(error, KeyboardInterrupt):
                raise
            return False, f"{output}{process.communicate()[0]}\nStopped after {MOST_SECONDS} s.\n"
        if process.returncode:
            return False, output
    return True, output


def build(folder):
    """Copies the sources, so that the library never shadows that of an installed package."""
    tree, native = folder / "tree", folder / "native"
    shutil.rmtree(tree, ignore_errors=True)
    for name in ("torch_tiers", "tests", "benchmarks"):
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    shutil.copy(ROOT / "pyproject.toml", tree)
    configure = "cmake", "-S", ROOT / "csrc", "-B", native, "-DCMAKE_BUILD_TYPE=Release"
    compile = "cmake", "--build", native, "--parallel", str(len(os.sched_getaffinity(0)))
    install = "cmake", "--install", native, "--prefix", tree
    is_native = "from torch_tiers import kernels; assert len(kernels.available_kernels()) > 1"
    return run([configure, compile, install, (sys.executable, "-c", is_native)], tree)


def describe(folder):
    """The device, or None and why there is none."""
    if IS_SIMULATED:
        return "A rehearsal on the simulated GPU. Its timings mean nothing.", ""
    is_there, output = run([(sys.executable, "-c", DEVICE_NAME)], folder)
    last_line = output.strip().rpartition("\n")[2]
    return (last_line, "") if is_there else (None, last_line)


def version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def write_report(path, device, results):
    packages = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    lines = ["# GPU check", "", device, "", f"Python {sys.version.split()[0]}, {packages}", ""]
    lines += ["| Step | Result | Seconds | At |", "|---|---|---|---|"]
    for step in STEPS:
        found = results.get(step, {"verdict": "not run", "seconds": "", "at": ""})
        lines.append(f"| {step} | {found['verdict']} | {found['seconds']} | {found['at']} |")
    for step in filter(results.get, STEPS):
        lines += ["", f"## {step}", "", "````", results[step]["output"].strip(), "````"]
    path.write_text("\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)}")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "gpu-check")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(STEPS):
        parser.error(f"{unknown.pop()!r} is no step. Choose from {', '.join(STEPS)}.")
    (folder := arguments.folder.resolve()).mkdir(parents=True, exist_ok=True)
    device, problem = describe(folder)
    if device is None:
        sys.exit(f"torch finds no CUDA device ({problem}). SIMULATED_GPU=1 rehearses without one.")
    record = folder / "results.json"
    results = json.loads(record.read_text()).get(device, {}) if record.exists() else {}
    steps = [step for step in STEPS if step in ("build", *(arguments.steps or STEPS))]
    for step in steps:
        start = time.monotonic()
        has_passed, output = run([STEPS[step]], folder / "tree") if STEPS[step] else build(folder)
        verdict, seconds = "passed" if has_passed else "FAILED", round(time.monotonic() - start)
        at = time.strftime("%Y-%m-%d %H:%M")
        results[step] = {"verdict": verdict, "seconds": seconds, "at": at, "output": output}
        record.write_text(json.dumps({device: results}))
        write_report(folder / "report.md", device, results)
        print(f"{step}: {verdict} in {seconds} s", flush=True)
        if step == "build" and not has_passed:
            break
    print(f"The report is {folder / 'report.md'}")
    sys.exit(any(results[step]["verdict"] != "passed" for step in steps if step in results))


if __name__ == "__main__":
    main()
