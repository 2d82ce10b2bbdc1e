"""How a tensor of some shape is laid out in a format."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from torch_tiers._base.units import round_up
from torch_tiers.errors import FormatError
from torch_tiers.quant.codecs.base import Codec, Loss, tile_rows

LEAST_COLS = 32
"""A dimension shorter than this is no matrix's width, whatever the format."""

Rows = Callable[[int, int], torch.Tensor]
"""Gives rows `start:stop` of a layout's matrix."""


def is_filter(shape: Sequence[int]) -> bool:
    """Whether the last sizes are those of a convolution's small window."""
    return len(shape) > 2 and shape[-1] < LEAST_COLS


def matrix_cols(shape: Sequence[int], transposed: bool) -> int:
    """The width of the matrix that a tensor of two or more dimensions is packed as."""
    if transposed:
        return shape[-2]
    return max(math.prod(shape[1:]) if is_filter(shape) else shape[-1], 1)


@dataclass(frozen=True)
class Layout:
    """A tensor seen as one matrix of `cols` columns, stored in panels of whole rows.

    The matrix is the tensor reshaped, so that a slice of a stack is a run of rows. When
    `transposed`, the tensor is a matrix or a stack of them, and each is transposed first.
    """

    format: Codec
    shape: tuple[int, ...]
    cols: int
    transposed: bool = False

    @classmethod
    def of(cls, shape: Sequence[int], format: Codec, transposed: bool = False) -> Layout:
        shape = tuple(shape)
        if not format.packed:
            return cls(format, shape, max(shape[-1], 1) if len(shape) > 1 else 1)
        if len(shape) < 2:
            count = math.prod(shape)
            return cls(format, shape, count if count % format.vector_cols else format.vector_cols)
        return cls(format, shape, matrix_cols(shape, transposed), transposed)

    @cached_property
    def rows(self) -> int:
        return math.prod(self.shape) // self.cols

    @cached_property
    def panel_rows(self) -> int:
        return self.format.panel_rows

    @cached_property
    def panel_bytes(self) -> int:
        return self.format.panel_bytes(self.cols)

    @cached_property
    def nbytes(self) -> int:
        return self.byte_range(0, self.rows)[1]

    @cached_property
    def tile_rows(self) -> int:
        """How many rows are held unpacked at a time."""
        return round_up(tile_rows(self.cols), self.panel_rows)

    @property
    def for_new_values(self) -> Layout:
        """Itself, unless its format has no quantizer."""
        stand_in = self.format.stand_in
        return self if stand_in is None else replace(self, format=stand_in)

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

    def in_tensor_order(self, rows: torch.Tensor) -> torch.Tensor:
        """Rows as contiguous values of the tensor. If transposed, they must be whole matrices."""
        if not self.transposed:
            return rows
        return rows.view(-1, self.shape[-1], self.cols).mT.contiguous()

    def transposed_rows(self, tensor: torch.Tensor, start: int, stop: int) -> list[torch.Tensor]:
        """Views that hold rows `start:stop` of a run of the tensor's matrices, one for each."""
        stack, height = tensor.reshape(-1, *self.shape[-2:]), self.shape[-1]
        return [
            stack[index].t()[max(start - index * height, 0) : stop - index * height]
            for index in range(start // height, -(-stop // height))
        ]

    def encode(self, values: torch.Tensor, loss: Loss) -> torch.Tensor:
        """The bytes of whole panels."""
        return self.format.encode(values, loss)

    def encode_tiles(self, rows: Rows, loss: Loss, name: str) -> Iterator[torch.Tensor]:
        """All of a tensor's bytes in order, holding one tile of it at a time."""
        for start in range(0, self.rows, self.tile_rows):
            values = rows(start, min(start + self.tile_rows, self.rows))
            try:
                yield self.encode(values, loss)
            except FormatError as error:
                format = self.format.name
                raise FormatError(f"{name} cannot be stored as {format}: {error}") from None

    def decode(self, data: torch.Tensor, out: torch.Tensor) -> None:
        """Unpacks whole panels into `out`, which has as many rows as they hold."""
        self.format.decode(data, out)

    def as_floats(self, data: torch.Tensor) -> torch.Tensor:
        """A float format's bytes as rows, without a copy."""
        assert self.format.dtype is not None
        return data.view(self.format.dtype).view(-1, self.cols)
