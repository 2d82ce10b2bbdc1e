"""Keys that several families read and write in the same way."""

from __future__ import annotations

from typing import Any

from torch_tiers.integrations.huggingface.gguf.architecture import Fields
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
EPSILON = "attention.layer_norm_rms_epsilon"
KEY_HEADS = "attention.head_count_kv"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
SECTIONS = "rope.dimension_sections"
DENSE_LAYERS = "leading_dense_block_count"
GATING, SOFTMAX, SIGMOID = "expert_gating_func", 1, 2

SILU = {"hidden_act": "silu"}
NO_BIAS = {"attention_bias": False}
WIDTH = {"intermediate_size": "feed_forward_length"}
ROUTES = {"num_experts_per_tok": "expert_used_count"}
EXPERTS = ROUTES | {"num_local_experts": "expert_count"}
EXPERT_WIDTH = {"moe_intermediate_size": "expert_feed_forward_length"}
ROUTED_EXPERTS = ROUTES | EXPERT_WIDTH | {"n_routed_experts": "expert_count"}


def has_experts(keys: ModelKeys) -> bool:
    return bool(keys.size("expert_count", 0, least=0))


def every(period: int, layers: int) -> list[bool]:
    """False for the last layer of each period."""
    return [period == 0 or index % period < period - 1 for index in range(layers)]


def read_windows(keys: ModelKeys, fields: Fields, period: int, usual: int = 0) -> Fields:
    layers, window = fields["num_hidden_layers"], keys.count(WINDOW, usual, least=0)
    if keys.is_list(PATTERN):
        slides = keys.numbers(PATTERN, layers)
    else:
        slides = every(keys.count(PATTERN, period, least=0), layers)
    types = [SLIDING if window and slide else FULL for slide in slides]
    return {"layer_types": types, "sliding_window": window or fields["max_position_embeddings"]}


def write_windows(config: Any, period: int | None) -> dict[str, Any]:
    """Without a `period`, llama.cpp has no pattern of its own."""
    slides = [kind == SLIDING for kind in config.layer_types]
    is_usual = period is not None and slides == every(period, len(slides))
    return {WINDOW: config.sliding_window} | ({} if is_usual else {PATTERN: slides})


def read_layer_types(keys: ModelKeys, fields: Fields, other: str = LINEAR) -> list[str]:
    """In a hybrid, a layer without heads for keys is of the `other` kind."""
    heads = keys.sizes(KEY_HEADS, fields["num_hidden_layers"], fields["num_attention_heads"])
    return [FULL if count else other for count in heads]


def write_layer_types(config: Any) -> dict[str, Any]:
    return {KEY_HEADS: [config.num_key_value_heads * (x == FULL) for x in config.layer_types]}


def read_router(keys: ModelKeys) -> Fields:
    """Of one that scores by a sigmoid, adds a bias, and may pick groups of experts first."""
    keys.expect(GATING, 0, SIGMOID)
    return read_groups(keys) | {"norm_topk_prob": keys.flag("expert_weights_norm", False)}


def read_groups(keys: ModelKeys) -> Fields:
    groups = keys.size("expert_group_count", 1, least=0) or 1
    used = keys.count("expert_group_used_count", groups, least=0, most=groups) or groups
    if (experts := keys.size("expert_count")) % groups or experts < 2 * groups:
        raise keys.unsupported(f"{experts} experts in {groups} groups")
    scale = keys.number("expert_weights_scale", 0) or 1.0
    return {"n_group": groups, "topk_group": used, "routed_scaling_factor": scale}


def write_router(config: Any) -> dict[str, Any]:
    return {
        GATING: SIGMOID,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_weights_norm": bool(config.norm_topk_prob),
        "expert_weights_scale": float(config.routed_scaling_factor),
    }
