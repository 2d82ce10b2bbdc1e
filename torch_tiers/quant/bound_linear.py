"""The usual `F.linear` of inference, in few Python calls: a whole weight that is in memory."""

from __future__ import annotations

from typing import Any

import torch

from torch_tiers._base.torch_private import is_transformed
from torch_tiers.kernels import Matrix, gpu
from torch_tiers.memory.events import tracing
from torch_tiers.quant.codecs.base import FEW_TOKENS

PLAIN = (torch.Tensor, torch.nn.Parameter)
_KNOWN = (Matrix, gpu.PackedMatrix, gpu.FloatMatrix)


def bound_linear(x: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> Any:
    """The product, or None if the call has to go the general way of functions.py.

    That way binds the weight's bytes at its first call. Small models are bound by its Python.
    """
    if type(x) is not torch.Tensor or (bias is not None and type(bias) not in PLAIN):
        return None
    layout, blob, dtype = weight._weight.layout, weight._weight.blob, weight._dtype
    rows, cols, device, kind = layout.rows, layout.cols, blob.device, type(blob.bound)
    if kind not in _KNOWN or weight._run != (0, rows, False) or torch.is_grad_enabled():
        return None
    if torch.is_autocast_enabled("cpu" if x.is_cpu else device.type) or is_transformed():
        return None
    if tracing() or x.is_sparse or x.is_nested or x.dtype is not dtype or x.device != device:
        return None
    if bias is not None and (*bias.shape, bias.dtype, bias.device) != (rows, dtype, device):
        return None
    if not x.ndim or x.shape[-1] != cols:
        return None
    tokens = x.numel() // cols
    if not (layout.format.multiplies(dtype, tokens) if kind is Matrix else tokens <= FEW_TOKENS):
        return None
    if tokens > FEW_TOKENS:
        blob.make_room(tokens * rows * dtype.itemsize)
    # Only now, as the weight may have given way.
    return None if (matrix := blob.bound) is None else matrix.linear(x, bias)
