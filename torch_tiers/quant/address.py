"""An address for a weight, lent to the libraries that save a state dict by reading memory.

safetensors, and through it peft, accelerate and diffusers, first asks a tensor's storage for its
address, to find ties. Only that question unpacks a weight. Code that merely compares or aligns
`tensor.data_ptr()` gets 0, as for any tensor without memory, and costs nothing.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from torch_tiers.quant.blob import Use
from torch_tiers.quant.geometry import covering_rows
from torch_tiers.quant.tensor import WeightTensor, overrides, weight_of
from torch_tiers.quant.weight import Weight
from torch_tiers.storage.mapped import mapped_bytes

_copies: weakref.WeakValueDictionary[tuple[Weight, torch.dtype], torch.Tensor]
_copies = weakref.WeakValueDictionary()


class _StorageAddress:
    """Takes the place of one storage's `data_ptr`. The copy lives as long as one that asked."""

    def __init__(self, weight: Weight, dtype: torch.dtype) -> None:
        self._key = weight, dtype

    def __call__(self) -> int:
        if (copy := _copies.get(self._key)) is None:
            copy = _copies[self._key] = _unpacked_copy(*self._key)
        self._copy = copy
        return copy.data_ptr()


@overrides(torch.Tensor.untyped_storage)
def _untyped_storage(func: Any, tensor: WeightTensor) -> Any:
    storage = func(tensor)
    if (weight := weight_of(tensor)) is not None:
        vars(storage).setdefault("data_ptr", _StorageAddress(weight, tensor._dtype))
    return storage


@overrides(torch.Tensor.data_ptr)
def _data_ptr(func: Any, tensor: WeightTensor) -> Any:
    """The weight may have been written since the copy was made, so its rows are read again."""
    if (weight := weight_of(tensor)) is None or (
        copy := _copies.get((weight, tensor._dtype))
    ) is None:
        return (
            NotImplemented if weight is None else tensor._geometry.offset * tensor._dtype.itemsize
        )
    layout, values = weight.layout, copy.view(tensor._dtype)
    start, stop = covering_rows(tensor._geometry, layout)
    for row, tile in weight.tiles(start, stop, tensor._dtype, Use.COPY) if start < stop else ():
        if layout.transposed:
            targets = layout.transposed_rows(values, row, row + len(tile))
        else:
            targets = [values.view(-1, layout.cols)[row : row + len(tile)]]
        for target, rows in zip(targets, tile.cpu().split([*map(len, targets)]), strict=True):
            if not torch.equal(target, rows):  # A page that is not written need not reach the disk.
                target.copy_(rows)
    return copy.data_ptr() + tensor._geometry.offset * tensor._dtype.itemsize


def _unpacked_copy(weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    """The bytes of the contiguous tensor that the weight stands for: on disk, under a budget."""
    layout, folder = weight.layout, weight.blob.folder
    nbytes = layout.rows * layout.cols * dtype.itemsize
    weight.record.slow_ops["read by address"] += 1
    pieces = (piece.cpu() for piece in weight.in_order(dtype))
    with torch.inference_mode(False):
        if folder is None:
            return torch.cat([piece.clone() for piece in pieces])
        weight.blob.make_room(nbytes)
        return mapped_bytes(folder, nbytes, pieces)
