"""What the engine asks of the model's budget."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch_tiers._base.notes import read_notes
from torch_tiers._base.units import GiB
from torch_tiers.engine.prefill import planned_stack
from torch_tiers.kv import paged_cache
from torch_tiers.tiers.module import hooks
from torch_tiers.tiers.runtime.pages import PageSpace

_UNBUDGETED_BYTES = GiB


class Room:
    """A model may have no budget, or one without a plan for its cache, as after `tt.offload`."""

    def __init__(self, model: Any) -> None:
        self.store, self.plan = hooks.store_of(model), planned_stack.plan_of(model)
        self.space = self.store.pages if self.store and self.plan else PageSpace()
        self._stack = next(iter(planned_stack.stacks_of(model)), None)
        self._note = read_notes(model).get("context") if self.plan else None
        self.token_bytes = self.plan.cache_token_bytes if self.plan else 0
        """What a token adds to the pages."""

    @property
    def is_streamed(self) -> bool:
        return self.store is not None and self.store.split.is_streamed

    def adopt(self, cache: Any, *, in_any_case: bool = False) -> None:
        """Has a cache go into pages under the budget, and marks those that it has as in use.

        One that all fits on a GPU stays in plain tensors, until a runner needs pages `in_any_case`.
        """
        if not (self.plan and paged_cache.is_dynamic(cache)):
            return
        is_paged = any(isinstance(layer, paged_cache.PagedLayer) for layer in cache.layers)
        if self.plan.pages_cache or is_paged or in_any_case:
            paged_cache.extend(cache, self.plan.layers)
            paged_cache.adopt(cache, self.plan.kv_format, self.space, self._stack)

    def note_chunks(self, tokens: int, is_first: bool) -> None:
        """A prompt goes in chunks of so many tokens."""
        if self._note:
            self._note["chunked_prompts"] += is_first
            self._note["chunk_tokens"] = (
                tokens if is_first else max(tokens, self._note["chunk_tokens"] or 0)
            )

    def make_room(self, nbytes: int) -> None:
        if self.store is not None:
            self.store.make_room(nbytes)

    def pass_bytes(self, new_tokens: int = 0) -> int:
        """What a pass's activations may take, if it adds so many tokens to the caches."""
        if self.store is None:
            return _UNBUDGETED_BYTES
        cache_bytes = self.store.pages.claimed_bytes + new_tokens * self.token_bytes
        kept_bytes = self.plan.costs.activation_bytes(1, 1, 1) if self.plan else 0
        return self.store.split.prompt_room_bytes(cache_bytes) + kept_bytes

    def fits(self, sequences: int, tokens: int, logits_bytes: int) -> bool:
        """Whether so many sequences, with so many tokens in all, are worth the weights' room."""
        if self.store is None or self.plan is None:
            return sequences * logits_bytes <= _UNBUDGETED_BYTES // 4
        split = self.store.split
        state_bytes = (
            split.needs.kv_bytes - split.needs.cache.paged_bytes
        ) // self.plan.costs.batch
        nbytes = tokens * self.token_bytes + sequences * (state_bytes + logits_bytes)
        return nbytes <= max(3 * split.prompt_room_bytes(0) // 2, split.shared[split.near] // 4)

    @contextlib.contextmanager
    def reviewing(self, activation_bytes: int, new_tokens: int, rows: int) -> Iterator[None]:
        """The budget plans and measures the pass in this block, as it does a call of `forward`."""
        if (store := self.store) is None:
            yield
            return
        store.enter_pass(self, True, lambda: rows)
        try:
            if self.plan is not None:
                store.expect_pass(activation_bytes, new_tokens * self.token_bytes)
            yield
        finally:
            store.leave_pass(self, lambda: activation_bytes)
