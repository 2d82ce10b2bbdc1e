"""What all mixers share that keep a state of fixed size, and begin with a short convolution."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

from torch import nn
from transformers.cache_utils import DynamicCache, LinearAttentionLayer

from torch_tiers._base.transformers_private import cache_argument
from torch_tiers.fusion import recurrent_inputs
from torch_tiers.fusion.pattern import Options, Pattern, require
from torch_tiers.fusion.probe import BATCH, position_samples
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.recurrent_inputs import StateShapes
from torch_tiers.fusion.step import Step, is_plain
from torch_tiers.fusion.twin import Random, give
from torch_tiers.kernels.decoder import MOST_TAPS, Buffer, Code, Floats, Form, Span


class Recurrent(Pattern):
    layer_index: int

    @property
    @abstractmethod
    def shapes(self) -> StateShapes: ...

    def emit_padding(self, program: Program, x: Span, out: Span, scale: float = 1.0) -> None:
        """Makes zeros of the tokens that the mask hides."""
        with program.scope():
            program.add(Code.SCALE, out, x, other=program.span(1, Buffer.EXTRA), scale=scale)

    def emit_convolution(
        self, layer: nn.Module, program: Program, x: Span, form: Form = Form.USUAL
    ) -> None:
        cols, taps = self.shapes.window
        weight = program.weight(layer, "weight", cols * taps)
        bias = program.weight(layer, "bias", cols)
        program.add(Code.CONVOLVE, x, x, count=taps, weight=weight, second=bias, form=form)

    def fill_convolution(self, layer: nn.Module, random: Random) -> None:
        cols, taps = self.shapes.window
        give(layer, weight=random(cols, 1, taps), bias=random(cols))

    def prepare(self, options: Options, step: Step) -> None:
        if (mask := options.get("attention_mask")) is not None:
            require(
                is_plain(mask, getattr(mask, "dtype", step.dtype))
                and mask.shape == (step.batch, step.tokens),
                "the mask has an unusual shape or dtype",
            )
            step.held.append(rows := mask.float().reshape(-1, 1))
            step.extra = Floats.of(rows)
        self.open_state(options.get(cache_argument()), None, step)

    def open_state(self, cache: Any, shared: Any, step: Step) -> None:
        found = recurrent_inputs.states(cache, self.layer_index, self.shapes, step)
        step.context.recurrence = found

    def samples(self, tokens: int, past: int, random: Random) -> dict[str, Any]:
        mask = None if past else (random(BATCH, tokens) > -1).long()
        if mask is not None:
            mask[0, 0] = 0
        unread = {"position_embeddings": (random(1), random(1))}
        return position_samples(tokens, past) | unread | {"attention_mask": mask}

    def new_cache(self) -> Any:
        cache = DynamicCache()
        cache.layers += [LinearAttentionLayer() for _ in range(self.layer_index + 1)]
        return cache


def taps_of(layer: Any) -> int:
    taps = int(layer.kernel_size[0])
    require(taps <= MOST_TAPS, f"a convolution is over more than {MOST_TAPS} tokens")
    return taps
