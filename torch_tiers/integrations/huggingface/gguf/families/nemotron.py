"""Nemotron-H, in which each layer is one of Mamba-2, attention, an MLP and a mixture."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families import mamba
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    EPSILON,
    KEY_HEADS,
    ROUTED_EXPERTS,
    read_layer_types,
    read_router,
    write_layer_types,
    write_router,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.links import Link
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links

_WIDTHS, _LATENT = "feed_forward_length", "moe_latent_size"
_MAMBA = {
    "conv_kernel": "ssm.conv_kernel",
    "ssm_state_size": "ssm.state_size",
    "n_groups": "ssm.group_count",
    "mamba_num_heads": "ssm.time_step_rank",
}
_SHARED_WIDTH = {"moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
_ROUTING = "n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor", _LATENT
_IDLE_SETTINGS = (
    *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual", "expand"),
    *("hidden_dropout", "chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype"),
    *("num_logits_to_keep", "residual_in_fp32", "moe_shared_expert_overlap", "n_shared_experts"),
    *("mtp_layers_block_type", "use_conv_bias"),
)


def _block(config: Any) -> Links:
    latent = {"fc1_latent_proj": "ffn_latent_down", "fc2_latent_proj": "ffn_latent_up"}
    mixer = (
        mamba.mixer(config.mamba_num_heads, config.mamba_head_dim, config.n_groups)
        | names.linears(latent)
        | names.linear("gate", "ffn_gate_inp", is_packable=False)
        | names.router_bias("gate.e_score_correction_bias")
        | {f"experts.{x}_proj": Link((f"ffn_{x}_exps.weight",)) for x in ("up", "down")}
    )
    return (
        names.norms({"norm": "attn_norm"})
        | names.inside("mixer", mixer)
        | names.attention(names.pairs(config), "mixer")
        | names.mlp("mixer")
        | names.mlp("mixer.shared_experts", "_shexp")
    )


def _outer(config: Any) -> Links:
    return {"embeddings.weight": names.TABLE} | names.norms({"norm_f": "output_norm"})


def _read(keys: ModelKeys, fields: Fields, kind: str = "mlp") -> Fields:
    widths = keys.sizes(_WIDTHS, fields["num_hidden_layers"])
    mixers = zip(read_layer_types(keys, fields), widths, strict=True)
    heads, epsilon = fields["num_attention_heads"], "attention.layer_norm_epsilon"
    return {
        "layers_block_type": [kind if width else mixer for mixer, width in mixers],
        "intermediate_size": keys.size(_WIDTHS, least=0) or 1,
        "head_dim": keys.size("attention.key_length", max(fields["hidden_size"] // heads, 2), 2),
        "num_key_value_heads": keys.size(KEY_HEADS, least=0) or heads,
        "mamba_head_dim": keys.size("ssm.inner_size") // fields["mamba_num_heads"],
        "layer_norm_epsilon": keys.number(EPSILON if EPSILON in keys else epsilon),
        "use_conv_bias": keys.has_tensor("blk.*.ssm_conv1d.bias"),
        "mlp_bias": keys.has_tensor("blk.*.ffn_down.bias"),
    }


def _write(config: Any, kind: str = "mlp") -> dict[str, Any]:
    width = config.intermediate_size if kind == "mlp" else config.moe_intermediate_size
    epsilon = float(config.layer_norm_epsilon)
    return write_layer_types(config) | {
        _WIDTHS: [width * (each in ("mlp", "moe")) for each in config.layer_types],
        EPSILON: epsilon,
        "attention.layer_norm_epsilon": epsilon,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "ssm.inner_size": config.mamba_num_heads * config.mamba_head_dim,
    }


def _read_moe(keys: ModelKeys, fields: Fields) -> Fields:
    latent = "blk.*.ffn_latent_down.weight"
    size = keys.matrix(latent)[0] if keys.has_tensor(latent) else None
    return _read(keys, fields, "moe") | read_router(keys) | {_LATENT: size}


def _write_moe(config: Any) -> dict[str, Any]:
    latent = {_LATENT: config.moe_latent_size} if config.moe_latent_size else {}
    return _write(config, "moe") | write_router(config) | latent


_MOE = Architecture(
    "nemotron_h_moe",
    "nemotron_h",
    _block,
    _MAMBA | ROUTED_EXPERTS | _SHARED_WIDTH,
    assumed={"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"},
    read=_read_moe,
    write=_write_moe,
    # No layer rotates.
    idle_keys=("rope.*", _LATENT),
    idle_settings=_IDLE_SETTINGS,
    writes=lambda config: "moe" in config.layer_types,
    has_usual_heads=False,
    rope_types=(),
    outer=_outer,
)

ROWS = (
    _MOE,
    replace(
        _MOE,
        name="nemotron_h",
        sizes=_MAMBA,
        read=_read,
        write=_write,
        idle_settings=(*_IDLE_SETTINGS, *_ROUTING, *ROUTED_EXPERTS, *_SHARED_WIDTH),
        writes=lambda config: "moe" not in config.layer_types,
    ),
)
