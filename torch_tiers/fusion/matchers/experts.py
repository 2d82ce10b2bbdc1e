"""Two stacks of experts: within a mixture, or by themselves under the model's own router."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers._base.transformers_private import is_experts
from torch_tiers.fusion import call_checks
from torch_tiers.fusion.matchers import activation
from torch_tiers.fusion.matchers.parts import expect, parts_of, tensors_of
from torch_tiers.fusion.pattern import Options, Pattern, require
from torch_tiers.fusion.probe import BATCH
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.step import Step, is_plain
from torch_tiers.fusion.twin import WIDTH, Random, give, narrow
from torch_tiers.kernels import PANEL
from torch_tiers.kernels.decoder import NONE, Buffer, Code, Floats, Form, Function, Span

_GATED, _UNGATED = ("gate_up_proj", "down_proj"), ("up_proj", "down_proj")
_CAPS = "gate_softcap", "up_softcap"
_TWIN_INNER_WIDTH = 8  # A twin has all of the experts, so that no rule of routing is hidden.


@dataclass(frozen=True)
class Gate:
    """What experts do between their two products, in the terms of the native op."""

    kind: Function
    form: Form = Form.USUAL
    limit: float = 0.0
    scale: float = 1.0
    bound: float = 0.0

    @classmethod
    def measure(cls, module: Any) -> Gate:
        part = parts_of(module).get("act_fn")
        if part is not None and parts_of(part).keys() == set(_CAPS):
            first, second = (float(getattr(part, name).softcap) for name in _CAPS)
            return cls(Function.SIGMOID, Form.CAPPED, limit=first, bound=second)
        function = Function.SILU if part is None else activation.measure(part)
        if not is_experts(module):
            return cls(function, Form.SCALES_INPUT)
        if not module.has_gate:
            return cls(function, Form.UNGATED)
        limit = activation.limit_of(module)
        if not module.is_concatenated:
            return cls(Function.SILU, limit=limit, scale=float(module.alpha))
        return cls(function, Form.CLAMPED if limit else Form.USUAL, limit)


@dataclass(frozen=True)
class Experts:
    name: str
    count: int
    width: int
    inner_width: int
    is_transposed: bool
    has_bias: bool
    gate: Gate

    @classmethod
    def measure(cls, parent: nn.Module, name: str) -> Experts:
        module: Any = parent.get_submodule(name)
        is_transposed = getattr(module, "is_transposed", True)
        count, *sizes = module.down_proj.shape
        width, inner = reversed(sizes) if is_transposed else sizes
        has_bias = getattr(module, "has_bias", False)
        found = cls(name, count, width, inner, is_transposed, has_bias, Gate.measure(module))
        expect(module, ["act_fn"], [*found.shapes, *found.biases])
        require(
            all(rows % PANEL == 0 for rows, _ in found.shapes.values()),
            f"the experts' sizes are no multiples of {PANEL}",
        )
        return found

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Of one expert's two matrices, by the names of their stacks."""
        is_gated, inner = self.gate.form is not Form.UNGATED, self.inner_width
        up, down = _GATED if is_gated else _UNGATED
        return {up: (inner * (1 + is_gated), self.width), down: (self.width, inner)}

    @property
    def biases(self) -> dict[str, int]:
        return {f"{name}_bias": rows for name, (rows, _) in self.shapes.items() if self.has_bias}

    def emit(self, parent: nn.Module, program: Program, x: Span, route: Span) -> Span:
        module, count = parent.get_submodule(self.name), self.count
        kind = {"is_matrix": True, "is_transposed": self.is_transposed, "slices": count}
        stack, _ = (
            program.weight(module, name, cols, count * rows, **kind)
            for name, (rows, cols) in self.shapes.items()
        )
        biases = [program.weight(module, name, rows, count) for name, rows in self.biases.items()]
        out = program.span(self.width, Buffer.WIDE)
        numbers = {"count": count, "weight": stack, "second": biases[0] if biases else NONE}
        program.add(Code.EXPERTS, out, x, other=route, **numbers, **vars(self.gate))
        return out

    def fill(self, parent: nn.Module, random: Random) -> Experts:
        twin, count, gate = parent.get_submodule(self.name), self.count, self.gate
        is_gated = gate.form is not Form.UNGATED
        inner = _TWIN_INNER_WIDTH
        small = dataclasses.replace(self, width=WIDTH, inner_width=inner)
        # Features of many sizes bring out any clipping, and each counts the same in the result.
        gains = torch.logspace(0, 2, inner, dtype=torch.float32, device="cpu")
        alternates = gate.limit and gate.form is Form.USUAL
        joined = gains.repeat_interleave(2) if alternates else gains.repeat(1 + is_gated)
        power = 0 if gate.limit else 1 + is_gated + (gate.kind is Function.RELU2)
        up = random(count, len(joined), WIDTH) * (joined[:, None] / WIDTH**0.5)
        stacks = zip(small.shapes, (up, random(count, WIDTH, inner) * gains**-power), strict=True)
        narrow(twin)
        give(twin, **{name: each.mT if self.is_transposed else each for name, each in stacks})
        give(twin, **{name: random(count, rows) for name, rows in small.biases.items()})
        return small


@dataclass(frozen=True)
class RoutedExperts(Pattern):
    """Experts that are given each token's picks and their shares, by any router."""

    width: int
    experts: Experts
    arguments: tuple[str, ...]
    """The names of those two."""
    picks: int

    ndims = (2,)

    @property
    def positional(self) -> tuple[str, ...]:
        return self.arguments

    def as_called(self, options: Options) -> Pattern:
        picked: Any = options.get(self.arguments[0])
        require(isinstance(picked, Tensor) and picked.ndim == 2, "the picks have an unusual shape")
        return (
            self
            if picked.shape[1] == self.picks
            else dataclasses.replace(self, picks=picked.shape[1])
        )

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        route = program.span(2 * self.picks, Buffer.WIDE)
        program.copy(route, program.span(route.cols, Buffer.EXTRA))
        program.copy(out, self.experts.emit(module, program, x, route))

    def prepare(self, options: Options, step: Step) -> None:
        given: list[Any] = [options.get(name) for name in self.arguments]
        require(
            all(isinstance(each, Tensor) and is_plain(each, each.dtype) for each in given)
            and all(each.shape == (step.tokens, self.picks) for each in given),
            "the picks have an unusual shape",
        )
        picked, shares = given
        least, most = picked.aminmax()
        require(int(least) >= 0 and int(most) < self.experts.count, "a pick names no expert")
        step.held.append(route := torch.cat((picked.float(), shares.float()), 1))
        step.extra = Floats.of(route)

    def fill(self, twin: Any, random: Random) -> Pattern:
        return dataclasses.replace(self, width=WIDTH, experts=self.experts.fill(twin, random))

    def samples(self, tokens: int, past: int, random: Random) -> dict[str, Any]:
        shares, picked = random(BATCH * tokens, self.experts.count).topk(self.picks)
        return dict(zip(self.arguments, (picked, shares), strict=True))


def holds_experts(module: nn.Module) -> bool:
    """Outside transformers' registry, such a module takes every token through every expert."""
    stacks = [tensors_of(module).get(name) for name in _GATED]
    return is_experts(module) or all(each is not None and each.ndim == 3 for each in stacks)


def guesses(module: nn.Module) -> list[RoutedExperts]:
    if not is_experts(module):
        return []
    experts, names = Experts.measure(module, ""), call_checks.signature(module).names[1:]
    require(len(names) == 2, "the experts take other arguments than picks and their shares")
    return [RoutedExperts(experts.width, experts, names, min(experts.count, 2))]
