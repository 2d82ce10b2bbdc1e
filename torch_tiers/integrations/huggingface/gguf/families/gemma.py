"""Gemma 2, 3, 3n and 4."""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import Any

import torch

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    EPSILON,
    FULL,
    KEY_HEADS,
    NO_BIAS,
    SLIDING,
    WIDTH,
    has_experts,
    read_windows,
    write_windows,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.links import Link
from torch_tiers.integrations.huggingface.gguf.rope import (
    FACTORS,
    of_layer,
    read_factors,
)
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links

_NEAR_BASE = "rope.freq_base_swa"
_FINAL_CAP, _ATTENTION_CAP = "final_logit_softcapping", "attn_logit_softcapping"
_SHARED, _PER_LAYER = "attention.shared_kv_layers", "embedding_length_per_layer_input"
_SPARSITY = "activation_sparsity_scale"
_GELU = NO_BIAS | {"hidden_activation": "gelu_pytorch_tanh"}
_NORMS = names.LATER_NORMS | {
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
# A divisor that stops a pair of features from turning.
_STILL = 1e30


def _query_scalar(fields: Fields, depth: int) -> int:
    """No key holds it. llama.cpp knows the one model of a generation that differs by its depth."""
    is_large = fields["num_hidden_layers"] == depth
    return int(
        fields["hidden_size"] // fields["num_attention_heads"] if is_large else fields["head_dim"]
    )


def _gemma2_block(config: Any) -> Links:
    return names.norms_around_zero(_NORMS | names.HEAD_NORMS) | names.attention() | names.mlp()


def _gemma3_block(config: Any) -> Links:
    """Any other scale of the queries goes into their norm."""
    scale = math.sqrt(_query_scalar(vars(config), 62) / config.query_pre_attn_scalar)
    return _gemma2_block(config) | names.norms_around_zero(
        {"self_attn.q_norm": "attn_q_norm"}, scale
    )


def _per_layer_block() -> Links:
    """What Gemma 3n and 4 share, with an embedding for each layer."""
    norms = _NORMS | names.HEAD_NORMS | {"post_per_layer_input_norm": "post_norm"}
    inputs = names.linears({"per_layer_input_gate": "inp_gate", "per_layer_projection": "proj"})
    return names.norms(norms) | names.attention() | names.mlp() | inputs


def _per_layer_outer(config: Any) -> Links:
    """llama.cpp wants a row for every token, also for those that stand for pictures and sounds."""
    rows = max(config.vocab_size, config.vocab_size_per_layer_input)
    shape = rows, config.num_hidden_layers * config.hidden_size_per_layer_input
    return (
        names.outer(config)
        | names.norms({"per_layer_projection_norm": "per_layer_proj_norm"})
        | names.linear("per_layer_model_projection", "per_layer_model_proj")
        | {
            "embed_tokens_per_layer.weight": Link(
                ("per_layer_token_embd.weight",), stored_shape=shape
            )
        }
    )


def _gemma3n_block(config: Any) -> Links:
    small = {
        "altup.correction_coefs": "altup_correct_coef",
        "altup.prediction_coefs": "altup_predict_coef",
        "altup.modality_router": "altup_router",
        "laurel.linear_left": "laurel_l",
        "laurel.linear_right": "laurel_r",
    }
    norms = {
        "altup.router_norm": "altup_router_norm",
        "laurel.post_laurel_norm": "laurel_post_norm",
    }
    scale = {"altup.correct_output_scale": names.vector("altup_correct_scale.weight")}
    return _per_layer_block() | names.linears(small, is_packable=False) | names.norms(norms) | scale


def _gemma3n_outer(config: Any) -> Links:
    shape = config.altup_num_inputs - 1, config.hidden_size, config.hidden_size
    stacks = {"altup_projections": "altup_proj", "altup_unembed_projections": "altup_unembd_proj"}
    return _per_layer_outer(config) | {
        f"{module}.{index}.weight": Link(
            (f"{name}.weight",), stored_shape=shape, index=index, is_packable=False
        )
        for module, name in stacks.items()
        for index in range(shape[0])
    }


def _gemma4_block(config: Any) -> Links:
    norms = {
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    }
    return (
        _per_layer_block()
        | names.norms(norms)
        | names.stacks()
        | {
            "layer_scalar": names.vector("layer_output_scale.weight"),
            "router.proj.weight": Link(("ffn_gate_inp.weight",), is_packable=False),
            "router.scale": names.vector("ffn_gate_inp.scale"),
            "router.per_expert_scale": names.vector("ffn_down_exps.scale"),
        }
    )


def _unused_keys(config: Any) -> list[str]:
    """Published weights have keys and values also in the layers that take those of another."""
    layers = config.num_hidden_layers
    sharing = range(layers - config.num_kv_shared_layers, layers)
    return [f"blk.{i}.attn_{part}.weight" for i in sharing for part in ("k", "v", "k_norm")]


def _gemma3n_fillers(config: Any) -> dict[str, tuple[int, ...]]:
    matrix = config.num_key_value_heads * config.head_dim, config.hidden_size
    return {name: (config.head_dim,) if "norm" in name else matrix for name in _unused_keys(config)}


def _read_gemma2(keys: ModelKeys, fields: Fields) -> Fields:
    keys.expect(_NEAR_BASE, fields["rope_parameters"]["rope_theta"])
    return read_windows(keys, fields, 2, 4096) | {
        "query_pre_attn_scalar": _query_scalar(fields, 46),
        _ATTENTION_CAP: keys.number(_ATTENTION_CAP, 50.0) or None,
        _FINAL_CAP: keys.number(_FINAL_CAP, 30.0) or None,
    }


def _write_gemma2(config: Any) -> dict[str, Any]:
    """llama.cpp always caps, so a model that does not must not pass as written."""
    caps = {key: float(x) for key in (_ATTENTION_CAP, _FINAL_CAP) if (x := getattr(config, key))}
    return write_windows(config, 2) | caps


def _read_two_ropes(keys: ModelKeys, fields: Fields, period: int, cap: float = 0) -> Fields:
    near = {"rope_type": "default", "rope_theta": keys.number(_NEAR_BASE, 10000.0)}
    if (gain := keys.number("rope.scaling.attn_factor", 1.0)) != 1:
        # llama.cpp applies it in every layer. YaRN by a factor of 1 does nothing else.
        near |= {"rope_type": "yarn", "factor": 1.0, "attention_factor": gain}
        near["original_max_position_embeddings"] = fields["max_position_embeddings"]
    return read_windows(keys, fields, period) | {
        _FINAL_CAP: keys.number(_FINAL_CAP, cap) or None,
        "rope_parameters": {FULL: fields["rope_parameters"], SLIDING: near},
    }


def _write_two_ropes(config: Any, period: int | None) -> dict[str, Any]:
    return write_windows(config, period) | {
        _NEAR_BASE: float(config.rope_parameters[SLIDING]["rope_theta"]),
        _FINAL_CAP: float(config.final_logit_softcapping or 0),
    }


def _read_gemma3(keys: ModelKeys, fields: Fields) -> Fields:
    return _read_two_ropes(keys, fields, 6) | {"query_pre_attn_scalar": _query_scalar(fields, 62)}


def _read_per_layer(keys: ModelKeys, fields: Fields, usual_width: int, usual_shared: int) -> Fields:
    width = keys.size(_PER_LAYER, usual_width, least=0)
    rows = keys.matrix("per_layer_token_embd.weight")[0] if width else fields["vocab_size"]
    return {
        "hidden_size_per_layer_input": width,
        "vocab_size_per_layer_input": rows,
        "num_kv_shared_layers": keys.count(
            _SHARED, usual_shared, 0, fields["num_hidden_layers"] - 1
        ),
    }


def _write_per_layer(config: Any) -> dict[str, Any]:
    return _write_two_ropes(config, None) | {
        _PER_LAYER: config.hidden_size_per_layer_input or 0,
        _SHARED: config.num_kv_shared_layers,
    }


def _read_gemma3n(keys: ModelKeys, fields: Fields) -> Fields:
    """What `_gemma3n_required` asks for stands in for a missing key."""
    layers, inputs = (
        fields["num_hidden_layers"],
        keys.count("altup.num_inputs", 4, least=2, most=64),
    )
    sparsity = _usual_sparsity(layers)
    if _SPARSITY in keys:
        sparsity = [round(NormalDist().cdf(x), 6) for x in keys.numbers(_SPARSITY, layers)]
    shared = _read_per_layer(keys, fields, 256, max(layers - 20, 0))
    return (
        shared
        | _read_two_ropes(keys, fields, 5, 30.0)
        | {
            "intermediate_size": keys.sizes("feed_forward_length", layers),
            "altup_num_inputs": inputs,
            "altup_active_idx": keys.count("altup.active_idx", 0, least=0, most=inputs - 1),
            "altup_correct_scale": keys.flag("altup.correct_scale", True),
            "laurel_rank": keys.matrix("blk.*.laurel_l.weight")[0],
            "activation_sparsity_pattern": sparsity,
        }
    )


def _write_gemma3n(config: Any) -> dict[str, Any]:
    return _write_per_layer(config) | {"feed_forward_length": config.intermediate_size[0]}


def _usual_sparsity(layers: int) -> list[float]:
    return [0.95 if index < 10 else 0.0 for index in range(layers)]


def _sharing_required(config: Any) -> Fields:
    """llama.cpp shares the last two layers that have keys: one with a window, then one without."""
    if not config.num_kv_shared_layers:
        return {}
    types, own = list(config.layer_types), config.num_hidden_layers - config.num_kv_shared_layers
    return {"layer_types": [*types[: max(own - 2, 0)], SLIDING, FULL, *types[own:]]}


def _gemma3n_required(config: Any) -> Fields:
    layers = config.num_hidden_layers
    return {
        "num_kv_shared_layers": max(layers - 20, 0),
        "intermediate_size": config.intermediate_size[:1] * layers,
        "activation_sparsity_pattern": _usual_sparsity(layers),
        "hidden_size_per_layer_input": 256,
        "laurel_rank": 64,
        _FINAL_CAP: 30.0,
    } | _sharing_required(config)


def _read_gemma4(keys: ModelKeys, fields: Fields) -> Fields:
    layers = fields["num_hidden_layers"]
    far, near = keys.size("attention.key_length", least=2), keys.size("attention.key_length_swa")
    keys.expect("rope.dimension_count", far)
    keys.expect("rope.dimension_count_swa", near)
    found = _read_two_ropes(keys, fields | {"rope_parameters": _read_proportional(keys, far)}, 6)
    found |= _read_per_layer(keys, fields, 0, 0)
    types, own = found["layer_types"], layers - found["num_kv_shared_layers"]
    heads = dict(zip(types, keys.sizes(KEY_HEADS, layers), strict=True))
    widths = keys.sizes("feed_forward_length", layers)
    if types[-1] != FULL or 0 in (*heads.values(), widths[0]):
        raise keys.unsupported("a last layer with a window, or a layer without heads")
    if has_experts(keys):
        found["num_experts"] = keys.size("expert_count")
        found["top_k_experts"] = keys.count("expert_used_count", most=found["num_experts"])
        found["moe_intermediate_size"] = keys.size("expert_feed_forward_length")
    first_full = types.index(FULL)
    return found | {
        "rms_norm_eps": keys.number(EPSILON),
        "head_dim": near,
        "global_head_dim": far,
        "num_key_value_heads": heads.get(SLIDING, heads[FULL]),
        "num_global_key_value_heads": heads[FULL],
        "attention_k_eq_v": first_full < own
        and not keys.has_tensor(f"blk.{first_full}.attn_*v.weight"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "enable_moe_block": has_experts(keys),
    }


def _read_proportional(keys: ModelKeys, size: int) -> Fields:
    """Only the first pairs of a head turn, at the frequencies that they have in the whole head."""
    factors = read_factors(keys, FACTORS, size)
    turning = int((factors == 1).sum())
    if not (factors[turning:] > _STILL / 2).all():
        raise keys.unsupported(f"a {FACTORS} that slows features down")
    return {
        "rope_type": "proportional",
        "rope_theta": keys.number("rope.freq_base"),
        "partial_rotary_factor": turning / len(factors),
    }


def _write_gemma4(config: Any) -> dict[str, Any]:
    layers = [of_layer(config, index) for index in range(config.num_hidden_layers)]
    sizes = {kind: layer.head_dim for kind, layer in zip(config.layer_types, layers, strict=True)}
    far, near, rope = sizes[FULL], sizes.get(SLIDING, sizes[FULL]), config.rope_parameters[FULL]
    is_part = rope["rope_type"] == "proportional"
    factors = torch.ones(far // 2, dtype=torch.float32, device="cpu")
    factors[int(far * (rope.get("partial_rotary_factor", 1) if is_part else 1)) // 2 :] = _STILL
    own = len(layers) - config.num_kv_shared_layers * config.use_double_wide_mlp
    keys = _write_per_layer(config) | {
        EPSILON: float(config.rms_norm_eps),
        FACTORS: factors,
        KEY_HEADS: [layer.num_key_value_heads for layer in layers],
        "rope.freq_base": float(rope["rope_theta"]),
        "feed_forward_length": [
            config.intermediate_size * (1 + (i >= own)) for i in range(len(layers))
        ],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: far, f"{key}_swa": near}
    if config.enable_moe_block:
        keys |= {"expert_count": config.num_experts, "expert_used_count": config.top_k_experts}
        keys["expert_feed_forward_length"] = config.moe_intermediate_size
    return keys


_CAUSAL = _GELU | {"use_bidirectional_attention": False}

ROWS = (
    Architecture(
        "gemma2",
        "gemma2",
        _gemma2_block,
        WIDTH,
        assumed=_CAUSAL,
        read=_read_gemma2,
        write=_write_gemma2,
        required=lambda _: {"tie_word_embeddings": True},
        outer=names.outer_around_zero,
    ),
    Architecture(
        "gemma3",
        "gemma3_text",
        _gemma3_block,
        WIDTH,
        assumed=_CAUSAL | {_ATTENTION_CAP: None},
        read=_read_gemma3,
        write=lambda config: _write_two_ropes(config, 6),
        idle_settings=("query_pre_attn_scalar",),
        outer=names.outer_around_zero,
    ),
    Architecture(
        "gemma3n",
        "gemma3n_text",
        _gemma3n_block,
        assumed=_GELU,
        read=_read_gemma3n,
        write=_write_gemma3n,
        required=_gemma3n_required,
        idle_keys=("altup.lr_multiplier",),
        idle_settings=("altup_coef_clip", "vocab_size_per_layer_input"),
        idle_tensors=_gemma3n_fillers,
        outer=_gemma3n_outer,
    ),
    Architecture(
        "gemma4",
        "gemma4_text",
        _gemma4_block,
        assumed=_GELU,
        read=_read_gemma4,
        write=_write_gemma4,
        required=_sharing_required,
        # Attention in both directions is only within a picture, unless `is_causal` is off too.
        idle_settings=(
            "use_bidirectional_attention",
            "vocab_size_per_layer_input",
            "use_double_wide_mlp",
        ),
        idle_tensors=lambda config: dict.fromkeys(_unused_keys(config)),
        has_usual_heads=False,
        rope_types=("default", "proportional"),
        outer=_per_layer_outer,
    ),
)
