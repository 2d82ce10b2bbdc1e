"""Rotary position embeddings, between transformers' `rope_parameters` and a file's keys."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torch_tiers.checkpoints.gguf.metadata import Metadata
from torch_tiers.checkpoints.gguf.reader import GgufCheckpoint
from torch_tiers.storage.failures import damaged

_FACTORS = "rope_freqs.weight"
_LONG_ROPE = {
    "long_factor": "rope_factors_long.weight",
    "short_factor": "rope_factors_short.weight",
}
TENSORS = (_FACTORS, *_LONG_ROPE.values())
"""These hold a divisor for each frequency. transformers keeps them in the config."""


def read_rope(checkpoint: GgufCheckpoint, keys: Metadata, width: int) -> dict[str, Any]:
    """`keys` are the architecture's own, and `width` features of each head are rotated."""
    context, scaling = keys.count("context_length"), keys.under("rope.scaling")
    theta = keys.number("rope.freq_base", 0) or 10000.0
    factor = scaling.number("factor", 0) or keys.number("rope.scale_linear", 0) or 1.0
    kind, gain = scaling.text("type", "linear"), scaling.number("attn_factor", 1.0)
    original = scaling.count("original_context_length", context, least=0) or context
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise scaling.wrong("type", "none, linear, yarn or longrope")
    found: dict[str, Any] = {"rope_type": "default"}
    if _FACTORS in checkpoint.tensors:
        factors = _read_factors(checkpoint, _FACTORS, width)
        fixed = dict.fromkeys(_LONG_ROPE, factors.tolist())
        found = _as_llama3(factors, theta) or _long_rope(fixed, context, context, gain)
    elif any(name in checkpoint.tensors for name in _LONG_ROPE.values()):
        both = {
            k: _read_factors(checkpoint, name, width).tolist() for k, name in _LONG_ROPE.items()
        }
        found = _long_rope(both, context, original, gain)
    elif kind == "linear" and factor != 1:
        found = {"rope_type": "linear", "factor": factor}
    elif kind == "yarn":
        damping = _yarn_gain(factor, scaling.number("yarn_log_multiplier", 0.0))
        found = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": gain * _yarn_gain(factor) / damping,
            "beta_fast": scaling.number("yarn_beta_fast", 32.0),
            "beta_slow": scaling.number("yarn_beta_slow", 1.0),
        }
    return {"rope_theta": theta, **found}


def write_rope(
    rope: Mapping[str, Any], width: int, context: int
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The architecture's keys, and the tensors of factors."""
    kind, theta = rope["rope_type"], float(rope["rope_theta"])
    original = int(rope.get("original_max_position_embeddings") or context)
    factor, gain = float(rope.get("factor") or context / original), rope.get("attention_factor")
    scaling: dict[str, Any] = {}
    tensors = {}
    if kind == "linear":
        scaling = {"type": kind, "factor": factor}
    elif kind == "llama3":
        tensors[_FACTORS] = torch.from_numpy(_llama3_factors(rope, theta, width // 2)).float()
    elif kind == "longrope":
        gain = gain or math.sqrt(1 + math.log(max(factor, 1), original))
        scaling = {"type": kind, "original_context_length": original, "attn_factor": float(gain)}
        tensors = {
            name: torch.tensor(rope[k], dtype=torch.float32) for k, name in _LONG_ROPE.items()
        }
    elif kind == "yarn":
        own, damping = rope.get("mscale"), rope.get("mscale_all_dim")
        if gain is None and own and damping:
            gain = _yarn_gain(factor, own) / _yarn_gain(factor, damping)
        scaling = {"type": kind, "factor": factor, "original_context_length": original}
        scaling |= {"attn_factor": gain / _yarn_gain(factor)} if gain else {}
        scaling |= {f"yarn_{k}": float(rope[k]) for k in ("beta_fast", "beta_slow") if rope.get(k)}
    keys = {f"rope.scaling.{key}": value for key, value in scaling.items()}
    return {"rope.freq_base": theta, "rope.dimension_count": width, **keys}, tensors


def _yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _long_rope(factors: dict[str, Any], context: int, original: int, gain: float) -> dict[str, Any]:
    sizes = {"original_max_position_embeddings": original, "factor": max(context / original, 1.0)}
    return {"rope_type": "longrope", "attention_factor": gain, **sizes, **factors}


def _read_factors(checkpoint: GgufCheckpoint, name: str, width: int) -> np.ndarray:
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
