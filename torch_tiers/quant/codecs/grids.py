"""Our own packed formats. Each is a `Grid` of kernels/layout.py, and runs on the kernels."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers import kernels
from torch_tiers.kernels import reference, search
from torch_tiers.kernels.layout import GRIDS, PANEL, Grid
from torch_tiers.quant.codecs.base import Codec, FixedScales, Loss


class GridCodec(Codec):
    has_product = can_calibrate = can_fuse = True

    @classmethod
    def of(cls, name: str, for_tables: str | None = None) -> GridCodec:
        return cls(name, GRIDS[name].bits, GRIDS[name].block, for_tables=for_tables)

    def panel_bytes(self, cols: int) -> int:
        return kernels.panel_bytes(self.name, cols)

    def encode(self, values: Tensor, loss: Loss, previous: Tensor | None = None) -> Tensor:
        packed = kernels.quantize(values, self.name, previous=previous)
        loss.squared_error += packed.squared_error
        loss.squared_norm += packed.squared_norm
        return packed.data

    def decode(self, data: Tensor, out: Tensor) -> None:
        kernels.Matrix(data, self.name, *out.shape).dequantize(out.dtype, out=out)

    def gather(
        self, data: Tensor, rows: int, cols: int, indices: Tensor, dtype: torch.dtype
    ) -> Tensor:
        return kernels.Matrix(data, self.name, rows, cols).gather(indices, dtype)

    def multiplies(self, dtype: torch.dtype, tokens: int) -> bool:
        return dtype != torch.float64

    def product(self, data: Tensor, rows: int, cols: int) -> kernels.Matrix:
        return kernels.Matrix(data, self.name, rows, cols)

    def fix_scales(self, values: Tensor, prices: Tensor) -> FixedScales:
        grid, (rows, cols) = GRIDS[self.name], values.shape
        chosen = []
        for start, stop in reference.runs(rows, cols, values.device):
            part = values[start:stop]
            # Plain rounding refuses what the format cannot hold, and is the candidate to beat.
            _, scale, minimum = reference.unpack(self.encode(part, Loss()), grid, cols)
            chosen.append(search.priced_scales(part, prices, scale, minimum, grid))
        scales, minimums = (torch.cat(parts) for parts in zip(*chosen, strict=True))
        pack = functools.partial(_pack, scales=scales, minimums=minimums, grid=grid)
        return FixedScales(scales[:rows, :, 0], minimums[:rows, :, 0], grid.round_, pack)


def _pack(levels: Tensor, scales: Tensor, minimums: Tensor, grid: Grid) -> Tensor:
    rows, cols = levels.shape
    padded = F.pad(levels, (0, -cols % grid.block, 0, -rows % PANEL)).contiguous()
    return reference.pack((padded.unflatten(1, (-1, grid.block)), scales, minimums), grid)
