"""Rotary position embeddings, between transformers' `rope_parameters` and a file's keys."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers

from torch_tiers.errors import FormatError
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.storage.failures import damaged

_FULL = "full_attention"
FACTORS = "rope_freqs.weight"
_LONG_ROPE = {
    "long_factor": "rope_factors_long.weight",
    "short_factor": "rope_factors_short.weight",
}
TENSORS = (FACTORS, *_LONG_ROPE.values())
"""These hold a divisor for each frequency. transformers keeps them in the config."""


def read_rope(keys: ModelKeys, width: int) -> dict[str, Any]:
    """`width` features of each head are rotated."""
    checkpoint = keys.checkpoint
    context, scaling = keys.count("context_length"), keys.under("rope.scaling")
    theta = keys.number("rope.freq_base", 0) or 10000.0
    older_factor = keys.number("rope.scale_linear", 0)
    factor = scaling.number("factor", 0) or older_factor or 1.0
    kind, gain = scaling.text("type", "linear") or "none", scaling.number("attn_factor", 1.0)
    original = scaling.count("original_context_length", context, least=0) or context
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise scaling.wrong("type", "none, linear, yarn or longrope")
    # llama.cpp applies a linear factor and a gain on top of any tensor of factors.
    linear = 1.0 if kind == "none" else factor
    has_long = any(name in checkpoint.tensors for name in _LONG_ROPE.values())
    found: dict[str, Any] = {"rope_type": "default"}
    if kind == "yarn" and (has_long or FACTORS in checkpoint.tensors):
        raise FormatError(
            f"{keys.path} has YaRN on top of a factor for each frequency, which transformers "
            "cannot compute. Load the model that it was made from."
        )
    if FACTORS in checkpoint.tensors:
        factors = read_factors(keys, FACTORS, width) * linear
        fixed = _long_rope(dict.fromkeys(_LONG_ROPE, factors.tolist()), context, original, gain)
        found = (gain == 1 and original == context and _as_llama3(factors, theta)) or fixed
    elif has_long:
        both = {k: read_factors(keys, name, width) * linear for k, name in _LONG_ROPE.items()}
        found = _long_rope({k: x.tolist() for k, x in both.items()}, context, original, gain)
    elif kind != "yarn" and gain != 1:
        same = dict.fromkeys(_LONG_ROPE, [linear] * (width // 2))
        found = _long_rope(same, context, original, gain)
    elif kind != "yarn" and linear != 1:
        found = {"rope_type": "linear", "factor": linear}
    elif kind == "yarn":
        damping = yarn_gain(factor, scaling.number("yarn_log_multiplier", 0.0))
        # Converters put `attention_factor` here. One below 1 is a config's `attn_factor`, which
        # neither transformers nor llama.cpp reads.
        own_gain = scaling.number("yarn_attn_factor", 0.0)
        gain *= own_gain if own_gain >= 1 else yarn_gain(factor) / damping
        found = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": gain,
            "beta_fast": scaling.number("yarn_beta_fast", 32.0),
            "beta_slow": scaling.number("yarn_beta_slow", 1.0),
        }
        found |= {"truncate": scaling.flag("yarn_truncate")} if "yarn_truncate" in scaling else {}
    return {"rope_theta": theta, **found}


def rope_of(config: Any) -> Any:
    """Where layers differ, the keys describe those that see the whole text."""
    rope = config.rope_parameters
    return rope.get(_FULL) or rope.get("compress") or rope


def of_layer(config: Any, index: int) -> Any:
    """The config with the settings that this layer has for itself, such as its heads' size."""
    return config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config


def rotated_width(rope: Mapping[str, Any], head_size: int, rotates_part: bool) -> int:
    return int(head_size * (rope.get("partial_rotary_factor", 1) if rotates_part else 1))


def frequencies(
    config: Any, width: int, layer_type: str | None, length: int = 1
) -> tuple[torch.Tensor, float]:
    """As transformers computes them for a text of this length, with the gain of its attention."""
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if rope["rope_type"] == "default":
        return _unscaled(rope["rope_theta"], width), 1.0
    compute = transformers.ROPE_INIT_FUNCTIONS[rope["rope_type"]]
    with torch.device("cpu"):
        found, gain = compute(config, seq_len=length, layer_type=layer_type)
    return found.double(), float(gain)


def write_rope(
    config: Any, width: int, takes_factors: bool
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The architecture's keys, and the tensors of factors if llama.cpp reads those for it."""
    rope, context = rope_of(config), config.max_position_embeddings
    kind, theta = rope["rope_type"], float(rope["rope_theta"])
    original = int(rope.get("original_max_position_embeddings") or context)
    factor = float(rope.get("factor") or context / original)
    scaled, gain = frequencies(config, width, _FULL if _FULL in config.rope_parameters else None)
    # llama.cpp's own YaRN has one ramp, whatever the file says.
    ramp = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1, rope.get("truncate", True)
    is_own_ramp = kind == "yarn" and ramp != (32, 1, True)
    # That is how a file's factors are read where they are not Llama 3's.
    is_fixed = kind == "longrope" and rope["long_factor"] == rope["short_factor"]
    scaling: dict[str, Any] = {}
    tensors = {}
    if kind == "linear":
        scaling = {"type": kind, "factor": factor}
    elif kind == "llama3" or ((is_own_ramp or is_fixed) and takes_factors):
        tensors[FACTORS] = (_unscaled(theta, 2 * len(scaled)) / scaled).float()
    elif kind == "longrope":
        scaling = {"type": kind, "original_context_length": original}
        tensors = {
            name: torch.tensor(rope[k], dtype=torch.float32, device="cpu")
            for k, name in _LONG_ROPE.items()
        }
    elif kind == "yarn":
        scaling = {"type": kind, "factor": factor, "original_context_length": original}
        gain /= yarn_gain(factor)
    scaling |= {} if math.isclose(gain, 1) else {"attn_factor": gain}
    keys = {f"rope.scaling.{key}": value for key, value in scaling.items()}
    return {"rope.freq_base": theta, "rope.dimension_count": width, **keys}, tensors


def _unscaled(theta: float, width: int) -> torch.Tensor:
    return torch.from_numpy(2 * math.pi * _turns(float(theta), width // 2))


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _long_rope(factors: dict[str, Any], context: int, original: int, gain: float) -> dict[str, Any]:
    sizes = {"original_max_position_embeddings": original, "factor": max(context / original, 1.0)}
    return {"rope_type": "longrope", "attention_factor": gain, **sizes, **factors}


def read_factors(keys: ModelKeys, name: str, width: int) -> np.ndarray:
    checkpoint = keys.checkpoint
    stored = checkpoint.tensors.get(name)
    if stored is not None and stored.shape == (width // 2,):
        factors = checkpoint.tensor(name).read().double().numpy()
        if np.all((factors > 0) & np.isfinite(factors)):
            return factors
    raise damaged(checkpoint.paths[0], f"its {name} is not {width // 2} positive numbers")


def _turns(theta: float, pairs: int) -> np.ndarray:
    """How often each pair of features turns from one position to the next."""
    return theta ** -(np.arange(pairs) / pairs) / (2 * math.pi)


def _llama3_factors(rope: Mapping[str, Any], theta: float, pairs: int) -> np.ndarray:
    turns = _turns(theta, pairs) * rope["original_max_position_embeddings"]
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return 1 / (kept + (1 - kept) / rope["factor"])


def _as_llama3(factors: np.ndarray, theta: float) -> dict[str, Any] | None:
    """Llama 3's settings, if they give these factors. Its ramp is a straight line in the turns."""
    factor = float(factors.max())
    on_ramp = np.flatnonzero((factors > 1) & (factors < factor))
    if len(on_ramp) < 2 or theta <= 1:
        return None
    kept = (factor / factors[on_ramp] - 1) / (factor - 1)
    turns = _turns(theta, len(factors))[on_ramp]
    slope = (kept[0] - kept[-1]) / (turns[0] - turns[-1])
    if not (drop := slope * turns[0] - kept[0]) > 0:
        return None
    rope = {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": round(float(1 + 1 / drop), 3),
        "original_max_position_embeddings": round(float(slope / drop)),
    }
    is_same = np.allclose(_llama3_factors(rope, theta, len(factors)), factors, rtol=1e-4)
    return rope if is_same else None
