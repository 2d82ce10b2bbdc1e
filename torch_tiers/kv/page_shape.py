"""How large the pages of one layer are."""

from __future__ import annotations

import mmap
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from torch_tiers._base.units import KiB, round_up
from torch_tiers.kernels import library
from torch_tiers.kernels.decoder import MOST_HEAD_WIDTH
from torch_tiers.kernels.kv_layout import PANEL_TOKENS, TILE_TOKENS, KvLayout
from torch_tiers.kernels.layout import DTYPE_NUMBERS
from torch_tiers.kv.key_bias import KeyBias

# A page is one read when it has spilled. But each layer keeps one in memory, to write to.
_PAGE_BYTES = 512 * KiB
# Off the CPU an op's launch costs more than its work, so several pages are unpacked at once.
_GPU_RUN_VALUES = 1 << 20
_UNPACKING_BYTES_PER_VALUE = 20


@dataclass(frozen=True)
class PageShape:
    """A page holds `tokens` for each of `heads` in each sample."""

    layout: KvLayout
    batch: int
    heads: int
    tokens: int

    @classmethod
    def of(cls, layout: KvLayout, batch: int, heads: int, window: int | None) -> PageShape:
        tile_bytes = batch * heads * layout.panel_bytes * TILE_TOKENS // PANEL_TOKENS
        tiles = _PAGE_BYTES // tile_bytes
        # A window frees a page only once it has passed all of it.
        tiles = tiles if window is None else min(tiles, window // (4 * TILE_TOKENS))
        return _shared(layout, batch, heads, max(tiles, 1) * TILE_TOKENS)

    @classmethod
    def holding(
        cls,
        keys: Tensor,
        values: Tensor,
        format: str | None,
        window: int | None,
        bias: KeyBias | None = None,
    ) -> PageShape:
        layout = KvLayout(format, keys.dtype, keys.shape[3], values.shape[3])
        if bias is not None and layout.is_rounded:
            layout = replace(layout, exact=bias.large_features(layout.key_width))
        return cls.of(layout, keys.shape[0], keys.shape[1], window)

    @cached_property
    def nbytes(self) -> int:
        return self.batch * self.heads * self.tokens // PANEL_TOKENS * self.layout.panel_bytes

    def is_native_on(self, device: torch.device) -> bool:
        layout = self.layout
        is_even = layout.key_width == layout.value_width <= MOST_HEAD_WIDTH
        is_known = is_even and layout.dtype in DTYPE_NUMBERS and device.type == "cpu"
        return is_known and library.load() is not None

    def run_pages(self, device: torch.device) -> int:
        """How many pages plain torch unpacks at once."""
        return 1 if device.type == "cpu" else max(_GPU_RUN_VALUES // self._values(self.tokens), 1)

    def unpacking_bytes(self, length: int, device: torch.device) -> int:
        """What that holds beside its result."""
        size = (
            _UNPACKING_BYTES_PER_VALUE if self.layout.is_rounded else 3 * self.layout.dtype.itemsize
        )
        return size * self._values(min(self.run_pages(device) * self.tokens, length))

    def filled_bytes(self, tokens: int) -> int:
        """The RAM that a page takes once its first `tokens` are written."""
        head_bytes = round_up(-(-tokens // PANEL_TOKENS) * self.layout.panel_bytes, mmap.PAGESIZE)
        return min(self.batch * self.heads * head_bytes, self.nbytes)

    def panels(self, data: Tensor) -> Tensor:
        """A page's bytes as `[batch, heads, panels, panel_bytes]`."""
        return data.view(self.batch, self.heads, -1, self.layout.panel_bytes)

    def _values(self, tokens: int) -> int:
        return (
            self.batch * self.heads * tokens * max(self.layout.key_width, self.layout.value_width)
        )


# Layers share one shape, and so what it has worked out.
_shared = lru_cache(PageShape)
