"""Hyper-connections: the hidden state is several streams, from which each half reads a mix.

A connection also gives the numbers by which its block adds the half's result to the streams.
"""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers.fusion import linear
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import expect, parts_of, tensors_of
from torch_tiers.fusion.pattern import Options, Pattern, require
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.step import is_plain
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear, give, narrow
from torch_tiers.kernels.decoder import ABSENT, MOST_STREAMS, Buffer, Code, Form, Function, Span

_DOWN, _UP, _INJECT = "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"
_BALANCED_TENSORS = "fn", "base", "scale"
_GIVEN = "streams"
_TWIN_RANK = 24


@dataclass(frozen=True)
class Connection(Pattern):
    """By itself, its result is the mix and then those numbers."""

    width: int
    streams: int
    norm: Norm

    def __post_init__(self) -> None:
        require(self.streams <= MOST_STREAMS, f"there are more than {MOST_STREAMS} streams")

    @property
    def cols(self) -> int:
        """Of one stream."""
        return self.width // self.streams

    @abstractmethod
    def read(self, module: Any, program: Program, x: Span, mix: Span) -> Span:
        """Adds the ops that make `mix`, and gives the `third` of `Code.SPREAD`."""

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        if (factors := self.read(module, program, x, out.part(0, self.cols))).cols:
            program.copy(out.part(self.cols, factors.cols), factors)

    def completed(self, module: Any, x: Tensor, options: Options) -> Options:
        return {**options, _GIVEN: x}


@dataclass(frozen=True)
class Gated(Connection):
    """Each feature of each stream has a gate. A stream stays apart from the others."""

    rank: int
    injects: bool
    """The one after the last block only reads."""

    @property
    def out_width(self) -> int:
        return self.cols + self.streams * self.injects

    def read(self, module: Any, program: Program, x: Span, mix: Span) -> Span:
        count, factors = self.streams, program.span(self.streams * self.injects)
        with program.scope():
            normed = program.span(self.width)
            gains = program.weight(module.get_submodule(self.norm.name), "weight", self.width)
            program.add(
                Code.NORM,
                normed.split(count),
                x.split(count),
                form=Form.BY_FEATURE,
                weight=gains,
                scale=self.norm.offset,
                limit=self.norm.epsilon,
            )
            layers = map(module.get_submodule, (_DOWN, _INJECT)[: 1 + self.injects])
            low, *injected = program.project(normed, *layers)
            both = low.part(0, self.rank + factors.cols)
            program.add(Code.SCALE, both, both, scale=1 / count)
            for each in injected:
                program.add(Code.ACTIVATE, each, each, kind=Function.SIGMOID)
                program.add(Code.SCALE, factors, each, scale=2.0)
            program.add(Code.ACTIVATE, low, low, kind=Function.SILU)
            (gates,) = program.project(low, module.get_submodule(_UP))
            program.add(Code.ACTIVATE, gates, gates, other=normed, kind=Function.SIGMOID)
            program.add(Code.COLLAPSE, mix, gates.split(count), scale=1 / count)
        return factors

    def result(self, out: Tensor, options: Options) -> Any:
        if not self.injects:
            return out
        return out[..., : self.cols].contiguous(), options[_GIVEN], out[..., self.cols :]

    def fill(self, twin: Any, random: Random) -> Pattern:
        width = self.streams * WIDTH
        narrow(twin)
        twin.get_submodule(self.norm.name).group_size = WIDTH
        self.norm.fill(twin, width, random)
        fill_linear(twin.get_submodule(_DOWN), _TWIN_RANK, width, float(self.streams), random)
        fill_linear(twin.get_submodule(_UP), width, _TWIN_RANK, 1.0, random)
        if self.injects:
            fill_linear(twin.get_submodule(_INJECT), self.streams, width, 1.0, random)
        return dataclasses.replace(self, width=width, rank=_TWIN_RANK)


@dataclass(frozen=True)
class Balanced(Connection):
    """The streams also flow into one another, by a square whose rows and columns sum to 1."""

    rounds: int
    epsilon: float

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.streams, self.cols

    @property
    def out_width(self) -> int:
        return self.cols + self.streams * (self.streams + 1)

    def rows_of(self, x: Any, dtype: torch.dtype) -> Any:
        # Its weights may be in fp32 in a model that is not.
        is_narrow = is_plain(x, torch.bfloat16) or is_plain(x, torch.float16)
        return super().rows_of(x.float() if is_narrow and dtype is torch.float32 else x, dtype)

    def read(self, module: Any, program: Program, x: Span, mix: Span) -> Span:
        count = self.streams
        numbers = program.span(count * (count + 2), Buffer.WIDE)
        with program.scope():
            self.norm.emit(module, program, x, normed := program.span(self.width, Buffer.WIDE))
            # By itself it has no other matrix to give the program a dtype.
            kind = {"is_matrix": True, "has_own_dtype": mix.buffer != Buffer.OUT}
            matrix = program.weight(module, "fn", self.width, numbers.cols, **kind)
            program.add(Code.ROUND, ABSENT, normed)
            program.add(Code.PRODUCT, numbers, normed, weight=matrix)
        program.add(
            *(Code.BALANCE, numbers, ABSENT),
            count=count,
            kind=self.rounds,
            weight=program.weight(module, "base", numbers.cols),
            second=program.weight(module, "scale", 3),
            limit=self.epsilon,
        )
        program.add(Code.COLLAPSE, mix, x.split(count), other=numbers.part(0, count))
        return numbers.part(count, count * (count + 1))

    def result(self, out: Tensor, options: Options) -> Any:
        mix, shares, square = out.split([self.cols, self.streams, self.streams**2], -1)
        square = square.float().unflatten(-1, (self.streams, self.streams))
        return shares.float(), square, mix.to(options[_GIVEN].dtype).contiguous()

    def fill(self, twin: Any, random: Random) -> Pattern:
        width, count = self.streams * WIDTH, self.streams * (self.streams + 2)
        # A large epsilon shows where it is added, and few rounds show how many there are.
        small = dataclasses.replace(self, width=width, rounds=min(self.rounds, 3), epsilon=0.02)
        vars(twin).update(hc_sinkhorn_iters=small.rounds, hc_eps=small.epsilon)
        fn = random(count, width) / width**0.5
        give(twin, fn=fn, base=random(count), scale=1.5 + random(3) / 4)
        self.norm.fill(twin, width, random)
        return small


def is_connection(module: nn.Module) -> bool:
    return _DOWN in parts_of(module) or tensors_of(module).keys() == set(_BALANCED_TENSORS)


def guesses(module: Any) -> list[Connection]:
    if not is_connection(module):
        return []
    if _DOWN not in (parts := parts_of(module)):
        expect(module, ("input_norm",), _BALANCED_TENSORS)
        sizes = module.fn.shape[1], int(module.hc_mult)
        settings = int(module.hc_sinkhorn_iters), float(module.hc_eps)
        return [Balanced(*sizes, Norm.measure(module, "input_norm"), *settings)]
    expect(module, ("hc_norm", _DOWN, _UP, _INJECT))
    (rank, width), count = linear.shape_of(parts[_DOWN]), int(module.hc_count)
    shapes = {_DOWN: (rank, width), _UP: (width, rank), _INJECT: (count, width)}
    require(all(linear.shape_of(parts[name]) == shapes[name] for name in shapes.keys() & parts))
    require(width == count * module.hidden_size == count * module.hc_norm.group_size)
    norms = (
        dataclasses.replace(Norm.assume(module, "hc_norm"), offset=each) for each in (1.0, 0.0)
    )
    return [Gated(width, count, norm, rank, _INJECT in parts) for norm in norms]
