"""What a format must say of itself, and what it may offer besides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from torch_tiers.kernels import PANEL

FEW_TOKENS = 8
"""Up to here a product is bound by memory, and its result too small to matter to a budget."""

_TILE_ELEMENTS = 1 << 20
_WHOLE_BLOCKS = 256  # A width that no format pads.


def tile_rows(cols: int) -> int:
    """How many rows are held unpacked at a time."""
    return max(_TILE_ELEMENTS // cols // PANEL, 1) * PANEL


@dataclass
class Loss:
    """What rounding has cost so far."""

    squared_error: float = 0.0
    squared_norm: float = 0.0

    def add(self, error: Tensor, exact: Tensor) -> None:
        self.squared_error += float(torch.linalg.vector_norm(error)) ** 2
        self.squared_norm += float(torch.linalg.vector_norm(exact)) ** 2

    @property
    def relative(self) -> float:
        return math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else 0.0


class Product(Protocol):
    """Stored rows, ready to be multiplied."""

    def linear(self, x: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """`x @ rows.T + bias` in the dtype of `x`. `out` is [tokens, rows]."""


@dataclass(frozen=True)
class FixedScales:
    """Rows whose scales are settled and whose levels are left to calibration.

    A weight will be `scale * level + minimum`, with the numbers of its row and block.
    """

    scales: Tensor
    """[rows, blocks] in float32, exactly as decoding will see them."""
    minimums: Tensor
    round_: Callable[[Tensor], Tensor]
    """Moves each value to the nearest level, in place."""
    pack: Callable[[Tensor], Tensor]
    """Gives the bytes of whole panels from levels [rows, cols]."""


@dataclass(frozen=True)
class Codec(ABC):
    """The one owner of a format. Other code asks what a codec can do, and never which it is.

    A matrix is stored as panels of `panel_rows` rows, each of the same size, and a last panel is
    padded. `panel_bytes`, `encode` and `decode` are all that a format needs.
    """

    name: str
    """What callers ask for and stored files hold, so its meaning never changes."""
    bits: int
    """Of one weight's code, without its share of the scales."""
    block: int
    """Neighbouring weights that share a scale."""
    dtype: torch.dtype | None = None
    """The dtype of a float format's values. A packed format has none."""
    for_tables: str | None = None
    """The format that embeddings and the output head take instead, as they suffer most."""
    noise: float | None = None
    """The squared error over the squared norm, for normal weights. `auto` needs it to choose."""
    ggml_type: str | None = None
    """The GGUF type of the same values, if it has `from_ggml` and `to_ggml`."""
    stand_in: Codec | None = None
    """The format that takes new values, where this one has no quantizer and `encode` raises."""

    has_product: ClassVar[bool] = False
    """Without one it is decoded a tile at a time for every product, and the report says so."""
    can_calibrate: ClassVar[bool] = False
    """Whether it has `fix_scales`."""
    can_fuse: ClassVar[bool] = False
    """Whether the native decoder program reads its bytes, by `number`."""
    file_version: ClassVar[int] = 2
    """The first version of the stored file that could hold a format of this kind."""

    @property
    def packed(self) -> bool:
        return self.dtype is None

    @property
    def number(self) -> int:
        """Its name in the native library, which is from then on ready for it."""
        raise NotImplementedError(f"The native library does not know {self.name}.")

    @property
    def panel_rows(self) -> int:
        return PANEL if self.packed else 1

    @property
    def vector_cols(self) -> int:
        """The width of the rows that a vector is cut into."""
        return self.block

    @abstractmethod
    def panel_bytes(self, cols: int) -> int: ...

    def weights_in(self, nbytes: int) -> int:
        """How many weights so many bytes hold, if none is spent on padding."""
        return nbytes * self.panel_rows * _WHOLE_BLOCKS // self.panel_bytes(_WHOLE_BLOCKS)

    @abstractmethod
    def encode(self, values: Tensor, loss: Loss) -> Tensor:
        """The bytes of the panels that hold `values`, as a flat uint8 tensor. Adds to `loss`.

        Raises FormatError for values that the format cannot hold.
        """

    @abstractmethod
    def decode(self, data: Tensor, out: Tensor) -> None:
        """Unpacks whole panels into `out`, which has as many rows as they hold without padding."""

    def gather(
        self, data: Tensor, rows: int, cols: int, indices: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """The rows at `indices`, which are flat and in range, of the matrix in `data`."""
        height, panels = self.panel_rows, data.view(-1, self.panel_bytes(cols))
        out = data.new_empty((len(indices), cols), dtype=dtype)
        step = max(tile_rows(cols) // height, 1)
        for start in range(0, len(indices), step):
            wanted = indices[start : start + step]
            tile = out.new_empty(len(wanted), height, cols)
            self.decode(panels[wanted // height].view(-1), tile.view(-1, cols))
            places = torch.arange(len(wanted), device=data.device)
            out[start : start + step] = tile[places, wanted % height]
        return out

    def multiplies(self, dtype: torch.dtype, tokens: int) -> bool:
        """Whether `product` is the way to multiply by so many tokens of `dtype`."""
        return self.has_product

    def product(self, data: Tensor, rows: int, cols: int) -> Product:
        """The matrix in `data`, not copied. It is kept for as long as `data` stays in memory."""
        raise NotImplementedError(f"{self.name} has no product.")

    def multiplies_gradient(self, x: Tensor) -> bool:
        """Whether `add_gradient` takes `x`. Otherwise backward decodes a tile at a time."""
        return False

    def add_gradient(self, data: Tensor, x: Tensor, out: Tensor) -> None:
        """`out += x @ rows` in float32, within 1%. Rows come in runs of a multiple of 32."""
        raise NotImplementedError(f"{self.name} has no product for gradients.")

    def from_ggml(self, blocks: Tensor, cols: int) -> Tensor:
        """Whole panels with the very values of uint8 [rows, row_bytes] of `ggml_type`."""
        raise NotImplementedError(f"{self.name} is no type of ggml's.")

    def ggml_row_bytes(self, cols: int) -> int:
        """Of a row in `ggml_type`."""
        raise NotImplementedError(f"{self.name} is no type of ggml's.")

    def from_source(self, rows: Tensor, cols: int) -> Tensor:
        """The same from rows as an importer gives them, which is as ggml has them if it does."""
        return self.from_ggml(rows, cols)

    def to_ggml(self, data: Tensor, rows: int, cols: int) -> Tensor:
        """The inverse of `from_ggml`. Raises FormatError unless rows are whole blocks of ggml's."""
        raise NotImplementedError(f"{self.name} is no type of ggml's.")

    def fix_scales(self, values: Tensor, prices: Tensor) -> FixedScales:
        """The scales for float32 rows, where a column's squared error counts `prices` times."""
        raise NotImplementedError(f"{self.name} cannot be calibrated.")
