"""The memory on the GPU that every pass works in, and the inputs that a pass writes there."""

from __future__ import annotations

from types import ModuleType

import numpy as np
import torch

from torch_tiers.engine.runners.gpu.lowering import Lowering
from torch_tiers.engine.runners.gpu.misses import send
from torch_tiers.engine.runners.gpu.table import GpuTable
from torch_tiers.engine.sequence import Rows
from torch_tiers.kernels.gpu_ops import MOST_ROWS, Area, Field

_NO_TREE = (1 << 31) - 1
_CAPACITIES = 1, 8, 16, 32, MOST_ROWS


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

    def fill(self, parts: list[Rows], tables: list[GpuTable]) -> None:
        """Sends what the kernels need to know of each row."""
        fields = np.zeros((Field.PATHS + self.rows, MOST_ROWS), np.int64)
        row = picked = 0
        for part, table in zip(parts, tables, strict=True):
            count, past = len(part.tokens), part.sequence.computed
            own, nodes = fields[:, row : row + count], np.arange(part.known, part.known + count)
            own[Field.TOKEN] = part.tokens
            own[Field.SLOT] = own[Field.POSITION] = past + nodes
            own[Field.TREE_START] = past if part.parents else _NO_TREE
            for index, node in enumerate(nodes.tolist() if part.parents else ()):
                path = np.add(part.path(node), past)
                fields[Field.PATHS + row + index, : len(path)] = path
                own[Field.POSITION, index] = past + len(path) - 1
            own[Field.PAGE_TABLE], own[Field.LAYER_PAGES] = table.address, table.layer_pages
            own[Field.PLACE] = own[Field.POSITION] + part.sequence.position_offset
            ahead = own[Field.POSITION] - table.start
            own[Field.ANGLES] = table.angles_address + ahead * table.angles_stride
            row += count
            fields[Field.PICK, picked : picked + part.wanted] = range(row - part.wanted, row)
            picked += part.wanted
        send(self.inputs, fields[: Field.PATHS + row])
