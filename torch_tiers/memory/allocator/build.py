"""Compiles the shim against the installed torch, once, into the cache folder."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import torch

from torch_tiers._base.paths import cache_folder
from torch_tiers.errors import StorageError, TiersError
from torch_tiers.storage.temporary import sweep, temporary

_HERE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_TIMEOUT_S = 300
_DIGEST_CHARS = 16
_FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden")

# Runs the probe on this process's `sys.path`, so that it imports the same torch.
_RUN_PROBE = (
    "import runpy, sys; sys.path[:] = sys.argv[3:]; del sys.argv[3:], sys.argv[0];"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def unavailable(reason: str) -> TiersError:
    return TiersError(
        f"caching_allocator cannot serve torch {torch.__version__} here: {reason}\n"
        "The same code runs without it, on torch's own allocator."
    )


def built_shim() -> Path:
    """A shim that has passed the probe with this torch, compiled now if the cache has none."""
    if sys.platform != "linux":
        raise unavailable(f"it needs Linux, and this is {platform.system()}.")
    folder = cache_folder() / "allocator" / _build_key()
    try:
        # A library is named by its content, because loading a damaged one would crash.
        for library in folder.glob("*.so"):
            if library.stem == _digest(library.read_bytes()):
                return library
        return _build(folder)
    except OSError as error:
        raise StorageError(
            f"caching_allocator cannot build its library in {folder}: {error.strerror}. "
            "Set TORCH_TIERS_CACHE to a folder that is writable and has room."
        ) from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_CHARS]


def _build_key() -> str:
    """Differs wherever a build would: one home folder may serve many torches and machines."""
    facts = (torch.version.git_version, platform.machine(), platform.libc_ver(), _FLAGS)
    sources = [(_HERE / name).read_bytes() for name in ("shim.cpp", "arena.h")]
    return f"torch-{torch.__version__}-{_digest(repr(facts).encode() + b''.join(sources))}"


def _build(folder: Path) -> Path:
    compiler = _compiler()
    if not (_TORCH / "include/c10/core/CPUAllocator.h").is_file():
        raise unavailable(f"this torch has no C++ headers in {_TORCH / 'include'}.")
    folder.mkdir(parents=True, exist_ok=True)
    sweep(folder)
    # Processes that race each build apart, and the rename publishes only what is whole and probed.
    with temporary(folder) as draft:
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        source = [abi, "-isystem", str(_TORCH / "include"), str(_HERE / "shim.cpp")]
        # No run path: the library must bind to the libc10 that torch has already loaded.
        link = [f"-L{_TORCH / 'lib'}", "-lc10", "-Wl,-z,nodelete", "-o", str(draft)]
        _run([*compiler, *_FLAGS, *source, *link], f"compiling with {shlex.join(compiler)}")
        probe = [str(_HERE / "probe.py"), str(draft), *map(str, sys.path)]
        _run([sys.executable, "-c", _RUN_PROBE, *probe], "a trial in a separate process")
        return draft.replace(folder / f"{_digest(draft.read_bytes())}.so")


def _compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if shutil.which(chosen[0]) is None:
            raise unavailable(f'CXX names the compiler "{chosen[0]}", which was not found.')
        return chosen
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise unavailable("no C++ compiler was found. Install g++, or set CXX to a C++20 compiler.")


def _run(command: list[str], step: str) -> None:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_TIMEOUT_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise unavailable(f"{step} failed: {error}.") from error
    if done.returncode:
        code = done.returncode
        ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        output = "".join(f"\n  {line}" for line in done.stdout.splitlines()[-12:])
        raise unavailable(f"{step} failed ({ending}).{output}")
