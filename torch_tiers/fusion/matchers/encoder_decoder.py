"""The blocks of encoders and encoder-decoders: attention, perhaps cross-attention, feed-forward.

Models nest these parts in many ways, so a block is read as the flat list of its leaves.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_layers import GradientCheckpointingLayer

from torch_tiers._base.mixins import original_class
from torch_tiers._base.transformers_private import cache_argument
from torch_tiers.fusion import call_checks, linear
from torch_tiers.fusion.matchers import activation
from torch_tiers.fusion.matchers.attending import ANGLES
from torch_tiers.fusion.matchers.feed_forward import FeedForward
from torch_tiers.fusion.matchers.multi_head import ENCODED_KEYS, MultiHead, Role
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import parts_of, tensors_of
from torch_tiers.fusion.pattern import Emit, Options, Pattern, require
from torch_tiers.fusion.probe import BATCH
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.step import Step
from torch_tiers.fusion.twin import WIDTH, Random
from torch_tiers.kernels.decoder import Code, Span

_ENCODED = "encoder_hidden_states"
_OTHER_PARTS = "the block has other parts than those of an encoder or its decoder"


@dataclass(frozen=True)
class EncoderDecoderBlock(Pattern):
    width: int
    attentions: tuple[MultiHead, ...]
    feed_forward: FeedForward
    norms: tuple[Norm, ...]
    """One for each attention, and one for the feed-forward part."""
    norms_first: bool
    """Whether a norm is of a part's input. Otherwise it is of the sum with its result."""
    returns_tuple: bool

    @property
    def is_decoder(self) -> bool:
        return len(self.attentions) > 1

    @property
    def probe_calls(self) -> tuple[int, ...]:
        return self.probe_tokens, 3, 1

    @property
    def emitters(self) -> tuple[Emit, ...]:
        return (self._emit_first, self.emit) if self.is_decoder else (self.emit,)

    def _emit_first(self, module: Any, program: Program, x: Span, out: Span) -> None:
        self._emit_part(self.attentions[0], self.norms[0], module, program, x, out)

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        """From the last attention on. A program has one cache, and a decoder's block two."""
        self._emit_part(self.attentions[-1], self.norms[-2], module, program, x, out)
        self._emit_part(self.feed_forward, self.norms[-1], module, program, out, out)

    def _emit_part(
        self, part: Any, norm: Norm, module: Any, program: Program, x: Span, out: Span
    ) -> None:
        with program.scope():
            change = program.span(self.width)
            if self.norms_first:
                norm.emit(module, program, x, change)
            part.emit(module, program, change if self.norms_first else x, change)
            program.add(Code.ADD, out, x, other=change)
            if not self.norms_first:
                norm.emit(module, program, out, out)

    def completed(self, module: Any, x: Tensor, options: Options) -> Options:
        require(x.dtype != torch.float16, "such blocks may clamp their float16 results")
        options = dict(options)
        if self.is_decoder:
            given = options.get(_ENCODED), options.get(cache_argument())
            options[ENCODED_KEYS] = self.attentions[1].encoded_keys(module, *given)
        for each in self.attentions:
            if each.bias_name and options.get(each.bias_name) is None:
                options[each.bias_name] = each.default_bias(module, x, options)
        return options

    def prepare(self, options: Options, step: Step) -> None:
        self.attentions[0].prepare(options, step)
        if not self.is_decoder:
            return
        step.following = Step(step.batch, step.tokens, step.dtype, step.make_room)
        self.attentions[1].prepare(options, step.following)
        encoded, cache, commit = options[ENCODED_KEYS], options.get(cache_argument()), step.commit

        def commit_both(tokens: int) -> None:
            commit(tokens)
            self.attentions[1].store(encoded, cache)

        if encoded.is_new and cache is not None:
            step.commit = commit_both

    def result(self, out: Tensor, options: Options) -> Any:
        if self.attentions[0].bias_name:  # The next block is given these.
            own, *crossing = (options[each.bias_name] for each in self.attentions)
            return out, own, *(crossing or [None])
        return (out,) if self.returns_tuple else out

    def fill(self, twin: Any, random: Random) -> Pattern:
        for norm in self.norms:
            norm.fill(twin, WIDTH, random)
        attentions = tuple(each.fill(twin, random) for each in self.attentions)
        feed_forward: Any = self.feed_forward.fill(twin, random)
        return dataclasses.replace(
            self, width=WIDTH, attentions=attentions, feed_forward=feed_forward
        )

    def samples(self, tokens: int, past: int, random: Random) -> dict[str, Any]:
        samples: dict[str, Any] = {}
        for each in self.attentions:
            samples |= each.samples(tokens, past, random)
        if self.is_decoder:
            samples |= {
                _ENCODED: random(BATCH, MultiHead.PROBE_KEYS, WIDTH),
                cache_argument(): None,
            }
        return samples

    def new_cache(self) -> Any:
        return EncoderDecoderCache(DynamicCache(), DynamicCache()) if self.is_decoder else None


def is_block(module: nn.Module) -> bool:
    """Whether it is a layer of an encoder, or of a decoder that attends to one."""
    if not isinstance(module, GradientCheckpointingLayer):
        return False
    found = [*_attentions_in(module).values()]
    if not found or ANGLES in call_checks.signature(module).names:
        return False
    is_paired = getattr(found[0].config, "is_encoder_decoder", False)
    return [bool(each.is_causal) for each in found] == (
        [True, False] if found[1:] else [False]
    ) and (is_paired or not found[1:])


def guesses(block: nn.Module) -> list[EncoderDecoderBlock]:
    """With the norms before or after, and with or without a tuple around the result."""
    leaves = dict(_leaves(block, ""))
    layers = [name for name, leaf in leaves.items() if linear.is_linear(leaf)]
    names = [*_attentions_in(block)]
    roles = (Role.DECODER, Role.CROSSING) if names[1:] else (Role.ENCODER,)
    require(len(layers) - 4 * len(names) in (2, 3), _OTHER_PARTS)
    attentions = tuple(
        MultiHead.of(block, name, layers[4 * index : 4 * index + 4], role)
        for index, (name, role) in enumerate(zip(names, roles, strict=True))
    )
    known = {*layers, *(each.bias_table for each in attentions)}
    others = {name: leaf for name, leaf in leaves.items() if name not in known}
    norms = tuple(Norm.measure(block, name) for name, leaf in others.items() if tensors_of(leaf))
    functions = [leaf for leaf in others.values() if not tensors_of(leaf)]
    require(len(norms) == len(names) + 1 and len(functions) == 1, _OTHER_PARTS)
    *first, last = layers[4 * len(names) :]
    width, inner = linear.shape_of(leaves[last])
    require(all(linear.shape_of(leaves[name]) == (inner, width) for name in first))
    require({width} == {each.size for each in norms} == {each.width for each in attentions})
    function = activation.measure(functions[0])
    feed_forward = FeedForward(width, inner, tuple(first), last, len(first) > 1, function)
    return [
        EncoderDecoderBlock(width, attentions, feed_forward, norms, norms_first, returns_tuple)
        for returns_tuple in (False, True)
        for norms_first in (True, False)
    ]


def _leaves(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """In the order of their making, which the probe finds to be that of their use."""
    require(not tensors_of(module), _OTHER_PARTS)
    for name, part in parts_of(module).items():
        if linear.is_linear(part) or not parts_of(part):
            yield prefix + name, part
        else:
            yield from _leaves(part, f"{prefix}{name}.")


def _attentions_in(block: nn.Module) -> dict[str, Any]:
    """Only those that use transformers' shared attention, whose masks hold all that they skip.

    Others may be local or sparse in a way that a short probe does not show.
    """
    found = {k: v for k, v in block.named_modules() if {"is_causal", "config"} <= vars(v).keys()}
    classes: list[Any] = [*map(original_class, found.values())]
    forwards = (inspect.unwrap(each.forward) for each in classes)
    names = (getattr(getattr(each, "__code__", None), "co_names", ()) for each in forwards)
    return found if all("ALL_ATTENTION_FUNCTIONS" in each for each in names) else {}
