"""A stack of experts whose gates are in one format and whose ups are in another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiers.kernels import PANEL
from torch_tiers.quant.codecs.base import Codec, Loss, Product, tile_rows
from torch_tiers.quant.codecs.imported import no_quantizer


@dataclass(frozen=True, kw_only=True)
class HalvesCodec(Codec):
    """A panel is a whole matrix of the stack: `half_rows` rows in each of the two `parts`.

    A source's matrix has each row of the first part followed by the same row of the second.
    """

    parts: tuple[Codec, Codec]
    half_rows: int

    has_product = can_fuse = True
    file_version = 3

    @classmethod
    def of(cls, first: Codec, second: Codec, half_rows: int, stand_in: Codec) -> HalvesCodec | None:
        """None unless both are single types of ggml's, and the halves are whole panels of them."""
        if half_rows <= 0 or half_rows % PANEL or not (first.ggml_type and second.ggml_type):
            return None
        name = f"{first.name}+{second.name}/{half_rows}"
        bits, block = min(first.bits, second.bits), max(first.block, second.block)
        return cls(name, bits, block, stand_in=stand_in, parts=(first, second), half_rows=half_rows)

    @property
    def number(self) -> int:
        return self.parts[0].number | self.parts[1].number << 8 | self.half_rows // PANEL << 16

    @property
    def panel_rows(self) -> int:
        return 2 * self.half_rows

    def panel_bytes(self, cols: int) -> int:
        return sum(self._half_bytes(cols))

    def halves(self, data: Tensor, cols: int) -> Iterator[tuple[Codec, Tensor, slice]]:
        """Each half of each matrix in turn: its format, its bytes and its rows."""
        sizes = self._half_bytes(cols) * (data.numel() // self.panel_bytes(cols))
        for index, half in enumerate(data.split(sizes)):
            rows = slice(index * self.half_rows, (index + 1) * self.half_rows)
            yield self.parts[index % 2], half, rows

    def encode(self, values: Tensor, loss: Loss) -> Tensor:
        raise no_quantizer(self)

    def decode(self, data: Tensor, out: Tensor) -> None:
        for part, half, rows in self.halves(data, out.shape[1]):
            part.decode(half, out[rows])

    def multiplies(self, dtype: torch.dtype, tokens: int) -> bool:
        return all(part.multiplies(dtype, tokens) for part in self.parts)

    def product(self, data: Tensor, rows: int, cols: int) -> Product:
        halves = self.halves(data, cols)
        return _Products([(x.product(half, self.half_rows, cols), own) for x, half, own in halves])

    def multiplies_gradient(self, x: Tensor) -> bool:
        return all(part.multiplies_gradient(x) for part in self.parts)

    def add_gradient(self, data: Tensor, x: Tensor, out: Tensor) -> None:
        for part, half, rows in self.halves(data, out.shape[1]):
            part.add_gradient(half, x[:, rows], out)

    def from_source(self, rows: Tensor, cols: int) -> Tensor:
        widths, panels = [part.ggml_row_bytes(cols) for part in self.parts], []
        for matrix in rows.reshape(-1, self.half_rows, sum(widths)):
            for part, half in zip(self.parts, matrix.split(widths, 1), strict=True):
                panels += [part.from_ggml(tile, cols) for tile in half.split(tile_rows(cols))]
        return torch.cat(panels)

    def _half_bytes(self, cols: int) -> list[int]:
        return [self.half_rows // PANEL * part.panel_bytes(cols) for part in self.parts]


class _Products(NamedTuple):
    """Products side by side, each with its columns of the result."""

    parts: list[tuple[Product, slice]]

    def linear(self, x: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        features = self.parts[-1][1].stop
        out = x.new_empty(*x.shape[:-1], features) if out is None else out
        flat = out.view(-1, features)
        for product, own in self.parts:
            product.linear(x, None if bias is None else bias[own], flat[:, own])
        return out
