"""Gives each sequence a cache of its own, which starts from whatever was computed before."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from transformers import DynamicCache

from torch_tiers.kv import snapshot
from torch_tiers.kv.snapshot import State
from torch_tiers.tiers.runtime.pages import PageSpace, PageStore

Snapshots = dict[int, dict[int, State]]
"""By a count of tokens, and then by index, the layers that cannot go back to an earlier token."""
Reserve = Callable[[int], AbstractContextManager[None]]
"""Has the budget expect the pages of so many tokens, within its block."""

MOST_PREFIXES = 256
MOST_SNAPSHOTS = 16
"""Of one sequence."""


@dataclass(frozen=True, eq=False)
class Prefix:
    """Tokens that have been computed. Every cache that goes on from it shares its pages."""

    scope: str
    """All else that the values depend on, and who may use them."""
    tokens: np.ndarray
    layers: dict[int, State]
    """Those that can be cut at any token, after the last."""
    snapshots: Snapshots
    """Empty if there are no others."""

    def reusable(self, tokens: Sequence[int]) -> int:
        return reusable(self.tokens, self.snapshots, tokens)


class Archive(Protocol):
    """Where prefixes outlive the process."""

    def find(
        self, scope: str, tokens: Sequence[int], better_than: int, reserve: Reserve
    ) -> Prefix | None: ...

    def add(self, prefix: Prefix) -> None: ...

    def wait(self) -> None: ...


def common_length(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    count = min(len(first), len(second))
    differing = np.flatnonzero(np.asarray(first[:count]) != np.asarray(second[:count]))
    return int(differing[0]) if len(differing) else count


def reusable(known: np.ndarray, marks: Any, tokens: Sequence[int]) -> int:
    """How many of `tokens` need no computing, given those `known` with snapshots at `marks`."""
    common = common_length(known, tokens)
    return max((mark for mark in marks if mark <= common), default=0) if marks else common


def thinned(snapshots: Snapshots) -> Snapshots:
    """Without those that lie closest to their neighbours, if there are too many."""
    marks = [0, *sorted(snapshots)]
    while len(marks) > MOST_SNAPSHOTS + 1:
        # The first is the end of what chats share, and the last few are where the next turn parts.
        del marks[min(range(2, len(marks) - 4), key=lambda i: marks[i + 1] - marks[i - 1])]
    return {mark: snapshots[mark] for mark in marks[1:]}


class KvPool:
    """The prefixes of recent sequences. The one that has been idle longest is forgotten first.

    They are pages under the model's budget, so they spill to scratch space as any others do.
    """

    def __init__(self, space: PageSpace, most_bytes: int, archive: Archive | None = None) -> None:
        self.space, self._most_bytes, self.archive = space, most_bytes, archive
        self._prefixes: list[Prefix] = []
        """Oldest first. The list is replaced and never changed, since the budget may forget one."""
        if isinstance(space, PageStore):
            space.prefixes.add(self)

    def resume(
        self, cache: Any, scope: str, tokens: Sequence[int], reserve: Reserve
    ) -> tuple[int, Snapshots]:
        """Fills an empty cache with the start of `tokens`. Gives its length and its snapshots."""
        prefix, count = self.find(scope, tokens)
        if self.archive and (stored := self.archive.find(scope, tokens, count, reserve)):
            prefix, count = stored, stored.reusable(tokens)
        if prefix is None or not count:
            return 0, {}
        self._prefixes = [*(each for each in self._prefixes if each is not prefix), prefix]
        states = prefix.snapshots.get(count, {}) | prefix.layers
        for index, state in states.items():
            snapshot.thaw(state, layer := cache.layers[index], self.space)
            if index in prefix.layers:
                snapshot.cut(layer, count)
        return count, {mark: each for mark, each in prefix.snapshots.items() if mark <= count}

    def find(self, scope: str, tokens: Sequence[int]) -> tuple[Prefix | None, int]:
        found = ((each, each.reusable(tokens)) for each in self._prefixes if each.scope == scope)
        return max(found, key=lambda pair: pair[1], default=(None, 0))

    def snapshot(self, cache: Any) -> dict[int, State]:
        """Of the layers that cannot be cut, or will not once their window is full."""
        return self._freeze(cache, lambda layer: not snapshot.can_cut(layer, 1 << 62))

    def keep(self, cache: Any, scope: str, tokens: Sequence[int], snapshots: Snapshots) -> None:
        """`cache` holds just these tokens. It may go on."""
        if type(cache) is not DynamicCache or not tokens:
            return
        layers = self._freeze(cache, snapshot.can_cut)
        is_whole = len(layers) == len(cache.layers)
        if not is_whole and len(tokens) not in snapshots:
            snapshots = thinned(snapshots | {len(tokens): self.snapshot(cache)})
        prefix = Prefix(scope, np.array(tokens), layers, {} if is_whole else snapshots)
        others = [each for each in self._prefixes if not _covers(prefix, each)]
        self._prefixes = [*others, prefix][-MOST_PREFIXES:]
        while self._is_too_large() and self.forget_oldest():
            pass
        if self.archive is not None:
            self.archive.add(prefix)

    def forget_oldest(self) -> bool:
        had, self._prefixes = bool(self._prefixes), self._prefixes[1:]
        return had

    def clear(self) -> None:
        self._prefixes = []

    def _is_too_large(self) -> bool:
        if isinstance(self.space, PageStore) and self.space.total_bytes <= self._most_bytes:
            return False
        pages = set(snapshot.pages_in([(p.layers, p.snapshots) for p in self._prefixes]))
        return sum(page.counted_bytes for page in pages) > self._most_bytes

    def _freeze(self, cache: Any, wanted: Callable[[Any], bool]) -> dict[int, State]:
        layers = enumerate(cache.layers)
        return {i: snapshot.freeze(layer, self.space) for i, layer in layers if wanted(layer)}


def _covers(new: Prefix, old: Prefix) -> bool:
    """Whether the new one can serve all that the old one can."""
    is_start = new.scope == old.scope and common_length(old.tokens, new.tokens) == len(old.tokens)
    has_marks = old.snapshots and old.snapshots.keys() <= new.snapshots.keys()
    return is_start and bool(not new.snapshots or has_marks)
