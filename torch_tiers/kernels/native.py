"""Calls into the native library. csrc/torch_tiers.h declares the other side."""

from __future__ import annotations

import array
import ctypes
import itertools
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tiers.errors import TiersError
from torch_tiers.kernels.block_search import Effort
from torch_tiers.kernels.layout import DTYPE_NUMBERS

ABI_VERSION = 8
_BAD_INDEX, _NO_MEMORY = 2, 3


class Files(NamedTuple):
    """What a system calls the libraries."""

    ours: str
    torch: str
    openmp: str
    """Has OpenMP's functions. Only Windows does not look among those that a library links to."""


FILES = {
    "win32": Files("libtorch_tiers.dll", "torch_cpu.dll", "libiomp5md.dll"),
    "darwin": Files("libtorch_tiers.dylib", "libtorch_cpu.dylib", "libtorch_cpu.dylib"),
}.get(sys.platform, Files("libtorch_tiers.so", "libtorch_cpu.so", "libtorch_cpu.so"))

MatrixFields = tuple[int, int, int, int, int]
"""A `tt_matrix`: address, bytes, format number, rows, columns."""

# One packed argument is several times cheaper than having ctypes convert each field.
_QUANTIZE_CALL = struct.Struct("14qd").pack
_MOMENTS_CALL = struct.Struct("10q").pack
_UNPACK_CALL = struct.Struct("12q").pack
_LINEAR_CALL = struct.Struct("17q").pack
_TRANSPOSED_CALL = struct.Struct("15q").pack


def can_address(tensor: Tensor) -> bool:
    """Whether the library can read the tensor's values at its address."""
    return (
        tensor.is_cpu
        and tensor.dtype in DTYPE_NUMBERS
        and tensor.data_ptr() != 0
        and not tensor.is_neg()
    )


def open_library(path: Path) -> ctypes.CDLL:
    """Loads the library and lends it torch's threads. Raises OSError if it will not do."""
    library = ctypes.CDLL(str(path))
    if (version := library.tt_abi_version()) != ABI_VERSION:
        raise OSError(f"{path} has interface version {version}, not {ABI_VERSION}")
    library.tt_kernel_name.argtypes = [ctypes.c_int64]
    library.tt_kernel_name.restype = ctypes.c_char_p
    library.tt_run.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p]
    library.tt_workspace_bytes.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    library.tt_workspace_bytes.restype = ctypes.c_int64
    pool = torch_library(FILES.torch)
    library.tt_use_threads.restype = None
    library.tt_use_threads(pool.torch_parallel_for, pool.torch_get_num_threads)
    return library


def torch_library(name: str) -> ctypes.CDLL:
    """One of the libraries that torch has loaded."""
    # A distribution may keep it elsewhere, and then its name is enough.
    path = Path(torch.__file__).parent / "lib" / name
    return ctypes.CDLL(str(path) if path.exists() else name)


def kernel_names(library: ctypes.CDLL) -> tuple[str, ...]:
    """The instruction sets that this CPU runs, slowest first."""
    names = itertools.takewhile(bool, map(library.tt_kernel_name, itertools.count()))
    return tuple(name.decode() for name in names)


class Native:
    """One instruction set's kernels. Callers vouch that each tensor is as large as they say."""

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self.name = name
        self.number = kernel_names(library).index(name)
        self._quantize = library.tt_quantize
        self._unpack = library.tt_unpack
        self._linear = library.tt_linear
        self._add_transposed = library.tt_add_transposed
        self._run = library.tt_run
        self.library = library
        self.workspace_bytes: Callable[[int, int, int], int] = library.tt_workspace_bytes

    def quantize(
        self,
        values: Tensor,
        format_number: int,
        effort: Effort,
        prices: Tensor | None,
        data: Tensor,
    ) -> tuple[float, float]:
        """Fills `data`. Returns the squared error and norm: NaN if the values do not fit."""
        trials = array.array("f", itertools.chain(*effort.trials))
        call = _QUANTIZE_CALL(
            self.number,
            *(data.data_ptr(), data.numel(), format_number, *values.shape),
            *(values.data_ptr(), DTYPE_NUMBERS[values.dtype], *values.stride()),
            0 if prices is None else prices.data_ptr(),
            *(trials.buffer_info()[0], len(effort.trials), effort.reach, effort.emphasis),
        )
        sums = (ctypes.c_double * 2)()
        if status := self._quantize(call, sums):
            raise failure(status, "quantize")
        return sums[0], sums[1]

    def convert_moments(
        self, data: Tensor, values: Tensor, is_signed: bool, dither: tuple[int, int] | None
    ) -> None:
        """Fills `data` from `values` if there is a dither, and otherwise the reverse."""
        call = _MOMENTS_CALL(
            *(self.number, data.data_ptr(), data.numel(), values.data_ptr(), *values.shape),
            *(is_signed, dither is not None, *(dither or (0, 0))),
        )
        if status := self.library.tt_convert_moments(call):
            raise failure(status, "conversion of moments")

    def unpack(self, matrix: MatrixFields, indices: Tensor | None, out: Tensor) -> bool:
        """Fills `out` with the rows at `indices`, or all of them. False if one is out of range."""
        rows, cols = matrix[3:]
        call = _UNPACK_CALL(
            self.number,
            *matrix,
            *(out.data_ptr(), DTYPE_NUMBERS[out.dtype], cols, 1),
            *((0, rows) if indices is None else (indices.data_ptr(), indices.numel())),
        )
        if (status := self._unpack(call)) and status != _BAD_INDEX:
            raise failure(status, "unpack")
        return not status

    def add_transposed(self, matrix: MatrixFields, x: Tensor, out: Tensor) -> None:
        call = _TRANSPOSED_CALL(
            self.number,
            *matrix,
            len(x),
            *(x.data_ptr(), DTYPE_NUMBERS[x.dtype], *x.stride()),
            *(out.data_ptr(), DTYPE_NUMBERS[out.dtype], matrix[4], 1),
        )
        if status := self._add_transposed(call):
            raise failure(status, "transposed product")

    def linear(
        self,
        matrix: MatrixFields,
        x: Tensor,
        tokens: int,
        token_stride: int,
        col_stride: int,
        bias: Tensor | None,
        out: Tensor,
        out_stride: int,
    ) -> None:
        dtype = DTYPE_NUMBERS[x.dtype]
        call = _LINEAR_CALL(
            self.number,
            *matrix,
            tokens,
            x.data_ptr(),
            dtype,
            token_stride,
            col_stride,
            out.data_ptr(),
            dtype,
            out_stride,
            1,
            0 if bias is None else bias.data_ptr(),
            0 if bias is None else DTYPE_NUMBERS[bias.dtype],
        )
        if status := self._linear(call):
            raise failure(status, "linear")

    def run(
        self,
        passes: ctypes.Array[Any],
        reading: ctypes.Structure | None = None,
        observer: object = None,
    ) -> None:
        """One after another, without returning to the interpreter."""
        address = None if reading is None else ctypes.addressof(reading)
        if status := self._run(passes, len(passes), address, observer):
            raise failure(status, "decoder program")

    def accept(self, passes: ctypes.Array[Any]) -> None:
        """Keeps the accepted rows of the trees that these passes have just run."""
        if status := self.library.tt_accept(passes, ctypes.c_int64(len(passes))):
            raise failure(status, "decoder program")


def failure(status: int, operation: str) -> Exception:
    if status == _NO_MEMORY:
        return MemoryError(f"There is no memory left for the native {operation}.")
    return TiersError(
        f"The native {operation} refused its tensors: one has lost its storage or changed size."
    )
