"""Aligned memory for direct I/O, and a tensor's bytes as system calls take them."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable

import torch

from torch_tiers._base.mappings import mapping

Allocate = Callable[[int], torch.Tensor]
"""Gives a page-aligned, 1-D uint8 CPU tensor of that many bytes."""

# ctypes builds a class for each array length, which is slow; so one endless array is sliced.
_Memory = ctypes.c_ubyte * (sys.maxsize // 2)


def pages(nbytes: int) -> torch.Tensor:
    """`nbytes` zeros in a private mapping of their own, unmapped when the last view dies.

    >>> pages(5000).data_ptr() % 4096
    0
    """
    with torch.inference_mode(False):
        if nbytes == 0:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        return torch.frombuffer(mapping(nbytes), dtype=torch.uint8)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a uint8 CPU tensor, kept alive by the view; a copy if it is strided."""
    if tensor.dtype != torch.uint8 or tensor.device.type != "cpu":
        raise ValueError(f"Expected uint8 on the CPU, not {tensor.dtype} on {tensor.device}.")
    if tensor.numel() == 0:
        return memoryview(bytearray())
    tensor = tensor.contiguous()
    if not tensor.data_ptr():
        raise ValueError(f"This {type(tensor).__name__} has no memory of its own.")
    memory = _Memory.from_address(tensor.data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")[: tensor.numel()]


def address_of(view: memoryview) -> int:
    """Where a writable view that is not empty starts."""
    return ctypes.addressof(ctypes.c_ubyte.from_buffer(view))
