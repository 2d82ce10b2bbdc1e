"""A digest of all that a probe or a dry run of a module depends on, to keep its result by.

That is this package, the libraries, the module's settings and shapes, and each function that its
code may reach. A module with anyone else's code, or a setting that cannot be read, has none.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import platform
import sys
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from torch_tiers._base import command
from torch_tiers._base.code_origin import file_mark
from torch_tiers._base.code_reach import Reach
from torch_tiers._base.mixins import original_class
from torch_tiers._base.torch_private import child_table, has_modes, tensor_tables
from torch_tiers.fusion.watch import Watch
from torch_tiers.kernels import library

_PLAIN = str, bytes, int, float, type(None), enum.Enum, torch.dtype, torch.device
# Where a model came from and how it samples change no pass.
_IDLE = frozenset(vars(nn.Module())) | {
    *("name_or_path", "_name_or_path", "_is_hf_initialized", "generation_config"),
}
_CODE_SUFFIXES = ".py", ".so", ".dll", ".dylib"
_DEEPEST = 8


class _Unreadable(Exception):
    """Two values that differ might be described alike."""


def fingerprint(module: nn.Module, watch: Watch | None = None) -> str | None:
    """`watch` is one of the module that was made just now, and with `describe`."""
    watch = watch or Watch(module, describe=describe)
    is_altered = watch.users_code or "forward" in vars(module) or has_modes()
    if is_altered or (package := _package()) is None:
        return None
    try:
        texts = [package, _surroundings(), *watch.reach.described, *_settings(module, watch.reach)]
    except _Unreadable:
        return None
    return hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).hexdigest()


def describe(value: Any) -> str:
    """Something that a library's code refers to. Its loggers, locks and the like go by class."""
    return _text(value, lambda other: _name(type(other)))


def _settings(module: nn.Module, reach: Reach) -> Iterable[str]:
    seen: dict[int, str] = {}
    places = {id(part): name for name, part in module.named_modules()}

    def other(value: Any) -> str:
        if isinstance(value, Tensor):
            return seen.setdefault(id(value), f"{len(seen)} {value.shape} {value.dtype}")
        if id(value) in places:
            return places[id(value)]
        if not isinstance(value, transformers.PreTrainedConfig):
            raise _Unreadable
        if id(value) not in seen:
            seen[id(value)] = f"config {len(seen)}"
            return f"{_name(type(value))} {_text(_own(value), other)}"
        return seen[id(value)]

    for part in module.modules():
        yield _name(original_class(part))
        for table in child_table(part), *tensor_tables(part):
            yield _text(dict(table), other)
        for name, value in _own(part).items():
            try:
                yield f"{name} {_text(value, other)}"
            except _Unreadable:
                if name in reach.names or name[0] != "_":
                    raise


def _own(holder: Any) -> dict[str, Any]:
    names = vars(holder).keys() - _IDLE
    return {name: vars(holder)[name] for name in sorted(names) if not name.startswith("_tiers_")}


def _text(value: Any, other: Callable[[Any], str], depth: int = 0) -> str:
    kind = type(value)  # A lazy module would answer `isinstance` by importing.
    if issubclass(kind, _PLAIN):
        return repr(value)
    if issubclass(kind, (type, FunctionType, BuiltinFunctionType)):
        return _name(value)
    if issubclass(kind, ModuleType):
        return str(vars(value).get("__name__"))
    if issubclass(kind, functools.partial):
        value, kind = (value.func, value.args, value.keywords), tuple
    if kind not in (dict, list, tuple, set, frozenset, torch.Size) or depth > _DEEPEST:
        return other(value)
    texts = [_text(x, other, depth + 1) for x in (value.items() if kind is dict else value)]
    return f"[{' '.join(sorted(texts) if kind in (set, frozenset) else texts)}]"


def _name(value: Any) -> str:
    """With its file's checksum, since a library's checkout changes under one version."""
    if type(value) is FunctionType:
        code = value.__code__
        return f"{code.co_qualname}:{code.co_firstlineno}:{file_mark(code.co_filename)}"
    file = getattr(sys.modules.get(value.__module__), "__file__", None)
    return f"{value.__module__}.{value.__qualname__}:{file and file_mark(file)}"


def _surroundings() -> str:
    versions = sys.version, torch.__version__, torch.version.git_version, transformers.__version__
    machine = platform.machine(), torch.backends.cpu.get_cpu_capability(), library.kernel_name()
    casts = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return str((versions, machine, torch.get_num_threads(), torch.get_default_dtype(), casts))


@functools.cache
def _package() -> str | None:
    """None if a file has changed since the import, so that the code that runs may be another."""
    root, marks = Path(__file__).parents[1], []
    try:
        for path in sorted(each for each in root.rglob("*") if each.suffix in _CODE_SUFFIXES):
            marks.append((path.name, zlib.crc32(path.read_bytes())))
            if max((status := path.stat()).st_mtime_ns, status.st_ctime_ns) > command.IMPORTED_NS:
                return None
    except OSError:  # It is being upgraded.
        return None
    return hashlib.sha256(str(marks).encode()).hexdigest() if marks else None
