"""Models that take turns under one budget, as those of a diffusion pipeline do."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torch_tiers.quant.tensor import weight_of
from torch_tiers.tiers.module import hooks
from torch_tiers.tiers.runtime.handle import Handle
from torch_tiers.tiers.runtime.store import Store

# Guidance may call a model twice in a step.
_BRIEF_CALLS = 2


class _Turns:
    """Gives the room to the model at work, and to those that it alternates with in every step."""

    def __init__(
        self, store: Store, models: Mapping[str, nn.Module], sizes: Mapping[str, int]
    ) -> None:
        self._store, self._sizes = weakref.ref(store), sizes
        self._positions = {name: _positions(model) for name, model in models.items()}
        self._name, self._favoured = "", frozenset[str]()
        self._calls: Counter[int] = Counter()
        """In this turn, by the part that was called."""
        self._brief: list[str] = []
        """The models that have had a turn since the last long one, the latest last."""

    def note_call(self, name: str, part: nn.Module) -> None:
        if (store := self._store()) is None:
            return
        if name != self._name:
            self._name, self._calls = name, Counter()
            earlier = self._brief
            cycle = earlier[earlier.index(name) :] if name in earlier else [name]
            self._brief = [*(other for other in earlier if other != name), name]
            self._favour(store, frozenset(cycle))
        self._calls[id(part)] += 1
        if self._calls[id(part)] > _BRIEF_CALLS and self._brief:
            self._brief = []
            self._favour(store, frozenset([name]))

    def _favour(self, store: Store, names: frozenset[str]) -> None:
        if names != self._favoured:
            self._favoured, most_bytes = names, max(self._sizes.values(), default=0)
            nbytes = max(self._sizes.get(name, most_bytes) for name in names)
            store.favour(frozenset().union(*(self._positions[name] for name in names)), nbytes)


class _Call:
    """The hook of one model. A copy shares it, and a pickled one does nothing."""

    def __init__(self, turns: _Turns | None = None, name: str = "") -> None:
        self._turns, self._name = turns, name

    def __call__(self, part: nn.Module, args: Any, kwargs: Any) -> None:
        if self._turns is not None and not torch.compiler.is_compiling():
            self._turns.note_call(self._name, part)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Call:
        return self

    def __reduce__(self) -> Any:
        return _Call, ()


def take_turns(models: Mapping[str, nn.Module], store: Store, sizes: Mapping[str, int]) -> None:
    """Has a store that holds the weights of all these models follow which of them is at work.

    `sizes` are the activations of those that were seen to run.
    """
    turns = _Turns(store, models, sizes)
    for name, model in models.items():
        for part in hooks.watch(model, store):
            hooks.run_before(part, _Call(turns, name))


def _positions(model: nn.Module) -> frozenset[int]:
    blobs = (weight.blob for weight in map(weight_of, model.parameters()) if weight is not None)
    return frozenset(blob.position for blob in blobs if isinstance(blob, Handle))
