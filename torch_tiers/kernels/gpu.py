"""The kernels for data on a GPU: Triton's where they run, and otherwise plain torch."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import warnings
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers.errors import TiersWarning
from torch_tiers.kernels import library, reference
from torch_tiers.kernels.layout import DTYPE_NUMBERS, FIRST_FORMATS, GRIDS, PANEL, WORD

# The fused product reads the weights again for each token. Beyond this, unpacking is cheaper.
_FEW_TOKENS = 4
_RUN_WEIGHTS = 1 << 24
# The plain kernels hold this much for each of the weights in a run, which is a quarter as long.
_PLAIN_BYTES = 16


def workspace_bytes(weights: int) -> int:
    """The most that a product with a packed matrix of so many weights holds beside its result."""
    return min(weights, _RUN_WEIGHTS // 4) * _PLAIN_BYTES


def kernel_name(device: torch.device) -> str:
    """The kernel set in use on `device`."""
    return library.REFERENCE if _triton(device) is None else "triton"


def dequantize(data: Tensor, format: str, out: Tensor) -> None:
    """As `reference.dequantize`."""
    if (triton := _triton_for(data, format, out.dtype)) is None:
        reference.dequantize(data, format, out)
    else:
        triton.dequantize(data, GRIDS[format], out)


@torch.no_grad()
def linear(data: Tensor, format: str, x: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """As `reference.linear`."""
    if (triton := _triton_for(data, format, x.dtype)) is None:
        reference.linear(data, format, x, bias, out)
        return
    (tokens, cols), rows, grid = x.shape, out.shape[1], GRIDS[format]
    if tokens <= _FEW_TOKENS:
        triton.multiply(data, grid, x, bias, out)
        return
    step = min(max(_RUN_WEIGHTS // (cols * PANEL), 1) * PANEL, rows)
    buffer = x.new_empty(step, cols)
    # Autocast would round the product to a type that the caller did not ask for.
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            weight = buffer[: stop - start]
            triton.dequantize(data[reference.byte_range(format, cols, start, stop)], grid, weight)
            offset = None if bias is None else bias[start:stop].to(x.dtype)
            out[:, start:stop] = F.linear(x, weight, offset)


def _triton_for(data: Tensor, format: str, dtype: torch.dtype) -> ModuleType | None:
    triton = _triton(data.device) if format in FIRST_FORMATS and dtype in DTYPE_NUMBERS else None
    return None if triton is None or data.data_ptr() % WORD else triton


def _triton(device: torch.device) -> ModuleType | None:
    return _tried(device) if device.type == "cuda" and not _asks_for_reference() else None


def _asks_for_reference() -> bool:
    return os.environ.get("TORCH_TIERS_KERNEL", "").strip().lower() == library.REFERENCE


@functools.cache
def _tried(device: torch.device) -> ModuleType | None:
    """Triton needs a C compiler and a GPU that it knows, which only a launch shows."""
    if importlib.util.find_spec("triton") is None:
        return None
    try:
        triton = importlib.import_module("torch_tiers.kernels.triton_kernels")
        triton.try_out(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(
            f"Packed weights will run in plain torch on {device}, several times slower, as Triton "
            f"fails there ({type(error).__name__}: {error}). It needs a C compiler and Python's "
            "headers. Set TORCH_TIERS_KERNEL=reference to accept plain torch.",
            TiersWarning,
            stacklevel=2,
        )
        return None
    return triton
