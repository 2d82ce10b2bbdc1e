"""RMS and layer norms, which are told apart by what they do to a sample."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torch_tiers.fusion import probe
from torch_tiers.fusion.matchers.parts import expect, parts_of, tensors_of
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import Pattern
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.twin import WIDTH, Random, bare_copy, give
from torch_tiers.kernels.decoder import NONE, Code, Span

_TENSORS = "weight", "bias"


@dataclass(frozen=True)
class Norm:
    name: str
    """Of the child that it is."""
    tensors: tuple[str, ...]
    size: int | None
    """None if it has no weight."""
    epsilon: float
    centers: bool = False
    offset: float = 0.0
    """What is added to the weight."""

    @classmethod
    def assume(cls, parent: nn.Module, name: str) -> Norm:
        """An RMS norm with the child's settings."""
        module = parent.get_submodule(name)
        expect(module, (), _TENSORS)
        tensors = tensors_of(module)
        if any(tensor.ndim != 1 for tensor in tensors.values()):
            raise NotFusable("a norm has a weight for each head")
        size = next((len(tensor) for tensor in tensors.values()), None)
        epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", 1e-5))
        return cls(name, tuple(tensors), size, float(epsilon))

    @classmethod
    def measure(cls, parent: nn.Module, name: str) -> Norm:
        norm, random = cls.assume(parent, name), Random()
        with probe.foreign_code():
            twin, size = bare_copy(parent.get_submodule(name)), norm.size or WIDTH
            norm._fill(twin, size, random)
            x = random(1, 1, size) + 1
            seen = twin(x.clone()) - (twin.bias if "bias" in norm.tensors else 0)
            for centers in False, True:
                y = x - x.mean() * centers
                y = y * (y.square().mean() + norm.epsilon).rsqrt()
                for offset in 0.0, 1.0:
                    weight = twin.weight + offset if "weight" in norm.tensors else 1
                    if torch.allclose(y * weight, seen, atol=1e-4):
                        return dataclasses.replace(norm, centers=centers, offset=offset)
        raise NotFusable(probe.DIFFERS)

    def fill(self, parent: nn.Module, size: int, random: Random) -> None:
        self._fill(parent.get_submodule(self.name), size, random)

    def _fill(self, twin: Any, size: int, random: Random) -> None:
        give(twin, weight=1 - self.offset + random(size) / 4 if "weight" in self.tensors else None)
        give(twin, bias=random(size) / 4 if "bias" in self.tensors else None)
        if hasattr(twin, "normalized_shape"):
            twin.normalized_shape = (size,)

    def emit(self, parent: nn.Module, program: Program, x: Span, out: Span) -> None:
        module = parent.get_submodule(self.name)
        weight, bias = (
            program.weight(module, name, x.cols) if hasattr(module, name) else NONE
            for name in _TENSORS
        )
        numbers = {"weight": weight, "second": bias, "scale": self.offset, "limit": self.epsilon}
        program.add(Code.NORM, out, x, kind=self.centers, **numbers)


@dataclass(frozen=True)
class LoneNorm(Pattern):
    """The norm after a stack's last block. Fused, it gives `forward` the engine's bits."""

    width: int
    norm: Norm

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        self.norm.emit(module, program, x, out)

    def fill(self, twin: Any, random: Random) -> Pattern:
        self.norm.fill(twin, WIDTH, random)
        return dataclasses.replace(self, width=WIDTH)


def guesses(module: nn.Module) -> list[LoneNorm]:
    if parts_of(module) or "weight" not in tensors_of(module):
        return []
    norm = Norm.measure(module, "")
    return [LoneNorm(norm.size or 0, norm)]
