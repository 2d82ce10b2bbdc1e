"""A tensor of a checkpoint as a weight that a module can compute with before it is placed."""

from __future__ import annotations

import torch

from torch_tiers.checkpoints.coding import repacked
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.quant.blob import ReadOnlyBlob
from torch_tiers.quant.codecs import FLOAT_FORMATS
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import rows_of, wrap
from torch_tiers.quant.weight import Record, Weight


class _FloatRows(ReadOnlyBlob):
    def __init__(self, values: torch.Tensor, layout: Layout) -> None:
        super().__init__(layout.nbytes, layout.panel_bytes)
        self._rows, self._layout = rows_of(values, layout), layout

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._rows(*self._layout.row_range(start, stop - start)).view(-1).view(torch.uint8)


def as_weight(lazy: LazyTensor, name: str, dtype: torch.dtype) -> torch.Tensor:
    """It shows `dtype`. It keeps the checkpoint's codes, or its floats if those are no wider."""
    shape, coding = tuple(lazy.shape), lazy.coding
    if coding is not None and (packed := coding.layout(shape)) and coding.is_kept_by(packed):
        return repacked(coding, packed, name, dtype)
    is_narrow = lazy.dtype in FLOAT_FORMATS and lazy.dtype.itemsize < dtype.itemsize
    stored_dtype = lazy.dtype if is_narrow else dtype
    layout = Layout.of(shape, FLOAT_FORMATS[stored_dtype])
    blob = _FloatRows(lazy.to(stored_dtype), layout)
    return wrap(Weight(layout, blob, Record(name, layout.nbytes), fixed=False), dtype)
