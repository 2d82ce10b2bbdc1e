"""Stand-ins for the code of a block's parts. Each calls the part's projections as they are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers._base.mixins import original_class
from torch_tiers._base.transformers_private import cache_argument
from torch_tiers.fusion import linear
from torch_tiers.fusion.matchers import attention, feed_forward, norm
from torch_tiers.fusion.matchers.attending import ANGLES
from torch_tiers.fusion.pattern import Options, require
from torch_tiers.fusion.probe import BATCH
from torch_tiers.fusion.training import ops
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear
from torch_tiers.kernels.decoder import Rotation
from torch_tiers.kernels.native import can_address
from torch_tiers.kernels.training import GATE_FUNCTIONS

MOST_ATTENDED_TOKENS = 2048
"""A thread holds a head's keys and values in fp32, which beyond this would leave its cache."""
_MASK = "attention_mask"


def is_readable(x: Any) -> bool:
    is_plain = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested
    return is_plain and x.ndim > 0 and can_address(x)


class Part(ABC):
    """A guess at what a module computes. It holds neither module nor tensor."""

    @abstractmethod
    def check(self, module: Any, x: Tensor, options: Options) -> None:
        """Raises `NotFusable` unless `run` can take this call."""

    @abstractmethod
    def run(self, module: Any, x: Tensor, options: Options) -> Any: ...

    @abstractmethod
    def fill(self, twin: Any, random: Random) -> None:
        """Gives a bare copy of the module small weights."""

    def samples(self, tokens: int, random: Random) -> list[dict[str, Any]]:
        """The arguments of each call that the probe makes."""
        return [{}]


@dataclass(frozen=True)
class NormPart(Part):
    pattern: norm.LoneNorm

    def check(self, module: Any, x: Tensor, options: Options) -> None:
        weight = module.weight
        fits = is_readable(weight) and (weight.dtype, weight.shape) == (x.dtype, x.shape[-1:])
        require(fits, "its weight does not have the dtype and width of its input")

    def run(self, module: Any, x: Tensor, options: Options) -> Tensor:
        found = self.pattern.norm
        return ops.RmsNorm.apply(x, module.weight, found.epsilon, found.offset)

    def fill(self, twin: Any, random: Random) -> None:
        self.pattern.fill(twin, random)


@dataclass(frozen=True)
class GatedPart(Part):
    pattern: feed_forward.FeedForward

    def check(self, module: Any, x: Tensor, options: Options) -> None:
        """Its projections check their own inputs."""

    def run(self, module: Any, x: Tensor, options: Options) -> Tensor:
        found = [getattr(module, name)(x) for name in self.pattern.first]
        halves = found if found[1:] else found[0].chunk(2, -1)
        hidden = ops.Gate.apply(*halves, self.pattern.function)
        del found, halves
        return getattr(module, self.pattern.last)(hidden)

    def fill(self, twin: Any, random: Random) -> None:
        self.pattern.fill(twin, random)


class LoraPart(Part):
    def check(self, module: Any, x: Tensor, options: Options) -> None:
        weights = (each.weight for found in linear.low_ranks(module) for each in found[:2])
        require(all(map(is_readable, weights)), "an adapter's weights are no plain tensors")

    def run(self, module: Any, x: Tensor, options: Options) -> Tensor:
        out = module.base_layer(x)
        for down, up, scale, dropout in linear.low_ranks(module):
            drops = isinstance(dropout, nn.Dropout) and dropout.training and dropout.p > 0
            seen = dropout(x.to(down.weight.dtype)) if drops else x  # type: ignore[arg-type]
            out = ops.AddLowRank.apply(out, seen, down.weight, up.weight, scale)
        return out

    def fill(self, twin: Any, random: Random) -> None:
        fill_linear(twin, WIDTH, WIDTH, 1.0, random)
        require(linear.low_ranks(twin), "its adapters were off at its first step")


@dataclass(frozen=True)
class AttentionPart(Part):
    pattern: attention.Attention

    def check(self, module: Any, x: Tensor, options: Options) -> None:
        require(options.get(cache_argument()) is None, "a KV cache is kept")
        require(x.ndim == 3, "its input has an unusual shape")
        samples, tokens, _ = x.shape
        require(tokens <= MOST_ATTENDED_TOKENS, f"it has over {MOST_ATTENDED_TOKENS:,} tokens")
        require(torch.backends.cuda.flash_sdp_enabled(), "fused attention is switched off")
        if (mask := options.get(_MASK)) is not None:
            is_plain = type(mask) is Tensor and mask.is_cpu and mask.dtype is torch.bool
            fits = is_plain and mask.shape in ((n, 1, tokens, tokens) for n in (1, samples))
            require(fits and mask.stride(3) == 1, "the mask is in pieces, or is an unusual one")
        self.pattern.check_angles(options)
        if (turn := self.pattern.turn) is not None:
            angles: Any = options.get(ANGLES)
            fits = isinstance(angles, (tuple, list)) and len(angles) == 2
            fits = fits and all(is_readable(each) and not each.requires_grad for each in angles)
            fits = fits and angles[0].shape == angles[1].shape
            fits = fits and angles[0].shape in ((n, tokens, turn.cols) for n in (1, samples))
            require(fits, "the rotary embedding is an unusual one")

    def run(self, module: Any, x: Tensor, options: Options) -> tuple[Tensor, None]:
        pattern = self.pattern
        size, found = pattern.head_width, [getattr(module, name)(x) for name in pattern.inputs]
        if len(found) == 1:
            found = [*found[0].split([pattern.heads * size, *[pattern.kv_heads * size] * 2], -1)]
        for index, own in enumerate(pattern.norms):
            if own is not None:
                groups = found[index].unflatten(-1, (-1, own.size or size))
                found[index] = getattr(module, own.name)(groups).flatten(-2)
        angles = (None, None) if pattern.turn is None else options[ANGLES]
        mixed = ops.Attend.apply(size, pattern.scale, *found, *angles, options.get(_MASK))
        del found
        return getattr(module, pattern.output)(mixed), None

    def fill(self, twin: Any, random: Random) -> None:
        self.pattern.fill(twin, random)

    def samples(self, tokens: int, random: Random) -> list[dict[str, Any]]:
        plain, scores = self.pattern.samples(tokens, 0, random), random(BATCH, 1, tokens, tokens)
        return [plain, plain | {_MASK: scores > scores.amin(-1, keepdim=True)}]


def guesses(module: nn.Module) -> Iterator[Part] | None:
    """None for a module of no kind that has a native backward."""
    if linear.has_adapter(module):
        return iter([LoraPart()])
    if original_class(module).__module__.startswith("torch."):
        return None
    if attentions := attention.guesses(module):
        return map(AttentionPart, filter(_is_plain_attention, attentions))
    if feeds := feed_forward.guesses(module):
        return map(GatedPart, filter(_is_plain_gate, feeds))
    is_vector = getattr(getattr(module, "weight", None), "ndim", 0) == 1
    if is_vector and (norms := norm.guesses(module)):
        plain = (x for x in norms if _adds_only(x.norm, "offset") and x.norm.tensors == ("weight",))
        return map(NormPart, plain)
    return None


def _is_plain_attention(found: attention.Attention) -> bool:
    """Eager attention has a second derivative, and returns its scores."""
    is_special = found.has_sinks or found.shared_as or found.is_eager
    turns_halves = found.turn is None or found.turn.kind is Rotation.HALVES
    is_plain = found.order is attention.Order.IN_TURN and turns_halves and not is_special
    return is_plain and _adds_only(found, "turn", "turns_if_given")


def _is_plain_gate(found: feed_forward.FeedForward) -> bool:
    return found.is_gated and found.function in GATE_FUNCTIONS and _adds_only(found)


def _adds_only(pattern: Any, *known: str) -> bool:
    """Whether its other optional fields have their defaults. A few tokens may not show theirs."""
    optional = (x for x in fields(pattern) if x.default is not MISSING and x.name not in known)
    return all(getattr(pattern, field.name) == field.default for field in optional)
