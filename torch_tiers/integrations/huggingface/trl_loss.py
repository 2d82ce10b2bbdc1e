"""Keeps TRL's own loss within a model's chunk size. TRL's private names are used only here.

TRL's trainers never call the head. They multiply by slices of its weight that are 32,768 tokens of
the vocabulary wide, whatever the batch, and without Triton hold about ten such tiles in fp32.
"""

from __future__ import annotations

import inspect
import re
import sys
import threading
from typing import Any

import torch

from torch_tiers.errors import TiersError
from torch_tiers.kernels import PANEL

_MODULE, _FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"
_ARGUMENTS = "hidden", "weight", "chunk_size"
_TESTED = 1, 20
_LIVE_TILES = 10
# A slice of the weight is unpacked, and then widened to fp32.
_LIVE_SLICES = 2

_thread = threading.local()


def limit_tiles(weight: torch.Tensor, chunk_bytes: int) -> None:
    """If this thread's next loss in TRL is over `weight`, it will take about `chunk_bytes`."""
    if (module := sys.modules.get(_MODULE)) is None or not _has_own_loss(module):
        return
    if not isinstance(function := getattr(module, _FUNCTION, None), _Narrowed):
        forward = getattr(function, "forward", None)
        names = list(inspect.signature(forward).parameters)[1:] if forward else []
        if not set(_ARGUMENTS) <= set(names):
            raise TiersError(
                f"TRL {_version()} has no {_MODULE}.{_FUNCTION} that takes "
                f"{', '.join(_ARGUMENTS)}, so its loss cannot be held to the budget. Install "
                f"trl=={_TESTED[0]}.{_TESTED[1]}.*, or call remove_chunked_loss(model) to train "
                "outside the budget."
            )
        setattr(module, _FUNCTION, _Narrowed(function, [names.index(name) for name in _ARGUMENTS]))
    _thread.limit = id(weight), chunk_bytes


def _has_own_loss(module: Any) -> bool:
    """Earlier versions take the model's loss. They have another function of that name."""
    release = tuple(map(int, re.findall(r"\d+", _version())[:2]))
    return release > _TESTED or hasattr(module, "add_fused_lm_head")


def _version() -> str:
    return getattr(sys.modules.get("trl"), "__version__", "0")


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
