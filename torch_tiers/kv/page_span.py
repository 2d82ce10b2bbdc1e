"""A run of one layer's tokens, as attention reads it: natively, or as plain tensors."""

from __future__ import annotations

import array
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from torch_tiers.kernels import library, paged_attention
from torch_tiers.kernels.decoder import Cache
from torch_tiers.kernels.kv_layout import PANEL_TOKENS
from torch_tiers.kv.page_shape import PageShape
from torch_tiers.tiers.runtime.native_reads import PageCopy
from torch_tiers.tiers.runtime.pages import Page, PageSpace

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class PageSpan:
    """Tokens `first` to `end`, counted from the start of `pages`.

    The `following` pages are those that the next layer will read.
    """

    __slots__ = "__weakref__", "device", "end", "first", "following", "pages", "shape", "space"

    def __init__(
        self,
        shape: PageShape,
        space: PageSpace,
        device: torch.device,
        pages: list[Page],
        first: int,
        end: int,
        following: Sequence[Page] = (),
    ) -> None:
        self.shape, self.space, self.device, self.pages = shape, space, device, pages
        self.first, self.end, self.following = first, end, following

    def __len__(self) -> int:
        return self.end - self.first

    @property
    def is_native(self) -> bool:
        return self.shape.is_native_on(self.device)

    def size(self, half: int) -> tuple[int, int, int, int]:
        """Of the keys, which are half 0, or of the values."""
        shape = self.shape
        width = shape.layout.value_width if half else shape.layout.key_width
        return shape.batch, shape.heads, len(self), width

    def fields(self, tokens: int, held: list[object], spilled: list[PageCopy]) -> Cache:
        """For the last `tokens`. It owns its tables.

        `held` gets the pages' memory, and `spilled` the pages on disk.
        """
        found, layout = [page.data for page in self.pages], self.shape.layout
        held += found
        table = array.array("Q", [0 if data is None else data.data_ptr() for data in found])
        cache = Cache(0, 0, self.shape.tokens, max(self.end - tokens, 0), self.end)
        cache.pages, cache.page_count = table.buffer_info()
        cache.exact, cache.exact_count = layout.exact_table.buffer_info()
        cache.format, cache.first, cache.tables = layout.number, self.first, [table, layout]
        if 0 in table:
            pairs = zip(self.pages, table, strict=True)
            spilled += (copies := [page.disk for page, at in pairs if not at and page.disk])
            cache.tables.append(chunks := array.array("Q", b"".join(each.chunk for each in copies)))
            cache.spilled = chunks.buffer_info()[0]
        return cache

    def attend(self, query: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
        """As torch's `scaled_dot_product_attention`, by the native kernel."""
        held: list[object] = []
        spilled: list[PageCopy] = []
        cache, native = self.fields(query.shape[2], held, spilled), library.load()
        assert native is not None
        with spilled[0].reads.lend(native, (), spilled) if spilled else nullcontext() as reading:
            return paged_attention.attend(
                query, self.shape.heads, mask, is_causal, scale, cache, reading
            )

    def read(self, half: int) -> Tensor:
        """All keys or values in one new tensor."""
        dtype = self.shape.layout.dtype
        self._make_room(math.prod(self.size(half)) * dtype.itemsize)
        out = torch.empty(self.size(half), dtype=dtype, device=self.device)
        for tokens, rows in self._runs(half):
            out[:, :, tokens] = rows
            del rows
        return out

    def holds(self, half: int, tensor: Tensor) -> bool:
        """Whether `read` would give the tensor's very bits."""
        form = self.size(half), self.shape.layout.dtype, self.device
        if (tensor.shape, tensor.dtype, tensor.device) != form or tensor.requires_grad:
            return False
        self._make_room(0)
        bits = _INTEGERS[tensor.element_size()]  # A NaN equals no float.
        return all(
            torch.equal(tensor[:, :, tokens].view(bits), rows.view(bits))
            for tokens, rows in self._runs(half)
        )

    def _make_room(self, nbytes: int) -> None:
        self.space.make_room(nbytes + self.shape.unpacking_bytes(len(self), self.device))

    def _runs(self, half: int) -> Iterator[tuple[slice, Tensor]]:
        """The tokens of a few pages at a time, and their keys or values."""
        shape, step = self.shape, self.shape.run_pages(self.device)
        for index in range(0, len(self.pages), step):
            run = range(index, min(index + step, len(self.pages)))
            base = index * shape.tokens
            start, stop = max(self.first, base), min(self.end, run.stop * shape.tokens)
            panels = self._joined(run)[:, :, : -((base - stop) // PANEL_TOKENS)]
            tokens = slice(start - self.first, stop - self.first)
            yield tokens, shape.layout.read(panels, half)[:, :, start - base : stop - base]
            del panels

    def _joined(self, run: range) -> Tensor:
        """The panels of these pages on the device. Spilled ones come one at a time."""
        parts = (self.shape.panels(self._fetch(index).to(self.device)) for index in run)
        if len(run) == 1:
            return next(parts)
        joined = None
        for place, part in enumerate(parts):
            if joined is None:
                joined = part.new_empty((*part.shape[:2], len(run), *part.shape[2:]))
            joined[:, :, place] = part
        assert joined is not None
        return joined.flatten(2, 3)

    def _fetch(self, index: int) -> Tensor:
        upcoming = itertools.chain(itertools.islice(self.pages, index + 1, None), self.following)
        return self.space.fetch(self.pages[index], upcoming)
