"""Formats that keep what somebody else has quantized, and have no quantizer of their own."""

from __future__ import annotations

from typing import Self

import torch
from torch import Tensor

from torch_tiers._base.units import round_up
from torch_tiers.errors import FormatError
from torch_tiers.kernels import ggml, tiles
from torch_tiers.kernels.layout import IMPORTED_GRIDS, Grid
from torch_tiers.quant.codecs.base import Codec, Loss
from torch_tiers.quant.codecs.grids import KernelCodec

_FP32_BYTES = 4


class ImportedCodec(KernelCodec):
    file_version = 3

    @classmethod
    def of(cls, name: str, stand_in: Codec, *, is_in_ggml: bool = True) -> Self:
        grid = IMPORTED_GRIDS[name]
        ggml_type = grid.ggml_type if is_in_ggml else None
        return cls(name, grid.bits, grid.block, ggml_type=ggml_type, stand_in=stand_in)

    def encode(self, values: Tensor, loss: Loss) -> Tensor:
        raise no_quantizer(self)


class Fp8Codec(ImportedCodec):
    """A source's row is an fp32 scale for each span, then the E4M3 codes."""

    def from_source(self, rows: Tensor, cols: int) -> Tensor:
        scales = tiles.scale_values(rows[:, :-cols], torch.float32)
        numbers = tiles.Scales(scales, torch.zeros_like(scales))
        return tiles.pack(rows[:, -cols:], numbers, _grid(self))


class ScaledNvfp4Codec(ImportedCodec):
    """A source's row is an fp32 scale for all of it, then ggml's blocks, the last padded."""

    def from_source(self, rows: Tensor, cols: int) -> Tensor:
        grid, padded = _grid(self), round_up(cols, ggml.NVFP4_COLS)
        codes, (scales, minimums, *subs) = ggml.read_blocks(rows[:, _FP32_BYTES:], grid, padded)
        scales = scales * tiles.scale_values(rows[:, :_FP32_BYTES], torch.float32)
        kept = (None if each is None else each[:, : -(-cols // grid.block)] for each in subs)
        return tiles.pack(codes[:, :cols], tiles.Scales(scales, minimums, *kept), grid)


def no_quantizer(codec: Codec) -> FormatError:
    assert codec.stand_in is not None
    return FormatError(
        f"{codec.name} only holds weights that came in it. Load the model with "
        f"format={codec.stand_in.name!r}, which takes new values."
    )


def _grid(codec: Codec) -> Grid:
    grid = IMPORTED_GRIDS[codec.name]
    assert isinstance(grid, Grid)
    return grid
