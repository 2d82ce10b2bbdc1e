"""Keeps the layers of a transformers `DynamicCache` in pages.

A layer holds either pages or transformers' own two tensors, and changes over when it must. Reading
`keys` or `values` gives a plain copy. Assigning to them, or changing that copy in any way, counts.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from torch_tiers._base.code_reach import foreign_in
from torch_tiers._base.torch_private import is_transformed
from torch_tiers.errors import TiersError
from torch_tiers.kernels.kv_layout import TILE_TOKENS
from torch_tiers.kv.copies import Copies
from torch_tiers.kv.index_keys import KeepsIndex
from torch_tiers.kv.key_bias import KeyBias, key_biases
from torch_tiers.kv.layer_pages import LayerPages
from torch_tiers.kv.lazy_states import states_of
from torch_tiers.kv.page_shape import PageShape
from torch_tiers.kv.page_span import PageSpan
from torch_tiers.tiers.runtime.pages import PageSpace

Heads = tuple[int, int, int, torch.dtype]
"""The batch, the key heads, their width and their dtype."""

_NAMES = "keys", "values"
_OWN_STATE = "sequence", "index", "kv_format", "key_bias", "space", "_copies", "_heads"
_foreign_update = functools.lru_cache(maxsize=8)(functools.partial(foreign_in, name="its update"))


def _half(half: int) -> Any:
    name = _NAMES[half]

    def read(layer: PagedLayer) -> Any:
        return vars(layer)[name] if layer.sequence is None else layer._show(half)

    def assign(layer: PagedLayer, value: Any) -> None:
        layer._leave_pages()
        layer.__dict__[name] = value

    return property(read, assign)


class PagedLayer(DynamicLayer):
    """`adopt` gives this class to a layer. It is never constructed."""

    sequence: LayerPages | None = None
    kv_format: str | None = None
    key_bias: KeyBias | None = None
    space = PageSpace()
    keys, values = _half(0), _half(1)
    _copies: Copies | None = None
    """What has been read since tokens were last added or reordered."""
    _heads: tuple[Heads, int | None] | None = None
    """What the fused path last found the pages to hold, and the width of the values."""
    _plain_class: ClassVar[type] = DynamicLayer

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.is_sliding else None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or self._is_patched()
            or not self._takes(key_states, value_states)
        ):
            self._leave_pages()
            return super().update(key_states, value_states, *args, **kwargs)
        tokens = key_states.shape[2]
        if (sequence := self.sequence) is None:
            sequence = self._enter_pages(key_states, value_states, self.space.make_room)
        span = self.reserve(tokens, self.space.make_room)
        sequence.write(key_states, value_states)
        self.advance(tokens)
        self._copies = Copies(sequence)
        return states_of(sequence.lend(span), self._copies)

    def reserve(self, tokens: int, make_room: Callable[[int], None]) -> PageSpan:
        """Makes space for `tokens` more, and gives all that they attend to."""
        sequence = self.sequence
        assert sequence is not None
        sequence.reserve(tokens, make_room)
        start = sequence.start
        if self.is_sliding:
            start = max(start, sequence.end - self.sliding_window + 1)
        return sequence.span(start, sequence.end + tokens)

    def fit(
        self,
        heads: Heads,
        make_room: Callable[[int], None],
        device: torch.device | str = "cpu",
        value_width: int | None = None,
    ) -> bool:
        """Moves its tokens into pages for such heads on `device`. False if it holds others.

        Values are as wide as keys, unless they have a `value_width`.
        """
        if (sequence := self._current()) is not None and self._heads == (heads, value_width):
            return True
        batch, count, width, dtype = heads
        like = [
            torch.empty((batch, count, 1, cols), dtype=dtype, device=device)
            for cols in (width, width if value_width is None else value_width)
        ]
        if not (self._goes_on_with(*like) if sequence is None else self._takes(*like)):
            return False
        if sequence is None:
            self._enter_pages(like[0], like[1], make_room)
        self._heads = heads, value_width
        return True

    def advance(self, tokens: int) -> None:
        """Shows the tokens that have been written."""
        assert self.sequence is not None
        self._retire_copies()
        kept = None
        if self.is_sliding:
            self.cumulative_length += tokens
            kept = None if getattr(self, "record_past", False) else self.sliding_window - 1
        self.sequence.advance(tokens, kept)

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.sequence is None else self.sequence.end

    def reset(self) -> None:
        if self.sequence is not None:
            self.__dict__.update(keys=None, values=None, is_initialized=False)
            self._retire_copies()
            self.sequence = None
        super().reset()

    def crop(self, *args: Any, **kwargs: Any) -> None:
        if (sequence := self._current()) is None:
            return super().crop(*args, **kwargs)
        # transformers' own rules, on tensors without data, say which tokens stay.
        rows = torch.empty(1, 1, len(sequence), 1, device="meta")
        plain = self._plain(rows, rows)
        plain.crop(*args, **kwargs)  # A hybrid's recurrent states are shared, and cropped too.
        start = sequence.start + plain.keys.storage_offset()
        sequence.keep(start, start + plain.keys.shape[2])
        if self.is_sliding:
            self.cumulative_length = plain.cumulative_length
        return None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select(
            "reorder_cache", beam_idx, lambda samples: samples.index_select(0, beam_idx.cpu())
        )

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(
            "batch_repeat_interleave", repeats, lambda samples: samples.repeat_interleave(repeats)
        )

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select(
            "batch_select_indices", indices, lambda samples: samples[torch.as_tensor(indices).cpu()]
        )

    def contents(self) -> dict[str, Any]:
        """The attributes that say which tokens it holds."""
        sequence = self._current()
        return {k: v for k, v in vars(self).items() if k not in _OWN_STATE} | {"sequence": sequence}

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedLayer:
        """The copy shares the pages, so it takes no memory until either goes on."""
        sequence, twin = self._current(), object.__new__(type(self))
        state = {name: value for name, value in vars(self).items() if name not in _OWN_STATE}
        twin.__dict__.update(copy.deepcopy(state, memo), kv_format=self.kv_format, space=self.space)
        twin.key_bias = self.key_bias
        twin.sequence = None if sequence is None else sequence.copy()
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle holds transformers' own layer."""
        plain = self._plain(self.keys, self.values)
        return type(plain), (self.sliding_window,) if self.is_sliding else (), vars(plain)

    def _plain(self, keys: Any, values: Any) -> Any:
        plain: Any = object.__new__(self._plain_class)
        vars(plain).update({k: v for k, v in vars(self).items() if k not in _OWN_STATE})
        plain.keys, plain.values = keys, values
        return plain

    def _select(self, method: str, argument: Any, pick: Callable[[Tensor], Tensor]) -> None:
        if (sequence := self._current()) is not None:
            samples = pick(torch.arange(sequence.shape.batch, device="cpu"))
            if samples.ndim == 1 and len(samples):
                self._heads = None
                self._retire_copies()
                return sequence.select(samples.tolist())
        self._leave_pages()
        return getattr(super(), method)(argument)

    def _is_patched(self) -> bool:
        """Whether transformers' `update` is, which then has to run on tensors."""
        plain: Any = self._plain_class
        if (patch := _foreign_update(plain.update)) and self.kv_format:
            raise TiersError(
                f"kv_format={self.kv_format!r} stores tokens in place of {plain.__name__}, but "
                f"{patch}. Drop one of the two."
            )
        return bool(patch)

    def _takes(self, keys: Tensor, values: Tensor) -> bool:
        """Whether these go into pages. A short cache without a format stays as it is."""
        if not _are_states(keys, values) or is_transformed():
            return False
        if (sequence := self._current()) is not None:
            shape, layout = sequence.shape, sequence.shape.layout
            sizes = shape.batch, shape.heads, layout.key_width, layout.value_width
            given = *keys.shape[:2], keys.shape[3], values.shape[3]
            return (sizes, layout.dtype, sequence.device) == (given, keys.dtype, keys.device)
        if self.kv_format is None and self.get_seq_length() + keys.shape[2] < TILE_TOKENS:
            return False
        return self._goes_on_with(keys, values)

    def _goes_on_with(self, keys: Tensor, values: Tensor) -> bool:
        """Whether the layer's own tensors are empty, or like these but for their length."""
        own = [vars(self)[name] for name in _NAMES]
        if own[0] is None or own[0].numel() == 0:
            return True
        return _are_states(*own) and all(
            (old.shape[:2], old.shape[3], old.dtype, old.device)
            == (new.shape[:2], new.shape[3], new.dtype, new.device)
            for old, new in zip(own, (keys, values), strict=True)
        )

    def _enter_pages(
        self, keys: Tensor, values: Tensor, make_room: Callable[[int], None]
    ) -> LayerPages:
        """Moves what the layer holds into pages for states like these."""
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        shape = PageShape.holding(keys, values, self.kv_format, self.window, self.key_bias)
        own = [vars(self)[name] for name in _NAMES]
        length = own[0].shape[2] if own[0].numel() else 0
        sequence = LayerPages(shape, self.space, keys.device, self.get_seq_length() - length)
        for start in range(0, length, shape.tokens):
            run = [each[:, :, start : start + shape.tokens] for each in own]
            sequence.reserve(run[0].shape[2], make_room)
            sequence.write(*run)
            sequence.advance(run[0].shape[2])
        self.__dict__.update(keys=None, values=None)
        self.sequence, self._heads = sequence, None
        return sequence

    def _leave_pages(self) -> None:
        if self.sequence is not None:
            self.__dict__.update(zip(_NAMES, [self._show(0), self._show(1)], strict=True))
            self._retire_copies()
            self.sequence = None

    def _retire_copies(self) -> None:
        if self._copies is not None:
            self._copies.retire()
        self._copies = None

    def _current(self) -> LayerPages | None:
        """The pages, unless a copy that was read has been changed and takes their place."""
        if self._copies is not None and self._copies.has_changed():
            self._leave_pages()
        return self.sequence

    def _show(self, half: int) -> Tensor:
        assert self.sequence is not None
        if self._copies is None:
            self._copies = Copies(self.sequence)
        return self._copies.show(half)


class PagedSlidingLayer(PagedLayer, DynamicSlidingWindowLayer):
    _plain_class = DynamicSlidingWindowLayer


class PagedHybridLayer(PagedLayer, LinearAttentionAndFullAttentionLayer):
    """Of a block that has a recurrence beside its attention. Those states stay tensors."""

    _plain_class = LinearAttentionAndFullAttentionLayer

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self._current() is not None and beam_idx.ndim == 1 and len(beam_idx):
            LinearAttentionLayer.reorder_cache(self, beam_idx)  # Else the plain class sees to it.
        super().reorder_cache(beam_idx)


# No model of transformers 5.17 has one.
CompressedLayer: Any = getattr(cache_utils, "DynamicCompressedLayer", None) or type(
    "CompressedLayer", (DynamicLayer,), {}
)


class PagedIndexedLayer(KeepsIndex, PagedLayer, CompressedLayer):
    _plain_class = CompressedLayer


PAGED_CLASSES: dict[type, type[PagedLayer]] = {
    DynamicLayer: PagedLayer,
    DynamicSlidingWindowLayer: PagedSlidingLayer,
    LinearAttentionAndFullAttentionLayer: PagedHybridLayer,
    CompressedLayer: PagedIndexedLayer,
}


def _are_states(keys: Any, values: Any) -> bool:
    return (
        type(keys) is type(values) is Tensor
        and keys.ndim == values.ndim == 4
        and (keys.shape[:3], keys.dtype) == (values.shape[:3], values.dtype)
        and keys.is_floating_point()
        and keys.numel() > 0
        and not (keys.is_meta or keys.requires_grad or values.requires_grad)
    )


def is_dynamic(cache: Any) -> bool:
    return type(cache) is DynamicCache and not cache.offloading


def extend(cache: Any, count: int) -> None:
    """Gives a cache that was made without a config its first `count` layers."""
    while len(cache.layers) < count and cache.layer_class_to_replicate is not None:
        cache.layers.append(cache.layer_class_to_replicate())


def adopt(
    cache: Any, kv_format: str | None, space: PageSpace, stack: nn.Module | None = None
) -> None:
    """Has the plain layers of a cache go into pages of `space`, and marks all pages as in use.

    `stack` is the model that will fill them.
    """
    following: Any = ()
    biases = None
    for index, layer in reversed([*enumerate(cache.layers)]):
        if type(layer) in PAGED_CLASSES:
            layer.__class__ = PAGED_CLASSES[type(layer)]
        if not isinstance(layer, PagedLayer):
            continue
        if (sequence := layer.sequence) is None:
            layer.kv_format, layer.space = kv_format, space
            if kv_format and stack is not None and layer.key_bias is None:
                biases = key_biases(stack) if biases is None else biases
                layer.key_bias = biases.get(index, KeyBias())
        else:
            sequence.following, following = following, sequence.pages
            for page in following:
                page.tick = sequence.space.tick
