"""LFM2 and its mixtures, which have short convolutions between their attention layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch_tiers._base.units import round_up
from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    DENSE_LAYERS,
    EXPERT_WIDTH,
    GATING,
    ROUTES,
    SIGMOID,
    WIDTH,
    read_layer_types,
    write_layer_types,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links

_KERNEL = {"conv_L_cache": "shortconv.l_cache"}
# These only lead to the MLP's width and to the layers' types.
_IDLE = (
    "block_multiple_of",
    "block_ffn_dim_multiplier",
    "block_auto_adjust_ff_dim",
    "full_attn_idxs",
)


def _block(config: Any) -> Links:
    norms = {"operator_norm": "attn_norm", "ffn_norm": "ffn_norm"}
    norms |= {"self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm"}
    layers = {"conv.in_proj": "shortconv.in_proj", "conv.out_proj": "shortconv.out_proj"}
    mlp = names.linears({"w1": "ffn_gate", "w3": "ffn_up", "w2": "ffn_down"})
    return (
        names.norms(norms)
        | names.attention(out="out_proj")
        | names.linears(layers)
        | {"conv.conv.weight": names.convolution("shortconv.conv.weight")}
        | names.inside("feed_forward", mlp | names.router_bias("expert_bias"))
        | names.experts("feed_forward")
    )


def _outer(config: Any) -> Links:
    usual = names.vector("output_norm.weight")
    norm = names.vector("token_embd_norm.weight", otherwise=usual)
    return {"embed_tokens.weight": names.TABLE, "embedding_norm.weight": norm}


def _read(keys: ModelKeys, fields: Fields) -> Fields:
    """Some files have the MLP's width as it was before the config's adjustments."""
    return {
        "layer_types": read_layer_types(keys, fields, "conv"),
        "intermediate_size": keys.matrix("blk.*.ffn_up.weight")[0],
    }


def _write(config: Any) -> dict[str, Any]:
    width = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        width = 2 * width // 3
        if config.block_ffn_dim_multiplier is not None:
            width = round_up(int(config.block_ffn_dim_multiplier * width), config.block_multiple_of)
    return write_layer_types(config) | {"feed_forward_length": width}


def _read_moe(keys: ModelKeys, fields: Fields) -> Fields:
    keys.expect(GATING, SIGMOID)
    return {
        "layer_types": read_layer_types(keys, fields, "conv"),
        "num_dense_layers": keys.count(DENSE_LAYERS, 0, least=0),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
    }


def _write_moe(config: Any) -> dict[str, Any]:
    return write_layer_types(config) | {GATING: SIGMOID, DENSE_LAYERS: config.num_dense_layers}


_LFM2 = Architecture(
    "lfm2",
    "lfm2",
    _block,
    _KERNEL,
    assumed={"block_auto_adjust_ff_dim": False},
    read=_read,
    write=_write,
    idle_settings=_IDLE,
    epsilon="norm_eps",
    outer=_outer,
)

ROWS = (
    _LFM2,
    replace(
        _LFM2,
        name="lfm2moe",
        model_type="lfm2_moe",
        sizes=_KERNEL | WIDTH | ROUTES | EXPERT_WIDTH | {"num_experts": "expert_count"},
        assumed={"use_expert_bias": True, "norm_topk_prob": True},
        read=_read_moe,
        write=_write_moe,
    ),
)
