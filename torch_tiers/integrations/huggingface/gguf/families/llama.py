"""Llama and what is built like it: Mistral, SmolLM3, Phi-3 and Llama 4."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    EXPERTS,
    ORIGINAL_CONTEXT,
    SILU,
    WIDTH,
    WINDOW,
    every,
    has_experts,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links

_ROTATING = "attention.rope_pattern"


def block(config: Any) -> Links:
    mixer = names.attention(names.pairs(config))
    return names.norms(names.NORMS) | mixer | names.mlp() | names.experts()


def _phi3_block(config: Any) -> Links:
    mixer = names.linears({"self_attn.qkv_proj": "attn_qkv", "self_attn.o_proj": "attn_output"})
    return names.norms(names.NORMS) | mixer | names.joined_mlp()


def _llama4_block(config: Any) -> Links:
    return (
        names.norms(names.NORMS)
        | names.attention()
        | names.mlp("feed_forward")
        | names.mlp("feed_forward.shared_expert", "_shexp")
        | names.experts("feed_forward", "router", transposed=True)
    )


def _read_phi3(keys: ModelKeys, fields: Fields) -> Fields:
    original = keys.count(ORIGINAL_CONTEXT, fields["max_position_embeddings"])
    window = keys.count(WINDOW, 0, least=0)
    return {"original_max_position_embeddings": original, "sliding_window": window or None}


def _read_mistral3(keys: ModelKeys, fields: Fields) -> Fields:
    context = fields["max_position_embeddings"]
    original = keys.count(ORIGINAL_CONTEXT, context, least=0) or context
    rope = {"original_max_position_embeddings": original, **fields["rope_parameters"]}
    rope["llama_4_scaling_beta"] = keys.number("attention.temperature_scale", 0.0)
    return {"rope_parameters": rope, "sliding_window": None}


def _write_mistral3(config: Any) -> dict[str, Any]:
    rope, context = config.rope_parameters, config.max_position_embeddings
    return {
        "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
        ORIGINAL_CONTEXT: int(rope.get("original_max_position_embeddings") or context),
    }


def _read_rotating(keys: ModelKeys, fields: Fields, period: int = 4) -> Fields:
    """Despite its name, the setting has 1 for a layer that rotates."""
    layers = fields["num_hidden_layers"]
    rotating = keys.numbers(_ROTATING, layers, every(period, layers))
    return {"no_rope_layers": [int(bool(x)) for x in rotating]}


def _read_llama4(keys: ModelKeys, fields: Fields) -> Fields:
    """llama.cpp knows the one model without norms of its heads by its number of experts."""
    is_chunked = bool(keys.count(WINDOW, 1, least=0))
    return _read_rotating(keys, fields, 4 if is_chunked else 0) | {
        "attention_chunk_size": keys.count("attention.chunk_size", 8192) if is_chunked else None,
        "use_qk_norm": keys.flag("use_qk_norm", fields["num_local_experts"] != 128),
    }


def _one_set_of_factors(config: Any) -> Fields:
    rope = config.rope_parameters
    same = {"long_factor": rope["short_factor"]} if "short_factor" in rope else {}
    return {"rope_parameters": rope | same}


LLAMA = Architecture(
    "llama",
    "llama",
    block,
    WIDTH,
    assumed=SILU,
    reads=lambda keys: not has_experts(keys),
    rope_types=("default", "linear", "yarn", "llama3", "longrope"),
)
_LLAMA4_SIZES = {
    "intermediate_size": "expert_feed_forward_length",
    "intermediate_size_mlp": "feed_forward_length",
    "interleave_moe_layer_step": "interleave_moe_layer_step",
}

ROWS = (
    LLAMA,
    replace(LLAMA, model_type="mistral"),
    replace(LLAMA, model_type="mixtral", sizes=WIDTH | EXPERTS, reads=has_experts),
    replace(
        LLAMA, name="mistral3", model_type="ministral3", read=_read_mistral3, write=_write_mistral3
    ),
    Architecture(
        "smollm3",
        "smollm3",
        block,
        WIDTH,
        assumed=SILU,
        read=_read_rotating,
        idle_settings=("no_rope_layer_interval",),
    ),
    Architecture(
        "phi3",
        "phi3",
        _phi3_block,
        WIDTH,
        assumed=SILU,
        read=_read_phi3,
        # llama.cpp ignores this window, so a model that needs one must not pass as written.
        write=lambda _: {WINDOW: 0},
        rope_types=("default", "longrope"),
        rotates_part=True,
    ),
    Architecture(
        "llama4",
        "llama4_text",
        _llama4_block,
        EXPERTS | _LLAMA4_SIZES,
        assumed=SILU | {"attn_temperature_tuning": True, "floor_scale": 8192, "attn_scale": 0.1},
        read=_read_llama4,
        idle_settings=("no_rope_layer_interval",),
        required=_one_set_of_factors,
        rope_types=("default", "llama3", "longrope"),
    ),
)
