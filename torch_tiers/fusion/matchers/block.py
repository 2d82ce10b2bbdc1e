"""A whole block: its halves, and the norms and residuals around them.

Which norm goes where is read from a run of the block's own code, and not from its name.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from torch_tiers.fusion import linear, probe
from torch_tiers.fusion.matchers import activation
from torch_tiers.fusion.matchers.experts import ExpertsBeside, experts_in, router_in
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import expect, parts_of, tensors_of
from torch_tiers.fusion.pattern import Options, Pattern, require
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.step import Step, is_plain
from torch_tiers.fusion.twin import WIDTH, Random, bare_copy, fill_linear, give
from torch_tiers.kernels.decoder import Buffer, Code, Floats, Function, Span

_GAIN = "layer_scalar"
LAYER_INPUT = "per_layer_input"
_LAYER_INPUT_PARTS = "per_layer_input_gate", "act_fn", "per_layer_projection"
_LAYER_INPUT_NORM = "post_per_layer_input_norm"


@dataclass(frozen=True)
class Half:
    name: str
    pattern: Pattern
    before: Norm | None = None
    after: Norm | None = None


@dataclass(frozen=True)
class LayerInput:
    """An embedding for this block alone, which the hidden states gate."""

    cols: int
    function: Function
    norm: Norm

    def emit(self, block: Any, program: Program, x: Span, change: Span) -> None:
        (gate,) = program.project(x, block.per_layer_input_gate)
        given = program.span(self.cols, Buffer.EXTRA)
        program.add(Code.ACTIVATE, gate, gate, other=given, kind=self.function)
        program.project(gate, block.per_layer_projection, out=change)
        self.norm.emit(block, program, change, change)
        program.add(Code.ADD, x, x, other=change)


@dataclass(frozen=True)
class Block(Pattern):
    width: int
    halves: tuple[Half, ...]
    norms: tuple[Norm, ...]
    residual_scale: float
    has_gain: bool
    layer_input: LayerInput | None
    beside: ExpertsBeside | None
    is_parallel: bool = False
    """Whether both halves take the block's input."""

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        waiting: list[Span] = []
        change = program.span(self.width)
        for half in self.halves:
            change = program.span(self.width) if waiting else change
            if half.before is not None:
                half.before.emit(module, program, x, change)
            with program.scope():
                part = module.get_submodule(half.name)
                half.pattern.emit(part, program, change if half.before else x, change)
            if half.after is not None:
                half.after.emit(module, program, change, change)
            if self.beside is not None and half is self.halves[-1]:
                self.beside.emit(module, program, x, change)
            waiting.append(change)
            while waiting and (not self.is_parallel or half is self.halves[-1]):
                program.add(Code.ADD, out, x, other=waiting.pop(0), scale=self.residual_scale)
                x = out
        if self.layer_input is not None:
            self.layer_input.emit(module, program, out, change)
        if self.has_gain:
            program.add(Code.SCALE, out, out, weight=program.weight(module, _GAIN, 1))

    def prepare(self, options: Options, step: Step) -> None:
        for half in self.halves:
            half.pattern.prepare(options, step)
        if self.layer_input is not None:
            given: Any = options.get(LAYER_INPUT)
            shape = step.batch, step.tokens, self.layer_input.cols
            require(
                is_plain(given, step.dtype) and given.shape == shape and given.stride(2) == 1,
                "the block's own input has an unusual shape or dtype",
            )
            step.held.append(rows := given.flatten(0, 1))
            step.extra = Floats.of(rows)

    def fill(self, twin: Any, random: Random) -> Pattern:
        halves = tuple(
            dataclasses.replace(half, pattern=half.pattern.fill(getattr(twin, half.name), random))
            for half in self.halves
        )
        for norm in self.norms:
            norm.fill(twin, WIDTH, random)
        if (extra := self.layer_input) is not None:
            fill_linear(twin.per_layer_input_gate, extra.cols, WIDTH, 1.0, random)
            fill_linear(twin.per_layer_projection, WIDTH, extra.cols, 1.0, random)
        if self.has_gain:
            give(twin, **{_GAIN: 2 + random(1) / 4})
        beside = self.beside and self.beside.fill(twin, random)
        return dataclasses.replace(self, width=WIDTH, halves=halves, beside=beside)

    def samples(self, tokens: int, past: int, random: Random) -> dict[str, Any]:
        samples: dict[str, Any] = {}
        for half in self.halves:
            samples |= half.pattern.samples(tokens, past, random)
        if self.layer_input is not None:
            samples[LAYER_INPUT] = random(probe.BATCH, tokens, self.layer_input.cols)
        return samples

    def new_cache(self) -> Any:
        return None if self.mixer is None else self.mixer.new_cache()

    @functools.cached_property
    def mixer(self) -> Pattern | None:
        """The half that has a state."""
        return next((h.pattern for h in self.halves if h.pattern.new_cache() is not None), None)


def guesses(block: Any, halves: dict[str, Pattern]) -> list[Block]:
    parts = parts_of(block)
    expect(block, parts, (_GAIN,))
    width, *others = {half.width for half in halves.values()}
    with_cache = sum(half.new_cache() is not None for half in halves.values())
    require(
        not others and with_cache <= 1, f"{type(block).__name__} has other parts than the pattern"
    )
    has_layer_input = _LAYER_INPUT_NORM in parts
    mixture = (experts_in(block), router_in(block)) if experts_in(block) else ()
    known = {*halves, *_LAYER_INPUT_PARTS * has_layer_input, *mixture}
    norms = {name: Norm.measure(block, name) for name in parts if name not in known}
    require(all(norm.size in (None, width) for norm in norms.values()))
    layer_input = None
    if has_layer_input:
        cols = linear.shape_of(block.per_layer_input_gate)[0]
        layer_input = LayerInput(cols, activation.measure(block.act_fn), norms[_LAYER_INPUT_NORM])
    unwired = Block(
        width,
        tuple(Half(name, pattern) for name, pattern in halves.items()),
        tuple(norms.values()),
        residual_scale=float(getattr(block, "residual_multiplier", 1.0)),
        has_gain=_GAIN in tensors_of(block),
        layer_input=layer_input,
        beside=ExpertsBeside.measure(block, norms) if mixture else None,
    )
    wired = dataclasses.replace(unwired, halves=_wire(block, unwired))
    return [wired, dataclasses.replace(wired, is_parallel=True)]


def _wire(block: nn.Module, pattern: Block) -> tuple[Half, ...]:
    """The halves in the order in which they run, each with the norms that touch it."""
    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def stand_in(name: str, returns_pair: bool) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            x = (*args, *kwargs.values())[0]
            seen[name] = x, (out := x.clone())
            return (out, None) if returns_pair else out

        return forward

    with probe.foreign_code():
        twin, random = bare_copy(block), Random()
        dataclasses.replace(pattern, halves=()).fill(twin, random)
        for half in pattern.halves:
            getattr(twin, half.name).forward = stand_in(half.name, half.pattern.returns_pair)
        for norm in pattern.norms:
            getattr(twin, norm.name).forward = stand_in(norm.name, False)
        options = probe.arguments(twin, pattern.samples(1, 0, random), None)
        probe.call(twin, random(probe.BATCH, 1, WIDTH).clone(), options)
    order, norms = list(seen), [norm for norm in pattern.norms if norm.name in seen]
    require(all(half.name in seen for half in pattern.halves), probe.DIFFERS)
    return tuple(
        dataclasses.replace(
            half,
            before=next((n for n in norms if seen[n.name][1] is seen[half.name][0]), None),
            after=next((n for n in norms if seen[n.name][0] is seen[half.name][1]), None),
        )
        for half in sorted(pattern.halves, key=lambda half: order.index(half.name))
    )
