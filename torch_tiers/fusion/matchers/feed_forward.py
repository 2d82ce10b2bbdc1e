"""The dense feed-forward half: gated or not, with the gate in a matrix of its own or joined."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torch_tiers.fusion import linear
from torch_tiers.fusion.matchers import activation
from torch_tiers.fusion.matchers.parts import expect, parts_of
from torch_tiers.fusion.pattern import Pattern, require
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear
from torch_tiers.kernels.decoder import ABSENT, Code, Form, Function, Span


@dataclass(frozen=True)
class FeedForward(Pattern):
    width: int
    inner_width: int
    first: tuple[str, ...]
    """The layers that take the input. Their results are the gate, if any, and then the rest."""
    last: str
    is_gated: bool
    function: Function
    limit: float = 0.0
    gate_scale: float = 1.0
    output_scale: float = 1.0

    ndims = 3, 2  # A mixture may give its shared expert the tokens without their batch.

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        inner = self.inner_width
        hidden = program.project(x, *map(module.get_submodule, self.first))[0].part(0, inner)
        other = hidden.part(inner, inner) if self.is_gated else ABSENT
        if self.gate_scale != 1:
            program.add(Code.SCALE, hidden, hidden, scale=self.gate_scale)
        clamp = {"form": Form.CLAMPED, "limit": self.limit} if self.limit else {}
        program.add(Code.ACTIVATE, hidden, hidden, other=other, kind=self.function, **clamp)
        program.project(hidden, module.get_submodule(self.last), out=out)
        if self.output_scale != 1:
            program.add(Code.SCALE, out, out, scale=self.output_scale)

    def fill(self, twin: Any, random: Random) -> Pattern:
        # Features of many sizes bring out any clipping, and each counts the same in the result.
        gains = torch.logspace(0, 2, WIDTH, dtype=torch.float32, device="cpu")
        joined = gains.repeat((1 + self.is_gated) // len(self.first))[:, None]
        for name in self.first:
            fill_linear(twin.get_submodule(name), len(joined), WIDTH, joined, random)
        power = 0 if self.limit else 1 + self.is_gated + (self.function is Function.RELU2)
        fill_linear(twin.get_submodule(self.last), WIDTH, WIDTH, gains**-power, random)
        return dataclasses.replace(self, width=WIDTH, inner_width=WIDTH)


def guesses(module: nn.Module) -> list[FeedForward]:
    """One for each way in which the layers' shapes fit together."""
    parts = parts_of(module)
    layers = [name for name, part in parts.items() if hasattr(part, "weight")]
    others = [part for name, part in parts.items() if name not in layers]
    if len(layers) not in (2, 3) or len(others) > 1:
        return []
    expect(module, parts)
    shapes = {name: linear.shape_of(parts[name]) for name in layers}
    function = activation.measure(others[0]) if others else Function.SILU
    scales = [float(getattr(module, f"{name}_multiplier", 1.0)) for name in ("gate", "down")]
    found = []
    for *first, last in itertools.permutations(layers):
        width, inner = shapes[last]
        given = [shapes[name] for name in first]
        is_gated = given in ([(inner, width)] * 2, [(2 * inner, width)])
        if is_gated or given == [(inner, width)]:
            limit = activation.limit_of(module) * is_gated
            sizes = width, inner
            found.append(
                FeedForward(*sizes, tuple(first), last, is_gated, function, limit, *scales)
            )
    require(found)
    return found
