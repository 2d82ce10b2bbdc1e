"""DeepSeek V4, with compressed attention, several residual streams and routes by token."""

from __future__ import annotations

from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families import deepseek
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    EPSILON,
    GATING,
    KEY_HEADS,
    ORIGINAL_CONTEXT,
    SILU,
    SLIDING,
    WINDOW,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.rope import (
    read_rope,
)
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links

_RATIOS, _FAR_BASE = "attention.compress_ratios", "attention.compress_rope_freq_base"
_LIMITS = "swiglu_clamp_exp", "swiglu_clamp_shexp"
_SQRT_SOFTPLUS = 4
_KINDS = {0: SLIDING, 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
INDEXER = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
}
_SIZES = {
    "head_dim": "attention.key_length",
    "q_lora_rank": "attention.q_lora_rank",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
}
_STREAM_COUNTS = {
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "index_topk": "attention.indexer.top_k",
}
NUMBERS = {"rms_norm_eps": EPSILON, "hc_eps": "hyper_connection.epsilon"}


def streams() -> Links:
    return {
        f"{place}_hc.{part}": names.vector(f"hc_{place}_{part}.weight")
        for place in ("attn", "ffn")
        for part in ("fn", "base", "scale")
    }


def _compressor(name: str) -> Links:
    layers = names.linears({"kv_proj": f"{name}_kv", "gate_proj": f"{name}_gate"})
    bias = {"position_bias": names.vector(f"{name}_ape.weight")}
    return layers | bias | names.norms({"kv_norm": f"{name}_norm"})


def _block(config: Any) -> Links:
    layers = {"q_a_proj": "attn_q_a", "q_b_proj": "attn_q_b", "kv_proj": "attn_kv"}
    layers |= {"o_a_proj": "attn_output_a", "o_b_proj": "attn_output_b"}
    indexer = names.linears({"q_b_proj": "indexer.attn_q_b", "scorer.weights_proj": "indexer.proj"})
    mixer = (
        names.linears(layers)
        | names.norms({"q_a_norm": "attn_q_a_norm", "kv_norm": "attn_kv_a_norm"})
        | {"sinks": names.vector("attn_sinks.weight")}
        | names.inside("compressor", _compressor("attn_compressor"))
        | names.inside("compressor.indexer", indexer | _compressor("indexer_compressor"))
    )
    routes = {"mlp.gate.tid2eid": names.vector("ffn_gate_tid2eid.weight", is_integer=True)}
    mixture = deepseek.feed_forward() | names.router_bias() | routes
    return names.norms(names.NORMS) | streams() | names.inside("self_attn", mixer) | mixture


def _outer(config: Any) -> Links:
    parts = "fn", "base", "scale"
    return names.outer(config) | {
        f"hc_head.hc_{x}": names.vector(f"output_hc_{x}.weight") for x in parts
    }


def read_streams(keys: ModelKeys, fields: Fields) -> Fields:
    """The streams, the indexer's budget and the MLPs' limit, which GLM-5 has too."""
    layers = fields["num_hidden_layers"]
    limits = {x for key in _LIMITS if key in keys for x in keys.numbers(key, layers)}
    if len(limits) != 1:
        raise keys.unsupported(f"not one value for {keys.prefix}{_LIMITS[0]} in all layers")
    return {name: keys.count(key) for name, key in _STREAM_COUNTS.items()} | {
        "swiglu_limit": limits.pop()
    }


def write_streams(config: Any) -> dict[str, Any]:
    limits = dict.fromkeys(_LIMITS, [float(config.swiglu_limit)] * config.num_hidden_layers)
    return limits | {key: getattr(config, name) for name, key in _STREAM_COUNTS.items()}


def _read(keys: ModelKeys, fields: Fields) -> Fields:
    """Only the layers that compress stretch their positions, and without YaRN's gain."""
    keys.expect(GATING, _SQRT_SOFTPLUS)
    keys.expect(KEY_HEADS, 1)
    keys.expect("expert_weights_norm", True)
    ratios = keys.numbers(_RATIOS, fields["num_hidden_layers"])
    if not _KINDS.keys() >= set(ratios):
        raise keys.unsupported(f"other {keys.prefix}{_RATIOS} than 0, 4 and 128")
    width = keys.count("rope.dimension_count", least=2, most=fields["head_dim"])
    rope = read_rope(keys, width)
    return read_streams(keys, fields) | {
        "layer_types": [_KINDS[ratio] for ratio in ratios],
        "num_hash_layers": keys.count("hash_layer_count", least=0),
        "sliding_window": keys.count(WINDOW),
        "routed_scaling_factor": keys.number("expert_weights_scale"),
        "partial_rotary_factor": width / fields["head_dim"],
        "rope_theta": rope["rope_theta"],
        "compress_rope_theta": keys.number(_FAR_BASE),
        "rope_parameters": rope | ({"attention_factor": 1.0} if "attention_factor" in rope else {}),
    }


def _write(config: Any) -> dict[str, Any]:
    ratios = {kind: ratio for ratio, kind in _KINDS.items()}
    near, far = config.rope_parameters["main"], config.rope_parameters["compress"]
    keys = write_streams(config) | {
        GATING: _SQRT_SOFTPLUS,
        KEY_HEADS: 1,
        WINDOW: config.sliding_window,
        _RATIOS: [ratios[kind] for kind in config.layer_types],
        _FAR_BASE: float(far["rope_theta"]),
        "rope.freq_base": float(near["rope_theta"]),
        "rope.dimension_count": config.qk_rope_head_dim,
        "attention.value_length": config.head_dim,
        "hash_layer_count": config.mlp_layer_types.count("hash_moe"),
        "expert_weights_norm": True,
        "expert_weights_scale": float(config.routed_scaling_factor),
    }
    if far["rope_type"] == "yarn":
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": float(far["factor"])}
        keys[ORIGINAL_CONTEXT] = far["original_max_position_embeddings"]
    return keys


ROWS = (
    Architecture(
        "deepseek4",
        "deepseek_v4",
        _block,
        deepseek.SHARED_EXPERTS | INDEXER | _SIZES,
        NUMBERS,
        assumed=SILU | {"scoring_func": "sqrtsoftplus", "norm_topk_prob": True},
        read=_read,
        write=_write,
        idle_keys=("embedding_length_out",),
        idle_settings=("rope_theta", "compress_rope_theta"),
        # The bias of the routes of a picture's tokens.
        idle_tensors=lambda config: dict.fromkeys(
            f"blk.{index}.exp_probs_b_vl.bias" for index in range(config.num_hidden_layers)
        ),
        has_usual_heads=False,
        rope_types=("default", "yarn"),
        rotates_part=True,
        can_tie=False,
        outer=_outer,
    ),
)
