"""A whole block: its halves, and the norms and residuals around them.

Which norm goes where is read from a run of the block's own code, and not from its name.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from torch_tiers.fusion import call_checks, linear, probe
from torch_tiers.fusion.matchers import activation
from torch_tiers.fusion.matchers.attending import Attending
from torch_tiers.fusion.matchers.block_mixer import mixer_of
from torch_tiers.fusion.matchers.connections import Connection
from torch_tiers.fusion.matchers.mixture import ExpertsBeside, experts_in, router_in
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import expect, parts_of, tensors_of
from torch_tiers.fusion.matchers.recurrent import Recurrent
from torch_tiers.fusion.matchers.sparsity import PICKS
from torch_tiers.fusion.pattern import Inputs, Options, Pattern, require
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.step import Step, is_plain
from torch_tiers.fusion.twin import WIDTH, Random, bare_copy, fill_linear, give
from torch_tiers.kernels.decoder import Buffer, Code, Floats, Function, Span

_GAIN = "layer_scalar"
_MASK, _OTHER_MASK = "attention_mask", "conv_mask"
LAYER_INPUT = "per_layer_input"
_LAYER_INPUT_PARTS = "per_layer_input_gate", "act_fn", "per_layer_projection"
_LAYER_INPUT_NORM = "post_per_layer_input_norm"
# By a half's name, the block's settings that may scale what it is given, and what it gives.
_INPUT_SCALES = {"self_attn": "attention_in_multiplier"}
_OUTPUT_SCALES = {"self_attn": "attn_out_multiplier", "mamba": "ssm_out_multiplier"}


@dataclass(frozen=True)
class Half:
    name: str
    pattern: Pattern
    before: Norm | None = None
    after: Norm | None = None
    input_scale: float = 1.0
    output_scale: float = 1.0
    waits: bool = False
    """Whether its result is added only with the next half's, so that both take the same input."""
    connection: tuple[str, Connection] | None = None
    """With its name: what stands between the half and the streams, if the block has several."""

    def fill(self, block: Any, random: Random) -> Half:
        connection: Any = self.connection
        if connection is not None:
            name, pattern = connection
            connection = name, pattern.fill(getattr(block, name), random)
        pattern = self.pattern.fill(getattr(block, self.name), random)
        return dataclasses.replace(self, pattern=pattern, connection=connection)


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
    streams: tuple[int, ...]
    """The shape of a token's hidden state, in units of a half's width."""
    mask_name: str = _MASK
    """That of the argument which its mixer takes as its mask."""
    results: tuple[bool, ...] | None = None
    """If it returns a tuple, for each entry after the first whether that is the picks or None."""

    @property
    def cols(self) -> int:
        """The width of its halves."""
        return self.width // self.streams[0]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return *self.streams[:-1], self.streams[-1] * self.cols

    @property
    def probe_tokens(self) -> int:
        return max(half.pattern.probe_tokens for half in self.halves)

    def completed(self, module: Any, x: Tensor, options: Options) -> Options:
        mixer = self.mixer
        return mixer.completed(module, x, options) if isinstance(mixer, Pattern) else options

    def result(self, out: Tensor, options: Options) -> Any:
        out = out.unflatten(-1, self.row_shape) if len(self.streams) > 1 else out
        if self.results is None:
            return out
        return out, *(options[PICKS] if is_picks else None for is_picks in self.results)

    def mixer_options(self, options: Options) -> Options:
        is_usual = self.mask_name == _MASK
        return options if is_usual else {**options, _MASK: options.get(self.mask_name)}

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        waiting: list[tuple[Span, float]] = []
        change = program.span(self.cols)
        for half in self.halves:
            change = program.span(self.cols) if waiting else change
            given, factors = x, None
            if half.connection is not None:
                name, connection = half.connection
                factors = connection.read(module.get_submodule(name), program, x, given := change)
            if half.before is not None:
                half.before.emit(module, program, given, change)
                given = change
            if half.input_scale != 1:
                program.add(Code.SCALE, change, given, scale=half.input_scale)
                given = change
            with program.scope():
                half.pattern.emit(module.get_submodule(half.name), program, given, change)
            if half.after is not None:
                half.after.emit(module, program, change, change)
            if self.beside is not None and half is self.halves[-1]:
                self.beside.emit(module, program, x, change)
            if factors is not None:
                spans = (each.split(self.streams[0]) for each in (out, x))
                program.add(Code.SPREAD, *spans, other=change, third=factors)
                x = out
                continue
            waiting.append((change, self.residual_scale * half.output_scale))
            while waiting and not half.waits:
                result, scale = waiting.pop(0)
                program.add(Code.ADD, out, x, other=result, scale=scale)
                x = out
        if self.layer_input is not None:
            self.layer_input.emit(module, program, out, change)
        if self.has_gain:
            program.add(Code.SCALE, out, out, weight=program.weight(module, _GAIN, 1))

    def prepare(self, options: Options, step: Step) -> None:
        self.mixer.prepare(self.mixer_options(options), step)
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
        halves = tuple(half.fill(twin, random) for half in self.halves)
        for norm in self.norms:
            norm.fill(twin, WIDTH, random)
        if (extra := self.layer_input) is not None:
            fill_linear(twin.per_layer_input_gate, extra.cols, WIDTH, 1.0, random)
            fill_linear(twin.per_layer_projection, WIDTH, extra.cols, 1.0, random)
        if self.has_gain:
            give(twin, **{_GAIN: 2 + random(1) / 4})
        beside = self.beside and self.beside.fill(twin, random)
        return dataclasses.replace(
            self, width=WIDTH * self.streams[0], halves=halves, beside=beside
        )

    def samples(self, tokens: int, past: int, random: Random) -> dict[str, Any]:
        samples = self.mixer.samples(tokens, past, random)
        if self.mask_name != _MASK:
            samples[self.mask_name] = samples.pop(_MASK)
        if self.layer_input is not None:
            samples[LAYER_INPUT] = random(probe.BATCH, tokens, self.layer_input.cols)
        return samples

    def new_cache(self) -> Any:
        return self.mixer.new_cache()

    def comparable(self, result: Any, cache: Any) -> Any:
        return self.mixer.comparable(result, cache)

    @functools.cached_property
    def mixer(self) -> Inputs:
        """What has the block's state."""
        return mixer_of([half.pattern for half in self.halves])


def guesses(block: Any, matched: dict[str, Pattern]) -> list[Block]:
    parts = parts_of(block)
    connections = {name: each for name, each in matched.items() if isinstance(each, Connection)}
    halves = {name: each for name, each in matched.items() if name not in connections}
    expect(block, parts, (_GAIN,))
    width, *others = {half.width for half in halves.values()}
    require(not others, f"{type(block).__name__} has other parts than the pattern")
    has_layer_input = _LAYER_INPUT_NORM in parts
    mixture = (experts_in(block), router_in(block)) if experts_in(block) else ()
    shape, *other_shapes = {each.row_shape for each in connections.values()} or {(width,)}
    require(not other_shapes and shape[-1] % width == 0)
    is_recurrent = isinstance(mixer_of([*halves.values()]), Recurrent)
    has_other_mask = is_recurrent and _OTHER_MASK in call_checks.signature(block).names
    known = {*matched, *_LAYER_INPUT_PARTS * has_layer_input, *mixture}
    norms = {name: Norm.measure(block, name) for name in parts if name not in known}
    require(all(norm.size in (None, width) for norm in norms.values()))
    layer_input = None
    if has_layer_input:
        cols = linear.shape_of(block.per_layer_input_gate)[0]
        layer_input = LayerInput(cols, activation.measure(block.act_fn), norms[_LAYER_INPUT_NORM])
    unwired = Block(
        math.prod(shape),
        tuple(_half(block, name, pattern) for name, pattern in halves.items()),
        tuple(norms.values()),
        residual_scale=float(getattr(block, "residual_multiplier", 1.0)),
        has_gain=_GAIN in tensors_of(block),
        layer_input=layer_input,
        beside=ExpertsBeside.measure(block, norms) if mixture else None,
        streams=(*shape[:-1], shape[-1] // width),
        mask_name=_OTHER_MASK if has_other_mask else _MASK,
    )
    wired = _wire(block, unwired, connections)
    *earlier, last = wired.halves
    # Halves that share a norm are side by side. Or all are, whatever their norms.
    pairs = zip(earlier, wired.halves[1:], strict=True)
    shares = [half.before is not None and half.before == after.before for half, after in pairs]
    ways = (
        (*(dataclasses.replace(h, waits=w) for h, w in zip(earlier, flags, strict=True)), last)
        for flags in (shares, [True] * len(earlier))
    )
    return [dataclasses.replace(wired, halves=each) for each in ways]


def _half(block: nn.Module, name: str, pattern: Pattern) -> Half:
    first, second = (
        float(getattr(block, names.get(name, ""), 1.0)) for names in (_INPUT_SCALES, _OUTPUT_SCALES)
    )
    return Half(name, pattern, input_scale=first, output_scale=second)


def _wire(block: nn.Module, pattern: Block, connections: dict[str, Connection]) -> Block:
    """With the halves in the order in which they run, each with the norms that touch it."""
    seen: dict[str, tuple[Tensor, Tensor]] = {}
    handed_on = {PICKS: object()}

    def noting(name: str, inner: Any) -> Any:
        def forward(x: Tensor) -> Any:
            seen[name] = x, x
            return inner(x)

        return forward

    def stand_in(name: str, half: Pattern | None) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            x = (*args, *kwargs.values())[0]
            seen[name] = x, (out := x.clone())
            if isinstance(half, Attending):
                return half.result(out, handed_on)
            return (out, None) if half is not None and half.returns_pair else out

        return forward

    with probe.foreign_code():
        twin, random = bare_copy(block), Random()
        shape = dataclasses.replace(pattern, halves=()).fill(twin, random).row_shape
        for name, connection in connections.items():
            connection.fill(part := getattr(twin, name), random)
            part.forward = noting(name, part.forward)
        for half in pattern.halves:
            getattr(twin, half.name).forward = stand_in(half.name, half.pattern)
        for norm in pattern.norms:
            getattr(twin, norm.name).forward = stand_in(norm.name, None)
        options = probe.arguments(twin, pattern.samples(1, 0, random), None)
        out = probe.call(twin, random(probe.BATCH, 1, *shape).clone(), options)
    order, norms = list(seen), [norm for norm in pattern.norms if norm.name in seen]
    require(all(half.name in seen for half in pattern.halves), probe.DIFFERS)
    halves: list[Half] = []
    for half in sorted(pattern.halves, key=lambda half: order.index(half.name)):
        given, made = seen[half.name]
        before = next((n for n in norms if seen[n.name][1] is given), None)
        if before is None and halves and hasattr(block, _INPUT_SCALES.get(half.name, "")):
            before = halves[-1].before  # The scale has made another tensor of it.
        after = next((n for n in norms if seen[n.name][0] is made), None)
        earlier = reversed(order[: order.index(half.name)])
        nearest = next(((n, connections[n]) for n in earlier if n in connections), None)
        halves.append(dataclasses.replace(half, before=before, after=after, connection=nearest))
    results = tuple(each is handed_on[PICKS] for each in out[1:]) if type(out) is tuple else None
    return dataclasses.replace(pattern, halves=tuple(halves), results=results)
