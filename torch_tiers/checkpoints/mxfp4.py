"""gpt-oss checkpoints, whose stacks of experts are in MXFP4."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_tiers.checkpoints.containers import read_tensors
from torch_tiers.checkpoints.fp8 import EXPONENT_DTYPES
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.checkpoints.parts import Parts, is_left_float
from torch_tiers.checkpoints.scaled import BLOCK, Expected, misfit, mxfp4_matrix


def recognises(quantization: Mapping[str, Any] | None) -> bool:
    return (quantization or {}).get("quant_method") == "mxfp4"


def expect(quantization: Mapping[str, Any], module: str, ndim: int) -> Expected | None:
    if ndim != 3 or is_left_float(quantization, module):
        return None
    return Expected("MXFP4", "mxfp4", is_transposed=True)


def read(files: Sequence[Path], quantization: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """The file has [experts, outputs, inputs], and the model [experts, inputs, outputs]."""
    parts = Parts(read_tensors(files))
    for name in parts.before("_blocks"):
        blocks = parts.take(f"{name}_blocks", torch.uint8, ndim=(4,))
        exponents = parts.take(f"{name}_scales", *EXPONENT_DTYPES, ndim=(3,))
        if blocks.shape[-1] != BLOCK // 2:
            raise misfit(name, blocks.shape, exponents)
        pairs: Any = blocks.flatten(-2)
        stack: Any = mxfp4_matrix(name, pairs, exponents).transpose(1, 2)
        parts.folded[name] = stack
    return parts.finish()
