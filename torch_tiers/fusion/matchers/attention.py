"""The attention half: projections, norms of the heads, rotation, the cache, sinks and a gate."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torch_tiers.fusion import attention_inputs, linear
from torch_tiers.fusion.matchers.attending import SHARED, Attending, common_fields
from torch_tiers.fusion.matchers.indexer import AveragingIndexer
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import expect, find, parts_of, tensors_of
from torch_tiers.fusion.matchers.sparsity import INDEXER, Sparsity
from torch_tiers.fusion.pattern import Pattern, require
from torch_tiers.fusion.positions import QueryScale, Turn
from torch_tiers.fusion.probe import BATCH
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.step import Step
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear, give
from torch_tiers.kernels.decoder import (
    ABSENT,
    MOST_HEAD_WIDTH,
    NONE,
    Code,
    Function,
    Rotation,
    Span,
)
from torch_tiers.kv.key_bias import rope_settings

_JOINED = "qkv_proj", "c_attn", "query_key_value"
_OUTPUTS = "o_proj", "out_proj", "c_proj", "dense"
# Large queries and values bring out clipping. Their products with the others are of a usual size.
_QUERY_GAIN, _KEY_GAIN, _VALUE_GAIN = 100.0, 0.02, 100.0
_NORM_OF_BOTH = "qk_norm"


class Order(enum.Enum):
    """How queries, keys and values lie in the projections' results."""

    IN_TURN = enum.auto()
    GATED = enum.auto()  # In turn, with a gate after each head's query.
    BY_HEAD = enum.auto()
    KEYS_ARE_VALUES = enum.auto()
    QUERIES_ONLY = enum.auto()  # The keys and values are an earlier block's.


@dataclass(frozen=True)
class Attention(Attending):
    width: int
    heads: int
    kv_heads: int
    head_width: int
    inputs: tuple[str, ...]
    output: str
    order: Order
    norms: tuple[Norm | None, ...]
    """Of the queries, keys and values."""
    scale: float
    has_sinks: bool
    layer_index: int
    shared_as: str | None
    """The name under which its keys and values are left for later blocks, or found."""
    is_eager: bool
    settings: dict[str, Any] = field(compare=False)
    turn: Turn | None = None
    cap: float = 0.0
    query_scale: QueryScale | None = None
    key_scale: float = 1.0
    turns_first: bool = False
    """Whether the rotation comes before the norms."""
    turns_if_given: bool = False
    sparse: Sparsity | None = None

    @property
    def turnable_cols(self) -> int:
        return self.head_width

    @property
    def cached(self) -> tuple[int, int, None]:
        return self.kv_heads, self.head_width, None

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        picked = self.sparse.emit(module, program, x, ABSENT) if self.sparse else {}
        start = program.project(x, *map(module.get_submodule, self.inputs))[0]
        spans = self._split(start, program)
        query = spans[0]
        if self.key_scale != 1:
            program.add(Code.SCALE, spans[1], spans[1], scale=self.key_scale)
        if self.turns_first:
            self._emit_turns(program, spans)
        for norm, span in zip(self.norms, spans, strict=False):
            if norm is not None:
                if norm.size not in (None, self.head_width):  # It takes all heads at once.
                    span = Span(span.buffer, span.col, 1, span.groups * span.cols)
                norm.emit(module, program, span, span)
        if not self.turns_first:
            self._emit_turns(program, spans)
        if self.query_scale is not None:
            program.add(Code.SCALE_BY_POSITION, query, ABSENT)
        if spans[1:]:
            program.add(Code.STORE, ABSENT, spans[1], other=spans[2])
        cols = self.heads * self.head_width
        is_dense = query.stride == self.head_width
        flat = start.part(0, cols) if is_dense else program.span(cols)
        mixed = flat.split(self.heads)
        sinks = program.weight(module, "sinks", self.heads) if self.has_sinks else NONE
        numbers = {"count": self.kv_heads, "scale": self.scale, "limit": self.cap}
        program.add(Code.ATTEND, mixed, query, weight=sinks, **numbers, **picked)
        if self.order is Order.GATED:
            gate = query.part(self.head_width, self.head_width)
            program.add(Code.ACTIVATE, mixed, gate, other=mixed, kind=Function.SIGMOID)
        program.project(flat, module.get_submodule(self.output), out=out)

    def _emit_turns(self, program: Program, spans: list[Span]) -> None:
        if self.turn is not None:
            for span in spans[:2]:
                self.turn.emit(program, span)

    def _split(self, start: Span, program: Program) -> list[Span]:
        """The heads of the queries, and of the keys and values if it has its own."""
        size, order = self.head_width, self.order
        if order is Order.BY_HEAD:
            heads = start.split(self.heads)
            return [heads.part(which * size, size) for which in range(3)]
        query_cols = self.heads * size * (2 if order is Order.GATED else 1)
        query, cols = (
            start.part(0, query_cols).split(self.heads).part(0, size),
            self.kv_heads * size,
        )
        if order is Order.QUERIES_ONLY:
            return [query]
        key, value = start.part(query_cols, cols), start.part(query_cols + cols, cols)
        if order is Order.KEYS_ARE_VALUES:
            program.copy(value := program.span(cols), key)
        return [query, key.split(self.kv_heads), value.split(self.kv_heads)]

    def open_keys(self, cache: Any, shared: Any, step: Step) -> attention_inputs.KeyView:
        heads = step.batch, *self.cached[:2], step.dtype
        require(self.shared_as is None or shared is not None, "no keys are shared")
        if self.order is Order.QUERIES_ONLY:
            require(self.shared_as in shared, "no keys are shared")
            view = attention_inputs.earlier_keys(shared[self.shared_as], heads, step)
        else:
            view = attention_inputs.own_keys(cache, self.layer_index, heads, step)
            if self.shared_as is not None:
                shared[self.shared_as] = view.tensors()
        return view

    def fill(self, twin: Any, random: Random) -> Pattern:
        size, order = self.head_width, self.order
        counts = [self.heads * size, self.kv_heads * size, self.kv_heads * size]
        gains = torch.tensor(
            [_QUERY_GAIN, _KEY_GAIN, _VALUE_GAIN], dtype=torch.float32, device="cpu"
        )
        if any(self.norms[:2]):
            gains[:2] = 1
        if order is Order.BY_HEAD:
            rows = gains.repeat_interleave(size).repeat(self.heads)
        else:
            rows = torch.cat(
                [gain.expand(count) for gain, count in zip(gains, counts, strict=True)]
            )
        if order is Order.GATED:
            query = rows[: counts[0]].view(-1, size)
            rows = torch.cat(
                [torch.cat([query, torch.ones_like(query)], 1).flatten(), rows[counts[0] :]]
            )
        sizes = (
            [len(rows)]
            if len(self.inputs) == 1 and order is not Order.QUERIES_ONLY
            else [len(rows) - 2 * counts[1], *counts[1:]]
        )
        for name, own in zip(self.inputs, rows[:, None].split(sizes), strict=False):
            fill_linear(twin.get_submodule(name), len(own), WIDTH, own, random)
        has_small_values = self.norms[2] or order in (Order.KEYS_ARE_VALUES, Order.QUERIES_ONLY)
        gain = 1.0 if has_small_values else 1 / _VALUE_GAIN
        fill_linear(twin.get_submodule(self.output), WIDTH, counts[0], gain, random)
        for norm in filter(None, self.norms):
            norm.fill(twin, norm.size or size, random)
        if self.has_sinks:
            give(twin, sinks=random(self.heads))
        query_scale = self.query_scale and self.query_scale.fill(twin)
        sparse = self.sparse and self.sparse.fill(twin, 0, random)
        return dataclasses.replace(
            self, width=WIDTH, settings={}, query_scale=query_scale, sparse=sparse
        )

    def samples(self, tokens: int, past: int, random: Random) -> dict[str, Any]:
        samples, shared = super().samples(tokens, past, random), {}
        if self.order is Order.QUERIES_ONLY:
            earlier = random(2, BATCH, self.kv_heads, past + tokens, self.head_width)
            shared[self.shared_as] = tuple(earlier)
        return samples | {SHARED: shared}


def guesses(module: Any) -> list[Attention]:
    """One for each rotation, with and without the cap on scores that the module may have."""
    parts = parts_of(module)
    joined, output = find(parts, *_JOINED), find(parts, *_OUTPUTS)
    if output is None or (joined is None and "q_proj" not in parts):
        return []
    inputs = (
        (joined,) if joined else tuple(filter(parts.__contains__, ("q_proj", "k_proj", "v_proj")))
    )
    norm_names = [find(parts, f"{letter}_norm", f"{letter}_layernorm") for letter in "qkv"]
    if _NORM_OF_BOTH in parts:
        norm_names[:2] = _NORM_OF_BOTH, _NORM_OF_BOTH
    expect(module, (*inputs, output, *norm_names, INDEXER), ("sinks",))
    common = common_fields(module)
    size = int(getattr(module, "head_dim", None) or module.head_size)
    require(size <= MOST_HEAD_WIDTH, f"heads are wider than {MOST_HEAD_WIDTH}")
    width, cols = linear.shape_of(parts[output])
    heads = cols // size
    kv_heads = heads // getattr(module, "num_key_value_groups", 1)
    require(heads * size == cols and heads % kv_heads == 0)
    query, key = (cols, width), (kv_heads * size, width)
    shapes = [linear.shape_of(parts[name]) for name in inputs]
    orders = [
        order
        for order, fits in (
            (
                Order.IN_TURN,
                shapes == ([(cols + 2 * key[0], width)] if joined else [query, key, key]),
            ),
            (Order.BY_HEAD, joined and shapes == [(3 * cols, width)]),
            (Order.GATED, shapes == [(2 * cols, width), key, key]),
            (Order.KEYS_ARE_VALUES, shapes == [query, key]),
            (Order.QUERIES_ONLY, shapes == [query]),
        )
        if fits
    ]
    require(orders)
    norms = tuple(Norm.measure(module, name) if name else None for name in norm_names)
    for norm, whole in zip(norms, (cols, key[0], key[0]), strict=True):
        require(
            norm is None
            or norm.size in (None, size)
            or (norm.size, orders) == (whole, [Order.IN_TURN])
        )
    shares = Order.QUERIES_ONLY in orders or getattr(module, "store_full_length_kv", False)
    plain = Attention(
        *(width, heads, kv_heads, size, inputs, output, orders[0], norms),
        scale=float(getattr(module, "scaling", size**-0.5)),
        has_sinks="sinks" in tensors_of(module),
        shared_as=module.layer_type if shares else None,
        key_scale=float(getattr(module, "key_multiplier", 1.0)),
        turns_first=_NORM_OF_BOTH in parts,
        turns_if_given=common["settings"].get("position_embedding_type", "") in (None, "nope"),
        **common,
    )
    caps = dict.fromkeys([float(getattr(module, "attn_logit_softcapping", None) or 0), 0.0])
    turns = [None] if plain.turns_if_given else _turns(module, size)
    sparse = dict.fromkeys(turns)
    if INDEXER in parts:
        require(not shares, "sparse attention shares its keys")
        indexer = AveragingIndexer.measure(parts[INDEXER], None)
        sparse = {t: Sparsity.of(module, dataclasses.replace(indexer, turn=t)) for t in turns}
    return [
        dataclasses.replace(plain, order=order, turn=turn, cap=cap, sparse=sparse[turn])
        for order, cap, turn in itertools.product(orders, caps, turns)
    ]


def _turns(module: nn.Module, size: int) -> list[Turn | None]:
    rope = rope_settings(module, module.config)
    partial = int(size * rope.get("partial_rotary_factor", 1.0))
    turns = [
        Turn(kind, cols, cols // fewer)
        for cols in dict.fromkeys([partial, size])
        if cols and cols % 2 == 0
        for kind, fewer in (
            (Rotation.HALVES, 1),
            (Rotation.NEIGHBOURS, 1),
            (Rotation.NEIGHBOURS_ONCE, 1),
            (Rotation.HALVES_ONCE, 2),
            (Rotation.NEIGHBOURS_ONCE, 2),
        )
    ]
    turns.append(Turn(Rotation.NEIGHBOURS_ONCE, size, size // 2, is_complex=True))
    return [*turns, None] if rope else [None, *turns]
