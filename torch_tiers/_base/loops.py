"""Blocks that a model runs several times for each token."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

_SETTINGS = "loop_layer_index_start", "loop_layer_index_end", "loop_num_passes"


class Loop(NamedTuple):
    start: int = 0
    end: int = 0
    passes: int = 1


def loop_of(config: Any) -> Loop:
    """It is empty where the config names none."""
    start, end, passes = (getattr(config, name, None) for name in _SETTINGS)
    return Loop(start, end, passes) if start is not None and end and passes else Loop()


def add_looped_layers(cache: Any, config: Any) -> None:
    """Gives an empty cache the layers of the later passes.

    The model would add them in its first call, which is too late for a prefix to go into them.
    """
    text = config.get_text_config(decoder=True)
    start, end, passes = loop_of(text)
    if passes > 1 and len(cache.layers) == text.num_hidden_layers:
        cache.layers += map(copy.deepcopy, cache.layers[start:end] * (passes - 1))
