"""Float rows to stored bytes and back, a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from torch_tiers import kernels
from torch_tiers.errors import FormatError
from torch_tiers.quant import four_bit
from torch_tiers.quant.formats import Layout

Rows = Callable[[int, int], torch.Tensor]
"""Gives rows `start:stop` of a layout's matrix."""


@dataclass
class Loss:
    """What rounding has cost so far."""

    squared_error: float = 0.0
    squared_norm: float = 0.0

    @property
    def relative(self) -> float:
        return math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else 0.0


def encode(
    values: torch.Tensor, layout: Layout, loss: Loss, previous: torch.Tensor | None = None
) -> torch.Tensor:
    """The bytes of whole panels. Blocks of `previous` that still serve best are kept."""
    dtype = layout.format.dtype
    if layout.format.from_bitsandbytes:
        data = four_bit.encode(values, layout)
        exact = values.float()
        rounded = four_bit.decode(data, layout, torch.float32)[: len(values)]
        loss.squared_error += float(torch.linalg.vector_norm(rounded - exact)) ** 2
        loss.squared_norm += float(torch.linalg.vector_norm(exact)) ** 2
        return data
    if dtype is None:
        data, squared_error, squared_norm = kernels.quantize(
            values, layout.format.name, previous=previous
        )
        loss.squared_error += squared_error
        loss.squared_norm += squared_norm
        return data
    stored = values.to(dtype).contiguous()
    if torch.promote_types(values.dtype, dtype) != dtype:
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        difference = stored - wide
        squared_error = float(torch.linalg.vector_norm(difference)) ** 2
        if not math.isfinite(squared_error) and not difference.isfinite().all():
            raise FormatError(
                f"it holds NaN, infinity or a value too large for {layout.format.name}."
            )
        loss.squared_error += squared_error
        loss.squared_norm += float(torch.linalg.vector_norm(wide)) ** 2
    return stored.view(-1).view(torch.uint8)


def encode_tiles(rows: Rows, layout: Layout, loss: Loss, name: str) -> Iterator[torch.Tensor]:
    """All of a tensor's bytes in order, holding one tile of it at a time."""
    for start in range(0, layout.rows, layout.tile_rows):
        values = rows(start, min(start + layout.tile_rows, layout.rows))
        try:
            yield encode(values, layout, loss)
        except FormatError as error:
            raise FormatError(f"{name} cannot be stored as {layout.format.name}: {error}") from None


def as_floats(data: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A float format's bytes as rows, without a copy."""
    assert layout.format.dtype is not None
    return data.view(layout.format.dtype).view(-1, layout.cols)


def decode(data: torch.Tensor, layout: Layout, out: torch.Tensor) -> None:
    """Unpacks whole panels into `out`, which has as many rows as they hold."""
    if layout.format.from_bitsandbytes:
        out.copy_(four_bit.decode(data, layout, out.dtype)[: len(out)])
    elif layout.format.packed:
        matrix = kernels.Matrix(data, layout.format.name, out.shape[0], layout.cols)
        matrix.dequantize(out.dtype, out=out)
    else:
        out.copy_(as_floats(data, layout))
