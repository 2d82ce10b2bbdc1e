"""bitsandbytes' 4-bit formats, through its own quantizer and kernels.

A panel is its 16 rows flattened and padded to blocks of 64: first their codes, two to a byte as
bitsandbytes packs them, then each block's largest magnitude as a float32.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers._base.units import round_up
from torch_tiers.errors import FormatError
from torch_tiers.kernels import PANEL
from torch_tiers.quant.codecs.base import Codec, Loss

BLOCK = 64


class BitsandbytesCodec(Codec):
    """Its name is bitsandbytes' `quant_type`."""

    @classmethod
    def of(cls, name: str, for_tables: str | None = None) -> BitsandbytesCodec:
        return cls(name, bits=4, block=BLOCK, for_tables=for_tables)

    @property
    def vector_cols(self) -> int:
        # Blocks run on from row to row, so shorter rows cost nothing and pad the last panel less.
        return BLOCK // 2

    def panel_bytes(self, cols: int) -> int:
        count = _panel_weights(cols)
        return count // 2 + count // BLOCK * 4

    def encode(self, values: Tensor, loss: Loss) -> Tensor:
        values, (rows, cols) = values.detach().float(), values.shape
        if not values.isfinite().all():
            raise FormatError("it holds NaN, infinity or a value too large for float32.")
        panels = F.pad(values, (0, 0, 0, -rows % PANEL)).reshape(-1, PANEL * cols)
        flat = F.pad(panels, (0, -panels.shape[1] % BLOCK)).view(-1, BLOCK)
        codes, state = functional().quantize_4bit(flat, blocksize=BLOCK, quant_type=self.name)
        del panels, flat
        data = interleave(codes, state.absmax, cols)
        loss.add(self._rows(data, cols, torch.float32)[:rows] - values, values)
        return data

    def decode(self, data: Tensor, out: Tensor) -> None:
        out.copy_(self._rows(data, out.shape[1], out.dtype)[: len(out)])

    def _rows(self, data: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
        """Every row of whole panels, padding included."""
        panels, count = data.view(-1, self.panel_bytes(cols)), _panel_weights(cols)
        codes = panels[:, : count // 2].reshape(-1, 1)
        scales = panels[:, count // 2 :].clone(memory_format=torch.contiguous_format)
        library = functional()
        state = library.QuantState(
            scales.view(-1).view(torch.float32),
            shape=torch.Size((len(panels) * count // BLOCK, BLOCK)),
            blocksize=BLOCK,
            quant_type=self.name,
            dtype=torch.float32 if dtype == torch.float64 else dtype,
        )
        values = library.dequantize_4bit(codes, state).reshape(len(panels), count)
        return values[:, : PANEL * cols].reshape(-1, cols)


def interleave(codes: Tensor, scales: Tensor, cols: int) -> Tensor:
    """Panels, from the codes and scales of their blocks. What a last panel lacks is zeros."""
    count = _panel_weights(cols)
    panels = -(-codes.numel() // (count // 2))
    codes = F.pad(codes.reshape(-1), (0, panels * count // 2 - codes.numel()))
    scales = F.pad(scales.float(), (0, panels * count // BLOCK - scales.numel()))
    parts = codes.view(panels, -1), scales.view(panels, -1).view(torch.uint8)
    return torch.cat(parts, 1).view(-1)


def functional() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise FormatError("nf4 needs bitsandbytes. Run: pip install bitsandbytes") from error
    return functional


def _panel_weights(cols: int) -> int:
    return round_up(PANEL * cols, BLOCK)
