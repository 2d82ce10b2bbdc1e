"""The weights of a program, where they are now."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_tiers.fusion.pattern import require
from torch_tiers.fusion.program import Slot
from torch_tiers.kernels.layout import ALL_GRIDS, DTYPE_NUMBERS
from torch_tiers.quant.tensor import WeightTensor, whole_weight
from torch_tiers.quant.weight import Weight
from torch_tiers.tiers.runtime.gpu_handle import GpuHandle
from torch_tiers.tiers.runtime.gpu_slots import Loads, Place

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
    place: Place | None = None
    """Where it lands, if it is one chunk that crosses the bus."""

    def typed(self, data: Tensor) -> Tensor:
        return data if isinstance(self.format, str) else data.view(self.format)

    @property
    def values(self) -> Tensor:
        is_usable = self.data is not None and not isinstance(self.format, str)
        require(is_usable, "a norm, a bias or an adapter is packed, or is not on the GPU")
        assert self.data is not None
        return self.data


class Streamed:
    """The chunks that cross the bus in each pass."""

    def __init__(self) -> None:
        self.loads: Loads | None = None

    def chunks_of(self, matrix: Matrix) -> Iterator[tuple[int, Matrix]]:
        """Each with its first row, in the order in which the pass will multiply by them."""
        if matrix.data is not None:
            yield 0, matrix
            return
        assert matrix.weight is not None
        blob, layout = matrix.weight.blob, matrix.weight.layout
        require(not blob.cpu_tokens, "the CPU multiplies a part of each weight")
        require(isinstance(blob, GpuHandle), "a weight is neither in memory nor under a budget")
        assert isinstance(blob, GpuHandle)
        self.loads = self.loads or Loads(blob.copy_queue)
        require(self.loads.queue is blob.copy_queue, "streamed weights are under several budgets")
        for offset, found in blob.chunks():
            row, end = layout.row_range(offset, found.nbytes)
            chunk = dataclasses.replace(matrix, rows=end - row)
            if isinstance(found, Tensor):
                yield row, dataclasses.replace(chunk, data=matrix.typed(_aligned(found)))
            else:
                yield row, dataclasses.replace(chunk, place=self.loads.add(found))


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
    is_known = codec.name in ALL_GRIDS or codec.dtype in DTYPE_NUMBERS
    require(is_known, f"no program reads {codec.name}")
    form = layout.rows, layout.cols, layout.transposed
    is_vector = slot.rows == 1 and not slot.is_matrix and not layout.transposed
    require(is_vector or form == (slot.rows, slot.cols, slot.is_transposed), _OTHER_SHAPE)
    if data is not None:
        data = _aligned(data).view(codec.dtype or torch.uint8)
    return Matrix(codec.dtype or codec.name, slot.rows, slot.cols, data, weight)


def _aligned(data: Tensor) -> Tensor:
    require(data.data_ptr() % 8 == 0, "a weight has an unusual class, dtype or layout")
    return data
