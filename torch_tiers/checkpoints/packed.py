"""The folders that `save` and `convert` write. Their tensors have the model's own names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.storage import StoredFile
from torch_tiers.tiers.module.weights_file import read_file

QUANT_METHOD = "torch_tiers"


def recognises(quantization: Mapping[str, Any] | None) -> bool:
    return quantization is not None and quantization.get("quant_method") == QUANT_METHOD


def read(files: Sequence[Path], quantization: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Tied names share one tensor."""
    stored = read_file(StoredFile(files[0]))
    lazy = {id(tensor): LazyTensor.of(tensor) for tensor in stored.values()}
    return {name: lazy[id(tensor)] for name, tensor in stored.items()}
