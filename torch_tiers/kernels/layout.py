"""The stored formats and their sizes. csrc/layout.h says the same to the native library."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import ClassVar

import torch

from torch_tiers.errors import FormatError

PANEL = 16
"""Rows that are stored interleaved."""
WORD = 4
"""Neighbouring bytes that belong to one row."""
TILE = 32
"""Columns of a panel that are stored together."""
SUPER_BLOCK = 256
"""Columns that share an fp16 scale where blocks have sub-scales. A row's last may be shorter."""


@dataclass(frozen=True, kw_only=True)
class Grid:
    """A packed format: a weight is `scale * level`, plus a minimum if it has one.

    With `sub_bits`, a block's scale and minimum are small integers times those of its super-block.
    """

    number: int
    """Its name in the C ABI."""
    ggml_type: str
    """The type that holds the same values in a GGUF file."""
    bits: int
    block: int = TILE
    """Columns that share a scale."""
    lowest: int
    highest: int
    signed_codes: bool = False
    """Whether a code is the level in two's complement. Otherwise it counts up from `lowest`."""
    table: tuple[int, ...] = ()
    """The level of each code, where levels are not evenly spaced."""
    has_minimum: bool = False
    exponent_scales: bool = False
    """Whether a scale is the byte `e` of `2 ** (e - 128)`. Otherwise it is an fp16 number."""
    wide_scales: bool = False
    """Whether a span's scale is an fp32 number. Any sub-scales are then unsigned E4M3 codes."""
    float_codes: bool = False
    """Whether a code is an E4M3 float."""
    shared_cols: int = TILE
    """Columns that share a scale where there are no sub-scales."""
    sub_bits: int = 0
    sub_lowest: int = 0
    """Sub-scales and sub-minimums count up from here."""

    def __post_init__(self) -> None:
        if self.bits not in _PLANES or (self.signed_codes and self.bits != 8):
            raise FormatError(f"The kernels have no way to store such codes of {self.bits} bits.")
        if self.block not in (TILE, TILE // 2):
            raise FormatError(f"A block has 16 or 32 codes, not {self.block}.")
        if self.block < TILE and not self.sub_bits:
            raise FormatError("A block of 16 codes needs sub-scales.")

    @property
    def planes(self) -> tuple[int, ...]:
        """A code is cut into runs of so many bits, lowest first, each with lines of its own."""
        return _PLANES[self.bits]

    @property
    def code_offset(self) -> int:
        """What a stored code exceeds its level by."""
        return 0 if self.signed_codes or self.float_codes or self.table else -self.lowest

    @property
    def sub_highest(self) -> int:
        return self.sub_lowest + (1 << self.sub_bits) - 1

    @property
    def span(self) -> int:
        """Columns that share a header."""
        return SUPER_BLOCK if self.sub_bits else self.shared_cols

    @property
    def scale_dtype(self) -> torch.dtype:
        """Of the numbers in a header."""
        if self.exponent_scales:
            return torch.uint8
        return torch.float32 if self.wide_scales else torch.float16

    @property
    def header_bytes(self) -> int:
        """The scales and minimums of one span of a panel."""
        return PANEL * self.scale_dtype.itemsize * (1 + self.has_minimum)

    @property
    def sub_bytes(self) -> int:
        """The sub-scales and sub-minimums that open a tile."""
        return PANEL * self.sub_bits // 8 * (TILE // self.block) * (1 + self.has_minimum)

    @property
    def tile_bytes(self) -> int:
        """Without a header."""
        return self.sub_bytes + PANEL * TILE * self.bits // 8

    def panel_bytes(self, cols: int) -> int:
        return -(-cols // self.span) * self.header_bytes + -(-cols // TILE) * self.tile_bytes

    @property
    def steps(self) -> int:
        """The level to which ggml sends a block's extreme value."""
        return self.lowest if -self.lowest > self.highest else self.highest

    def round_(self, positions: torch.Tensor) -> torch.Tensor:
        """Moves each value to the nearest level, in place."""
        if self.table:
            levels, _ = _nearest_by_halves(self, positions.device)
            return positions.copy_(levels.take(self._halves(positions)))
        return positions.round_().clamp_(self.lowest, self.highest)

    def codes_of(self, levels: torch.Tensor) -> torch.Tensor:
        """The uint8 code of each level."""
        if self.table:
            return _nearest_by_halves(self, levels.device)[1].take(self._halves(levels))
        return (levels.to(torch.int8) + self.code_offset).view(torch.uint8)

    def levels_of(self, codes: torch.Tensor) -> torch.Tensor:
        """The float32 level of each uint8 code."""
        if self.float_codes:
            return e4m3_values(codes)
        if self.table:
            return _table_on(codes.device, self.table)[codes.int()]
        return (codes.view(torch.int8) - self.code_offset).float()

    def _halves(self, positions: torch.Tensor) -> torch.Tensor:
        """Half steps above the lowest level, rounded up. A table's levels meet at such steps."""
        return positions.clamp(self.lowest, self.highest).mul_(2).ceil_().long() - 2 * self.lowest


class Signs(enum.Enum):
    """Where a codebook's weight takes the bit that picks between a code's two levels."""

    NONE = enum.auto()
    EACH = enum.auto()
    EVEN = enum.auto()
    """Seven bits for eight weights, whose signs have even parity."""
    BY_ENTRY = enum.auto()
    BY_TILE = enum.auto()


@dataclass(frozen=True)
class CodebookGrid:
    """A packed format in which each `width` neighbours are one entry of a codebook of ggml's.

    A weight is `level * scale * (2 * sub_scale + 1) / divisor`. The **rest** of a row's tile is
    one integer: its indices' bits past the eighth, any signs that have no line, and its sub-scales.
    """

    number: int
    ggml_type: str
    width: int
    index_bits: int
    signs: Signs
    highest: int
    block: int
    sub_bits: int
    divisor: int

    span: ClassVar[int] = SUPER_BLOCK
    header_bytes: ClassVar[int] = 2 * PANEL

    @property
    def bits(self) -> int:
        """Of a weight's share of its index and signs, rounded down."""
        return self.index_bits // self.width + self.has_sign_line

    @property
    def has_sign_line(self) -> bool:
        return self.signs in (Signs.EACH, Signs.EVEN)

    @property
    def rest(self) -> tuple[tuple[int, int], ...]:
        """How many numbers of how many bits it has: of indices, of signs and of sub-scales."""
        indices = TILE // self.width
        signs = {Signs.BY_ENTRY: indices, Signs.BY_TILE: 1}.get(self.signs, 0)
        return (indices, self.index_bits - 8), (signs, 1), (TILE // self.block, self.sub_bits)

    @property
    def field_bits(self) -> int:
        """Of the rest, before a tile's lines. Even signs leave it four bits of their own line."""
        nibbles = -(-sum(count * bits for count, bits in self.rest) // 4)
        return 4 * (nibbles - (self.signs is Signs.EVEN))

    @property
    def tile_bytes(self) -> int:
        return PANEL * self.field_bits // 8 + PANEL * (
            TILE // self.width + WORD * self.has_sign_line
        )

    def panel_bytes(self, cols: int) -> int:
        return -(-cols // self.span) * self.header_bytes + -(-cols // TILE) * self.tile_bytes


def e4m3_values(codes: torch.Tensor) -> torch.Tensor:
    """The float32 value of each E4M3 code. Those of NaN give 480 and -480."""
    return _table_on(codes.device, _E4M3)[codes.int()]


@functools.cache
def _nearest_by_halves(grid: Grid, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The nearest level of a table and its code, for each value of `Grid._halves`."""
    halves = range(2 * grid.lowest, 2 * grid.highest + 1)
    levels = [min(sorted(grid.table), key=lambda level: abs(2 * level - n)) for n in halves]
    codes = [grid.table.index(level) for level in levels]
    return (
        torch.tensor(levels, dtype=torch.float32, device=device),
        torch.tensor(codes, dtype=torch.uint8, device=device),
    )


@functools.cache
def _table_on(device: torch.device, table: tuple[float, ...]) -> torch.Tensor:
    """It is kept, since a copy to a GPU waits for all that is queued there."""
    return torch.tensor(table, dtype=torch.float32, device=device)


_PLANES = {1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
# The levels of ggml's IQ4 types, and twice the values of the E2M1 floats of OCP's MX formats.
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_E4M3 = tuple(
    sign * (code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10)
    for sign in (1, -1)
    for code in range(128)
)

# fmt: off
GRIDS = {
    "int8": Grid(number=3, ggml_type="Q8_0", bits=8, lowest=-127, highest=127, signed_codes=True),
    "q4": Grid(number=4, ggml_type="Q4_0", bits=4, lowest=-8, highest=7),
    "q4_min": Grid(number=5, ggml_type="Q4_1", bits=4, lowest=0, highest=15, has_minimum=True),
    "q5": Grid(number=6, ggml_type="Q5_0", bits=5, lowest=-16, highest=15),
    "q5_min": Grid(number=7, ggml_type="Q5_1", bits=5, lowest=0, highest=31, has_minimum=True),
    "q2_k": Grid(
        number=8, ggml_type="Q2_K", bits=2, block=16, lowest=0, highest=3, has_minimum=True,
        sub_bits=4,
    ),
    "q3_k": Grid(
        number=9, ggml_type="Q3_K", bits=3, block=16, lowest=-4, highest=3,
        sub_bits=6, sub_lowest=-32,
    ),
    "q4_k": Grid(
        number=10, ggml_type="Q4_K", bits=4, lowest=0, highest=15, has_minimum=True, sub_bits=6,
    ),
    "q5_k": Grid(
        number=11, ggml_type="Q5_K", bits=5, lowest=0, highest=31, has_minimum=True, sub_bits=6,
    ),
    "q6_k": Grid(
        number=12, ggml_type="Q6_K", bits=6, block=16, lowest=-32, highest=31,
        sub_bits=8, sub_lowest=-128,
    ),
    "iq4_nl": Grid(number=13, ggml_type="IQ4_NL", bits=4, lowest=-127, highest=113, table=_IQ4),
    "iq4_xs": Grid(
        number=14, ggml_type="IQ4_XS", bits=4, lowest=-127, highest=113, table=_IQ4,
        sub_bits=6, sub_lowest=-32,
    ),
    "mxfp4": Grid(
        number=15, ggml_type="MXFP4", bits=4, lowest=-12, highest=12, table=_E2M1,
        exponent_scales=True,
    ),
}
"""The formats that have a quantizer."""

_NVFP4 = Grid(
    number=19, ggml_type="NVFP4", bits=4, block=16, lowest=-12, highest=12, table=_E2M1,
    wide_scales=True, sub_bits=8,
)
IMPORTED_GRIDS: dict[str, Grid | CodebookGrid] = {
    "q1_0": Grid(
        number=16, ggml_type="Q1_0", bits=1, lowest=-1, highest=1, table=(-1, 1), shared_cols=128,
    ),
    "q2_0": Grid(number=17, ggml_type="Q2_0", bits=2, lowest=-1, highest=2, shared_cols=64),
    "tq2_0": Grid(number=18, ggml_type="TQ2_0", bits=2, lowest=-1, highest=2, shared_cols=256),
    "nvfp4": _NVFP4,
    "nvfp4_scaled": _NVFP4,
    "fp8": Grid(
        number=20, ggml_type="F8_E4M3", bits=8, lowest=-120, highest=120, float_codes=True,
        wide_scales=True, shared_cols=128,
    ),
    #             number, type, width, index bits, signs, highest, block, sub bits, divisor
    "tq1_0":   CodebookGrid(21, "TQ1_0",   8, 13, Signs.NONE,     1,  32, 0, 1),
    "iq1_s":   CodebookGrid(22, "IQ1_S",   8, 11, Signs.BY_TILE,  9,  32, 3, 8),
    "iq1_m":   CodebookGrid(23, "IQ1_M",   8, 11, Signs.BY_ENTRY, 9,  16, 3, 8),
    "iq2_xxs": CodebookGrid(24, "IQ2_XXS", 8, 8,  Signs.EVEN,     43, 32, 4, 8),
    "iq2_xs":  CodebookGrid(25, "IQ2_XS",  8, 9,  Signs.EVEN,     43, 16, 4, 8),
    "iq2_s":   CodebookGrid(26, "IQ2_S",   8, 10, Signs.EACH,     43, 16, 4, 8),
    "iq3_xxs": CodebookGrid(27, "IQ3_XXS", 4, 8,  Signs.EVEN,     62, 32, 4, 4),
    "iq3_s":   CodebookGrid(28, "IQ3_S",   4, 9,  Signs.EACH,     15, 32, 4, 1),
}
"""The formats that only hold what somebody else has quantized."""
# fmt: on
ALL_GRIDS = GRIDS | IMPORTED_GRIDS
FIRST_FORMATS = ("int8", "q4", "q4_min")
"""Those of the first version of the stored file."""
PACKED_FORMATS = tuple(GRIDS)

PLAIN_FORMATS = {"fp16": torch.float16, "bf16": torch.bfloat16}
DTYPE_NUMBERS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
"""The float types of the C ABI. A plain format has the number of its type."""


def grid_of(format: str) -> Grid:
    if not isinstance(format, str) or format not in GRIDS:
        is_known = isinstance(format, str) and format in IMPORTED_GRIDS
        fault = "has no quantizer" if is_known else "is not a packed format"
        raise FormatError(f"{format!r} {fault}. Choose from {', '.join(GRIDS)}.")
    return GRIDS[format]


def panel_bytes(format: str, cols: int) -> int:
    """Bytes in 16 rows of `cols` columns.

    >>> panel_bytes("q4", 64)
    576
    """
    if format in PLAIN_FORMATS:
        return PANEL * cols * 2
    return (IMPORTED_GRIDS.get(format) or grid_of(format)).panel_bytes(cols)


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
