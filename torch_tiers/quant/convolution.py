"""A convolution by a packed filter on the CPU, as products of its patches with the packed rows."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_tiers import kernels
from torch_tiers._base.torch_private import Op
from torch_tiers._base.units import MiB, round_up
from torch_tiers.kernels.patches import Patches, Window
from torch_tiers.memory import events
from torch_tiers.quant.blob import Use
from torch_tiers.quant.bound_linear import PLAIN
from torch_tiers.quant.tensor import implements, tensor_view, whole_weight
from torch_tiers.quant.weight import Weight

# Patches and results of this size stay in the caches until they are used.
_SLAB_BYTES = MiB
# A product unpacks its weights once for all its tokens, which takes this many to pay for.
_FEWEST_PATCHES = 96
_LINE_ELEMENTS = 16


@implements(torch.ops.aten.convolution.default)
def _convolution(op: Op, x: Tensor, filters: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """Anything unusual is left to torch, which also raises its own errors for a misfit."""
    *steps, is_transposed, _, groups = settings
    weight = whole_weight(filters)
    if weight is None or is_transposed or groups != 1 or not _are_plain(x, filters, bias, weight):
        return NotImplemented
    features, _, *size = filters.shape
    steps = [each * len(size) if len(each) == 1 else each for each in steps]
    windows = [Window(*each) for each in zip(size, *steps, strict=True)]
    if any(each.step < 1 or each.dilation < 1 or each.padding < 0 for each in windows):
        return NotImplemented
    space = [window.positions(n) for window, n in zip(windows, x.shape[2:], strict=True)]
    if min(space) < 1:
        return NotImplemented
    shape = (len(x), features, *space)
    weight.blob.make_room(math.prod(shape) * x.itemsize)
    out = torch.empty(shape, dtype=x.dtype, device="cpu", memory_format=_memory_format(x))
    _multiply(Patches(x, windows), weight, bias, out)
    return out


def _are_plain(x: Tensor, filters: Tensor, bias: Tensor | None, weight: Weight) -> bool:
    """Whether they fit one another and the native product, with each filter as one row."""
    layout, (_, dtype, is_data) = weight.layout, tensor_view(filters)
    return (
        (layout.format.packed and layout.format.has_product and not is_data and filters.is_cpu)
        and (not layout.transposed and layout.rows == len(filters) and 3 <= filters.ndim <= 5)
        and (type(x) in PLAIN and x.layout == torch.strided and kernels.is_native(x))
        and (x.ndim, x.dtype, x.shape[1:2]) == (filters.ndim, dtype, filters.shape[1:2])
        and (bias is None or (type(bias) in PLAIN and bias.shape == filters.shape[:1]))
        and (bias is None or bias.dtype == dtype)
        and x.numel() > 0
    )


def _multiply(patches: Patches, weight: Weight, bias: Tensor | None, out: Tensor) -> None:
    layout = weight.layout
    # A plan has room for the filter unpacked, and so for as many patches as it has rows.
    most = _SLAB_BYTES // ((layout.cols + layout.rows) * out.itemsize)
    most = max(most, min(_FEWEST_PATCHES, layout.rows))
    step = -(-patches.count // -(-patches.count // most))
    inputs = _slab(step, layout.cols, out)
    for row, end, data in weight.pieces(0, layout.rows, Use.COMPUTE):
        matrix = layout.format.product(data, end - row, layout.cols)
        pixels, results = Patches(out[:, row:end]), _slab(step, end - row, out)
        own_bias = None if bias is None else bias[row:end]
        with events.span("compute", weight.record.name):
            for first in range(0, patches.count, step):
                patches.read(first, rows := inputs[: patches.count - first])
                pixels.write(first, matrix.linear(rows, own_bias, results[: len(rows)]))


def _slab(rows: int, cols: int, like: Tensor) -> Tensor:
    """Rows that are an odd number of cache lines apart fall in different cache sets."""
    return like.new_empty(rows, round_up(cols, 2 * _LINE_ELEMENTS) + _LINE_ELEMENTS)[:, :cols]


def _memory_format(x: Tensor) -> torch.memory_format:
    """As in torch, a result has the channels last if the input has."""
    kind = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim, torch.contiguous_format)
    is_last = x.is_contiguous(memory_format=kind) and not x.is_contiguous()
    return kind if is_last else torch.contiguous_format
