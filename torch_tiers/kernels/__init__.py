"""Packing weights, and computing on them while they are packed.

A native library does the work on the CPU, with the best instruction set that it finds, and Triton
on CUDA. Other devices and float64 take a plain-torch reference. docs/internals/kernels.md gives
the layout to the byte.

    packed = quantize(weight, "q4")
    y = Matrix(packed.data, "q4", *weight.shape).linear(x)
"""

from torch_tiers.kernels.layout import PACKED_FORMATS, PANEL, panel_bytes
from torch_tiers.kernels.library import available_kernels, is_native, kernel_name
from torch_tiers.kernels.matrix import Matrix
from torch_tiers.kernels.packing import Packed, quantize

__all__ = [
    "PACKED_FORMATS",
    "PANEL",
    "Matrix",
    "Packed",
    "available_kernels",
    "is_native",
    "kernel_name",
    "panel_bytes",
    "quantize",
]
