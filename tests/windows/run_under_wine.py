"""Runs tests on the Windows wheel, with Windows' own Python and torch under Wine.

    python tests/windows/run_under_wine.py dist/*win_amd64.whl [pytest's arguments]

It needs wine, micromamba and mingw-w64's gcc, and keeps what it installs in build/windows.
"""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from huggingface_hub import constants, snapshot_download

ROOT = Path(__file__).resolve().parents[2]
HOME = Path(os.environ.get("WINDOWS_FOLDER", ROOT / "build" / "windows")).absolute()
PYTHON, PREFIX = HOME / "python", HOME / "prefix"
# Every path that the tests use has a space and an accent.
WORK = PREFIX / "drive_c" / "dossier d'été"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO = "--format", "q4", "--ram", "112MiB", "--max-new-tokens", "64", "--json"
DEMO += "--prompt", "Why is the sky blue?"
SUITES = "tests/windows", "tests/storage", "tests/kernels", "tests/tiers"
# These compile programs for the machine that they run on, or simulate a GPU with Triton.
LEFT_OUT = "kernels/test_kernel_builds.py", "kernels/test_kernel_threads.py", "tiers/gpu"
TEST_PACKAGES = "fastapi", "hypothesis", "pillow", "pytest", "uvicorn"

# Beside Microsoft's C library, Wine's own C++ runtime corrupts the heap when torch throws.
MICROSOFTS = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_atomic_wait"
WINE = {
    "WINEPREFIX": str(PREFIX),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": f"{MICROSOFTS}=n,b;mscoree=;mshtml=",
    "WINEPATH": str(PYTHON / "Library" / "bin"),
    "LC_ALL": "C.UTF-8",
    # Intel's OpenMP asks about the processors in a way that Wine 8 does not answer.
    "KMP_AFFINITY": "disabled",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_CACHE": f"Z:{constants.HF_HUB_CACHE}",
}
# Rust's standard library needs this, and Wine 8 lacks it.
PROCESS_PRNG = """
#include <windows.h>
BOOLEAN WINAPI SystemFunction036(PVOID, ULONG);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T nbytes) {
    return SystemFunction036(data, (ULONG)nbytes);
}
"""


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, **options)


def wine(*command, cwd=None):
    """Its output goes through a pipe, since Python cannot start on a file or terminal there."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")} | WINE
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", *command], cwd=cwd, env=environment, **pipes) as process:
        while text := process.stdout.read1():
            sys.stdout.buffer.write(text)
            sys.stdout.flush()
    return process.returncode


def install_python():
    if not (PYTHON / "python.exe").exists():
        channel = "--override-channels", "-c", "conda-forge", "--platform", "win-64"
        run("micromamba", "create", "-y", "-q", "-p", PYTHON, *channel, "python=3.11")
        # It holds only pip, and Windows would not tell it from Lib.
        shutil.rmtree(PYTHON / "lib", ignore_errors=True)
    if not (HOME / "tools" / "bin" / "uv").exists():
        run(sys.executable, "-m", "pip", "install", "-q", "--target", HOME / "tools", "uv")
    # pip's --platform would still choose the dependencies that torch has on Linux.
    run(
        *(HOME / "tools" / "bin" / "uv", "pip", "install", "-q", "--python", sys.executable),
        *("--python-platform", "windows", "--python-version", "3.11", "--only-binary", ":all:"),
        *("--no-cache", "--target", PYTHON / "Lib" / "site-packages", *TEST_PACKAGES),
        *("-r", ROOT / "requirements.txt", "-c", ROOT / "requirements-dev.txt"),
    )


def make_prefix():
    library = PREFIX / "drive_c" / "windows" / "system32" / "bcryptprimitives.dll"
    if library.exists():
        return
    for command in ("wineboot", "--init"), ("winecfg", "-v", "win10"):
        run("wine", *command, env=os.environ | WINE)
    compiler = "x86_64-w64-mingw32-gcc", "-shared", "-x", "c", "-"
    run(*compiler, "-o", library, "-ladvapi32", input=PROCESS_PRNG, text=True)


def lay_out(wheel):
    """The tests lie apart from the source, so that they can import only the wheel."""
    packages = PYTHON / "Lib" / "site-packages"
    for old in *packages.glob("torch_tiers*"), WORK:
        shutil.rmtree(old, ignore_errors=True)
    with zipfile.ZipFile(wheel) as files:
        files.extractall(packages)
    shutil.copytree(ROOT / "tests", WORK / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", WORK)


def add_model():
    """The demo's model, and what the demo answers on this system."""
    source = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    (WORK / "modèle").symlink_to(source)
    with (WORK / "linux.json").open("w") as answer:
        run(sys.executable, "-m", "torch_tiers", "run", MODEL, *DEMO, stdout=answer)


def main(wheel, *arguments):
    tools = "wine", "micromamba", "x86_64-w64-mingw32-gcc"
    if missing := [name for name in tools if not shutil.which(name)]:
        sys.exit(f"Install {' and '.join(missing)} first: see docs/internals/testing.md.")
    HOME.mkdir(parents=True, exist_ok=True)
    install_python()
    make_prefix()
    lay_out(wheel)
    add_model()
    options = "-q", "-rs", "--basetemp=temp", *(f"--ignore=tests/{name}" for name in LEFT_OUT)
    return wine(PYTHON / "python.exe", "-m", "pytest", *options, *arguments or SUITES, cwd=WORK)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
