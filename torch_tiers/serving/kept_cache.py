"""The KV cache that one call of `generate` leaves for the next."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from torch_tiers.serving.batch import Arrangement, Cached, Row

# With one of these, attention counts columns, hidden or not.
_WINDOWS = "sliding_window", "window_size", "attention_chunk_size"


class KeptCache:
    """`sample` is a cache that the model has made, which shows whether one can be reused."""

    def __init__(self, model: Any, sample: Any) -> None:
        from transformers import DynamicCache

        self._config, config = model.config, model.config.get_text_config()
        self._is_reusable = type(sample) is DynamicCache and all(
            map(_holds_only_tokens, sample.layers)
        )
        self._can_skip = "position_ids" in inspect.signature(model.forward).parameters and not any(
            getattr(config, name, None) for name in _WINDOWS
        )
        rope = getattr(config, "rope_parameters", None) or {}
        switches = rope.get("rope_type") == "longrope"
        self._switch_tokens = rope["original_max_position_embeddings"] if switches else None
        self._cache: Any = None
        self.contents = Cached()

    def describe(self, cache: Any, rows: Sequence[Row]) -> Cached:
        """What could be reused of a cache that has been given these rows, or their first part."""
        if cache is None:
            return Cached()
        length = int(cache.get_seq_length())
        windows = [layer.sliding_window for layer in cache.layers if layer.is_sliding]
        can_crop = all(length < window for window in windows)
        can_skip = self._can_skip and not windows
        return Cached([row[:length] for row in rows], can_crop, can_skip, self._switch_tokens)

    def keep(self, cache: Any, rows: Sequence[Row]) -> None:
        self._cache = cache if self._is_reusable else None
        self.contents = self.describe(self._cache, rows)

    def take(self, arrangement: Arrangement) -> Any:
        """Hands over the cache, cut to what is reused. None leaves it to the model to make one."""
        from transformers import DynamicCache

        cache, rows = self._cache, self.contents.rows
        self._cache, self.contents = None, Cached()
        if not arrangement.kept_columns:
            return DynamicCache(config=self._config) if self._is_reusable else None
        if extra := len(rows[0]) - arrangement.kept_columns:
            cache.crop(-extra)
        if arrangement.sources != list(range(len(rows))):
            cache.batch_select_indices(torch.tensor(arrangement.sources))
        return cache


def _holds_only_tokens(layer: object) -> bool:
    """transformers' other layers have a state too, which cannot be taken back to a prefix."""
    from transformers.cache_utils import DynamicSlidingWindowLayer

    theirs = {cls for cls in type(layer).__mro__ if cls.__module__.startswith("transformers")}
    return bool(theirs) and theirs <= set(DynamicSlidingWindowLayer.__mro__)
