"""How attention depends on a token's position: by rotation, and by a scale of the queries."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_tiers.fusion.program import Program
from torch_tiers.kernels.decoder import ABSENT, Code, Form, Rotation, Span
from torch_tiers.kv.key_bias import rope_settings

_GAIN, _PERIOD = "llama_4_scaling_beta", "original_max_position_embeddings"
_TWIN_PERIOD = 2


@dataclass(frozen=True)
class Turn:
    """Rotates the first `cols` features of each head, by `angles` given angles."""

    kind: Rotation
    cols: int
    angles: int
    is_complex: bool = False
    """Whether the cosines and sines come as one complex tensor."""

    def emit(self, program: Program, heads: Span, angles: Span = ABSENT) -> None:
        """`angles` take the place of those of the token's position."""
        turned, form = heads.part(0, self.cols), Form.GIVEN_ANGLES if angles.cols else Form.USUAL
        program.add(Code.ROTATE, turned, angles, kind=self.kind, count=self.angles, form=form)


def cos_and_sin(angles: Any) -> Any:
    """Of what a rotary module gives."""
    is_complex = isinstance(angles, Tensor) and angles.is_complex()
    return (angles.real, angles.imag) if is_complex else angles


@dataclass(frozen=True)
class QueryScale:
    """Queries grow with the logarithm of how many periods lie before them."""

    gain: float
    period: float
    counts_tokens: bool
    """Whether it goes by the tokens so far, the query's included, and not by `position_ids`."""

    @classmethod
    def of(cls, attention: Any) -> QueryScale | None:
        if gain := (rope := rope_settings(attention, attention.config)).get(_GAIN):
            return cls(float(gain), float(rope[_PERIOD]), counts_tokens=False)
        if getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope:
            gain, period = float(attention.attn_scale), float(attention.floor_scale)
            return cls(gain, period, counts_tokens=True)
        return None

    def factors(self, positions: Tensor) -> Tensor:
        periods = torch.floor((positions.float() + self.counts_tokens) / self.period)
        # The same few values for each run of positions, so that no bit depends on their number.
        values, places = periods.unique(return_inverse=True)
        return torch.stack([1 + self.gain * value.log1p() for value in values])[places]

    def fill(self, twin: Any) -> QueryScale:
        """A twin's period is so short that its prompt shows where one ends."""
        if self.counts_tokens:
            twin.floor_scale = _TWIN_PERIOD
        else:
            twin.config = copy.copy(twin.config)
            rope = twin.config.rope_parameters | {_PERIOD: _TWIN_PERIOD}
            vars(twin.config)["rope_parameters"] = rope
        return replace(self, period=_TWIN_PERIOD)
