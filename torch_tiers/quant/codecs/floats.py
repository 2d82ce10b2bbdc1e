"""The float formats: values in row-major order, one row to a panel."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torch_tiers import kernels
from torch_tiers.errors import FormatError
from torch_tiers.kernels import gpu
from torch_tiers.kernels.layout import PLAIN_FORMATS
from torch_tiers.quant.codecs.base import FEW_TOKENS, Codec, Loss, Product


class FloatCodec(Codec):
    dtype: torch.dtype
    has_product = True

    @classmethod
    def of(cls, name: str, dtype: torch.dtype) -> FloatCodec:
        return cls(name, bits=8 * dtype.itemsize, block=1, dtype=dtype)

    def panel_bytes(self, cols: int) -> int:
        return cols * self.dtype.itemsize

    def encode(self, values: Tensor, loss: Loss) -> Tensor:
        stored = values.to(self.dtype).contiguous()
        if torch.promote_types(values.dtype, self.dtype) != self.dtype:
            wide = values.to(torch.promote_types(values.dtype, torch.float32))
            error = stored - wide
            loss.add(error, wide)
            if not math.isfinite(loss.squared_error) and not error.isfinite().all():
                raise FormatError(f"it holds NaN, infinity or a value too large for {self.name}.")
        return stored.view(-1).view(torch.uint8)

    def decode(self, data: Tensor, out: Tensor) -> None:
        out.copy_(data.view(self.dtype).view(-1, out.shape[1]))

    def gather(
        self, data: Tensor, rows: int, cols: int, indices: Tensor, dtype: torch.dtype
    ) -> Tensor:
        return data.view(self.dtype).view(-1, cols)[indices].to(dtype)

    def multiplies(self, dtype: torch.dtype, tokens: int) -> bool:
        # Our kernels widen half floats as they read them. For all else torch's own is faster.
        return dtype == torch.float32 and tokens <= FEW_TOKENS and self.name in PLAIN_FORMATS

    def product(self, data: Tensor, rows: int, cols: int) -> Product:
        if data.is_cpu:
            return kernels.Matrix(data, self.name, rows, cols)
        return gpu.FloatMatrix(data.view(self.dtype).view(rows, cols))
