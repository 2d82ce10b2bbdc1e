"""The native call of a whole stack, as a tape makes it again."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers.decode.not_fusable import NotFusable
from torch_tiers.decode.pattern import Options
from torch_tiers.decode.runner import Runner
from torch_tiers.decode.tape import Recorder

_MASK = "attention_mask"


def record(
    recorder: Recorder,
    runner: Runner,
    blocks: Sequence[nn.Module],
    calls: Sequence[Options],
    x: Tensor,
    out: Tensor,
    count: Callable[[], None],
) -> None:
    """Notes the call that was just made, unless it read from disk or its mask hid a token."""
    weights, binding, held = runner.bind(blocks)
    masks = {id(mask): mask for call in calls if (mask := call.get(_MASK)) is not None}
    if binding.streamed or not all(map(_sees_all, masks.values())):
        return
    if any(type(value) is dict for call in calls for value in call.values()):
        return  # A tape would give each block a copy of what they share.
    # Evicted bytes must be free to go, which ends the repeats. A parameter's memory must stay.
    stored = [weakref.ref(each) for each in held if not _is_floats(each)]
    plain = [each.detach() for each in held if _is_floats(each)]
    keys = [tuple(map(id, call.values())) + tuple(call) for call in calls]
    distinct = {key: {**call, _MASK: None} for key, call in zip(keys, calls, strict=True)}
    order = [*map(list(distinct).index, keys)]

    def run_blocks(x: Tensor, options: list[Options]) -> Tensor:
        alive: list[Any] = [*map(weakref.ref.__call__, stored)]
        if type(None) in map(type, alive):
            raise NotFusable("a weight has left memory")
        alive.append(plain)
        out = runner.run(blocks, x, [*map(options.__getitem__, order)], (weights, binding, alive))
        count()
        return out

    recorder.note_effect(run_blocks, (x, [*distinct.values()]), out)


def _is_floats(held: object) -> bool:
    return isinstance(held, Tensor) and held.dtype is not torch.uint8


def _sees_all(mask: Tensor) -> bool:
    return not mask.any() if mask.is_floating_point() else bool(mask.all())
