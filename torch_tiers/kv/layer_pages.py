"""One layer's keys and values, as a list of pages that grows at its end."""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_tiers._base.units import round_up
from torch_tiers.kernels import paged_attention
from torch_tiers.kernels.kv_layout import PANEL_TOKENS
from torch_tiers.kv.page_shape import PageShape
from torch_tiers.kv.page_span import PageSpan
from torch_tiers.tiers.runtime.pages import Page, PageSpace


class LayerPages:
    """Holds the tokens at positions `start` to `end`. Page i begins at `base + i * shape.tokens`.

    A sealed page is never written to: it is copied first. So sequences may share such pages.
    """

    __slots__ = (
        *("_base", "_origins", "_spans", "_writable_end", "device", "end", "following"),
        *("pages", "shape", "space", "start"),
    )

    def __init__(
        self, shape: PageShape, space: PageSpace, device: torch.device, start: int
    ) -> None:
        self.shape, self.space, self.device = shape, space, device
        self.start = self.end = self._writable_end = start
        self._base = start - start % shape.tokens
        self.pages: list[Page] = []
        self.following: Sequence[Page] = ()
        self._origins: dict[int, tuple[int, ...]] = {}
        """By a page's serial, numbers that are equal for samples with the same bytes in it."""
        self._spans: weakref.WeakSet[PageSpan] = weakref.WeakSet()
        """Those that have been given to others."""

    def __len__(self) -> int:
        return self.end - self.start

    def span(self, start: int, end: int) -> PageSpan:
        size = self.shape.tokens
        skipped = (start - self._base) // size
        pages = self.pages[skipped : -((self._base - end) // size)]
        base = self._base + skipped * size
        return PageSpan(
            self.shape, self.space, self.device, pages, start - base, end - base, self.following
        )

    def lend(self, span: PageSpan) -> PageSpan:
        """Promises that the span's tokens stay as they are for as long as it lives."""
        self._spans.add(span)
        return span

    def reserve(self, tokens: int, make_room: Callable[[int], None]) -> None:
        """Opens pages for `tokens` more. What the sequence holds stays the same."""
        if self.end + tokens <= self._writable_end:
            return
        size, pages = self.shape.tokens, self.pages
        end = round_up(self.end + tokens, PANEL_TOKENS) - self._base
        indices = range((self.end - self._base) // size, -(-end // size))
        wanted = {index: self._filled_bytes(self.shape, end - index * size) for index in indices}
        opened = (page for page in pages[indices.start : indices.stop] if page.is_open)
        nbytes = sum(wanted.values()) - sum(page.counted_bytes for page in opened)
        if self.space.is_notable(nbytes):
            make_room(nbytes)
        for index, nbytes in wanted.items():
            if index == len(pages):
                pages.append(self.space.open(self.shape.nbytes, self.device))
            elif not pages[index].is_open:
                pages[index] = self._open_copy(index, self.shape, slice(None))
            pages[index].count(pages[index].tier, max(nbytes, pages[index].counted_bytes))
        self._writable_end = self._base + end

    def advance(self, tokens: int, kept: int | None = None) -> None:
        """Counts the tokens that have been written. With `kept`, only the last so many stay."""
        size, before = self.shape.tokens, self.end
        self.end += tokens
        if kept is not None:
            self._drop_before(self.end - kept)
        if self.end // size > before // size:
            full = self.pages[
                max((before - self._base) // size, 0) : (self.end - self._base) // size
            ]
            self.space.seal(full)

    def write(self, keys: Tensor, values: Tensor) -> None:
        """Stores tokens after the end, where `reserve` has made space."""
        tokens, shape = keys.shape[2], self.shape
        span = self.span(self.end, self.end + tokens)
        if span.is_native:
            held: list[object] = []
            return paged_attention.store(keys, values, span.fields(tokens, held, []))
        for index, page in enumerate(span.pages):
            base = index * shape.tokens
            start, stop = max(span.first, base), min(span.end, base + shape.tokens)
            rows = (each[:, :, start - span.first : stop - span.first] for each in (keys, values))
            shape.layout.write(shape.panels(self.space.fetch(page)), start - base, *rows)
        return None

    def keep(self, start: int, end: int) -> None:
        """Lets go of the tokens outside these positions."""
        if end < self.end:
            self._protect_spans()
            del self.pages[-((self._base - end) // self.shape.tokens) :]
            self.end = self._writable_end = end
        self._drop_before(start)

    def select(self, samples: Sequence[int]) -> None:
        """Makes these samples the batch. Beams soon agree on their past, which then stays put."""
        self._protect_spans()
        old, picks = self.shape, torch.tensor(samples, device=self.device)
        new = dataclasses.replace(old, batch=len(samples)) if len(samples) != old.batch else old
        del self.pages[-((self._base - self.end) // old.tokens) :]
        pages, origins = list(self.pages), {}
        # Nothing changes until no write to disk is left that could fail.
        is_in_place = new is old and bool(pages) and pages[-1].is_open
        for index, page in enumerate(pages[: len(pages) - is_in_place]):
            before = self._origins.get(page.serial, tuple(range(old.batch)))
            after = tuple(before[sample] for sample in samples)
            is_full = self._base + (index + 1) * old.tokens <= self.end
            if after != before:
                if new.batch > old.batch:
                    tokens = self._panels_in(index) * PANEL_TOKENS
                    self.space.make_room(self._filled_bytes(new, tokens))
                pages[index] = self._open_copy(index, new, picks)
                self.space.seal(pages[index : index + is_full])
            if is_full:
                origins[pages[index].serial] = after
        if is_in_place:
            panels = old.panels(self.space.fetch(pages[-1]))[
                :, :, : self._panels_in(len(pages) - 1)
            ]
            panels.copy_(panels[picks])
        self.pages, self._origins, self.shape, self._writable_end = pages, origins, new, self.end

    def copy(self) -> LayerPages:
        """One that shares every page."""
        self._seal_all()
        twin = copy.copy(self)
        twin.pages, twin.following, twin._origins = list(self.pages), (), dict(self._origins)
        twin._spans = weakref.WeakSet()
        return twin

    def _filled_bytes(self, shape: PageShape, tokens: int) -> int:
        return shape.filled_bytes(tokens) if self.device.type == "cpu" else shape.nbytes

    def _panels_in(self, index: int) -> int:
        tokens = min(self.end - self._base - index * self.shape.tokens, self.shape.tokens)
        return -(-tokens // PANEL_TOKENS)

    def _open_copy(self, index: int, shape: PageShape, samples: Tensor | slice) -> Page:
        count = self._panels_in(index)
        old = self.shape.panels(self.space.fetch(self.pages[index]).to(self.device))
        page = self.space.open(shape.nbytes, self.device)
        shape.panels(self.space.fetch(page))[:, :, :count] = old[samples, :, :count]
        page.count(page.tier, self._filled_bytes(shape, count * PANEL_TOKENS))
        return page

    def _drop_before(self, start: int) -> None:
        if start > self.start:
            count = (start - self._base) // self.shape.tokens
            del self.pages[:count]
            self.start, self._base = start, self._base + count * self.shape.tokens

    def _protect_spans(self) -> None:
        if self._spans:
            self._seal_all()
            self._spans.clear()

    def _seal_all(self) -> None:
        del self.pages[-((self._base - self.end) // self.shape.tokens) :]
        self._writable_end = self.end
        self.space.seal([page for page in self.pages if page.is_open])
