"""Kimi's delta attention: a delta net whose memory decays by a rate for each feature of a key."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch_tiers.fusion import linear
from torch_tiers.fusion.matchers.delta_net import UNIT_EPSILON
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import expect, parts_of
from torch_tiers.fusion.matchers.recurrent import Recurrent, taps_of
from torch_tiers.fusion.pattern import Pattern, require
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.recurrent_inputs import StateShapes
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear, give
from torch_tiers.kernels.decoder import MOST_HEAD_WIDTH, Code, Form, Function, Span

_INPUTS = "q_proj", "k_proj", "v_proj", "forget_gate.f_a_proj", "g_a_proj", "b_proj"
_SECOND = "forget_gate.f_b_proj", "g_b_proj"
_OTHERS = "forget_gate", "conv1d", "o_norm", "o_proj"


@dataclass(frozen=True)
class DeltaAttention(Recurrent):
    width: int
    heads: int
    head_width: int
    rank: int
    """Of the two gates, each of which is a pair of projections."""
    taps: int
    norm: Norm
    layer_index: int
    least_log_decay: float
    """Or 0, if there is no such bound."""

    @property
    def cols(self) -> int:
        return self.heads * self.head_width

    @property
    def layer_shapes(self) -> dict[str, tuple[int, int]]:
        rows = *[self.cols] * 3, self.rank, self.rank, self.heads
        shapes = {name: (count, self.width) for name, count in zip(_INPUTS, rows, strict=True)}
        shapes |= dict.fromkeys(_SECOND, (self.cols, self.rank))
        return shapes | {"o_proj": (self.width, self.cols)}

    @property
    def shapes(self) -> StateShapes:
        size = self.head_width
        return StateShapes((3 * self.cols, self.taps), (self.heads, size, size), decays=size)

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        heads, cols, forget = self.heads, self.cols, module.forget_gate
        self.emit_padding(program, x, out)
        layers = map(module.get_submodule, _INPUTS)
        query, _, flat, low_decays, low_gate, writes = program.project(out, *layers)
        program.project(low_decays, forget.f_b_proj)  # These land right after the write gates.
        (gate,) = program.project(low_gate, module.g_b_proj)
        self.emit_convolution(module.conv1d, program, query.part(0, 3 * cols))
        values = flat.split(heads)
        program.add(
            *(Code.DELTA_RULE, values, query.part(0, 2 * cols).split(2 * heads)),
            other=values,
            third=writes.part(0, heads + cols),
            weight=program.weight(forget, "A_log", heads),
            second=program.weight(forget, "dt_bias", cols),
            scale=self.head_width**-0.5,
            limit=UNIT_EPSILON,
            form=Form.BY_FEATURE,
            bound=self.least_log_decay,
        )
        self.norm.emit(module, program, values, values)
        program.add(Code.ACTIVATE, flat, gate, other=flat, kind=Function.SIGMOID)
        program.project(flat, module.o_proj, out=out)

    def fill(self, twin: Any, random: Random) -> Pattern:
        heads = min(self.heads, 2)
        small = dataclasses.replace(self, width=WIDTH, heads=heads, layer_index=0)
        vars(twin).update(conv_dim=3 * small.cols, layer_idx=0)
        for module in twin, twin.forget_gate:
            vars(module).update(num_heads=heads, qkv_dim=small.cols)
        for name, shape in small.layer_shapes.items():
            fill_linear(twin.get_submodule(name), *shape, 1.0, random)
        small.fill_convolution(twin.conv1d, random)
        give(twin.forget_gate, A_log=random(1, 1, heads, 1) - 1, dt_bias=random(small.cols))
        self.norm.fill(twin, self.head_width, random)
        return small


def guesses(module: Any) -> list[DeltaAttention]:
    if not parts_of(module).keys() >= set(_OTHERS):
        return []
    expect(module, (*_INPUTS, *_SECOND, *_OTHERS))
    expect(forget := module.forget_gate, ("f_a_proj", "f_b_proj"), ("A_log", "dt_bias"))
    rank, width = linear.shape_of(module.g_a_proj)
    found = DeltaAttention(
        *(width, module.num_heads, module.head_dim, rank, taps_of(module.conv1d)),
        norm=Norm.assume(module, "o_norm"),
        layer_index=int(module.layer_idx),
        least_log_decay=float(getattr(forget, "safe_gate_lower_bound", None) or 0),
    )
    shapes = {name: linear.shape_of(module.get_submodule(name)) for name in found.layer_shapes}
    require(shapes == found.layer_shapes and found.head_width <= MOST_HEAD_WIDTH)
    return [found]
