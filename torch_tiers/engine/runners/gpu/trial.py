"""Compares the GPU runner with the model's own code, at a model's first use."""

from __future__ import annotations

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
    if whole.why_failed is None:
        GpuRunner(whole, room, rotation, module)  # What it refuses costs no pass.
        with torch.no_grad():
            wanted = _logits(model, room, module, _TOKENS)
            reason = _why_wrong(model, room, GpuRunner(whole, room, rotation, module), wanted)
            if reason:
                whole.why_no_graphs = reason
                reason = _why_wrong(model, room, GpuRunner(whole, room, rotation, module), wanted)
        whole.why_failed = reason
        require(not reason, reason)
    return GpuRunner(whole, room, rotation, module)


def _why_wrong(model: Any, room: Room, runner: GpuRunner, wanted: Tensor) -> str:
    try:
        found = _logits(model, room, runner, 1)
    except NotFusable as reason:
        _log.warning("The GPU runner failed its trial.", exc_info=reason.__cause__ or reason)
        return str(reason)
    wanted, found = (each - each.mean(1, keepdim=True) for each in (wanted, found))
    # A near tie may give one token other experts.
    error = float(((found - wanted).norm(dim=1) / wanted.norm(dim=1)).median())
    _log.info("The GPU runner's logits differ from the model's by %.2g.", error)
    return "" if error <= _TOLERANCE else f"its logits differed from the model's by {error:.0%}"


def _logits(model: Any, room: Room, runner: Runner, rows: int) -> Tensor:
    count = len(model.get_input_embeddings().weight)
    tokens = [(count // 3 + 7 * index) % count for index in range(_TOKENS)]
    sequence, found = Sequence(tokens, _TOKENS + 1, owner=None), []
    sequence.cache = DynamicCache(config=model.config)
    room.adopt(sequence.cache)
    for start in range(0, _TOKENS, rows):
        found.append(runner.run([Rows(sequence, tokens[start : start + rows], rows)]))
        sequence.computed += rows
    return torch.cat(found)
