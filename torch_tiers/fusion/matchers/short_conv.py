"""A gated short convolution, whose only state is its last few inputs."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch_tiers.fusion import linear
from torch_tiers.fusion.matchers.parts import expect, parts_of
from torch_tiers.fusion.matchers.recurrent import Recurrent, taps_of
from torch_tiers.fusion.pattern import Pattern, require
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.recurrent_inputs import StateShapes
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear
from torch_tiers.kernels.decoder import Code, Form, Function, Span

_PARTS = "in_proj", "conv", "out_proj"


@dataclass(frozen=True)
class ShortConv(Recurrent):
    width: int
    taps: int
    layer_index: int

    @property
    def shapes(self) -> StateShapes:
        return StateShapes((self.width, self.taps))

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        self.emit_padding(program, x, out)
        (joined,) = program.project(out, module.in_proj)
        before, after, mixed = (joined.part(i * self.width, self.width) for i in range(3))
        program.add(Code.ACTIVATE, mixed, mixed, other=before, kind=Function.IDENTITY)
        self.emit_convolution(module.conv, program, mixed, Form.LINEAR)
        program.add(Code.ACTIVATE, mixed, mixed, other=after, kind=Function.IDENTITY)
        program.project(mixed, module.out_proj, out=out)

    def fill(self, twin: Any, random: Random) -> Pattern:
        small = dataclasses.replace(self, width=WIDTH, layer_index=0)
        twin.layer_idx = 0
        fill_linear(twin.in_proj, 3 * WIDTH, WIDTH, 2.0, random)
        fill_linear(twin.out_proj, WIDTH, WIDTH, 0.1, random)
        small.fill_convolution(twin.conv, random)
        return small


def guesses(module: Any) -> list[ShortConv]:
    if parts_of(module).keys() != set(_PARTS):
        return []
    expect(module, _PARTS)
    width, cols = linear.shape_of(module.out_proj)
    require(cols == width and linear.shape_of(module.in_proj) == (3 * width, width))
    return [ShortConv(width, taps_of(module.conv), int(module.layer_idx))]
