"""The native call of a whole stack, as a tape makes it again."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor, nn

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
    """Notes the call that was just made, unless its mask hid a token."""
    masks = {id(mask): mask for call in calls if (mask := call.get(_MASK)) is not None}
    if not all(map(_sees_all, masks.values())):
        return
    if any(type(value) is dict for call in calls for value in call.values()):
        return  # A tape would give each block a copy of what they share.
    keys = [tuple(map(id, call.values())) + tuple(call) for call in calls]
    distinct = {key: {**call, _MASK: None} for key, call in zip(keys, calls, strict=True)}
    order = [*map(list(distinct).index, keys)]
    weights = runner.bind(blocks)[0]
    rebind = weights.rebinder()

    def run_blocks(x: Tensor, options: list[Options]) -> Tensor:
        out = runner.run(blocks, x, [*map(options.__getitem__, order)], (weights, *rebind()))
        count()
        return out

    recorder.note_effect(run_blocks, (x, [*distinct.values()]), out)


def _sees_all(mask: Tensor) -> bool:
    return not mask.any() if mask.is_floating_point() else bool(mask.all())
