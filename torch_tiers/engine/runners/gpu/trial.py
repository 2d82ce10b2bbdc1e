"""Compares the GPU runner with the model's own code, at a model's first use."""

from __future__ import annotations

import functools
import logging
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from torch_tiers.engine.room import Room
from torch_tiers.engine.rotation import Rotation
from torch_tiers.engine.runners import Runner
from torch_tiers.engine.runners.gpu.runner import GpuRunner
from torch_tiers.engine.runners.module import ModuleRunner
from torch_tiers.engine.sequence import Rows, Sequence
from torch_tiers.fusion.gpu_model import GpuModel
from torch_tiers.fusion.not_fusable import NotFusable
from torch_tiers.fusion.pattern import require

_log = logging.getLogger(__name__)
# One may start a recurrent state. Then one is launched step by step, one captured, one replayed.
_TOKENS = 4
# Of the logits. Each side rounds activations, and a deep model makes a few percent of that.
_TOLERANCE = 0.25


def tried_runner(
    model: Any, whole: GpuModel, room: Room, rotation: Rotation, module: ModuleRunner
) -> GpuRunner:
    """Raises `NotFusable` if there can be none, or if its logits are not the model's."""
    require(not whole.why_failed, whole.why_failed or "")
    new_runner = functools.partial(GpuRunner, whole, room, rotation, module)
    if whole.why_failed is None:
        new_runner()  # What it refuses costs no pass.
        with torch.no_grad():
            wanted = _logits(model, room, module, _TOKENS)
            reason = _why_wrong(model, whole, room, new_runner(), wanted)
            if reason:
                whole.why_no_graphs = reason
                reason = _why_wrong(model, whole, room, new_runner(), wanted)
        whole.why_failed = reason
        require(not reason, reason)
    return new_runner()


def _why_wrong(model: Any, whole: GpuModel, room: Room, runner: GpuRunner, wanted: Tensor) -> str:
    try:
        alone = _logits(model, room, runner, 1)
        runner.settle_all()  # Its pages go before the next come.
        in_tree = _tree_logits(model, room, runner)
    except NotFusable as reason:
        _log.warning("The GPU runner failed its trial.", exc_info=reason.__cause__ or reason)
        return str(reason)
    whole.why_inexact = "" if in_tree.equal(alone) else "a row of a tree had other bits than alone"
    error = float(torch.stack([_error(alone, wanted), _error(in_tree, wanted)]).max())
    _log.info("The GPU runner's logits differ from the model's by %.2g.", error)
    return "" if error <= _TOLERANCE else f"its logits differed from the model's by {error:.0%}"


def _error(found: Tensor, wanted: Tensor) -> Tensor:
    """That of the second worst row, since a near tie may give one token other experts."""
    wanted, found = (each - each.mean(1, keepdim=True) for each in (wanted, found))
    return ((found - wanted).norm(dim=1) / wanted.norm(dim=1)).topk(2).values[1]


def _start(model: Any, room: Room) -> tuple[Sequence, list[int]]:
    count = len(model.get_input_embeddings().weight)
    tokens = [(count // 3 + 7 * index) % count for index in range(_TOKENS)]
    sequence = Sequence(tokens, _TOKENS + 1, owner=None)
    sequence.cache = DynamicCache(config=model.config)
    room.adopt(sequence.cache)
    return sequence, tokens


def _run(runner: Runner, sequence: Sequence, tokens: list[int]) -> Tensor:
    logits = runner.run([Rows(sequence, tokens, len(tokens))])
    sequence.computed += len(tokens)
    return logits


def _logits(model: Any, room: Room, runner: Runner, rows: int) -> Tensor:
    sequence, tokens = _start(model, room)
    starts = range(0, _TOKENS, rows)
    return torch.cat([_run(runner, sequence, tokens[start : start + rows]) for start in starts])


def _tree_logits(model: Any, room: Room, runner: GpuRunner) -> Tensor:
    """The middle two are rows of a tree, with a wrong guess between them that has to go."""
    sequence, (first, second, third, last) = _start(model, room)
    before = _run(runner, sequence, [first])
    tree = Rows(sequence, [second, first, third], 3, [-1, 0, 0])
    middle, sequence.accepted = runner.run([tree])[::2], 2
    runner.accept([tree])
    sequence.computed += 2
    return torch.cat([before, middle, _run(runner, sequence, [last])])
