"""Keeps TRL's own loss within a model's chunk size. TRL's private names are used only here.

TRL's trainers never call the head. They multiply by slices of its weight that are 32,768 tokens of
the vocabulary wide, whatever the batch, and without Triton hold about ten such tiles in fp32.
"""

from __future__ import annotations

import inspect
import sys
import threading
from typing import Any

import torch

from torch_tiers.kernels import PANEL

_MODULE, _FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"
_ARGUMENTS = "hidden", "weight", "chunk_size"
_LIVE_TILES = 10
# A slice of the weight is unpacked, and then widened to fp32.
_LIVE_SLICES = 2

_thread = threading.local()


def limit_tiles(weight: torch.Tensor, chunk_bytes: int) -> None:
    """If this thread's next loss in TRL is over `weight`, it will take about `chunk_bytes`."""
    module = sys.modules.get(_MODULE)
    if (function := getattr(module, _FUNCTION, None)) is None:
        return
    if not isinstance(function, _Narrowed):
        names = list(inspect.signature(function.forward).parameters)[1:]
        # Earlier versions have another function of this name, which their SFTTrainer does not use.
        if not set(_ARGUMENTS) <= set(names):
            return
        setattr(module, _FUNCTION, _Narrowed(function, [names.index(name) for name in _ARGUMENTS]))
    _thread.limit = id(weight), chunk_bytes


class _Narrowed:
    """TRL's function, which is given narrower slices. Other models' calls pass through."""

    def __init__(self, function: Any, places: list[int]) -> None:
        self._function, self._places = function, places

    def apply(self, *arguments: Any) -> Any:
        hidden, weight, rows = (arguments[place] for place in self._places)
        wanted_id, chunk_bytes = vars(_thread).pop("limit", (None, 0))
        if wanted_id == id(weight):
            tokens, width = hidden.shape
            row_bytes = 4 * (_LIVE_TILES * tokens + _LIVE_SLICES * width)
            rows = min(rows, max(chunk_bytes // row_bytes // PANEL, 1) * PANEL)
        place = self._places[-1]
        return self._function.apply(*arguments[:place], rows, *arguments[place + 1 :])
