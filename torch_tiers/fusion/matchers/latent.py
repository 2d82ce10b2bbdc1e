"""Latent attention, which caches one short vector for a token in place of each head's pair.

The model's own code makes keys and values from the whole cache at every call. Here the matrix that
does so is applied to the queries and to the results instead, so attention runs on the cache itself.
"""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_tiers.fusion import attention_inputs, linear
from torch_tiers.fusion.matchers.attending import Attending, common_fields
from torch_tiers.fusion.matchers.indexer import WeighingIndexer
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import expect, parts_of
from torch_tiers.fusion.matchers.sparsity import INDEXER, Sparsity, is_sparse
from torch_tiers.fusion.pattern import Pattern, require
from torch_tiers.fusion.positions import QueryScale, Turn
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.step import Step
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear, give
from torch_tiers.kernels import PANEL
from torch_tiers.kernels.decoder import (
    ABSENT,
    MOST_BESIDE_LATENT,
    MOST_HEAD_WIDTH,
    NONE,
    Buffer,
    Code,
    Rotation,
    Span,
)

_DOWN, _UP = "kv_a_proj_with_mqa", "kv_b_proj"
_TWIN_HEADS, _TWIN_RANK, _TWIN_QUERY_RANK = 3, 48, 24
# Large queries and values bring out clipping. Their products with the others are of a usual size.
_GAIN = 50.0


@dataclass(frozen=True)
class LatentAttention(Attending):
    width: int
    heads: int
    rank: int
    own_cols: int
    """Of a key: the features that a head makes from the latent."""
    shared_cols: int
    """Those that all heads have in common, and that are rotated."""
    value_cols: int
    norm: Norm
    query_rank: int
    query_norm: Norm | None
    """Between the queries' two projections, if they have two."""
    scale: float
    layer_index: int
    is_eager: bool
    settings: dict[str, Any] = field(compare=False)
    query_scale: QueryScale | None
    turn: Turn | None = None
    sparse: Sparsity | None = None

    @property
    def turnable_cols(self) -> int:
        return self.shared_cols

    @property
    def cached(self) -> tuple[int, int, int]:
        return 1, self.rank, self.shared_cols

    @property
    def layer_shapes(self) -> dict[str, tuple[int, int]]:
        width, heads, rank = self.width, self.heads, self.query_rank
        rows = heads * (self.own_cols + self.shared_cols)
        low_rank = {"q_a_proj": (rank, width), "q_b_proj": (rows, rank)}
        return (low_rank if self.query_norm else {"q_proj": (rows, width)}) | {
            _DOWN: (self.rank + self.shared_cols, width),
            _UP: (heads * (self.own_cols + self.value_cols), self.rank),
            "o_proj": (width, heads * self.value_cols),
        }

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        heads, first = self.heads, module.q_a_proj if self.query_norm else module.q_proj
        query, joined = program.project(x, first, module.get_submodule(_DOWN))
        latent, shared = joined.part(0, self.rank), joined.part(self.rank, self.shared_cols)
        self.norm.emit(module, program, latent, latent)
        picked = {}
        if self.query_norm is not None:
            self.query_norm.emit(module, program, query, query)
            picked = self.sparse.emit(module, program, x, query) if self.sparse else {}
            (query,) = program.project(query, module.q_b_proj)
        own = query.split(heads).part(0, self.own_cols)
        beside = query.split(heads).part(self.own_cols, self.shared_cols)
        if self.turn is not None:
            self.turn.emit(program, beside)
            self.turn.emit(program, shared)
        if self.query_scale is not None:
            program.add(Code.SCALE_BY_POSITION, query, ABSENT)
        program.add(Code.STORE, ABSENT, latent, other=shared)
        by_head = {"weight": self._up(module, program), "count": self.own_cols + self.value_cols}
        mixed = program.span(heads * self.rank, Buffer.WIDE).split(heads)
        flat = program.span(heads * self.value_cols)
        program.add(Code.ABSORB, mixed, own, **by_head)
        program.add(Code.ATTEND, mixed, mixed, other=beside, count=1, scale=self.scale, **picked)
        program.add(Code.EXPAND, flat.split(heads), mixed, **by_head)
        program.project(flat, module.o_proj, out=out)

    def _up(self, module: Any, program: Program) -> int:
        layer, (rows, cols) = module.get_submodule(_UP), self.layer_shapes[_UP]
        base = linear.base_of(layer)
        is_bare = not linear.low_ranks(layer) and program.weight(base, "bias", rows) == NONE
        require(is_bare, f"{_UP} has an adapter or a bias")
        return program.weight(base, "weight", cols, rows, is_matrix=True)

    def open_keys(self, cache: Any, shared: Any, step: Step) -> attention_inputs.KeyView:
        count, rank, beside = self.cached
        heads = step.batch, count, rank, step.dtype
        return attention_inputs.own_latent(cache, self.layer_index, heads, beside, step)

    def fill(self, twin: Any, random: Random) -> Pattern:
        small = dataclasses.replace(
            self,
            width=WIDTH,
            heads=min(self.heads, _TWIN_HEADS),
            rank=_TWIN_RANK,
            query_rank=_TWIN_QUERY_RANK,
            settings={},
            query_scale=self.query_scale and self.query_scale.fill(twin),
            sparse=self.sparse and self.sparse.fill(twin, _TWIN_QUERY_RANK, random),
        )
        vars(twin).update(num_heads=small.heads, kv_lora_rank=small.rank)
        gains = dict.fromkeys(("q_proj", "q_b_proj"), _GAIN) | {
            _DOWN: 1 / _GAIN,
            "o_proj": 1 / _GAIN,
        }
        size = small.heads, self.own_cols + self.value_cols
        by_row = torch.full(size, _GAIN, dtype=torch.float32, device="cpu")
        by_row[:, : self.own_cols] = 1 / _GAIN
        for name, shape in small.layer_shapes.items():
            gain = by_row.view(-1, 1) if name == _UP else gains.get(name, 1.0)
            fill_linear(twin.get_submodule(name), *shape, gain, random)
        give(linear.base_of(twin.get_submodule(_UP)), bias=None)
        self.norm.fill(twin, small.rank, random)
        if self.query_norm is not None:
            self.query_norm.fill(twin, small.query_rank, random)
        return small


def guesses(module: Any) -> list[LatentAttention]:
    """One for each rotation, and for each that its indexer may have beside that."""
    parts = parts_of(module)
    if _UP not in parts or _DOWN not in parts:
        return []
    has_two, size = "q_a_proj" in parts, int(module.qk_rope_head_dim)
    found = LatentAttention(
        *(linear.shape_of(module.o_proj)[0], module.num_heads, module.kv_lora_rank),
        *(module.qk_nope_head_dim, size, module.v_head_dim),
        norm=Norm.measure(module, "kv_a_layernorm"),
        query_rank=linear.shape_of(module.q_a_proj)[0] if has_two else 0,
        query_norm=Norm.measure(module, "q_a_layernorm") if has_two else None,
        scale=float(module.scaling),
        **common_fields(module),
    )
    expect(module, (*found.layer_shapes, "kv_a_layernorm", "q_a_layernorm", INDEXER))
    require({k: linear.shape_of(parts[k]) for k in found.layer_shapes} == found.layer_shapes)
    require(
        found.rank <= MOST_HEAD_WIDTH and size <= MOST_BESIDE_LATENT,
        f"a latent is wider than {MOST_HEAD_WIDTH}, or its rotated part than {MOST_BESIDE_LATENT}",
    )
    require(
        found.own_cols % PANEL == found.value_cols % PANEL == 0,
        f"the heads of latent attention are no multiples of {PANEL} wide",
    )
    real = [Turn(kind, size, size) for kind in (Rotation.PARTED, Rotation.HALVES) if size]
    if not is_sparse(module):
        others = [Turn(Rotation.NEIGHBOURS_ONCE, size, size // 2, is_complex=True)] * bool(size)
        return [dataclasses.replace(found, turn=turn) for turn in (*real, *others, None)]
    require(has_two, "sparse attention has only one projection of the queries")
    turns: list[Turn | None] = [*real] if real else [None]
    indexers: list[WeighingIndexer | None] = [None]
    if INDEXER in parts:
        indexers = [WeighingIndexer.measure(parts[INDEXER], turn) for turn in turns]
    return [
        dataclasses.replace(found, turn=turn, sparse=Sparsity.of(module, indexer))
        for turn, indexer in itertools.product(turns, indexers)
    ]
