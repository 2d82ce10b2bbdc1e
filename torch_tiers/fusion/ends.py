"""What a language model does before its first block and after its last, and gives each block."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers.fusion import linear
from torch_tiers.fusion.pattern import Pattern
from torch_tiers.fusion.positions import QueryScale, cos_and_sin
from torch_tiers.fusion.program import Program
from torch_tiers.kernels.decoder import ABSENT, Code


@dataclass(frozen=True)
class Rotary:
    """One way to ask a model's rotary module for angles."""

    module: nn.Module
    arguments: tuple[str, ...] = ()
    axes: int = 0
    """How many positions it wants for a token, if that is in time and space."""

    def angles(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """[1, positions, count]. The last of `positions` only stands for the sequence's length."""
        like = torch.empty(1, 0, 0, dtype=dtype, device=positions.device)
        positions = positions.expand(*[self.axes] * bool(self.axes), 1, -1)
        if "dynamic" in str(self.module.rope_type):  # It remembers the longest of any sequence.
            self.module(like, torch.zeros_like(positions), *self.arguments)
        cos, sin = cos_and_sin(self.module(like, positions, *self.arguments))
        return cos[:, :-1].contiguous(), sin[:, :-1].contiguous()


@dataclass(frozen=True)
class BlockInputs:
    """What the model gives to one block's mixer."""

    rotary: Rotary | None = None
    window: int = 0
    chunk: int = 0
    """Unless 0, positions come in runs of so many, and a token sees only its own run."""
    query_scale: QueryScale | None = None

    def using(self, modules: dict[nn.Module, nn.Module]) -> BlockInputs:
        """With another rotary module in the place of its own, if `modules` has one."""
        if self.rotary is None or self.rotary.module not in modules:
            return self
        return replace(self, rotary=replace(self.rotary, module=modules[self.rotary.module]))


@dataclass(frozen=True)
class Embedding:
    module: nn.Module
    scale: float
    positions: nn.Module | None
    table_scale: float | None
    """Unless None, the hidden states are just the rows of the module's weight times this."""
    streams: int = 1
    """How many copies of that a token begins with."""

    def __call__(self, ids: Tensor, positions: Tensor) -> Tensor:
        x = self.module(ids)
        x = x if self.scale == 1 else x * self.scale
        x = x if self.positions is None else x + self.positions(positions)
        return x if self.streams == 1 else x.repeat(1, 1, self.streams)

    def program(self, module: Any) -> Program:
        rows, cols = module.weight.shape
        program = Program(cols * self.streams)
        first = program.out.part(0, cols)
        table = program.weight(module, "weight", cols, rows, is_matrix=True)
        program.add(Code.GATHER, first, ABSENT, weight=table)
        if self.table_scale != 1:
            program.add(Code.SCALE, first, first, scale=self.table_scale)
        for stream in range(1, self.streams):
            program.copy(program.out.part(stream * cols, cols), first)
        return program


@dataclass(frozen=True)
class Head:
    """The last norm of the rows that are picked, and their logits."""

    norm: nn.Module
    norm_pattern: Pattern
    module: Any
    is_native: bool
    """Otherwise the program ends with the norm, and the module is called."""
    averaged: int = 1
    """The norm takes the mean of so many streams."""
    divisor: float = 1.0
    factor: float = 1.0
    cap: float = 0.0

    @property
    def width(self) -> int:
        """Of the last block's hidden states."""
        return self.averaged * self.norm_pattern.width

    def normed(self, x: Tensor) -> Tensor:
        """What the module takes, for [batch, tokens, width]."""
        return self.norm(x.unflatten(2, (self.averaged, -1)).mean(2) if self.averaged > 1 else x)

    def program(self, module: nn.Module) -> Program:
        cols = self.norm_pattern.out_width
        program = Program(self.width, linear.shape_of(module)[0] if self.is_native else cols)
        x = program.span(cols) if self.is_native else program.out
        rows = x if self.width == cols else program.span(self.width)
        program.add(Code.GATHER, rows, program.x)
        if self.averaged > 1:
            program.add(Code.COLLAPSE, x, rows.split(self.averaged), scale=1 / self.averaged)
        self.norm_pattern.emit(self.norm, program, x if self.averaged > 1 else rows, x)
        if self.is_native:
            program.project(x, module, out=program.out)
        return program

    @functools.cached_property
    def adjusts(self) -> bool:
        return (self.divisor, self.factor, self.cap) != (1, 1, 0)

    def adjust(self, logits: Tensor) -> Tensor:
        if self.divisor != 1:
            logits = logits / self.divisor
        if self.factor != 1:
            logits = logits * self.factor
        return (logits / self.cap).tanh() * self.cap if self.cap else logits


def layer_inputs(stack: Any, ids: Tensor, x: Tensor) -> Tensor:
    """[1, tokens, blocks, width]: the embeddings that some models have for each block."""
    return stack.project_per_layer_inputs(x, stack.get_per_layer_inputs(ids, x))
