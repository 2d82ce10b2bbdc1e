"""What the Triton kernels of a decoder program are compiled for, and what a pass tells them."""

from __future__ import annotations

import enum
import struct
from typing import NamedTuple

import torch

from torch_tiers._base.units import round_up
from torch_tiers.kernels.kv_layout import PANEL_TOKENS, TILE_TOKENS, KvLayout
from torch_tiers.kernels.layout import GRIDS, TILE

MOST_ROWS = 256
MOST_OPS = MOST_VECTORS = 8
"""In one launch of the row kernel. The vectors are the ops' weights."""
MOST_MATRICES = 3
"""In one launch of a product."""
MOST_ROW_COLS = 16384
"""What an op of the row kernel may take at once."""
MOST_QUERY_VALUES = 8192
"""Of the queries that share a key head."""
SPLITS = 16
"""So many programs share the keys of a head, a tile each in turn."""


class Field(enum.IntEnum):
    """A pass's inputs are int64s, `MOST_ROWS` for each of these. Each row's path follows."""

    TOKEN = 0
    PICK = enum.auto()  # The rows that go through the head.
    POSITION = enum.auto()  # Counted in its cache.
    PLACE = enum.auto()  # Its position as the model counts it.
    SLOT = enum.auto()  # Where its key is stored. In a tree, that may lie after its position.
    TREE_START = enum.auto()  # From this position on, its path gives the slots.
    PAST = enum.auto()  # The tokens in its cache.
    KNOWN = enum.auto()  # The rows of its tree that earlier passes have run.
    ENDS = enum.auto()  # Whether recurrent states are to become those after it.
    PAGE_TABLE = enum.auto()  # The address of [layers, pages] addresses.
    LAYER_PAGES = enum.auto()
    ANGLES = enum.auto()  # The address of its cosines and sines, in float32.
    PATHS = enum.auto()


class Area(enum.IntEnum):
    """The buffers, which each have a row for every token."""

    HIDDEN = 0
    ROW = enum.auto()
    WIDE = enum.auto()  # In float32, as are the next two.
    EXCHANGE = enum.auto()  # What goes to the CPU, and what comes back.
    LOGITS = enum.auto()


class RowCode(enum.IntEnum):
    """Those up to `ROUND` are the program's own ops."""

    NORM = 0
    ACTIVATE = enum.auto()
    ADD = enum.auto()
    SCALE = enum.auto()
    ROTATE = enum.auto()  # The angles begin at `offset`.
    STORE = enum.auto()
    ROUTE = enum.auto()  # `number` picks.
    PICK = enum.auto()  # The same, from the best `kept` of `offset` runs of the scores.
    GATHER = enum.auto()
    ROUND = enum.auto()  # A row has `number` tiles. With `kind`, each group is a token of its own.
    JOIN = enum.auto()  # Of the splits of attention.
    CLAMPED_GATE = enum.auto()  # Gates and ups alternate in `x`.
    MIX = enum.auto()  # The sum of `number` results, `offset` apart, by the weights `other`.


class RowOp(NamedTuple):
    """An op on `groups` runs of `cols` in a token's row. One program takes one run."""

    code: int
    groups: int
    cols: int
    out: int = -1
    out_col: int = 0
    out_stride: int = 0
    x: int = -1
    x_col: int = 0
    x_stride: int = 0
    other: int = -1
    other_col: int = 0
    other_stride: int = 0
    kind: int = 0
    number: int = 0
    offset: int = 0
    weight: int = -1
    second: int = -1
    scale: float = 1.0
    limit: float = 0.0
    form: int = 0
    kept: int = 0
    block: int = 0
    """The power of two that holds `cols`."""


class PageFormat(enum.IntEnum):
    PLAIN = 0
    FP16 = enum.auto()
    INT8 = enum.auto()
    Q4 = enum.auto()


class Pages(NamedTuple):
    """A layer's pages, as csrc/program/kv_layout.h lays them out. Exact features are left out."""

    format: int = 0
    heads: int = 0
    tokens: int = 0
    width: int = 0
    padded: int = 0
    block: int = 0
    row_bytes: int = 0
    scales: int = 0
    scale_block: int = 0
    turns: int = 0
    """The stages of the Hadamard transform."""
    has_exact: bool = False
    splits: int = 0
    # Four levels of `Q4` each, as signed bytes.
    table_0: int = 0
    table_1: int = 0
    table_2: int = 0
    table_3: int = 0
    beside: int = 0
    """The width of the values, if it is not the keys'. Such pages are not rounded."""

    @classmethod
    def of(cls, layout: KvLayout, heads: int, tokens: int) -> Pages:
        format = PageFormat[str(layout.format).upper() if layout.is_rounded else "PLAIN"]
        padded = round_up(layout.key_width, TILE if layout.is_packed else PANEL_TOKENS)
        block, bits = power_of_two(padded), (8 * layout.dtype.itemsize, 16, 8, 4)[format]
        scales = (padded // TILE, block // TILE) if layout.is_packed else (layout.is_rounded + 0, 1)
        turns = (padded & -padded).bit_length() - 1 if layout.is_packed else 0
        sizes = heads, tokens, layout.key_width, padded, block, padded * bits // 8, *scales, turns
        table = struct.unpack("<4i", struct.pack("16b", *GRIDS["iq4_nl"].table))
        beside = layout.value_width * (layout.value_width != layout.key_width)
        return cls._make((int(format), *sizes, bool(layout.exact), SPLITS, *table, beside))


class Queries(NamedTuple):
    """Where one layer's queries lie in `Area.ROW`, and how they attend."""

    col: int
    stride: int
    heads: int
    window: int
    scale: float
    cap: float
    latent_col: int = -1
    """Unless negative, their part that meets a latent lies from here on in `Area.WIDE`."""


class Heads(NamedTuple):
    """Each has `cols` features in `Area.ROW`, a latent in `Area.WIDE`, and `rows` of a matrix."""

    heads: int
    col: int
    stride: int
    cols: int
    latent_col: int
    rank: int
    rows: int


class Recurrence(NamedTuple):
    """A gated delta net. Its queries, keys and values lie in turn in `cols` of `Area.ROW`.

    Without `heads` it is a bare convolution, whose results go to `gates_col`.
    """

    x_col: int
    cols: int
    gates_col: int
    taps: int
    key_heads: int
    heads: int
    key_width: int
    value_width: int
    scale: float
    epsilon: float
    row_cols: int


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def tile_keys(pages: Pages, dtype: torch.dtype, has_tensor_cores: bool) -> int:
    """How many keys a program takes at a time, so that they fit in its registers."""
    if dtype is torch.float32 or not has_tensor_cores:
        return PANEL_TOKENS
    return min(max(8192 // pages.block, PANEL_TOKENS), TILE_TOKENS)


def token_places(layout: KvLayout) -> list[int]:
    """Where in a panel each byte of its first token lies, and then each one's step to the next."""
    pages, size = Pages.of(layout, 1, TILE_TOKENS), layout.dtype.itemsize
    element = max(pages.row_bytes // pages.padded, 1)
    # A section has so many runs of bytes for each token, and each such run for all tokens in turn.
    value_bytes = round_up(pages.beside, PANEL_TOKENS) * element or pages.row_bytes
    sections = (pages.row_bytes // element, element), (1, value_bytes), (2 * pages.scales, 2)
    places: list[int] = []
    steps, start = [], 0
    for runs, nbytes in *sections, (len(layout.exact), size):
        for _ in range(runs):
            places += range(start, start + nbytes)
            steps += [nbytes] * nbytes
            start += PANEL_TOKENS * nbytes
    return places + steps
