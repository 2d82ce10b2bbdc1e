"""Granite 3, and Granite 4 with its Mamba-2 layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families import mamba
from torch_tiers.integrations.huggingface.gguf.families.llama import LLAMA
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    EXPERTS,
    LINEAR,
    SILU,
    WIDTH,
    read_layer_types,
    write_layer_types,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.links import Link
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links

_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_MAMBA = {
    "mamba_d_conv": "ssm.conv_kernel",
    "mamba_d_state": "ssm.state_size",
    "mamba_n_groups": "ssm.group_count",
    "mamba_n_heads": "ssm.time_step_rank",
}
_OF_MAMBA = "mamba_d_head", "mamba_expand", "time_step_limit"
# The keys and tensors carry what these do, but not how they are spelled.
_IDLE = "mamba_chunk_size", "mamba_conv_bias", "num_experts_per_tok", "position_embedding_type"
# llama.cpp has put this key to another use here.
_ROTATES = "rope.scaling.finetuned"
_SHARED_WIDTH = "expert_shared_feed_forward_length"


def _moe_block(config: Any) -> Links:
    mixer = names.attention(names.pairs(config))
    return names.norms(names.NORMS) | mixer | names.experts("block_sparse_moe", "router")


def _hybrid_block(config: Any) -> Links:
    mixer = mamba.mixer(config.mamba_n_heads, config.mamba_d_head, config.mamba_n_groups)
    gate, up, down = (
        f"ffn_{part}{'_shexp' if config.num_local_experts else ''}.weight"
        for part in ("gate", "up", "down")
    )
    shared = {"input_linear.weight": Link((gate, up)), "output_linear.weight": Link((down,))}
    return _moe_block(config) | names.inside("mamba", mixer) | names.inside("shared_mlp", shared)


def _is_granite3(keys: ModelKeys) -> bool:
    """The converter gives a Granite 4 without Mamba layers the name of Granite 3."""
    return keys.flag(_ROTATES, True) and not keys.has_tensor("blk.*.ffn_up_shexp.weight")


def _read_hybrid(keys: ModelKeys, fields: Fields) -> Fields:
    experts, width = keys.size("expert_count", 0, least=0), fields["hidden_size"]
    shared = keys.matrix(f"blk.*.ffn_up{'_shexp' if experts else ''}.weight")[0]
    found = {name: keys.size(key, 1) for name, key in _MAMBA.items()}
    inner = keys.size("ssm.inner_size", width)
    if inner % width or inner % found["mamba_n_heads"]:
        raise keys.wrong("ssm.inner_size", "a multiple of the width and of the number of heads")
    return found | {
        "layer_types": read_layer_types(keys, fields),
        "position_embedding_type": "rope" if keys.flag(_ROTATES, True) else "nope",
        "num_local_experts": experts,
        "num_experts_per_tok": keys.count("expert_used_count", 0, min(experts, 1), experts),
        "shared_intermediate_size": shared,
        "mamba_expand": inner // width,
        "mamba_d_head": inner // found["mamba_n_heads"],
        "mamba_conv_bias": keys.has_tensor("blk.*.ssm_conv1d.bias"),
    }


def _write_hybrid(config: Any) -> dict[str, Any]:
    experts, shared = config.num_local_experts, config.shared_intermediate_size
    sizes = {key: getattr(config, name) for name, key in _MAMBA.items()}
    return (
        sizes
        | write_layer_types(config)
        | {
            _ROTATES: config.position_embedding_type == "rope",
            "ssm.inner_size": config.mamba_expand * config.hidden_size,
            "expert_count": experts,
            "expert_used_count": config.num_experts_per_tok if experts else 0,
            "feed_forward_length": config.intermediate_size if experts else shared,
            _SHARED_WIDTH: shared,
        }
    )


_GRANITE = replace(
    LLAMA, name="granite", model_type="granite", numbers=_MULTIPLIERS, reads=_is_granite3
)
_HYBRID = Architecture(
    "granitehybrid",
    "granitemoehybrid",
    _hybrid_block,
    WIDTH,
    _MULTIPLIERS,
    assumed=SILU,
    read=_read_hybrid,
    write=_write_hybrid,
    idle_settings=_IDLE,
    writes=lambda config: LINEAR in config.layer_types,
)
# llama.cpp runs a hybrid only if it has Mamba layers.
_WITHOUT_MAMBA = replace(
    _HYBRID,
    name="granite",
    required=lambda _: {"position_embedding_type": "rope"},
    idle_settings=(*_IDLE, *_MAMBA, *_OF_MAMBA, "shared_intermediate_size"),
    writes=lambda config: not config.num_local_experts,
)

ROWS = (
    _GRANITE,
    replace(
        _GRANITE,
        name="granitemoe",
        model_type="granitemoe",
        block=_moe_block,
        sizes=WIDTH | EXPERTS,
    ),
    _HYBRID,
    _WITHOUT_MAMBA,
    replace(_WITHOUT_MAMBA, name="granitemoe", writes=lambda config: config.num_local_experts),
)
