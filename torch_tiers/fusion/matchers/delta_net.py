"""The gated delta net: a short convolution, and a memory of fixed size in place of a KV cache."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch_tiers.fusion import linear
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import expect, parts_of
from torch_tiers.fusion.matchers.recurrent import Recurrent, taps_of
from torch_tiers.fusion.pattern import Pattern, require
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.recurrent_inputs import StateShapes
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear, give
from torch_tiers.kernels.decoder import MOST_HEAD_WIDTH, Code, Function, Span

_APART = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"
_BY_KEY_HEAD = "in_proj_qkvz", "in_proj_ba"
UNIT_EPSILON = 1e-6
"""Of making queries and keys unit vectors."""


@dataclass(frozen=True)
class DeltaNet(Recurrent):
    width: int
    key_heads: int
    heads: int
    key_width: int
    value_width: int
    taps: int
    inputs: tuple[str, ...]
    norm: Norm
    layer_index: int
    gate: Function = Function.SILU

    @property
    def shapes(self) -> StateShapes:
        memory = self.heads, self.key_width, self.value_width
        return StateShapes((self.mixed_cols, self.taps), memory)

    @property
    def key_cols(self) -> int:
        return self.key_heads * self.key_width

    @property
    def value_cols(self) -> int:
        return self.heads * self.value_width

    @property
    def mixed_cols(self) -> int:
        return 2 * self.key_cols + self.value_cols

    @property
    def input_rows(self) -> list[int]:
        if self.inputs == _APART:
            return [self.mixed_cols, self.value_cols, self.heads, self.heads]
        return [self.mixed_cols + self.value_cols, 2 * self.heads]

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        heads, keys = self.heads, 2 * self.key_cols
        self.emit_padding(program, x, out)
        results = program.project(out, *map(module.get_submodule, self.inputs))
        mixed, gate, writes = results[:3] if self.inputs == _APART else self._sort(program, results)
        self.emit_convolution(module.conv1d, program, mixed)
        flat = mixed.part(keys, self.value_cols)
        values = flat.split(heads)
        program.add(
            *(Code.DELTA_RULE, values, mixed.part(0, keys).split(2 * self.key_heads)),
            other=values,
            third=writes.part(0, 2 * heads).split(2),
            weight=program.weight(module, "A_log", heads),
            second=program.weight(module, "dt_bias", heads),
            scale=self.key_width**-0.5,
            limit=UNIT_EPSILON,
        )
        self.norm.emit(module, program, values, values)
        program.add(Code.ACTIVATE, flat, gate, other=flat, kind=self.gate)
        program.project(flat, module.out_proj, out=out)

    def _sort(self, program: Program, results: list[Span]) -> list[Span]:
        """Gathers each kind of feature from among those of each key head."""
        spans = []
        kinds = (self.key_cols,) * 2 + (self.value_cols,) * 2, (self.heads,) * 2
        for result, sizes in zip(results, kinds, strict=True):
            groups, start = result.split(self.key_heads), 0
            for cols in sizes:
                spans.append(program.span(cols))
                own = spans[-1].split(self.key_heads)
                program.copy(own, groups.part(start, own.cols))
                start += own.cols
        return [spans[0].part(0, self.mixed_cols), spans[3], spans[4]]

    def fill(self, twin: Any, random: Random) -> Pattern:
        key_heads = min(self.key_heads, 2)
        heads = self.heads // self.key_heads * key_heads
        small = dataclasses.replace(
            self, width=WIDTH, key_heads=key_heads, heads=heads, layer_index=0
        )
        vars(twin).update(num_k_heads=key_heads, num_v_heads=heads, conv_dim=small.mixed_cols)
        vars(twin).update(key_dim=small.key_cols, value_dim=small.value_cols, layer_idx=0)
        for name, rows in zip(self.inputs, small.input_rows, strict=True):
            fill_linear(twin.get_submodule(name), rows, WIDTH, 2.0, random)
        fill_linear(twin.out_proj, WIDTH, small.value_cols, 1.0, random)
        small.fill_convolution(twin.conv1d, random)
        give(twin, A_log=random(heads) - 1, dt_bias=random(heads))
        self.norm.fill(twin, self.value_width, random)
        return small


def guesses(module: Any) -> list[DeltaNet]:
    parts = parts_of(module)
    inputs = next((names for names in (_APART, _BY_KEY_HEAD) if names[0] in parts), None)
    if inputs is None:
        return []
    expect(module, (*inputs, "conv1d", "norm", "out_proj"), ("A_log", "dt_bias"))
    width, value_cols = linear.shape_of(module.out_proj)
    net = DeltaNet(
        *(width, module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim),
        taps=taps_of(module.conv1d),
        inputs=inputs,
        norm=Norm.assume(module, "norm"),
        layer_index=int(module.layer_idx),
    )
    shapes = [linear.shape_of(parts[name]) for name in inputs]
    require(shapes == [(rows, width) for rows in net.input_rows] and value_cols == net.value_cols)
    require(net.heads % net.key_heads == 0 and net.key_width <= MOST_HEAD_WIDTH)
    return [net, dataclasses.replace(net, gate=Function.SIGMOID)]
