"""The stored formats and their sizes. csrc/layout.h says the same to the native library."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from torch_tiers.errors import FormatError

PANEL = 16
"""Rows that are stored interleaved."""
WORD = 4
"""Neighbouring bytes that belong to one row."""

Trials = tuple[tuple[float, float], ...]


@dataclass(frozen=True, kw_only=True)
class Grid:
    """A packed format: a weight is `scale * level`, plus a minimum if it has one."""

    number: int
    """Its name in the C ABI."""
    bits: int
    block: int
    """Columns that share a scale."""
    lowest: int
    highest: int
    signed_codes: bool = False
    """Whether a code is the level in two's complement. Otherwise it counts up from `lowest`."""
    has_minimum: bool = False
    trials: Trials
    """The quantizer tries `level = round(x / extent * steps - shift)` for each (steps, shift)."""
    priced_trials: Trials = ()
    """The same for calibration. They reach further: a quiet column's outlier is worth clipping."""

    def __post_init__(self) -> None:
        if 8 % self.bits or (self.signed_codes and self.codes_per_byte > 1):
            raise FormatError(f"The kernels have no way to store such codes of {self.bits} bits.")
        if self.block % (self.codes_per_byte * WORD):
            raise FormatError(f"A block of {self.block} codes does not fill whole words.")

    @property
    def codes_per_byte(self) -> int:
        """A block is cut into so many runs of columns, and the first has each byte's low bits."""
        return 8 // self.bits

    @property
    def code_offset(self) -> int:
        """What a stored code exceeds its level by."""
        return 0 if self.signed_codes else -self.lowest

    @property
    def header_bytes(self) -> int:
        return PANEL * 2 * (1 + self.has_minimum)

    @property
    def tile_bytes(self) -> int:
        """One block of each row of a panel."""
        return self.header_bytes + PANEL * self.block * self.bits // 8

    @property
    def steps(self) -> int:
        """The level to which ggml sends a block's extreme value."""
        return self.lowest if -self.lowest > self.highest else self.highest

    def round_(self, positions: torch.Tensor) -> torch.Tensor:
        """Moves each value to the nearest level, in place."""
        return positions.round_().clamp_(self.lowest, self.highest)


GRIDS = {
    "int8": Grid(
        number=3,
        bits=8,
        block=32,
        lowest=-127,
        highest=127,
        signed_codes=True,
        trials=tuple((127 - i, 0) for i in range(6)),
    ),
    "q4": Grid(
        number=4,
        bits=4,
        block=32,
        lowest=-8,
        highest=7,
        trials=tuple((-7 - 0.4 * i, 0) for i in range(6)),
        priced_trials=tuple((-6.8 - 0.4 * i, 0) for i in range(9)),
    ),
    "q4_min": Grid(
        number=5,
        bits=4,
        block=32,
        lowest=0,
        highest=15,
        has_minimum=True,
        trials=((15, 0), (14.5, -0.5), (14.5, 0), (15.5, 0), (15.5, 0.5), (16, 0.5)),
        priced_trials=tuple((n, (n - 15) * s) for n in (14.5, 16, 17.5) for s in (0, 0.5, 1)),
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
    grid = grid_of(format)
    return -(-cols // grid.block) * grid.tile_bytes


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
