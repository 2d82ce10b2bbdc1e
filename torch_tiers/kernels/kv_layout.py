"""The bytes of a KV cache's pages, and plain torch that writes and reads them on any device.

`csrc/program/kv_layout.h` describes a panel, and `csrc/generic/kv_panels.h` is the native side.
"""

from __future__ import annotations

import array
import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers._base.units import round_up
from torch_tiers.kernels.layout import DTYPE_NUMBERS, GRIDS

PANEL_TOKENS = 16
TILE_TOKENS = 64
"""Attention takes this many keys at a time, and a page holds whole tiles."""
KV_FORMATS = ("fp16", "int8", "q4")
_BLOCK = 32
_SCALE = torch.bfloat16  # It has fp32's range.
_Q4_GRID = GRIDS["iq4_nl"]
_Q4_TRIALS = (-136.0, -124.0, -112.0, 112.0, 124.0, 136.0)


@dataclass(frozen=True)
class KvLayout:
    """One head's keys and values of `dtype`, stored in `format` or else as they are.

    Panels are uint8 tensors of `[..., count, panel_bytes]`.
    """

    format: str | None
    dtype: torch.dtype
    key_width: int
    value_width: int
    """It is 0 for an indexer's keys, and for a latent without a rotated part."""
    exact: tuple[int, ...] = ()
    """The features of a key that are kept in `dtype`, so that their size coarsens no other."""

    @property
    def is_packed(self) -> bool:
        return self.format in ("int8", "q4")

    @functools.cached_property
    def is_rounded(self) -> bool:
        """Floats of 16 bits would gain nothing by "fp16", and stay as they are."""
        return self.is_packed or (self.format is not None and self.dtype.itemsize > 2)

    @functools.cached_property
    def number(self) -> int:
        """The format, as the native library names it."""
        return GRIDS[str(self.format)].number if self.is_packed else DTYPE_NUMBERS[self._element]

    @functools.cached_property
    def exact_table(self) -> array.array[int]:
        """`exact`, for the native library to read."""
        return array.array("q", self.exact)

    @functools.cached_property
    def panel_bytes(self) -> int:
        return sum(self._section_bytes)

    def write(self, panels: Tensor, start: int, keys: Tensor, values: Tensor) -> None:
        """Stores `[..., tokens, width]` keys and values, from token `start` of the panels on."""
        end = start + keys.shape[-2]
        where: tuple[Any, ...]
        if start % PANEL_TOKENS == end % PANEL_TOKENS == 0:  # Whole panels need no indices.
            where = ..., slice(start // PANEL_TOKENS, end // PANEL_TOKENS), slice(None), slice(None)
            keys, values = (each.unflatten(-2, (-1, PANEL_TOKENS)) for each in (keys, values))
        else:
            places = torch.arange(start, end, device=panels.device)
            where = ..., places // PANEL_TOKENS, places % PANEL_TOKENS, slice(None)
        if self.exact:
            features = torch.tensor(self.exact, device=panels.device)
            self._exact_view(panels)[where] = keys.index_select(-1, features)
            keys = keys.index_fill(-1, features, 0)
        for (elements, scales), rows in zip(self._views(panels), (keys, values), strict=True):
            if not rows.shape[-1]:
                continue
            rows = F.pad(rows, (0, self._padded(rows.shape[-1]) - rows.shape[-1]))
            if self.is_packed:
                elements[where], scales[where] = self._round(hadamard(rows.float()))
            elif self.is_rounded:
                elements[where], scales[where] = _round_to_fp16(rows.float())
            else:
                elements[where] = rows

    def read(self, panels: Tensor, half: int) -> Tensor:
        """All keys (`half` 0) or values (1) as `[..., tokens, width]`. It may be a view."""
        if half and not self.value_width:
            shape = *panels.shape[:-2], panels.shape[-2] * PANEL_TOKENS, 0
            return panels.new_empty(shape, dtype=self.dtype)
        elements, scales = self._views(panels)[half]
        if self.is_rounded:
            blocks = elements.unflatten(-1, (scales.shape[-1], -1))
            if self.format == "q4":
                codes = torch.cat((blocks & 15, blocks >> 4 & 15), -1)
                blocks = _Q4_GRID.levels_of(codes)
            elements = (blocks * scales.float()[..., None]).flatten(-2)
        if self.is_packed:
            elements = hadamard(elements)
        rows = elements[..., : (self.key_width, self.value_width)[half]].to(self.dtype)
        if self.exact and half == 0:
            features = torch.tensor(self.exact, device=panels.device)
            rows.index_copy_(-1, features, self._exact_view(panels))
        return rows.flatten(-3, -2)

    @property
    def _element(self) -> torch.dtype:
        return torch.int8 if self.is_packed else torch.float16 if self.is_rounded else self.dtype

    def _padded(self, width: int) -> int:
        return round_up(width, _BLOCK if self.is_packed else PANEL_TOKENS)

    @functools.cached_property
    def _section_bytes(self) -> list[int]:
        widths = [self._padded(width) for width in (self.key_width, self.value_width)]
        bits = 4 if self.format == "q4" else 8 * self._element.itemsize
        scales = [width // _BLOCK if self.is_packed else self.is_rounded for width in widths]
        token_bytes = (
            *(width * bits // 8 for width in widths),
            *(count * _SCALE.itemsize for count in scales),
            len(self.exact) * self.dtype.itemsize,
        )
        return [PANEL_TOKENS * nbytes for nbytes in token_bytes]

    def _views(self, panels: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The elements and scales of the keys and of the values, as `[..., count, token, any]`."""
        keys, values, *scales, _ = panels.split(self._section_bytes, -1)
        values = values.view(self._element).unflatten(-1, (PANEL_TOKENS, -1))
        if self.is_rounded:
            scales = [_by_token(each, _SCALE) for each in scales]
        return [(_by_token(keys, self._element), scales[0]), (values, scales[1])]

    def _exact_view(self, panels: Tensor) -> Tensor:
        return _by_token(panels[..., -self._section_bytes[-1] :], self.dtype)

    def _round(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        blocks = rows.unflatten(-1, (-1, _BLOCK))
        peaks = blocks.abs().amax(-1, keepdim=True)
        scales = (_q4_scales(blocks, peaks) if self.format == "q4" else peaks / 127).to(_SCALE)
        positions = (blocks / scales).nan_to_num_(0, 0, 0)
        if self.format == "q4":
            low, high = _Q4_GRID.codes_of(positions).chunk(2, -1)
            codes = (low | high << 4).view(torch.int8)
        else:
            codes = positions.round_().clamp_(-127, 127).to(torch.int8)
        return codes.flatten(-2), scales.squeeze(-1)


def _by_token(section: Tensor, dtype: torch.dtype) -> Tensor:
    return section.view(dtype).unflatten(-1, (-1, PANEL_TOKENS)).mT


def _round_to_fp16(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row is scaled by the power of two that puts its largest value between 2^14 and 2^15."""
    exponents = rows.abs().amax(-1, keepdim=True).view(torch.int32) >> 23 & 255
    scales = (exponents.clamp(min=15) - 14 << 23).view(torch.float32)
    return (rows / scales).half(), scales.to(_SCALE)


def hadamard(rows: Tensor) -> Tensor:
    """Turns fp32 rows by an orthogonal matrix that is its own inverse.

    Sums of pairs, unlike a matrix product, give a row the same bits among any others.
    """
    width = rows.shape[-1]
    size = width & -width
    runs = rows.unflatten(-1, (-1, size))
    for _ in range(size.bit_length() - 1):
        first, second = runs.chunk(2, -1)
        runs = torch.stack((first + second, first - second), -1).flatten(-2)
    return runs.flatten(-2) * size**-0.5


def _q4_scales(blocks: Tensor, peaks: Tensor) -> Tensor:
    """Tries the largest value at several levels near either end, and fits the scale to the best."""
    best, scales = torch.zeros_like(peaks), peaks / 127
    for level in _Q4_TRIALS:
        levels = _Q4_GRID.round_((blocks * (level / peaks)).nan_to_num_(0, 0, 0))
        products = (levels * blocks).sum(-1, keepdim=True)
        fitted = products / levels.square().sum(-1, keepdim=True)
        fit = fitted * (products / peaks)
        is_better = fit > best
        best = torch.where(is_better, fit, best)
        scales = torch.where(is_better, fitted, scales)
    return scales
