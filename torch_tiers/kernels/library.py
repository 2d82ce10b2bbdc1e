"""Finds the native library and chooses its instruction set."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path

from torch import Tensor

from torch_tiers.errors import TiersError, TiersWarning
from torch_tiers.kernels import codebooks
from torch_tiers.kernels.layout import ALL_GRIDS, DTYPE_NUMBERS, PLAIN_FORMATS, CodebookGrid
from torch_tiers.kernels.native import FILES, Native, can_address, kernel_names, open_library

REFERENCE = "reference"
_VARIABLE = "TORCH_TIERS_KERNEL"


def load() -> Native | None:
    """The kernels that TORCH_TIERS_KERNEL names, else the fastest. None is the reference."""
    return _choose(os.environ.get(_VARIABLE, ""))


def opened() -> ctypes.CDLL:
    """The library itself. Raises OSError if there is none."""
    if isinstance(library := _open(), OSError):
        raise library
    return library


@functools.cache
def format_number(format: str) -> int:
    """A format's name in the C interface. The library gets the format's codebook, if it has one."""
    if format in PLAIN_FORMATS:
        return DTYPE_NUMBERS[PLAIN_FORMATS[format]]
    grid = ALL_GRIDS[format]
    if isinstance(grid, CodebookGrid):
        data = codebooks.native_bytes(grid)
        if opened().tt_set_codebook(ctypes.c_int64(grid.number), data, ctypes.c_int64(len(data))):
            raise TiersError(
                f"The native library refused the codebook of {format}. Build it again."
            )
    return grid.number


def kernel_name() -> str:
    """The kernel set in use on the CPU, such as "avx2"."""
    native = load()
    return REFERENCE if native is None else native.name


def is_native(x: Tensor) -> bool:
    """Whether the native kernels are in use, and can read `x`."""
    return can_address(x) and load() is not None


def available_kernels() -> tuple[str, ...]:
    """What TORCH_TIERS_KERNEL may name on this machine, slowest first."""
    library = _open()
    return (REFERENCE,) if isinstance(library, OSError) else (REFERENCE, *kernel_names(library))


@functools.cache
def _choose(setting: str) -> Native | None:
    name = setting.strip().lower()
    if name == REFERENCE:
        return None
    library = _open()
    if isinstance(library, OSError):
        problem = (
            f"the native kernels cannot be loaded: {library}. Install a wheel for this system, or "
            "a C++ compiler (GCC or Clang) and then torch-tiers with pip's --force-reinstall "
            "--no-cache-dir"
        )
        if name:
            raise TiersError(f"{_VARIABLE} is {setting!r}, but {problem}.")
        warnings.warn(
            f"Packed weights will run in plain torch, many times slower, as {problem}; or set "
            f"{_VARIABLE}={REFERENCE} to accept that.",
            TiersWarning,
            stacklevel=2,
        )
        return None
    names = kernel_names(library)
    if name and name not in names:
        raise TiersError(
            f"{_VARIABLE}={setting!r} is not a kernel set that this CPU and build can run. "
            f"Unset it, or choose from {', '.join(available_kernels())}."
        )
    return Native(library, name or names[-1])


@functools.cache
def _open() -> ctypes.CDLL | OSError:
    # An editable install has two folders: the sources, and what was built.
    for folder in sys.modules[__name__.rpartition(".")[0]].__path__:
        if (path := Path(folder, FILES.ours)).is_file():
            try:
                return open_library(path)
            except OSError as error:  # Windows does not say which file it has refused.
                return error if path.name in str(error) else OSError(f"{path}: {error}")
    return FileNotFoundError(f"{FILES.ours} was not built")
