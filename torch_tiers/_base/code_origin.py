"""Tells the code that the libraries ship from code that someone else wrote or edited.

A function is judged by its code object, since `functools.wraps` copies every name.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.metadata
import re
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType

_LIBRARIES = (
    *("torch", "transformers", "peft", "numpy"),
    *("huggingface_hub", "kernels"),  # transformers wraps its own functions in theirs.
    *("fla", "causal_conv1d"),  # It calls these only on a GPU.
)
_OURS = __name__.partition(".")[0]
_PYTHON = "python"
# These lie in Python's own folder, and run whatever they are given.
_NOT_PYTHON = "site-packages", "dist-packages", "unittest"
_OFTEN_EDITED = "transformers", "peft"


def is_library_name(module: str | None) -> bool:
    """For classes and compiled functions, which have only a module's name to go by."""
    package = (module or "builtins").partition(".")[0]
    return package in (_OURS, *_LIBRARIES) or (
        package in sys.stdlib_module_names and package not in _NOT_PYTHON
    )


def library_file(code: CodeType) -> str | None:
    """Such as "torch/nn/functional.py", or None unless that file, as installed, has this code."""
    name, hashes = _contents(code.co_filename)
    return name if hashes is None or _fingerprint(code) in hashes else None


@functools.cache
def file_mark(path: str) -> int | None:
    """A checksum of a file of code, or None if there is no such file."""
    return zlib.crc32(Path(path).read_bytes()) if Path(path).is_file() else None


def is_called_by_model() -> bool:
    """Whether the nearest caller outside torch and this package is transformers' own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = (_contents(frame.f_code.co_filename)[0] or "").partition("/")[0]
        if package not in (_OURS, "torch"):
            return package == "transformers"
        frame = frame.f_back
    return False


def nested(code: CodeType) -> Iterator[CodeType]:
    """It, and the code of the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _fingerprint(code: CodeType) -> int:
    """Python 3.11 leaves the instructions out of a code object's own hash."""
    return hash((code, *(each.co_code for each in nested(code))))


@functools.cache
def _contents(filename: str) -> tuple[str | None, frozenset[int] | None]:
    """A file's name within its package, and the fingerprints of its code objects if they matter."""
    path = Path(filename)
    for package in _OURS, *_LIBRARIES:
        start = getattr(sys.modules.get(package), "__file__", None)
        if start is None or not path.is_relative_to(root := Path(start).parent):
            continue
        name = path.relative_to(root.parent).as_posix()
        if package == _OURS or not path.is_file():
            return name, None
        if package in _OFTEN_EDITED and _is_edited(package, root.parent, name):
            return None, None
        # A patch can compile changed source under the library's file name.
        code = SourceFileLoader(package, filename).get_code(package)
        return name, frozenset(map(_fingerprint, nested(code) if code else ()))
    python = sysconfig.get_path("stdlib")
    is_python = path.is_relative_to(python) and path.relative_to(python).parts[0] not in _NOT_PYTHON
    return (_PYTHON if is_python or filename.startswith("<frozen ") else None), None


def _is_edited(package: str, folder: Path, name: str) -> bool:
    """Whether the installer's record lacks the file as it is. A checkout has no record."""
    found = importlib.metadata.distributions(name=package, path=[str(folder)])
    record = next((each.read_text("RECORD") for each in found), None) or ""
    if not re.search(rf"^{package}/__init__\.py,sha256=", record, re.MULTILINE):
        return False
    digest = base64.urlsafe_b64encode(hashlib.sha256((folder / name).read_bytes()).digest())
    return f"{name},sha256={digest.decode().rstrip('=')}," not in record
