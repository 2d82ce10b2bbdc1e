"""The formats, and how a tensor of some shape is laid out in one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from torch_tiers import kernels
from torch_tiers._base.units import round_up
from torch_tiers.errors import FormatError
from torch_tiers.quant.codecs import Format, Loss
from torch_tiers.quant.codecs import bitsandbytes as four_bit

_TILE_ELEMENTS = 1 << 20


Rows = Callable[[int, int], torch.Tensor]
"""Gives rows `start:stop` of a layout's matrix."""


@dataclass(frozen=True)
class Layout:
    """A tensor seen as one matrix of `cols` columns, stored in panels of whole rows.

    The matrix is the tensor reshaped, so that a slice of a stack is a run of rows. When
    `transposed`, the tensor is 2-D and the matrix is its transpose.
    """

    format: Format
    shape: tuple[int, ...]
    cols: int
    transposed: bool = False

    @classmethod
    def of(cls, shape: Sequence[int], format: Format, transposed: bool = False) -> Layout:
        shape = tuple(shape)
        if not format.packed:
            return cls(format, shape, max(shape[-1], 1) if len(shape) > 1 else 1)
        if transposed:
            return cls(format, shape, shape[0], transposed)
        if len(shape) < 2:
            count = math.prod(shape)
            return cls(format, shape, count if count % kernels.BLOCK else kernels.BLOCK)
        # A convolution's last sizes are those of its small window, so a filter is a row.
        is_filter = shape[-1] < kernels.BLOCK
        return cls(format, shape, max(math.prod(shape[1:]) if is_filter else shape[-1], 1))

    @cached_property
    def rows(self) -> int:
        return math.prod(self.shape) // self.cols

    @cached_property
    def panel_rows(self) -> int:
        return kernels.PANEL if self.format.packed else 1

    @cached_property
    def panel_bytes(self) -> int:
        if self.format.from_bitsandbytes:
            return four_bit.panel_bytes(self.cols)
        if self.format.dtype is None:
            return kernels.panel_bytes(self.format.name, self.cols)
        return self.cols * self.format.dtype.itemsize

    @cached_property
    def nbytes(self) -> int:
        return self.byte_range(0, self.rows)[1]

    @cached_property
    def tile_rows(self) -> int:
        """How many rows are held unpacked at a time."""
        return max(_TILE_ELEMENTS // self.cols // kernels.PANEL, 1) * kernels.PANEL

    def whole_panels(self, start: int, stop: int) -> tuple[int, int]:
        """The rows of the panels that hold rows `start:stop`."""
        step = self.panel_rows
        return start - start % step, min(round_up(stop, step), self.rows)

    def byte_range(self, start: int, stop: int) -> tuple[int, int]:
        """The bytes of the panels that hold rows `start:stop`."""
        step = self.panel_rows
        return start // step * self.panel_bytes, -(-stop // step) * self.panel_bytes

    def row_range(self, start_byte: int, nbytes: int) -> tuple[int, int]:
        """The rows in a run of whole panels."""
        start = start_byte // self.panel_bytes * self.panel_rows
        return start, min(start + nbytes // self.panel_bytes * self.panel_rows, self.rows)

    def encode(
        self, values: torch.Tensor, loss: Loss, previous: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The bytes of whole panels. Blocks of `previous` that still serve best are kept."""
        dtype = self.format.dtype
        if self.format.from_bitsandbytes:
            data = four_bit.encode(values, self)
            exact = values.float()
            rounded = four_bit.decode(data, self, torch.float32)[: len(values)]
            loss.squared_error += float(torch.linalg.vector_norm(rounded - exact)) ** 2
            loss.squared_norm += float(torch.linalg.vector_norm(exact)) ** 2
            return data
        if dtype is None:
            data, squared_error, squared_norm = kernels.quantize(
                values, self.format.name, previous=previous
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
                    f"it holds NaN, infinity or a value too large for {self.format.name}."
                )
            loss.squared_error += squared_error
            loss.squared_norm += float(torch.linalg.vector_norm(wide)) ** 2
        return stored.view(-1).view(torch.uint8)

    def encode_tiles(self, rows: Rows, loss: Loss, name: str) -> Iterator[torch.Tensor]:
        """All of a tensor's bytes in order, holding one tile of it at a time."""
        for start in range(0, self.rows, self.tile_rows):
            values = rows(start, min(start + self.tile_rows, self.rows))
            try:
                yield self.encode(values, loss)
            except FormatError as error:
                raise FormatError(
                    f"{name} cannot be stored as {self.format.name}: {error}"
                ) from None

    def as_floats(self, data: torch.Tensor) -> torch.Tensor:
        """A float format's bytes as rows, without a copy."""
        assert self.format.dtype is not None
        return data.view(self.format.dtype).view(-1, self.cols)

    def decode(self, data: torch.Tensor, out: torch.Tensor) -> None:
        """Unpacks whole panels into `out`, which has as many rows as they hold."""
        if self.format.from_bitsandbytes:
            out.copy_(four_bit.decode(data, self, out.dtype)[: len(out)])
        elif self.format.packed:
            matrix = kernels.Matrix(data, self.format.name, out.shape[0], self.cols)
            matrix.dequantize(out.dtype, out=out)
        else:
            out.copy_(self.as_floats(data))
