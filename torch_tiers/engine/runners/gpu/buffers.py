"""The memory on the GPU that every pass works in."""

from __future__ import annotations

from types import ModuleType

import torch

from torch_tiers.engine.runners.gpu.lowering import Lowering
from torch_tiers.kernels.gpu_ops import MOST_ROWS, Area, Field

_CAPACITIES = 1, 8, 16, 32, 64, 128, MOST_ROWS


def capacity_for(rows: int) -> int:
    return next(each for each in _CAPACITIES if each >= rows)


def _forms(
    lowering: Lowering, rows: int, kernels: ModuleType
) -> list[tuple[int, int, torch.dtype]]:
    is_wide = Area.WIDE, Area.EXCHANGE, Area.LOGITS
    areas = [
        (rows, max(cols, 1), torch.float32 if area in is_wide else lowering.dtype)
        for area, cols in zip(Area, lowering.cols, strict=True)
    ]
    return [
        *areas,
        (rows, max(lowering.partial_floats, 1), torch.float32),
        (1, max(kernels.record_bytes(lowering.record_tiles, rows, lowering.dtype), 1), torch.uint8),
        (Field.PATHS + rows, MOST_ROWS, torch.long),
        (2, rows * max(lowering.most_picks, 1), torch.long),
    ]


def buffer_bytes(lowering: Lowering, rows: int, kernels: ModuleType) -> int:
    return sum(a * b * dtype.itemsize for a, b, dtype in _forms(lowering, rows, kernels))


class Buffers:
    """For up to `rows` tokens. Their addresses never change, so graphs may keep them."""

    def __init__(
        self, lowering: Lowering, rows: int, kernels: ModuleType, device: torch.device
    ) -> None:
        self.rows = rows
        with torch.inference_mode(False):
            made = [
                torch.empty(shape, dtype=dtype, device=device)
                for *shape, dtype in _forms(lowering, rows, kernels)
            ]
            *self.areas, self.partials, self.records, inputs, self.addresses = made
            self.inputs = inputs.view(-1)
