"""`gradient @ rows` on packed bytes, which is what backward asks of a frozen weight."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from torch_tiers._base.torch_private import in_backward
from torch_tiers.kernels.layout import TILE
from torch_tiers.memory import events
from torch_tiers.quant.blob import Use
from torch_tiers.quant.codecs.base import FEW_TOKENS
from torch_tiers.quant.weight import Weight

_SAMPLED_TOKENS = 16
# Of a token's norm. The target of a cross entropy has at least 0.707.
_SPIKE_SHARE = 0.6


def may_round(x: torch.Tensor, weight: Weight) -> bool:
    """Whether `x` is a gradient that the format's own kernel is to multiply.

    Gradients stay on for `create_graph` and for a recomputation, which are both left exact.
    """
    is_last_order = in_backward() and not torch.is_grad_enabled()
    return is_last_order and weight.layout.format.multiplies_gradient(x) and not _has_spikes(x)


def times_rows(
    x: torch.Tensor, weight: Weight, start: int, stop: int, bias: torch.Tensor | None
) -> torch.Tensor:
    """[tokens, stop - start] times those rows. The sum is kept in float32."""
    layout = weight.layout
    first, last = layout.whole_panels(start, stop)
    if (first, last) != (start, stop):
        x = F.pad(x, (start - first, last - stop))
    if len(x) > FEW_TOKENS and x.dtype != torch.float32:
        weight.blob.make_room(len(x) * layout.cols * 4)
    out = torch.zeros((len(x), layout.cols), dtype=torch.float32, device=x.device)
    for row, end, data in _whole_blocks(weight, first, last):
        with events.span("compute", weight.record.name):
            layout.format.add_gradient(data, x[:, row - first : end - first], out)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


def _has_spikes(x: torch.Tensor) -> bool:
    """Whether most tokens have one entry that outweighs the rest, as the gradient of logits has.

    Rounding would flush the spike's neighbours, and the errors of its one row would average with
    no others. Every earlier layer would inherit both.
    """
    tokens = x[:: max(len(x) // _SAMPLED_TOKENS, 1)]
    if not tokens.any():  # Tokens without a label have no gradient.
        tokens = x[x.any(1).nonzero()[:_SAMPLED_TOKENS, 0]]
    sizes = tokens.float().abs()
    return bool((sizes.amax(1) / sizes.norm(dim=1)).nanmedian() > _SPIKE_SHARE)


def _whole_blocks(weight: Weight, first: int, last: int) -> Iterator[tuple[int, int, torch.Tensor]]:
    """`Weight.pieces`, cut only between the rows that are rounded together.

    So the result does not depend on how the bytes arrive.
    """
    layout, odd = weight.layout, None
    for row, end, data in weight.pieces(first, last, Use.GRADIENT):
        if odd is not None:
            head, data = data.tensor_split([layout.panel_bytes])
            start, row = row - layout.panel_rows, min(row + layout.panel_rows, end)
            yield start, row, torch.cat([odd, head])
            odd = None
        if end < last and (end - row) % TILE:
            end -= layout.panel_rows
            data, odd = data[: -layout.panel_bytes], data[-layout.panel_bytes :].clone()
        if row < end:
            yield row, end, data
