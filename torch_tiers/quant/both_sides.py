"""Products of which a GPU multiplies the rows that it holds, and the CPU the others.

Only activations cross the bus. The host waits once, for the input.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from torch_tiers.memory import events
from torch_tiers.quant.geometry import Run
from torch_tiers.quant.weight import Weight


def is_faster(weight: Weight, tokens: float) -> bool:
    """Whether the CPU is to take part, when each row meets so many tokens."""
    blob = weight.blob
    return tokens <= blob.cpu_tokens and blob.resident is None


def multiply(
    x: torch.Tensor, weight: Weight, groups: Iterable[tuple[slice, Run]], features: int
) -> torch.Tensor:
    """Each group of tokens times its run of rows, transposed. Tokens in no group give zeros."""
    layout, blob = weight.layout, weight.blob
    # Copied before the GPU has its share, since the copy waits for all work that is queued there.
    near = x.cpu().to(torch.promote_types(x.dtype, torch.float32))
    out, from_cpu = x.new_zeros(len(x), features), None
    for tokens, (start, stop, _) in groups:
        for offset, data in blob.pieces_in_place(*layout.byte_range(start, stop)):
            row, end = layout.row_range(offset, data.numel())
            if data.is_cpu and from_cpu is None:
                from_cpu = torch.zeros(out.shape, dtype=x.dtype, device="cpu")
            source, target = (near, from_cpu) if data.is_cpu else (x, out)
            assert target is not None
            low, high = max(row, start), min(end, stop)
            with events.span("compute", weight.record.name):
                part = _times_piece(source[tokens], weight, data, end - row)
                target[tokens, low - start : high - start] = part[:, low - row : high - row]
    return out if from_cpu is None else out.add_(blob.send(from_cpu))


def _times_piece(x: torch.Tensor, weight: Weight, data: torch.Tensor, rows: int) -> torch.Tensor:
    layout = weight.layout
    if layout.format.multiplies(x.dtype, len(x)):
        return layout.format.product(data, rows, layout.cols).linear(x)
    if layout.format.dtype == x.dtype:
        return x @ layout.as_floats(data).t()
    tile = x.new_empty(rows, layout.cols)
    layout.decode(data, tile)
    return x @ tile.t()
