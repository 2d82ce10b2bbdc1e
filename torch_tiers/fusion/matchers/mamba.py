"""Mamba-2: a short convolution, and a state for each head that decays and is written to."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from torch_tiers.fusion import linear
from torch_tiers.fusion.matchers.norm import Norm
from torch_tiers.fusion.matchers.parts import expect, parts_of, tensors_of
from torch_tiers.fusion.matchers.recurrent import Recurrent, taps_of
from torch_tiers.fusion.pattern import Pattern, require
from torch_tiers.fusion.program import Program
from torch_tiers.fusion.recurrent_inputs import StateShapes
from torch_tiers.fusion.twin import WIDTH, Random, fill_linear, give
from torch_tiers.kernels.decoder import MOST_HEAD_WIDTH, Code, Form, Function, Span

_PARTS = "in_proj", "conv1d", "out_proj"
_BY_HEAD = "A_log", "dt_bias", "D"
_GAINS = "mup_vector"
_TWIN_CHUNK = 4  # The model's own scan pads a prompt to a chunk.


@dataclass(frozen=True)
class Mamba(Recurrent):
    width: int
    groups: int
    heads: int
    head_width: int
    state_width: int
    taps: int
    layer_index: int
    norm: Norm | None
    norm_groups: int
    norms_first: bool
    """Whether the norm comes before the gate."""
    input_scale: float
    has_gains: bool
    """Whether each projected feature has a factor."""

    @property
    def cols(self) -> int:
        return self.heads * self.head_width

    @property
    def mixed_cols(self) -> int:
        return self.cols + 2 * self.groups * self.state_width

    @property
    def projected_cols(self) -> int:
        return self.cols + self.mixed_cols + self.heads

    @property
    def shapes(self) -> StateShapes:
        memory = self.heads, self.head_width, self.state_width
        return StateShapes((self.mixed_cols, self.taps), memory)

    def emit(self, module: Any, program: Program, x: Span, out: Span) -> None:
        cols = self.cols
        self.emit_padding(program, x, out, self.input_scale)
        (joined,) = program.project(out, module.in_proj)
        if self.has_gains:
            gains = program.weight(module, _GAINS, joined.cols)
            program.add(Code.SCALE, joined, joined, weight=gains, form=Form.BY_FEATURE)
        gate, mixed = joined.part(0, cols), joined.part(cols, self.mixed_cols)
        self.emit_convolution(module.conv1d, program, mixed)
        self.emit_padding(program, mixed, mixed)
        flat = mixed.part(0, cols)
        heads, pairs = flat.split(self.heads), mixed.part(cols, mixed.cols - cols)
        rates, biases, _ = (program.weight(module, name, self.heads) for name in _BY_HEAD)
        program.add(
            *(Code.SCAN, heads, pairs.split(2 * self.groups)),
            other=heads,
            third=joined.part(cols + mixed.cols, self.heads),
            weight=rates,
            second=biases,
        )
        if self.norms_first:
            self._emit_norm(module, program, flat)
        program.add(Code.ACTIVATE, flat, gate, other=flat, kind=Function.SILU)
        if not self.norms_first:
            self._emit_norm(module, program, flat)
        program.project(flat, module.out_proj, out=out)

    def _emit_norm(self, module: Any, program: Program, x: Span) -> None:
        """Each group is normed by itself, but has weights of its own."""
        if self.norm is not None:
            groups = x.split(self.norm_groups)
            program.add(Code.NORM, groups, groups, limit=self.norm.epsilon)
            weight = program.weight(module.norm, "weight", x.cols)
            program.add(Code.SCALE, x, x, weight=weight, form=Form.BY_FEATURE)

    def fill(self, twin: Any, random: Random) -> Pattern:
        groups = min(self.groups, 2)
        heads = min(self.heads // self.groups, 3) * groups
        sizes = {"groups": groups, "heads": heads, "norm_groups": min(self.norm_groups, groups)}
        small = dataclasses.replace(self, width=WIDTH, **sizes)  # type: ignore[arg-type]
        vars(twin).update(n_groups=groups, num_heads=heads, chunk_size=_TWIN_CHUNK)
        vars(twin).update(intermediate_size=small.cols, conv_dim=small.mixed_cols)
        fill_linear(twin.in_proj, small.projected_cols, WIDTH, 1.0, random)
        fill_linear(twin.out_proj, WIDTH, small.cols, 1.0, random)
        small.fill_convolution(twin.conv1d, random)
        # So large a D that what the state gives does not drown it.
        give(twin, A_log=random(heads) - 1, dt_bias=random(heads), D=random(heads) * 8)
        if self.has_gains:
            give(twin, **{_GAINS: 1 + random(1, 1, small.projected_cols) / 4})
        if self.norm is not None:
            self.norm.fill(twin, small.cols, random)
            count = small.norm_groups
            vars(twin.norm).update(n_groups=count, group_size=small.cols // count)
        return small


def guesses(module: Any) -> list[Mamba]:
    parts, tensors = parts_of(module), tensors_of(module)
    if not (parts.keys() >= set(_PARTS) and tensors.keys() >= set(_BY_HEAD)):
        return []
    expect(module, (*_PARTS, "act", "norm"), (*_BY_HEAD, _GAINS))
    # transformers then limits the steps of a prompt but not those of its answer.
    require(tuple(module.time_step_limit) == (0, math.inf), "the time steps have a limit")
    width, cols = linear.shape_of(module.out_proj)
    norm = parts.get("norm")
    mamba = Mamba(
        *(width, module.n_groups, module.num_heads, module.head_dim, module.ssm_state_size),
        taps=taps_of(module.conv1d),
        layer_index=int(module.layer_idx),
        norm=None if norm is None else Norm.assume(module, "norm"),
        norm_groups=getattr(norm, "n_groups", cols // getattr(norm, "group_size", cols)),
        norms_first=bool(getattr(norm, "norm_before_gate", False)),
        input_scale=float(getattr(module, "ssm_in_multiplier", 1.0)),
        has_gains=_GAINS in tensors,
    )
    require(cols == mamba.cols and linear.shape_of(module.in_proj) == (mamba.projected_cols, width))
    require(mamba.heads % mamba.groups == 0 and mamba.state_width <= MOST_HEAD_WIDTH)
    require(mamba.norm_groups in (1, mamba.groups))
    require(mamba.norm is None or mamba.norm.tensors == ("weight",))
    return [mamba]
