"""The weights of a program, where they are now."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_tiers.fusion.pattern import require
from torch_tiers.fusion.program import Slot
from torch_tiers.kernels.layout import DTYPE_NUMBERS, GRIDS
from torch_tiers.quant.tensor import WeightTensor, whole_weight
from torch_tiers.quant.weight import Weight

_OTHER_SHAPE = "a weight is stored in another shape than its layer multiplies by"


@dataclass(frozen=True, eq=False)
class Matrix:
    """A vector is one too."""

    format: str | torch.dtype
    """A grid's name, or the dtype of floats."""
    rows: int
    cols: int
    data: Tensor | None
    """All of it on the GPU, as bytes if it is packed. None if it comes in pieces."""
    weight: Weight | None
    """None for an ordinary tensor."""

    def typed(self, data: Tensor) -> Tensor:
        return data if isinstance(self.format, str) else data.view(self.format)

    @property
    def values(self) -> Tensor:
        is_usable = self.data is not None and not isinstance(self.format, str)
        require(is_usable, "a norm, a bias or an adapter is packed, or is not on the GPU")
        assert self.data is not None
        return self.data


def matrix_of(slot: Slot, device: torch.device) -> Matrix:
    tensor = slot.table.get(slot.name)
    require(isinstance(tensor, Tensor), "a weight or a bias is no parameter")
    assert tensor is not None
    require(tensor.device == device, "the weights are on several devices")
    require(tensor.numel() == slot.rows * slot.cols, _OTHER_SHAPE)
    if isinstance(tensor, WeightTensor):
        return _stored(slot, tensor)
    is_plain = type(tensor) in (nn.Parameter, Tensor) and tensor.dtype in DTYPE_NUMBERS
    tensor = tensor.detach().mT if slot.is_transposed and tensor.ndim > 1 else tensor.detach()
    require(
        tensor.is_contiguous() and (slot.rows == 1 or tensor.shape[-1] == slot.cols), _OTHER_SHAPE
    )
    require(is_plain and not tensor.is_neg(), "a weight has an unusual class, dtype or layout")
    return Matrix(tensor.dtype, slot.rows, slot.cols, tensor.view(-1), None)


def _stored(slot: Slot, tensor: Tensor) -> Matrix:
    weight = whole_weight(tensor)
    require(weight, "a weight is a view of another")
    assert weight is not None
    layout, codec, data = weight.layout, weight.layout.format, weight.blob.resident
    require(codec.name in GRIDS or codec.dtype in DTYPE_NUMBERS, f"no program reads {codec.name}")
    form = layout.rows, layout.cols, layout.transposed
    is_vector = slot.rows == 1 and not slot.is_matrix and not layout.transposed
    require(is_vector or form == (slot.rows, slot.cols, slot.is_transposed), _OTHER_SHAPE)
    if data is not None:
        require(data.data_ptr() % 8 == 0, "a weight has an unusual class, dtype or layout")
        data = data if codec.dtype is None else data.view(codec.dtype)
    return Matrix(codec.dtype or codec.name, slot.rows, slot.cols, data, weight)
