"""Chooses the kernels."""

from __future__ import annotations

from typing import Any

import torch

from torch_tiers.kernels.layout import DTYPE_NUMBERS

MatrixFields = tuple[int, int, int, int, int]


def load() -> Any:
    return None


def kernel_name() -> str:
    return "reference"


def available_kernels() -> tuple[str, ...]:
    return ("reference",)


def can_address(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in DTYPE_NUMBERS
