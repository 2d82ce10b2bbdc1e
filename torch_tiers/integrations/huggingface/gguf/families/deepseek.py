"""DeepSeek V2 and V3, and the models that share their latent attention, such as Kimi K2."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    DENSE_LAYERS,
    EPSILON,
    GATING,
    KEY_HEADS,
    NO_BIAS,
    ROUTED_EXPERTS,
    SIGMOID,
    SILU,
    SOFTMAX,
    WIDTH,
    read_groups,
    read_router,
    write_router,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.links import KeysAndValues, Link
from torch_tiers.integrations.huggingface.gguf.rope import (
    read_rope,
    write_rope,
    yarn_gain,
)
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links

_DAMPING = "rope.scaling.yarn_log_multiplier"
_QUERY_RANK = "attention.q_lora_rank"
SHARED_EXPERTS = ROUTED_EXPERTS | {"n_shared_experts": "expert_shared_count"}


def feed_forward() -> Links:
    shared = names.mlp("mlp.shared_experts", "_shexp")
    return names.mlp() | names.experts() | shared


def _v2_block(config: Any) -> Links:
    layers = {"q_proj": "attn_q", "q_a_proj": "attn_q_a", "q_b_proj": "attn_q_b"}
    layers |= {"kv_a_proj_with_mqa": "attn_kv_a_mqa", "o_proj": "attn_output"}
    norms = {"q_a_layernorm": "attn_q_a_norm", "kv_a_layernorm": "attn_kv_a_norm"}
    expansion = KeysAndValues(
        ("attn_k_b.weight", "attn_v_b.weight"),
        shares=(config.qk_nope_head_dim, config.v_head_dim),
        otherwise=Link(("attn_kv_b.weight",)),
    )
    mixer = names.linears(layers) | names.norms(norms) | {"kv_b_proj.weight": expansion}
    return names.norms(names.NORMS) | names.inside("self_attn", mixer) | feed_forward()


def v3_block(config: Any) -> Links:
    return _v2_block(config) | names.router_bias()


def _is_v2(keys: ModelKeys) -> bool:
    usual = SIGMOID if keys.has_tensor("blk.*.exp_probs_b.bias") else SOFTMAX
    return (keys.count(GATING, 0, least=0) or usual) == SOFTMAX


def _read_latent(keys: ModelKeys, fields: Fields) -> Fields:
    """Converters have put several meanings into the keys of a head's sizes, so the tensors tell."""
    heads, rotated = fields["num_attention_heads"], keys.size("rope.dimension_count", least=2)
    rank = keys.size(_QUERY_RANK, 0, least=0) or None
    queries, _ = keys.matrix("blk.*.attn_q_b.weight" if rank else "blk.*.attn_q.weight")
    keys.expect(KEY_HEADS, 1, heads)
    if queries // heads <= rotated:
        raise keys.wrong("rope.dimension_count", "a part of a head")
    return {
        "rms_norm_eps": keys.number(EPSILON),
        "num_key_value_heads": heads,
        "q_lora_rank": rank,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": queries // heads - rotated,
        "v_head_dim": keys.matrix("blk.*.attn_output.weight")[1] // heads,
        "rope_parameters": _read_rotation(keys, rotated),
        "first_k_dense_replace": keys.count(DENSE_LAYERS, 0, least=0),
    }


def _read_rotation(keys: ModelKeys, width: int) -> Fields:
    """Here YaRN's gain is on the whole of each head, and the key holds a tenth of its weight."""
    rope = read_rope(keys, width)
    if rope["rope_type"] != "yarn" or rope["factor"] <= 1:
        return rope
    factor, weight = rope["factor"], 10 * keys.number(_DAMPING, 0.0)
    gain = keys.number("rope.scaling.attn_factor", 1.0) * (1 if weight else yarn_gain(factor))
    # llama.cpp applies the gain of the rotation once more, to the whole head.
    weight = (gain * yarn_gain(factor, weight) - 1) / (yarn_gain(factor) - 1)
    return rope | {"attention_factor": gain, "mscale_all_dim": round(weight, 6)}


def _write_latent(config: Any, dense_layers: int) -> dict[str, Any]:
    rank, rotated, rope = config.kv_lora_rank, config.qk_rope_head_dim, config.rope_parameters
    keys, _ = write_rope(config, rotated, takes_factors=False)
    if rope["rope_type"] == "yarn" and rope.get("mscale_all_dim"):
        gain = keys.pop("rope.scaling.attn_factor", 1.0) * yarn_gain(keys["rope.scaling.factor"])
        keys |= {} if math.isclose(gain, 1) else {"rope.scaling.attn_factor": gain}
        keys[_DAMPING] = rope["mscale_all_dim"] / 10
    return keys | {
        EPSILON: float(config.rms_norm_eps),
        DENSE_LAYERS: dense_layers,
        KEY_HEADS: 1,
        _QUERY_RANK: config.q_lora_rank or 0,
        "attention.key_length": rank + rotated,
        "attention.value_length": rank,
        "attention.key_length_mla": config.qk_nope_head_dim + rotated,
        "attention.value_length_mla": config.v_head_dim,
    }


def _read_v2(keys: ModelKeys, fields: Fields) -> Fields:
    groups = read_groups(keys)
    method = "group_limited_greedy" if groups["topk_group"] < groups["n_group"] else "greedy"
    return _read_latent(keys, fields) | groups | {"topk_method": method}


def _write_v2(config: Any) -> dict[str, Any]:
    """llama.cpp scores a group in V3's way, so a model with groups must not pass as written."""
    router = {GATING: SOFTMAX, "expert_weights_scale": float(config.routed_scaling_factor)}
    return _write_latent(config, config.first_k_dense_replace) | router


def _required(config: Any) -> Fields:
    """llama.cpp knows the models without a rank for their queries by their sizes."""
    layers = config.num_hidden_layers
    is_lite = layers in (26, 27) or (layers, config.vocab_size) == (48, 128256)
    return {"q_lora_rank": None} if is_lite else {}


def _dense_first(config: Any) -> Fields:
    return _required(config) | {"mlp_layer_types": sorted(config.mlp_layer_types)}


_V2 = Architecture(
    "deepseek2",
    "deepseek_v2",
    _v2_block,
    WIDTH | SHARED_EXPERTS | {"kv_lora_rank": "attention.kv_lora_rank"},
    assumed=SILU | NO_BIAS | {"mlp_bias": False},
    read=_read_v2,
    write=_write_v2,
    required=_required,
    idle_settings=("n_group", "topk_group", "norm_topk_prob"),
    reads=_is_v2,
    has_usual_heads=False,
    has_draft_head=True,
    rope_types=("default", "yarn"),
)
_V3 = replace(
    _V2,
    model_type="deepseek_v3",
    block=v3_block,
    assumed=SILU | NO_BIAS | {"rope_interleave": True},
    read=lambda keys, fields: _read_latent(keys, fields) | read_router(keys),
    write=lambda config: _write_latent(config, config.first_k_dense_replace) | write_router(config),
    idle_settings=(),
    reads=lambda keys: not _is_v2(keys),
)

ROWS = (
    _V2,
    _V3,
    replace(
        _V3,
        model_type="glm4_moe_lite",
        write=lambda config: (
            _write_latent(config, config.mlp_layer_types.count("dense")) | write_router(config)
        ),
        required=_dense_first,
        idle_settings=("mlp_layer_types",),
    ),
)
