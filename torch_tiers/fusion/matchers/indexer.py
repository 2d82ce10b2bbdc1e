"""The indexers of sparse attention, which score a short key of each token or group of tokens."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch_tiers.fusion import linear
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import expect, tensors_of
from torch_tiers.fusion.pattern import require
from torch_tiers.fusion.positions import Turn
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear, give
from torch_tiers.kernels.decoder import (
    ABSENT,
    MOST_HEAD_WIDTH,
    MOST_POOLED,
    SCORED_KEYS,
    Buffer,
    Code,
    Span,
)

_GATE, _PLACES = "index_kpool_compress_gate", "index_kpool_compress_ape"
# With few heads, all of a key's ReLUs may be 0, and the probe would depend on how ties are broken.
_TWIN_HEADS = 32


@dataclass(frozen=True)
class Indexer(ABC):
    heads: int
    cols: int
    group: int
    """The tokens that share a key."""
    budget: int
    """The tokens that a row picks, besides those of its unfinished group."""
    key_norm: Norm
    turn: Turn | None

    def __post_init__(self) -> None:
        require(0 < self.group <= min(self.budget, MOST_POOLED) and self.cols <= MOST_HEAD_WIDTH)

    @property
    @abstractmethod
    def tail_cols(self) -> int:
        """What a token leaves for its group's key, or 0 if it has a key of its own."""

    @abstractmethod
    def emit(self, module: Any, program: Program, x: Span, low_query: Span) -> None:
        """`low_query` is what a latent attention makes its queries from."""

    @abstractmethod
    def fill(self, twin: Any, budget: int, query_rank: int, random: Random) -> Indexer: ...

    def _emit_picking(self, program: Program, queries: Span, key: Span, weights: Span) -> None:
        if self.turn is not None:
            require(self.turn.cols <= self.cols)
            self.turn.emit(program, queries)
        groups = self.budget // self.group
        room = program.span(SCORED_KEYS + 1 + 2 * groups, Buffer.WIDE)
        numbers = {"count": self.group, "kind": groups}
        program.add(Code.INDEX, room, queries, other=key, third=weights, **numbers)


@dataclass(frozen=True)
class WeighingIndexer(Indexer):
    """Its heads have weights. A group's key, if it has groups, is a gated sum."""

    has_gate: bool

    @property
    def tail_cols(self) -> int:
        return 2 * self.cols * self.has_gate

    def emit(self, module: Any, program: Program, x: Span, low_query: Span) -> None:
        (queries,) = program.project(low_query, module.wq_b)
        (weights,) = program.project(x, module.weights_proj, has_own_dtype=True)
        (key,) = program.project(x, module.wk)
        if self.has_gate:
            gate = program.weight(module, _GATE, x.cols, self.cols, is_matrix=True)
            program.add(Code.ROUND, ABSENT, x)
            program.add(Code.PRODUCT, program.span(self.cols), x, weight=gate)
        self.key_norm.emit(module, program, key, key)
        if self.turn is not None:
            self.turn.emit(program, key)
        if self.has_gate:
            both, key = key.part(0, self.tail_cols), program.span(self.cols)
            places = program.weight(module, _PLACES, self.cols, self.group)
            program.add(Code.POOL, key, both, count=self.group, kind=self.cols, weight=places)
        self._emit_picking(program, queries.split(self.heads), key, weights)

    def fill(self, twin: Any, budget: int, query_rank: int, random: Random) -> Indexer:
        vars(twin).update(n_heads=_TWIN_HEADS, index_topk=budget)
        fill_linear(twin.wq_b, _TWIN_HEADS * self.cols, query_rank, 1.0, random)
        fill_linear(twin.wk, self.cols, WIDTH, 1.0, random)
        fill_linear(twin.weights_proj, _TWIN_HEADS, WIDTH, 1.0, random)
        self.key_norm.fill(twin, self.cols, random)
        if self.has_gate:
            gate = random(self.cols, WIDTH) / WIDTH**0.5
            give(twin, **{_GATE: gate, _PLACES: random(self.group, self.cols)})
        return dataclasses.replace(self, heads=_TWIN_HEADS, budget=budget)

    @classmethod
    def measure(cls, module: Any, turn: Turn | None) -> WeighingIndexer:
        expect(module, ("wq_b", "wk", "k_norm", "weights_proj"), (_GATE, _PLACES))
        heads, cols = int(module.n_heads), int(module.head_dim)
        rows = [linear.shape_of(each)[0] for each in (module.wq_b, module.wk, module.weights_proj)]
        require(rows == [heads * cols, cols, heads])
        has_gate = _GATE in tensors_of(module)
        sizes = heads, cols, int(module.index_kpool) if has_gate else 1, int(module.index_topk)
        return cls(*sizes, Norm.measure(module, "k_norm"), turn, has_gate)


@dataclass(frozen=True)
class AveragingIndexer(Indexer):
    """A group's key is the mean of its tokens', rotated as the first of them would be."""

    query_norm: Norm

    @property
    def tail_cols(self) -> int:
        return self.cols + (2 * self.turn.angles if self.turn else 0)

    def emit(self, module: Any, program: Program, x: Span, low_query: Span) -> None:
        (joined,) = program.project(x, module.index_qk_proj)
        queries = joined.part(0, self.heads * self.cols).split(self.heads)
        if self.turn is not None:  # These land right after the key.
            angles = program.span(2 * self.turn.angles)
            program.add(Code.ANGLES, angles, ABSENT, count=self.turn.angles)
        self.query_norm.emit(module, program, queries, queries)
        own = joined.part(self.heads * self.cols, self.tail_cols)
        pooled = program.span(self.tail_cols)
        program.add(Code.POOL, pooled, own, count=self.group, kind=self.cols)
        key = pooled.part(0, self.cols)
        self.key_norm.emit(module, program, key, key)
        if self.turn is not None:
            self.turn.emit(program, key, pooled.part(self.cols, 2 * self.turn.angles))
        self._emit_picking(program, queries, key, ABSENT)

    def fill(self, twin: Any, budget: int, query_rank: int, random: Random) -> Indexer:
        vars(twin).update(index_n_heads=_TWIN_HEADS, token_budget=budget)
        fill_linear(twin.index_qk_proj, (_TWIN_HEADS + 1) * self.cols, WIDTH, 1.0, random)
        for norm in self.query_norm, self.key_norm:
            norm.fill(twin, self.cols, random)
        return dataclasses.replace(self, heads=_TWIN_HEADS, budget=budget)

    @classmethod
    def measure(cls, module: Any, turn: Turn | None) -> AveragingIndexer:
        expect(module, ("index_qk_proj", "q_layernorm", "k_layernorm"))
        heads, cols = int(module.index_n_heads), int(module.index_head_dim)
        require(linear.shape_of(module.index_qk_proj)[0] == (heads + 1) * cols)
        sizes = heads, cols, int(module.compress_ratio), int(module.token_budget)
        key_norm, query_norm = (Norm.measure(module, f"{each}_layernorm") for each in "kq")
        return cls(*sizes, key_norm, turn, query_norm)
