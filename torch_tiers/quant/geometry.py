"""Which part of a weight's matrix a view covers. Pure arithmetic on sizes and strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_tiers.quant.layout import Layout


class Geometry(NamedTuple):
    """A view, in elements, of the contiguous tensor that a weight stands for."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Geometry:
        stride = tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))
        return cls(tuple(shape), stride, 0)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Geometry:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def transposed(self) -> Geometry:
        return Geometry(self.size[::-1], self.stride[::-1], self.offset)


class Run(NamedTuple):
    """A 2-D view that is rows `start:stop` of the matrix, or their transpose if `flipped`."""

    start: int
    stop: int
    flipped: bool


@functools.lru_cache(maxsize=4096)
def as_run(geometry: Geometry, layout: Layout) -> Run | None:
    """The run of rows that a view is, if it is one."""
    if len(geometry.size) != 2 or 0 in geometry.size:
        return None
    # Steps between rows and between columns of the matrix, in the tensor's own elements.
    height = layout.shape[-1] if layout.transposed else layout.rows
    row_step, col_step = (1, height) if layout.transposed else (layout.cols, 1)
    for flipped, (size, stride, offset) in enumerate((geometry, geometry.transposed())):
        matrix, within = divmod(offset, height * layout.cols)
        row, rest = divmod(within, row_step)
        start = matrix * height + row
        if (
            size[1] == layout.cols
            and (size[0] == 1 or stride[0] == row_step)
            and (size[1] == 1 or stride[1] == col_step)
            and rest == 0
            and row + size[0] <= height
        ):
            return Run(start, start + size[0], bool(flipped))
    return None


def covering_rows(geometry: Geometry, layout: Layout) -> tuple[int, int]:
    """The rows of the matrix that hold every element of a view."""
    if 0 in geometry.size:
        return 0, 0
    size, stride, first = geometry
    last = first + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    height = layout.shape[-1] if layout.transposed else 1
    count = height * layout.cols
    return first // count * height, (last // count + 1) * height
