"""The kernels for data on a GPU: Triton's where they run, and otherwise plain torch.

Callers have checked the sizes. Nothing here waits for the device.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import os
import warnings
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersWarning
from torch_tiers.kernels import library, reference
from torch_tiers.kernels.layout import ALL_GRIDS, DTYPE_NUMBERS, PANEL

TILE_BYTES = 64 * MiB
"""The most of a weight that is held as floats at one time."""
# A product on the packed bytes scales each block for each token. Beyond this, unpacking is cheaper.
_FEW_TOKENS = 64
# What the plain kernels hold for each weight that they unpack. Their runs fill a tile with that.
_PLAIN_BYTES = 16
_VARIABLE = "TORCH_TIERS_KERNEL"


def workspace_bytes(weights: int, *, is_ours: bool = True) -> int:
    """The most that a product with a matrix of so many weights holds beside its result.

    Another library's decoder may make a tile of its own, and a copy of the bytes.
    """
    return min(weights * _PLAIN_BYTES, TILE_BYTES if is_ours else TILE_BYTES * 5 // 2)


def tile_rows(format: str, cols: int, dtype: torch.dtype, device: torch.device) -> int:
    """How many rows are unpacked at a time."""
    is_plain = format in ALL_GRIDS and (dtype not in DTYPE_NUMBERS or _triton(device) is None)
    weights = TILE_BYTES // (_PLAIN_BYTES + dtype.itemsize if is_plain else dtype.itemsize)
    return max(weights // (cols * PANEL), 1) * PANEL


def kernel_name(device: torch.device) -> str:
    """The kernel set in use on `device`."""
    return library.REFERENCE if _triton(device) is None else "triton"


class PackedMatrix:
    """Whole panels of a grid as a [rows, cols] matrix. Other tensors are on the same device."""

    __slots__ = ("_data", "_format", "_triton", "cols", "device", "device_type", "rows")

    def __init__(self, data: Tensor, format: str, rows: int, cols: int) -> None:
        self._data, self._format, self.rows, self.cols = data, format, rows, cols
        self.device = device = data.device
        self.device_type = device.type
        triton = _triton(device) if format in ALL_GRIDS else None
        self._triton: Any = None
        if triton is not None and not data.data_ptr() % math.gcd(ALL_GRIDS[format].tile_bytes, 8):
            self._triton = triton.kernels_for(format, cols, device)

    def dequantize(self, out: Tensor) -> None:
        """Fills a contiguous [rows, cols] tensor."""
        if self._has_kernels(out.dtype):
            self._triton.unpack(self._data, self.rows, None, out)
        else:
            reference.dequantize(self._data, self._format, out)

    def gather(self, indices: Tensor, out: Tensor) -> None:
        """Fills a contiguous `out` with the rows at flat int64 `indices`, which are in range."""
        if self._has_kernels(out.dtype):
            self._triton.unpack(self._data, self.rows, indices.contiguous(), out)
        else:
            reference.gather(self._data, self._format, indices, out)

    def linear(self, x: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """`x @ W.T + bias`. `out` is [tokens, rows] with unit column stride."""
        rows, tokens = self.rows, x.numel() // self.cols
        if out is None:
            *others, _ = x.shape
            out, stride = x.new_empty(*others, rows), rows
        else:
            stride = out.stride(0)
        if 0 < tokens <= _FEW_TOKENS and self._triton is not None and x.dtype in DTYPE_NUMBERS:
            bias = None if bias is None else bias.contiguous()
            self._triton.multiply(self._data, rows, x.contiguous(), tokens, bias, out, stride)
        elif tokens:
            self._by_tiles(x.reshape(tokens, self.cols), bias, out.view(tokens, rows))
        return out

    def grouped(self, x: Tensor, ends: Tensor) -> Tensor | None:
        """As a stack of `len(ends)` matrices, of which `i` multiplies `x[ends[i - 1]:ends[i]]`.

        Tokens past the last end give zeros. The result is None where Triton does not run.
        """
        if not self._has_kernels(x.dtype):
            return None
        out = x.new_empty(len(x), self.rows // len(ends))
        if len(x):
            self._triton.grouped(self._data, x.contiguous(), ends.int().contiguous(), out)
        return out

    def _has_kernels(self, dtype: torch.dtype) -> bool:
        return self._triton is not None and dtype in DTYPE_NUMBERS

    @torch.no_grad()
    def _by_tiles(self, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
        data, format, rows, cols = self._data, self._format, self.rows, self.cols
        if not self._has_kernels(x.dtype):
            reference.linear(data, format, x, bias, out)
            return
        step = min(tile_rows(format, cols, x.dtype, data.device), rows)
        buffer = x.new_empty(step, cols)
        for start in range(0, rows, step):
            tile = buffer[: rows - start]
            part = data[reference.byte_range(format, cols, start, start + len(tile))]
            self._triton.unpack(part, len(tile), None, tile)
            _fill_columns(out, start, x, tile, bias)


class FloatMatrix:
    """The same product with rows of floats, which are cast a tile at a time if need be."""

    __slots__ = ("_dtype", "_values", "cols", "device", "device_type", "rows")

    def __init__(self, values: Tensor) -> None:
        self._values, self._dtype, self.device = values, values.dtype, values.device
        (self.rows, self.cols), self.device_type = values.shape, self.device.type

    def linear(self, x: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        rows = self._values
        if out is None and x.dtype is self._dtype:
            return F.linear(x, rows, bias)
        out = x.new_empty(*x.shape[:-1], len(rows)) if out is None else out
        flat, step = (
            x.reshape(-1, rows.shape[1]),
            max(TILE_BYTES // (rows.shape[1] * x.itemsize), 1),
        )
        with torch.no_grad():
            for start in range(0, len(rows), step):
                target = out.view(len(flat), len(rows))
                _fill_columns(target, start, flat, rows[start : start + step].to(x.dtype), bias)
        return out


def _fill_columns(out: Tensor, start: int, x: Tensor, tile: Tensor, bias: Tensor | None) -> None:
    """Autocast leaves a call with `out=` alone, so the product keeps the type of `x`."""
    part = slice(start, start + len(tile))
    if bias is None:
        torch.mm(x, tile.t(), out=out[:, part])
    else:
        torch.addmm(bias[part].to(x.dtype), x, tile.t(), out=out[:, part])


def program_kernels(device: torch.device) -> ModuleType | None:
    """`triton_program`, where Triton runs."""
    if _triton(device) is None:
        return None
    return importlib.import_module("torch_tiers.kernels.triton_program")


def prepare(device: torch.device) -> None:
    """Loads Triton's compiler now. If that fails, the first packed product will say so."""
    _tried(device, os.environ.get(_VARIABLE, ""))


def _triton(device: torch.device) -> ModuleType | None:
    found = _tried(device, os.environ.get(_VARIABLE, ""))
    if isinstance(found, str):
        _warn_once(device, found)
        return None
    return found


@functools.cache
def _tried(device: torch.device, setting: str) -> ModuleType | str | None:
    """Triton's kernels, or why they do not run, which only a launch shows. None if not wanted."""
    if device.type != "cuda" or setting.strip().lower() == library.REFERENCE:
        return None
    if importlib.util.find_spec("triton") is None:
        return "is not installed. Run: pip install triton."
    try:
        triton = importlib.import_module("torch_tiers.kernels.triton_launch")
        triton.try_out(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        needs = "a C compiler, Python's headers and compute capability 7.5"
        return f"fails there ({cause}). It needs {needs}."
    return triton


@functools.cache
def _warn_once(device: torch.device, problem: str) -> None:
    warnings.warn(
        f"Packed weights will run in plain torch on {device}, several times slower, as Triton "
        f"{problem} Set {_VARIABLE}=reference to accept plain torch.",
        TiersWarning,
        stacklevel=2,
    )
