"""bitsandbytes' 4-bit formats, through its own quantizer and kernels.

A panel is its 16 rows flattened and padded to blocks of 64: first their codes, two to a byte as
bitsandbytes packs them, then each block's largest magnitude as a float32.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from torch_tiers._base.units import round_up
from torch_tiers.errors import FormatError
from torch_tiers.kernels import PANEL

if TYPE_CHECKING:
    from torch_tiers.quant.layout import Layout

BLOCK = 64


def panel_bytes(cols: int) -> int:
    count = round_up(PANEL * cols, BLOCK)
    return count // 2 + count // BLOCK * 4


def interleave(codes: torch.Tensor, scales: torch.Tensor, cols: int) -> torch.Tensor:
    """Panels, from the codes and scales of their blocks. What a last panel lacks is zeros."""
    count = round_up(PANEL * cols, BLOCK)
    panels = -(-codes.numel() // (count // 2))
    codes = F.pad(codes.reshape(-1), (0, panels * count // 2 - codes.numel()))
    scales = F.pad(scales.float(), (0, panels * count // BLOCK - scales.numel()))
    return torch.cat([codes.view(panels, -1), scales.view(panels, -1).view(torch.uint8)], 1).view(
        -1
    )


def encode(values: torch.Tensor, layout: Layout) -> torch.Tensor:
    values = values.detach().float()
    if not values.isfinite().all():
        raise FormatError("it holds NaN, infinity or a value too large for float32.")
    panels = F.pad(values, (0, 0, 0, -len(values) % PANEL)).reshape(-1, PANEL * layout.cols)
    flat = F.pad(panels, (0, -panels.shape[1] % BLOCK)).view(-1, BLOCK)
    codes, state = functional().quantize_4bit(flat, blocksize=BLOCK, quant_type=layout.format.name)
    return interleave(codes, state.absmax, layout.cols)


def decode(data: torch.Tensor, layout: Layout, dtype: torch.dtype) -> torch.Tensor:
    """Every row of whole panels, padding included."""
    panels, count = data.view(-1, layout.panel_bytes), round_up(PANEL * layout.cols, BLOCK)
    codes = panels[:, : count // 2].reshape(-1, 1)
    scales = panels[:, count // 2 :].clone(memory_format=torch.contiguous_format)
    library = functional()
    state = library.QuantState(
        scales.view(-1).view(torch.float32),
        shape=torch.Size((len(panels) * count // BLOCK, BLOCK)),
        blocksize=BLOCK,
        quant_type=layout.format.name,
        dtype=torch.float32 if dtype == torch.float64 else dtype,
    )
    values = library.dequantize_4bit(codes, state).reshape(len(panels), count)
    return values[:, : PANEL * layout.cols].reshape(-1, layout.cols).to(dtype)


def gather(
    data: torch.Tensor, layout: Layout, indices: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    out = data.new_empty((len(indices), layout.cols), dtype=dtype)
    step, panels = layout.tile_rows // PANEL, data.view(-1, layout.panel_bytes)
    for start in range(0, len(indices), step):
        rows = indices[start : start + step]
        values = decode(panels[rows // PANEL], layout, dtype).view(len(rows), PANEL, layout.cols)
        out[start : start + step] = values[torch.arange(len(rows)), rows % PANEL]
    return out


def functional() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise FormatError("nf4 needs bitsandbytes. Run: pip install bitsandbytes") from error
    return functional
