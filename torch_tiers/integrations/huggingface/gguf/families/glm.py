"""GLM-4 and its mixtures. Those with latent attention are among DeepSeek's."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families import deepseek
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    DENSE_LAYERS,
    SECTIONS,
    SILU,
    WIDTH,
    read_router,
    write_router,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links


def _first_block(config: Any) -> Links:
    return names.norms(names.NORMS) | names.attention() | names.joined_mlp()


def _block(config: Any) -> Links:
    after = {
        "post_self_attn_layernorm": "post_attention_norm",
        "post_mlp_layernorm": "post_ffw_norm",
    }
    return _first_block(config) | names.norms(after)


def _moe_block(config: Any) -> Links:
    norms = names.norms(names.LATER_NORMS | names.HEAD_NORMS)
    return norms | names.attention() | deepseek.feed_forward() | names.router_bias()


def _whole_width(config: Any) -> Fields:
    return {"head_dim": config.hidden_size // config.num_attention_heads}


def _read_bias(keys: ModelKeys, fields: Fields) -> Fields:
    return {"attention_bias": keys.has_tensor("blk.0.attn_q*.bias")}


def _read_moe(keys: ModelKeys, fields: Fields) -> Fields:
    return (
        _read_bias(keys, fields)
        | read_router(keys)
        | {
            "first_k_dense_replace": keys.count(DENSE_LAYERS, 0, least=0),
            "use_qk_norm": keys.has_tensor("blk.0.attn_q_norm.weight"),
        }
    )


_GLM4 = Architecture(
    "glm4", "glm4", _block, WIDTH, assumed=SILU, read=_read_bias, rotates_part=True
)

ROWS = (
    replace(_GLM4, name="chatglm", model_type="glm", block=_first_block, required=_whole_width),
    _GLM4,
    replace(
        _GLM4,
        name="glm4moe",
        model_type="glm4_moe",
        block=_moe_block,
        sizes=WIDTH | deepseek.SHARED_EXPERTS,
        read=_read_moe,
        write=lambda config: write_router(config) | {DENSE_LAYERS: config.first_k_dense_replace},
        # Those of a model that sees. On text, all axes of a position are the same.
        idle_keys=(SECTIONS,),
        has_draft_head=True,
    ),
)
