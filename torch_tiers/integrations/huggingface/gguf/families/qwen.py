"""Qwen2 to Qwen3.5, and the language models of those that see."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    EXPERT_WIDTH,
    EXPERTS,
    FULL,
    LINEAR,
    NO_BIAS,
    ROUTES,
    SECTIONS,
    SILU,
    WIDTH,
    every,
    has_experts,
    read_layer_types,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.links import Deal, Link, Swap
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links

_RECURRENT = "attention.recurrent_layers"
_SHARED_EXPERTS = ROUTES | EXPERT_WIDTH | {"num_experts": "expert_count"}
_SHARED_EXPERTS |= {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
_DELTA_NET = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_NO_WINDOW = SILU | {"use_sliding_window": False}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}
# On text, all axes of a position are the same, so it does not matter which pair follows which.
_AXES = SECTIONS, "rope.section_order", "rope.mrope_interleaved"


def _feed_forward() -> Links:
    gate = {"mlp.shared_expert_gate.weight": names.vector("ffn_gate_inp_shexp.weight", unit_dim=0)}
    return names.mlp() | names.experts() | names.mlp("mlp.shared_expert", "_shexp") | gate


def _block(config: Any) -> Links:
    return names.norms(names.NORMS | names.HEAD_NORMS) | names.attention() | _feed_forward()


def _hybrid_block(inputs: Links, heads: Swap | None = None, values: Swap | None = None) -> Links:
    is_swapped = heads is not None and 1 not in heads.sizes[1:3]
    delta_net = inputs | {
        "conv1d.weight": names.convolution("ssm_conv1d.weight", rows=values),
        "dt_bias": names.vector("ssm_dt.bias", rows=heads),
        "A_log": names.vector("ssm_a", rows=heads, **names.DECAY),
        "norm.weight": names.vector("ssm_norm.weight"),
        "out_proj.weight": Link(("ssm_out.weight",), cols=heads if is_swapped else None),
    }
    norms = names.norms_around_zero(names.LATER_NORMS | names.HEAD_NORMS)
    return norms | names.attention() | names.inside("linear_attn", delta_net) | _feed_forward()


def qwen35_block(config: Any) -> Links:
    """llama.cpp takes one value head of each key head in turn; transformers keeps them together."""
    keys = config.linear_num_key_heads
    heads = Swap((1, config.linear_num_value_heads // keys, keys, -1))
    values = Swap(heads.sizes, start=2 * keys * config.linear_key_head_dim)
    inputs = {
        "in_proj_qkv.weight": Link(("attn_qkv.weight",), rows=values),
        "in_proj_z.weight": Link(("attn_gate.weight",), rows=heads),
        "in_proj_a.weight": Link(("ssm_alpha.weight",), rows=heads),
        "in_proj_b.weight": Link(("ssm_beta.weight",), rows=heads),
    }
    return _hybrid_block(inputs, heads, values)


def _next_block(config: Any) -> Links:
    """transformers has the query, key, values and gates of each key head together."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    mixed = Link(
        ("attn_qkv.weight", "attn_gate.weight"),
        shares=(2 * keys + values, values),
        rows=Deal((keys, keys, values, values), config.linear_num_key_heads),
        otherwise=Link(("ssm_in.weight",)),
    )
    return _hybrid_block(
        {"in_proj_qkvz.weight": mixed, "in_proj_ba.weight": Link(("ssm_ba.weight",))}
    )


def joined_inputs(config: Any) -> dict[str, dict[str, int]]:
    heads = config.linear_num_value_heads
    values = heads * config.linear_value_head_dim
    mixed = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    return {
        "attn_qkv_gate": {"attn_qkv": mixed, "attn_gate": values},
        "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
    }


def _read_normalized(keys: ModelKeys, fields: Fields) -> Fields:
    return {"norm_topk_prob": keys.flag("expert_weights_norm", True)}


def _read_delta_net(keys: ModelKeys, fields: Fields) -> Fields:
    layers = fields["num_hidden_layers"]
    usual = every(keys.count("full_attention_interval", 4), layers)
    if LINEAR in (by_heads := read_layer_types(keys, fields)):
        usual = [kind == LINEAR for kind in by_heads]
    return {
        "layer_types": [LINEAR if x else FULL for x in keys.numbers(_RECURRENT, layers, usual)],
        "linear_value_head_dim": keys.size("ssm.inner_size") // fields["linear_num_value_heads"],
    }


def _write_delta_net(config: Any) -> dict[str, Any]:
    recurrent = [kind == LINEAR for kind in config.layer_types]
    return {
        _RECURRENT: recurrent,
        "full_attention_interval": [*recurrent, False].index(False) + 1,
        "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
    }


def _read_qwen35(keys: ModelKeys, fields: Fields) -> Fields:
    keys.expect("ssm.v_head_reordered", True)
    keys.expect("expert_weights_norm", True, *[False] * (not has_experts(keys)))
    sections = [int(size) for size in keys.numbers(SECTIONS, 3) if size >= 0]
    rope = fields["rope_parameters"] | {"mrope_section": sections, "mrope_interleaved": True}
    return _read_delta_net(keys, fields) | {"rope_parameters": rope}


def _write_axes(config: Any) -> dict[str, Any]:
    """Any sections that cover the pairs do. The model's own may leave the last ones unrotated."""
    part = config.rope_parameters.get("partial_rotary_factor", 1)
    pairs = int(names.head_dim(config) * part) // 2
    return {SECTIONS: [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]}


def _seeing(row: Architecture, name: str, *model_types: str) -> list[Architecture]:
    """Such a file holds the plain language model, and is read as that."""
    row = replace(row, name=name, write=_write_axes)
    return [row, *(replace(row, model_type=model_type) for model_type in model_types)]


_QWEN2 = Architecture("qwen2", "qwen2", _block, WIDTH, assumed=_NO_WINDOW, idle_keys=_AXES)
_QWEN3 = replace(_QWEN2, name="qwen3", model_type="qwen3", assumed=_NO_WINDOW | NO_BIAS)
_QWEN3_MOE = Architecture(
    "qwen3moe",
    "qwen3_moe",
    _block,
    EXPERTS | EXPERT_WIDTH,
    assumed=_NO_WINDOW | NO_BIAS | _ALL_SPARSE,
    read=_read_normalized,
    idle_keys=_AXES,
)
_NEXT = Architecture(
    "qwen3next",
    "qwen3_next",
    _next_block,
    _SHARED_EXPERTS | _DELTA_NET,
    assumed=SILU | NO_BIAS | _ALL_SPARSE,
    read=lambda keys, fields: _read_delta_net(keys, fields) | _read_normalized(keys, fields),
    write=_write_delta_net,
    required=lambda config: {"linear_value_head_dim": config.linear_key_head_dim},
    rotates_part=True,
    gates_queries=True,
    has_draft_head=True,
    outer=names.outer_around_zero,
)
QWEN35_MOE = replace(
    _NEXT,
    name="qwen35moe",
    model_type="qwen3_5_moe_text",
    block=qwen35_block,
    joined_tensors=joined_inputs,
    assumed=SILU | NO_BIAS,
    read=_read_qwen35,
    write=lambda config: _write_delta_net(config) | _write_axes(config),
    idle_keys=_AXES,
)

ROWS = (
    _QWEN2,
    Architecture(
        "qwen2moe",
        "qwen2_moe",
        _block,
        _SHARED_EXPERTS,
        assumed=_NO_WINDOW | _ALL_SPARSE | {"norm_topk_prob": False},
        can_tie=False,
    ),
    _QWEN3,
    _QWEN3_MOE,
    _NEXT,
    replace(QWEN35_MOE, name="qwen35", model_type="qwen3_5_text", sizes=WIDTH | _DELTA_NET),
    QWEN35_MOE,
    *_seeing(_QWEN2, "qwen2vl", "qwen2_vl_text", "qwen2_5_vl_text"),
    *_seeing(_QWEN3, "qwen3vl", "qwen3_vl_text"),
    *_seeing(_QWEN3_MOE, "qwen3vlmoe", "qwen3_vl_moe_text"),
)
