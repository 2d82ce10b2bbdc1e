"""A mixture's router: a matrix of scores, and a rule that picks experts by them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from torch import nn

from torch_tiers.fusion import linear
from torch_tiers.fusion.matchers import activation
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import expect, find, parts_of, tensors_of
from torch_tiers.fusion.pattern import require
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear, give, narrow
from torch_tiers.kernels.decoder import (
    ABSENT,
    MOST_GROUPS,
    NONE,
    Buffer,
    Code,
    Form,
    Function,
    Softmax,
    Span,
)

RANK_BIASES = "e_score_correction_bias", "expert_bias"
"""Added to the scores for picking, but not for the shares. The router or its parent has one."""
_SUM_EPSILON = 1e-20


@dataclass(frozen=True)
class Ranking:
    """Picks by scores that are a function of each logit, or with None their softmax."""

    function: Function | None
    normalizes: bool
    scale: float
    groups: int
    kept_groups: int
    counted: int
    """How many of a group's best scores rank it."""
    bias: str | None
    """Its name, as seen from the router's parent."""

    @classmethod
    def guesses(cls, parent: Any, name: str, count: int, picks: int) -> list[Ranking]:
        module: Any = parent.get_submodule(name)

        def setting(*names: str, usual: Any) -> Any:
            found = (getattr(each, key, None) for each in (module, parent) for key in names)
            return next((value for value in found if value is not None), usual)

        own = find(tensors_of(module), *RANK_BIASES)
        bias = f"{name}.{own}" if own else find(tensors_of(parent), *RANK_BIASES)
        functions: list[Function | None] = [Function.SIGMOID, None]
        if "score_fn" in parts_of(module):
            functions = [activation.measure(module.score_fn)]
        groups = int(setting("num_group", "n_group", usual=1))
        kept = int(setting("topk_group", usual=groups))
        rules = [(1, 1, 1)]
        if kept < groups:
            require(groups <= MOST_GROUPS and count % groups == 0)
            size = count // groups
            rules = [(groups, kept, n) for n in (2, 1) if n <= size and picks <= kept * size]
            rules.append((groups, groups, 1))  # The settings may be there, and unused.
        normalizes = bool(setting("norm_topk_prob", usual=True))
        scale = float(setting("routed_scaling_factor", usual=1.0))
        return [
            cls(function, flag, scale, *rule, bias)
            for flag, function, rule in itertools.product(
                (normalizes, not normalizes), functions, rules
            )
        ]

    def emit(self, parent: nn.Module, program: Program, scores: Span, route: Span) -> None:
        if self.function is not None:
            program.add(Code.ACTIVATE, scores, scores, kind=self.function)
        program.add(
            *(Code.PICK, route, scores.split(self.groups)),
            other=program.span(scores.cols, Buffer.WIDE),
            count=self.kept_groups,
            kind=self.counted,
            weight=program.weight(*self._holder(parent), scores.cols) if self.bias else NONE,
            scale=self.scale,
            limit=_SUM_EPSILON * self.normalizes,
            form=Form.SOFTMAX if self.function is None else Form.USUAL,
        )

    def fill(self, parent: nn.Module, count: int, random: Random) -> None:
        if self.bias:
            # Ranks below zero tell a group that is dropped from one that is only set to zero.
            holder, name = self._holder(parent)
            give(holder, **{name: random(count) / 8 - 2})

    def _holder(self, parent: nn.Module) -> tuple[nn.Module, str]:
        path, _, name = str(self.bias).rpartition(".")
        return parent.get_submodule(path), name


@dataclass(frozen=True)
class Router:
    """Its matrix may be a linear layer after a norm, with scales before and after."""

    name: str
    count: int
    picks: int
    rule: Softmax | Ranking
    has_bias: bool
    norm: Norm | None

    @classmethod
    def guesses(cls, parent: nn.Module, name: str, count: int) -> list[Router]:
        module: Any = parent.get_submodule(name)
        rules: list[Softmax | Ranking] = [*Softmax]
        if "proj" in parts_of(module):
            expect(module, ["norm", "proj"], ["scale", "per_expert_scale"])
            picks, norm = module.config.top_k_experts, Norm.measure(module, "norm")
            require(not norm.tensors and not linear.has_adapter(module.proj))
        else:
            expect(module, ["score_fn"], ["weight", "bias", *RANK_BIASES])
            holder: Any = module if hasattr(module, "top_k") else parent
            picks, norm = holder.top_k, None
            rankings = Ranking.guesses(parent, name, count, picks)
            is_plain = (rankings[0].bias, rankings[0].groups, rankings[0].scale) == (None, 1, 1)
            rules = [*rules * is_plain, *rankings]
        require(0 < picks <= count)
        has_bias = "bias" in tensors_of(module)
        return [cls(name, count, picks, rule, has_bias, norm) for rule in rules]

    @property
    def has_groups(self) -> bool:
        return isinstance(self.rule, Ranking) and self.rule.groups > 1

    def emit(self, parent: nn.Module, program: Program, x: Span) -> Span:
        module: Any = parent.get_submodule(self.name)
        scores, route = (program.span(n, Buffer.WIDE) for n in (self.count, 2 * self.picks))
        layer, scales = module, NONE
        if self.norm is not None:
            normed, gains = program.span(x.cols), program.weight(module, "scale", x.cols)
            program.add(Code.NORM, normed, x, weight=gains, scale=0.0, limit=self.norm.epsilon)
            program.add(Code.SCALE, normed, normed, scale=module.scalar_root_size)
            x, layer = normed, module.proj
            scales = program.weight(module, "per_expert_scale", self.count)
        kind = {"is_matrix": True, "has_own_dtype": True}
        matrix = program.weight(layer, "weight", x.cols, self.count, **kind)
        bias = program.weight(layer, "bias", self.count) if hasattr(layer, "bias") else NONE
        program.add(Code.ROUND, ABSENT, x)
        program.add(Code.PRODUCT, scores, x, weight=matrix, second=bias)
        if isinstance(self.rule, Ranking):
            self.rule.emit(parent, program, scores, route)
        else:
            program.add(Code.ROUTE, route, scores, kind=self.rule, weight=scales)
        return route

    def fill(self, parent: nn.Module, random: Random) -> None:
        twin: Any = parent.get_submodule(self.name)
        narrow(parent)
        narrow(twin)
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
        if isinstance(self.rule, Ranking):
            self.rule.fill(parent, self.count, random)
