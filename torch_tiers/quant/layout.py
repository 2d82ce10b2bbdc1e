"""The formats, and how a tensor of some shape is laid out in one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from torch_tiers import kernels
from torch_tiers._base.units import round_up
from torch_tiers.errors import FormatError
from torch_tiers.quant import four_bit

_TILE_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Format:
    name: str
    dtype: torch.dtype | None = None
    """The dtype of a float format's values. A packed format has none."""
    for_tables: str | None = None
    """The format that embeddings and the output head take instead, as they suffer most."""
    from_bitsandbytes: bool = False

    @property
    def packed(self) -> bool:
        return self.dtype is None

    @property
    def native(self) -> bool:
        """Whether it is packed for our own kernels."""
        return self.packed and not self.from_bitsandbytes


FORMATS = {
    format.name: format
    for format in (
        Format("fp32", torch.float32),
        Format("fp16", torch.float16),
        Format("bf16", torch.bfloat16),
        Format("int8"),
        Format("q4", for_tables="int8"),
        Format("q4_min", for_tables="int8"),
        Format("nf4", for_tables="int8", from_bitsandbytes=True),
    )
}
# Nobody asks for these, but a weight that has one is offloaded and saved as it is.
STORED_FORMATS = FORMATS | {
    "fp64": Format("fp64", torch.float64),
    "fp4": Format("fp4", from_bitsandbytes=True),
}
FLOAT_FORMATS = {format.dtype: format for format in STORED_FORMATS.values() if format.dtype}


def find_format(name: object) -> Format:
    """The format that a caller named."""
    if isinstance(name, str) and name.lower() in FORMATS:
        return FORMATS[name.lower()]
    raise FormatError(f"{name!r} is not a format. Choose one of {', '.join(FORMATS)} or auto.")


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
