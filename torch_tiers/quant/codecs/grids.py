"""Our own packed formats. Each is a `Grid` of kernels/layout.py, and runs on the kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_tiers import kernels
from torch_tiers.kernels import codebook_blocks, codebook_tiles, ggml, gpu, library, tiles
from torch_tiers.kernels.layout import ALL_GRIDS, GRIDS, CodebookGrid, Grid, check_data
from torch_tiers.quant.codecs.base import Codec, FixedScales, Loss, Product


class KernelCodec(Codec):
    """A format that the kernels compute on, under the same name."""

    has_product = can_fuse = True

    @property
    def number(self) -> int:
        return library.format_number(self.name)

    @property
    def vector_cols(self) -> int:
        return ALL_GRIDS[self.name].span

    def panel_bytes(self, cols: int) -> int:
        return kernels.panel_bytes(self.name, cols)

    def decode(self, data: Tensor, out: Tensor) -> None:
        kernels.Matrix(data, self.name, *out.shape).dequantize(out.dtype, out=out)

    def gather(
        self, data: Tensor, rows: int, cols: int, indices: Tensor, dtype: torch.dtype
    ) -> Tensor:
        if data.is_cpu:
            return kernels.Matrix(data, self.name, rows, cols).gather(indices, dtype)
        out = data.new_empty((len(indices), cols), dtype=dtype)
        if len(out):
            gpu.PackedMatrix(data, self.name, rows, cols).gather(indices, out)
        return out

    def multiplies_gradient(self, x: Tensor) -> bool:
        return kernels.is_native(x)

    def add_gradient(self, data: Tensor, x: Tensor, out: Tensor) -> None:
        kernels.Matrix(data, self.name, x.shape[1], out.shape[1]).add_transposed(x, out)

    def multiplies(self, dtype: torch.dtype, tokens: int) -> bool:
        return dtype != torch.float64

    def product(self, data: Tensor, rows: int, cols: int) -> Product:
        return (kernels.Matrix if data.is_cpu else gpu.PackedMatrix)(data, self.name, rows, cols)

    def from_ggml(self, blocks: Tensor, cols: int) -> Tensor:
        grid = ALL_GRIDS[self.name]
        if isinstance(grid, CodebookGrid):
            return codebook_tiles.pack(codebook_blocks.read_blocks(blocks, grid, cols), grid)
        return tiles.pack(*ggml.read_blocks(blocks, grid, cols), grid)

    def ggml_row_bytes(self, cols: int) -> int:
        grid = ALL_GRIDS[self.name]
        if isinstance(grid, CodebookGrid):
            return ggml.block_count(grid, cols) * codebook_blocks.block_bytes(grid)
        return ggml.block_count(grid, cols) * ggml.block_bytes(grid)

    def to_ggml(self, data: Tensor, rows: int, cols: int) -> Tensor:
        check_data(data, self.name, rows, cols)
        grid = ALL_GRIDS[self.name]
        if isinstance(grid, CodebookGrid):
            picks = codebook_tiles.unpack(data, grid, cols)
            return codebook_blocks.write_blocks(picks, grid, cols)[:rows]
        return ggml.write_blocks(*tiles.unpack(data, grid, cols), grid, cols)[:rows]


class GridCodec(KernelCodec):
    """One that has a quantizer."""

    can_calibrate = True

    @classmethod
    def of(cls, name: str, for_tables: str | None = None, noise: float | None = None) -> GridCodec:
        grid = GRIDS[name]
        return cls(name, grid.bits, grid.block, None, for_tables, noise, grid.ggml_type)

    @property
    def grid(self) -> Grid:
        return GRIDS[self.name]

    def encode(self, values: Tensor, loss: Loss) -> Tensor:
        packed = kernels.quantize(values, self.name)
        loss.squared_error += packed.squared_error
        loss.squared_norm += packed.squared_norm
        return packed.data

    def pack(self, codes: Tensor, scales: Tensor, minimums: Tensor | None = None) -> Tensor:
        """Whole panels that hold exactly these uint8 codes [rows, cols] and numbers [rows, blocks].

        It is for grids without sub-scales. Raises FormatError if a number would have to be rounded.
        """
        minimums = torch.zeros_like(scales) if minimums is None else minimums
        return tiles.pack(codes, tiles.Scales(scales.float(), minimums.float()), self.grid)

    def fix_scales(self, values: Tensor, prices: Tensor) -> FixedScales:
        grid, (rows, cols) = self.grid, values.shape
        data = kernels.quantize(values, self.name, prices=prices).data
        numbers = tiles.unpack(data, grid, cols)[1]
        stored = tiles.Scales(*(x[:rows] for x in numbers if x is not None))
        scale, minimum = stored.of_blocks(grid)

        def pack(levels: Tensor) -> Tensor:
            return tiles.pack(grid.codes_of(levels), stored, grid)

        return FixedScales(scale[..., 0], minimum[..., 0], grid.round_, pack)
