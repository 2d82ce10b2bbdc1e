"""Which moments a parameter has, in which format, and where."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from torch_tiers.quant.bound_linear import PLAIN
from torch_tiers.quant.codecs import FLOAT_FORMATS, Codec
from torch_tiers.quant.codecs.moments import FIRST_MOMENT, SECOND_MOMENT
from torch_tiers.quant.tensor import plain_values, whole_weight
from torch_tiers.training.optim.state import (
    State,
    as_weight,
    float_weight,
    make_writable,
    new_state,
    stored_copy,
)

_Group = Mapping[str, Any]
_PACKED = {"exp_avg": FIRST_MOMENT, "exp_avg_sq": SECOND_MOMENT, "max_exp_avg_sq": SECOND_MOMENT}
# Below this there is little to save.
_LEAST_PACKED_VALUES = 4096


def is_streamed(group: _Group, parameter: torch.Tensor) -> bool:
    """Whether it is updated a piece at a time."""
    return float_weight(parameter) is not None or _packs(group, parameter)


def ready_moments(state: dict[str, Any], group: _Group, parameter: torch.Tensor) -> dict[str, Any]:
    """Ready to be written, and in the right place and format even if those have changed."""
    weight, dtype = float_weight(parameter), _wide(parameter)
    is_fresh = not state.setdefault("step", torch.tensor(0.0, device="cpu"))
    names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
    if (weight.layout.format.dtype if weight else parameter.dtype) != dtype:
        names.append("remainder")
    for name in state.keys() - {"step", *names}:
        del state[name]
    for name in names:
        format = _stored_format(group, parameter, name)
        if format is not None and is_fresh:
            state.pop(name, None)
            state[name] = new_state(as_weight(parameter), format, name)
        elif name not in state:
            zeros = torch.zeros((), dtype=dtype).expand(parameter.shape)
            state[name] = placed(zeros, group, parameter, name)
        elif not _is_placed(state[name], parameter, format):
            state[name] = placed(state[name], group, parameter, name)
        if format is not None:
            make_writable(stored := state[name]._weight, dtype, is_new=is_fresh)
            if isinstance(stored, State):
                stored.norm = None
    return {name: state[name] for name in names}


def placed(values: torch.Tensor, group: _Group, parameter: torch.Tensor, name: str) -> torch.Tensor:
    """A copy of `values` where the moments of `parameter` belong."""
    if (format := _stored_format(group, parameter, name)) is not None:
        return stored_copy(values, as_weight(parameter), format, name)
    moment = torch.zeros_like(parameter, dtype=_wide(parameter), requires_grad=False)
    if type(moment) is torch.Tensor:
        return moment.copy_(plain_values(values))
    # A sharded moment can be filled only from another, and what is not one is the zeros.
    return moment if not any(values.stride()) else moment.copy_(values)


def _packs(group: _Group, parameter: torch.Tensor) -> bool:
    is_plain = type(parameter) in PLAIN and parameter.is_contiguous()
    return (
        group["state_format"] is not None
        and (is_plain or float_weight(parameter) is not None)
        and parameter.ndim > 1
        and parameter.numel() >= _LEAST_PACKED_VALUES
        and _wide(parameter) == torch.float32
    )


def _stored_format(group: _Group, parameter: torch.Tensor, name: str) -> Codec | None:
    """None for a moment that is a tensor like its parameter."""
    if name in _PACKED and _packs(group, parameter):
        return _PACKED[name]
    return None if float_weight(parameter) is None else FLOAT_FORMATS[_wide(parameter)]


def _wide(parameter: torch.Tensor) -> torch.dtype:
    weight = float_weight(parameter)
    stored_dtype = weight.layout.format.dtype if weight else None
    dtype = torch.promote_types(parameter.dtype, stored_dtype or parameter.dtype)
    return torch.promote_types(dtype, torch.float32)


def _is_placed(moment: torch.Tensor, parameter: torch.Tensor, format: Codec | None) -> bool:
    stored = whole_weight(moment)
    if (moment.dtype, moment.device) != (_wide(parameter), parameter.device):
        return False
    if stored is None or format is None:
        return stored is None and format is None
    return stored.layout.format == format and stored.blob.pool is as_weight(parameter).blob.pool
