"""The sizes in a transformers config, and their limits."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch_tiers.errors import StorageError

_MOST_LAYERS, _MOST_EXPERTS, _MOST_WEIGHTS = 1 << 12, 1 << 20, 1 << 43
_LAYERS = re.compile(r"(.*_)?((n|num)_(.*_)?(layers?|blocks)|(en|de)coder_layers)|depths?")
_EXPERTS = re.compile(r"(.*_)?(n|num)_(local_|routed_)?experts")
_WIDTHS = re.compile(r".*(hidden_size|intermediate_size|_dim|_heads?)|d_model|d_ff|n_embd")
_LIMITS = {
    _LAYERS: _MOST_LAYERS,
    _EXPERTS: _MOST_EXPERTS,
    _WIDTHS: 1 << 24,
    re.compile("vocab_size"): 1 << 24,
}
# Other counts use 0 and -1 for "none" and "all", and so do the parts that a model may lack.
_POSITIVE = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "hidden_size", "vocab_size")


def setting(config: Any, *names: str, default: int = 0) -> int:
    """The first of these attributes that is a positive number; of a list, the largest."""
    for name in names:
        value = getattr(config, name, None)
        value = max(value, default=0) if isinstance(value, (list, tuple)) else value
        if isinstance(value, int) and value > 0:
            return int(value)
    return default


def check_sizes(settings: Mapping[str, Any], label: str, *, is_main: bool = True) -> None:
    """Refuses sizes that no model has. It takes plain settings, as a config lists every layer."""
    largest = dict.fromkeys(_LIMITS, 1)
    for name, value in settings.items():
        if isinstance(value, Mapping):
            check_sizes(value, label, is_main=is_main and name == "text_config")
        if (kind := next((kind for kind in _LIMITS if kind.fullmatch(str(name))), None)) is None:
            continue
        values = value if isinstance(value, (list, tuple)) else [value]
        for size in (each for each in values if type(each) is int):
            if size > _LIMITS[kind] or (size < 1 and is_main and name in _POSITIVE):
                raise _refusal(label, f"{name}={size}", _LIMITS[kind])
            largest[kind] = max(largest[kind], size)
    if (experts := largest[_LAYERS] * largest[_EXPERTS]) > _MOST_EXPERTS:
        raise _refusal(label, f"{experts:,} experts in all", _MOST_EXPERTS)


def check_weight_count(model: Any, label: str) -> None:
    """Sizes that each pass may still multiply to more than can be planned."""
    if (count := sum(weight.numel() for weight in model.parameters())) > _MOST_WEIGHTS:
        raise _refusal(label, f"{count:,} weights", _MOST_WEIGHTS)


def _refusal(label: str, found: str, limit: int) -> StorageError:
    return StorageError(
        f"The config of {label} has {found}, and torch_tiers takes from 1 to {limit:,}. "
        "Correct the config."
    )
