"""Keeps the keys of sparse attention's indexer in pages, beside the layer's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from torch_tiers.kernels.kv_layout import KvLayout
from torch_tiers.kv.layer_pages import LayerPages
from torch_tiers.kv.page_shape import PageShape

STREAM = "indexer"
_STATES = "compressed_states"


class KeepsIndex(DynamicLayer):
    """Goes before `PagedLayer` and transformers' compressed layer among a class's bases.

    There is a key for each whole group of tokens. A native program moves the keys into pages, and
    any use of `compressed_states` moves them back into transformers' tensor.
    """

    index: LayerPages | None = None

    @property
    def compressed_states(self) -> dict[str, Tensor]:
        self._leave_index_pages()
        return vars(self)[_STATES]

    @compressed_states.setter
    def compressed_states(self, states: dict[str, Tensor]) -> None:
        self.__dict__[_STATES], self.index = states, None

    @property
    def has_key_per_token(self) -> bool:
        """Whether it is known to have no groups, of which a cut might leave a part."""
        return self.get_seq_length() > 0 and not self.compression_tails

    def fit_index(
        self: Any, width: int, group: int, make_room: Callable[[int], None]
    ) -> LayerPages | None:
        """The keys in pages, or None if it holds others. Its own tokens are in pages already."""
        batch, dtype = self.sequence.shape.batch, self.sequence.shape.layout.dtype
        shape = PageShape.of(KvLayout(None, dtype, width, 0), batch, 1, None)
        count, states = self.sequence.end // group, vars(self)[_STATES]
        if (index := self.index) is not None:
            return index if (index.shape, index.end) == (shape, count) else None
        index = LayerPages(shape, self.space, self.sequence.device, 0)
        if count:
            keys = states[STREAM][:, None, :count] if STREAM in states else torch.empty(0)
            form = (batch, 1, count, width), dtype, index.device, False
            if (keys.shape, keys.dtype, keys.device, keys.requires_grad) != form:
                return None
            for run in keys.split(shape.tokens, 2):
                index.reserve(run.shape[2], make_room)
                index.write(run, run[..., :0])
                index.advance(run.shape[2])
        self.advance_index(index, group)
        return index

    def advance_index(self: Any, index: LayerPages, group: int) -> None:
        """Shows the keys of the groups that its tokens have completed."""
        index.advance(self.get_seq_length() // group - index.end)
        vars(self)[_STATES].pop(STREAM, None)
        self.index = index

    def reset(self) -> None:
        self.index = None
        super().reset()

    def crop(self: Any, *args: Any, **kwargs: Any) -> None:
        inherited: Any = super()
        if self.compression_tails:
            self._leave_index_pages()
        inherited.crop(*args, **kwargs)
        if self.index is not None:
            self.index.keep(0, self.get_seq_length())

    def contents(self) -> dict[str, Any]:
        inherited: Any = super()
        return inherited.contents() | {"index": self.index}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        inherited: Any = super()
        twin = inherited.__deepcopy__(memo)
        twin.index = None if self.index is None else self.index.copy()
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._leave_index_pages()
        return super().__reduce_ex__(protocol)

    def _select(self: Any, method: str, argument: Any, pick: Callable[[Tensor], Tensor]) -> None:
        inherited: Any = super()
        self._leave_index_pages()
        inherited._select(method, argument, pick)
        if self.sequence is not None:  # Otherwise the plain class has seen to the indexer's too.
            without_tokens = self._plain(None, None)
            without_tokens.is_initialized = False
            getattr(without_tokens, method)(argument)

    def _leave_pages(self) -> None:
        inherited: Any = super()
        self._leave_index_pages()
        inherited._leave_pages()

    def _leave_index_pages(self) -> None:
        if (index := self.index) is not None:
            with torch.inference_mode(False):  # transformers writes to it in place.
                vars(self)[_STATES][STREAM] = index.span(0, index.end).read(0).squeeze(1)
            self.index = None
