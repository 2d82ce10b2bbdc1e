"""The feed-forward half of a mixture: a router, two stacks of experts, and maybe a shared one."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from torch_tiers.fusion import linear, probe
from torch_tiers.fusion.matchers import feed_forward
from torch_tiers.fusion.matchers.experts import Experts, holds_experts
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import expect, parts_of
from torch_tiers.fusion.matchers.router import RANK_BIASES, Router
from torch_tiers.fusion.pattern import Pattern, require
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear
from torch_tiers.kernels.decoder import Code, Form, Function, Span

_NORMS_BESIDE = (
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_2",
    "post_feedforward_layernorm",
)
_AROUND = "fc1_latent_proj", "fc2_latent_proj"
# Two rules for groups of experts agree on many a token.
_GROUPED_PROBE_TOKENS = 32


@dataclass(frozen=True)
class Mixture(Pattern):
    width: int
    router: Router
    experts: Experts
    shared: tuple[str, feed_forward.FeedForward] | None
    """An expert that takes every token."""
    shared_gate: str | None
    """A linear layer whose sigmoid scales that expert's result."""
    around: tuple[str, ...]
    """Two linear layers, if the experts work in a narrower space between them."""

    @property
    def probe_tokens(self) -> int:
        return _GROUPED_PROBE_TOKENS if self.router.has_groups else super().probe_tokens

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        route, layers = (
            self.router.emit(module, program, x),
            [*map(module.get_submodule, self.around)],
        )
        given = program.project(x, layers[0])[0] if layers else x
        total = self.experts.emit(module, program, given, route)
        total = program.project(total, layers[1])[0] if layers else total
        if self.shared is None:
            program.copy(out, total)
            return
        (name, pattern), shared = self.shared, program.span(self.width)
        pattern.emit(module.get_submodule(name), program, x, shared)
        if self.shared_gate is not None:
            (gate,) = program.project(x, module.get_submodule(self.shared_gate))
            program.add(Code.ACTIVATE, gate, gate, kind=Function.SIGMOID)
            program.add(Code.SCALE, shared, shared, other=gate)
        program.add(Code.ADD, out, total, other=shared)

    def fill(self, twin: Any, random: Random) -> Pattern:
        self.router.fill(twin, random)
        shared: Any = self.shared
        if shared is not None:
            shared = shared[0], shared[1].fill(twin.get_submodule(shared[0]), random)
        if self.shared_gate is not None:
            fill_linear(twin.get_submodule(self.shared_gate), 1, WIDTH, 1.0, random)
        for name in self.around:
            fill_linear(twin.get_submodule(name), WIDTH, WIDTH, 1.0, random)
        return dataclasses.replace(
            self, width=WIDTH, experts=self.experts.fill(twin, random), shared=shared
        )


class ScoredMixture(Mixture):
    """Its second result is the router's weights, which a block drops."""

    returns_pair = True


class FlatMixture(ScoredMixture):
    """It leaves it to the block to give the tokens their batch again."""

    def returned(self, out: Tensor) -> Any:
        return out.flatten(0, 1), None


@dataclass(frozen=True)
class ExpertsBeside:
    """Experts that a block holds itself, beside its last half. They take that half's input."""

    router: Router
    experts: Experts
    before: Norm
    after: Norm
    last: Norm
    """Of the sum of the two."""

    @classmethod
    def measure(cls, block: nn.Module, norms: dict[str, Norm]) -> ExpertsBeside:
        name, router = experts_in(block), router_in(block)
        assert name is not None
        require(
            router and norms.keys() >= set(_NORMS_BESIDE), "the block's experts are wired unusually"
        )
        experts = Experts.measure(block, name)
        found = Router.guesses(block, str(router), experts.count)[0]
        return cls(found, experts, *(norms[name] for name in _NORMS_BESIDE))

    def emit(self, block: Any, program: Program, x: Span, change: Span) -> None:
        with program.scope():
            route, normed = self.router.emit(block, program, x), program.span(x.cols)
            self.before.emit(block, program, x, normed)
            self.after.emit(
                block, program, self.experts.emit(block, program, normed, route), normed
            )
            program.add(Code.ADD, change, change, other=normed)
        self.last.emit(block, program, change, change)

    def fill(self, twin: Any, random: Random) -> ExpertsBeside:
        self.router.fill(twin, random)
        return dataclasses.replace(self, experts=self.experts.fill(twin, random))


def experts_in(module: nn.Module) -> str | None:
    return next((name for name, part in parts_of(module).items() if holds_experts(part)), None)


def router_in(module: nn.Module) -> str | None:
    return next((name for name in ("router", "gate") if name in parts_of(module)), None)


def guesses(module: nn.Module) -> list[Mixture]:
    name, router = experts_in(module), router_in(module)
    if name is None or router is None:
        return []
    around = _AROUND if parts_of(module).keys() >= set(_AROUND) else ()
    others = {k: v for k, v in parts_of(module).items() if k not in (name, router, *around)}
    gate = next((k for k, v in others.items() if linear.is_linear(v)), None)
    shared_name = next((k for k in others if k != gate), None)
    expect(module, (name, router, shared_name, shared_name and gate, *around), RANK_BIASES)
    experts, shared = Experts.measure(module, name), None
    width = linear.shape_of(module.get_submodule(around[1]))[0] if around else experts.width
    if shared_name is not None:
        found = feed_forward.guesses(others[shared_name])
        require(found, "the shared expert has other parts than the pattern")
        shared = shared_name, probe.choose(others[shared_name], found)
    is_flat = experts.gate.form is Form.SCALES_INPUT
    return [
        kind(width, each, experts, shared, gate, around)
        for each in Router.guesses(module, router, experts.count)
        for kind in ((FlatMixture,) if is_flat else (Mixture, ScoredMixture))
    ]
