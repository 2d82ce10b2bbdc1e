"""The feed-forward half of a mixture: a router, two stacks of experts, and maybe a shared one."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torch_tiers._base.transformers_private import is_experts
from torch_tiers.fusion import linear, probe
from torch_tiers.fusion.matchers import activation, feed_forward
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import expect, parts_of, tensors_of
from torch_tiers.fusion.pattern import Pattern, require
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear, give
from torch_tiers.kernels import PANEL
from torch_tiers.kernels.decoder import ABSENT, NONE, Buffer, Code, Function, Softmax, Span

_STACKS = "gate_up_proj", "down_proj"
_BIASES = "gate_up_proj_bias", "down_proj_bias"
_NORMS_BESIDE = (
    "pre_feedforward_layernorm_2",
    "post_feedforward_layernorm_2",
    "post_feedforward_layernorm",
)
_WIDTH_SETTINGS = "hidden_dim", "hidden_size", "input_size"
_TWIN_INNER_WIDTH = 8  # A twin has all of the experts, so that no rule of routing is hidden.


@dataclass(frozen=True)
class Experts:
    name: str
    count: int
    width: int
    inner_width: int
    is_transposed: bool
    has_bias: bool
    function: Function
    limit: float = 0.0
    scale: float = 1.0

    @classmethod
    def measure(cls, parent: nn.Module, name: str) -> Experts:
        module: Any = parent.get_submodule(name)
        expect(module, ["act_fn"], _STACKS + _BIASES * module.has_bias)
        require(set(_STACKS) <= tensors_of(module).keys(), "the experts have no gate")
        count, *sizes = module.down_proj.shape
        width, inner = reversed(sizes) if module.is_transposed else sizes
        require(
            width % PANEL == 2 * inner % PANEL == 0, "the experts' sizes are no multiples of 16"
        )
        found = name, count, width, inner, module.is_transposed, module.has_bias
        if module.is_concatenated:
            return cls(*found, activation.measure(module.act_fn))
        return cls(*found, Function.SILU, float(module.limit), float(module.alpha))

    def emit(self, parent: nn.Module, program: Program, x: Span, route: Span) -> Span:
        module, count = parent.get_submodule(self.name), self.count
        shapes = (2 * self.inner_width, self.width), (self.width, self.inner_width)
        kind = {"is_matrix": True, "is_transposed": self.is_transposed, "slices": count}
        stack, _ = (
            program.weight(module, name, cols, count * rows, **kind)
            for name, (rows, cols) in zip(_STACKS, shapes, strict=True)
        )
        pairs = zip(_BIASES * self.has_bias, shapes, strict=False)
        bias, *_ = *(program.weight(module, name, rows, count) for name, (rows, _) in pairs), NONE
        out = program.span(self.width, Buffer.WIDE)
        settings = {"kind": self.function, "limit": self.limit, "scale": self.scale}
        program.add(
            Code.EXPERTS, out, x, other=route, count=count, weight=stack, second=bias, **settings
        )
        return out

    def fill(self, parent: nn.Module, random: Random) -> Experts:
        twin, count, inner = parent.get_submodule(self.name), self.count, _TWIN_INNER_WIDTH
        # Features of many sizes bring out any clipping, and each counts the same in the result.
        gains = torch.logspace(0, 2, inner, dtype=torch.float32, device="cpu")
        joined = gains.repeat_interleave(2) if self.limit else gains.repeat(2)
        power = 0 if self.limit else 2 + (self.function is Function.RELU2)
        up = random(count, 2 * inner, WIDTH) * (joined[:, None] / WIDTH**0.5)
        stacks = up, random(count, WIDTH, inner) * gains**-power
        give(
            twin,
            **{k: v.mT if self.is_transposed else v for k, v in zip(_STACKS, stacks, strict=True)},
        )
        if self.has_bias:
            give(
                twin,
                gate_up_proj_bias=random(count, 2 * inner),
                down_proj_bias=random(count, WIDTH),
            )
        return dataclasses.replace(self, width=WIDTH, inner_width=inner)


@dataclass(frozen=True)
class Router:
    """A matrix of scores. It may be a linear layer after a norm, with scales before and after."""

    name: str
    count: int
    picks: int
    softmax: Softmax
    has_bias: bool
    norm: Norm | None

    @classmethod
    def guesses(cls, parent: nn.Module, name: str, count: int) -> list[Router]:
        module: Any = parent.get_submodule(name)
        if "proj" in parts_of(module):
            expect(module, ["norm", "proj"], ["scale", "per_expert_scale"])
            picks, norm = module.config.top_k_experts, Norm.measure(module, "norm")
            require(not norm.tensors and not linear.has_adapter(module.proj))
        else:
            expect(module, (), ["weight", "bias"])
            picks, norm = (module if hasattr(module, "top_k") else parent).top_k, None
        require(0 < picks <= count)
        has_bias = "bias" in tensors_of(module)
        return [cls(name, count, picks, softmax, has_bias, norm) for softmax in Softmax]

    def emit(self, parent: nn.Module, program: Program, x: Span) -> Span:
        module: Any = parent.get_submodule(self.name)
        scores, route = (program.span(n, Buffer.WIDE) for n in (self.count, 2 * self.picks))
        layer, scales = module, NONE
        if self.norm is not None:
            normed, gains = program.span(x.cols), program.weight(module, "scale", x.cols)
            program.add(Code.NORM, normed, x, weight=gains, scale=0.0, limit=self.norm.epsilon)
            program.add(Code.SCALE, normed, normed, scale=module.scalar_root_size)
            x, layer, scales = (
                normed,
                module.proj,
                program.weight(module, "per_expert_scale", self.count),
            )
        matrix = program.weight(layer, "weight", x.cols, self.count, is_matrix=True)
        bias = program.weight(layer, "bias", self.count) if hasattr(layer, "bias") else NONE
        program.add(Code.ROUND, ABSENT, x)
        program.add(Code.PRODUCT, scores, x, weight=matrix, second=bias)
        program.add(Code.ROUTE, route, scores, kind=self.softmax, weight=scales)
        return route

    def fill(self, parent: nn.Module, random: Random) -> None:
        twin: Any = parent.get_submodule(self.name)
        for module in parent, twin:
            vars(module).update(dict.fromkeys(vars(module).keys() & _WIDTH_SETTINGS, WIDTH))
        if self.norm is None:
            give(
                twin,
                weight=random(self.count, WIDTH) / WIDTH**0.5,
                bias=random(self.count) if self.has_bias else None,
            )
        else:
            self.norm.fill(twin, WIDTH, random)
            fill_linear(twin.proj, self.count, WIDTH, 1 / twin.scalar_root_size, random)
            give(twin, scale=1 + random(WIDTH) / 4, per_expert_scale=1 + random(self.count) / 4)


@dataclass(frozen=True)
class Mixture(Pattern):
    width: int
    router: Router
    experts: Experts
    shared: tuple[str, feed_forward.FeedForward] | None
    """An expert that takes every token."""
    shared_gate: str | None
    """A linear layer whose sigmoid scales that expert's result."""

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        total = self.experts.emit(module, program, x, self.router.emit(module, program, x))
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
        return dataclasses.replace(
            self, width=WIDTH, experts=self.experts.fill(twin, random), shared=shared
        )


class ScoredMixture(Mixture):
    """Its second result is the router's weights, which a block drops."""

    returns_pair = True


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
    return next((name for name, part in parts_of(module).items() if is_experts(part)), None)


def router_in(module: nn.Module) -> str | None:
    return next((name for name in ("router", "gate") if name in parts_of(module)), None)


def guesses(module: nn.Module) -> list[Mixture]:
    name, router = experts_in(module), router_in(module)
    if name is None or router is None:
        return []
    others = {k: v for k, v in parts_of(module).items() if k not in (name, router)}
    gate = next((k for k, v in others.items() if linear.is_linear(v)), None)
    shared_name = next((k for k in others if k != gate), None)
    expect(module, (name, router, shared_name, shared_name and gate))
    experts, shared = Experts.measure(module, name), None
    if shared_name is not None:
        found = feed_forward.guesses(others[shared_name])
        require(found, "the shared expert has other parts than the pattern")
        shared = shared_name, probe.choose(others[shared_name], found)
    return [
        kind(experts.width, each, experts, shared, gate)
        for kind in (Mixture, ScoredMixture)
        for each in Router.guesses(module, router, experts.count)
    ]
