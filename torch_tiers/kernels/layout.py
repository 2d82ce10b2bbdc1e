"""The stored formats and their sizes. csrc/layout.h says the same to the native library."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from torch_tiers.errors import FormatError

BLOCK = 32
"""Columns that share a scale."""
PANEL = 16
"""Rows that are stored interleaved."""
WORD = 4
"""Neighbouring bytes that belong to one row."""


@dataclass(frozen=True)
class Grid:
    """A packed format: a weight is `scale * level`, plus a minimum if it has one."""

    number: int
    """Its name in the C ABI."""
    bits: int
    lowest: int
    highest: int
    has_minimum: bool
    trials: tuple[tuple[float, float], ...]
    """The quantizer tries `level = round(x / extent * steps - shift)` for each (steps, shift)."""

    @property
    def header_bytes(self) -> int:
        return PANEL * 2 * (1 + self.has_minimum)

    @property
    def tile_bytes(self) -> int:
        """One block of each row of a panel."""
        return self.header_bytes + PANEL * BLOCK * self.bits // 8

    @property
    def steps(self) -> int:
        """The level to which ggml sends a block's extreme value."""
        return self.lowest if -self.lowest > self.highest else self.highest


GRIDS = {
    "int8": Grid(3, 8, -127, 127, False, tuple((127 - i, 0) for i in range(6))),
    "q4": Grid(4, 4, -8, 7, False, tuple((-7 - 0.4 * i, 0) for i in range(6))),
    "q4_min": Grid(
        5, 4, 0, 15, True, ((15, 0), (14.5, -0.5), (14.5, 0), (15.5, 0), (15.5, 0.5), (16, 0.5))
    ),
}
PACKED_FORMATS = tuple(GRIDS)

PLAIN_FORMATS = {"fp16": torch.float16, "bf16": torch.bfloat16}
DTYPE_NUMBERS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
"""The float types of the C ABI. A plain format has the number of its type."""


def grid_of(format: str) -> Grid:
    if not isinstance(format, str) or format not in GRIDS:
        raise FormatError(f"{format!r} is not a packed format. Choose from {', '.join(GRIDS)}.")
    return GRIDS[format]


def panel_bytes(format: str, cols: int) -> int:
    """Bytes in 16 rows of `cols` columns.

    >>> panel_bytes("q4", 64)
    576
    """
    if format in PLAIN_FORMATS:
        return PANEL * cols * 2
    return -(-cols // BLOCK) * grid_of(format).tile_bytes


def check_data(data: torch.Tensor, format: str, rows: int, cols: int) -> None:
    """Raises unless `data` is exactly the bytes of such a matrix."""
    if rows < 0 or cols < 0:
        raise FormatError(f"A matrix cannot be {rows} by {cols}.")
    if format in PLAIN_FORMATS:
        nbytes = rows * cols * 2
    else:
        nbytes = -(-rows // PANEL) * panel_bytes(format, cols)
    if data.dtype is not torch.uint8 or data.shape != (nbytes,) or not data.is_contiguous():
        raise FormatError(
            f"A {rows} by {cols} matrix in {format} is a contiguous uint8 tensor of shape "
            f"[{nbytes}], not {data.dtype} of shape {list(data.shape)} and strides "
            f"{list(data.stride())}."
        )
