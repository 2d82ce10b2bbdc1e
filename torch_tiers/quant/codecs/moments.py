"""The formats of an optimizer's moments: one with a sign for the first, one without for squares."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_tiers.errors import FormatError
from torch_tiers.kernels import moments
from torch_tiers.quant.codecs.base import Codec, Loss


@dataclass(frozen=True)
class MomentCodec(Codec):
    is_signed: bool = True

    @property
    def panel_rows(self) -> int:
        return 1

    def panel_bytes(self, cols: int) -> int:
        return moments.row_bytes(cols)

    def encode(self, values: Tensor, loss: Loss) -> Tensor:
        values = values.float().contiguous()
        if not values.isfinite().all() or not (self.is_signed or values.min() >= 0):
            raise FormatError("it holds NaN, infinity or a negative square.")
        data = values.new_empty(len(values) * self.panel_bytes(values.shape[1]), dtype=torch.uint8)
        moments.pack(values, data, self.is_signed)
        self.decode(data, rounded := torch.empty_like(values))
        loss.add(rounded.sub_(values), values)
        return data

    def decode(self, data: Tensor, out: Tensor) -> None:
        wide = out if out.dtype is torch.float32 else torch.empty_like(out, dtype=torch.float32)
        moments.unpack(data, wide, self.is_signed)
        out.copy_(wide)


FIRST_MOMENT = MomentCodec("moment8", bits=8, block=moments.BLOCK)
SECOND_MOMENT = MomentCodec("square8", bits=8, block=moments.BLOCK, is_signed=False)
