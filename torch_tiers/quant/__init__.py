"""Formats, the tensors that hold them, and the ops on those tensors."""

from torch_tiers.quant import address, convolution, functions, ops, stacks, table_rows
from torch_tiers.quant.tensor import QuantizedTensor, WeightTensor

__all__ = [
    "QuantizedTensor",
    "WeightTensor",
    "address",
    "convolution",
    "functions",
    "ops",
    "stacks",
    "table_rows",
]
