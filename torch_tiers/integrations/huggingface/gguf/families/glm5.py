"""GLM-5's hybrid of delta attention and indexed latent attention, on several residual streams."""

from __future__ import annotations

from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields, Wrapper
from torch_tiers.integrations.huggingface.gguf.families import deepseek, deepseek4
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    DENSE_LAYERS,
    KEY_HEADS,
    LINEAR,
    NO_BIAS,
    SILU,
    WIDTH,
    read_layer_types,
    read_router,
    write_router,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.links import (
    Convolutions,
    Link,
)
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links

_OWN_INDEX, _TAIL = "attention.indexer.types", "attention.indexer.kpool_select_tail"
_LOWER_BOUND = "kda.gate_lower_bound"
_SIZES = {
    "kv_lora_rank": "attention.kv_lora_rank",
    "q_lora_rank": "attention.q_lora_rank",
    "qk_nope_head_dim": "attention.key_length_mla",
    "v_head_dim": "attention.value_length_mla",
    "linear_head_dim": "kda.head_dim",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "index_kpool": "attention.indexer.kpool",
}
_LEAST_SIGHT = {"depth": 0, "hidden_size": 4, "num_heads": 1, "out_hidden_size": 4}
_LEAST_SIGHT |= {"patch_size": 1, "intermediate_size": 4, "projection_intermediate_size": 4}


def _block(config: Any) -> Links:
    layers = {
        "forget_gate.f_a_proj": "ssm_f_a",
        "forget_gate.f_b_proj": "ssm_f_b",
        "b_proj": "ssm_beta",
    }
    layers |= {"g_a_proj": "ssm_g_a", "g_b_proj": "ssm_g_b", "k_proj": "attn_k", "v_proj": "attn_v"}
    layers |= {"indexer.wq_b": "indexer.attn_q_b", "indexer.wk": "indexer.attn_k"}
    layers |= {"indexer.weights_proj": "indexer.proj"}
    kernels = tuple(f"ssm_conv1d_{x}.weight" for x in "qkv")
    mixer = (
        names.linears(layers)
        | names.norms({"o_norm": "ssm_norm", "indexer.k_norm": "indexer.k_norm"})
        | {
            "conv1d.weight": Convolutions(kernels, is_packable=False),
            "forget_gate.dt_bias": names.vector("ssm_dt.bias"),
            "forget_gate.A_log": names.vector("ssm_a", **names.DECAY),
            "indexer.index_kpool_compress_ape": names.vector("indexer_compressor_ape.weight"),
            "indexer.index_kpool_compress_gate": Link(("indexer_compressor_gate.weight",)),
        }
    )
    return deepseek.v3_block(config) | deepseek4.streams() | names.inside("self_attn", mixer)


def _read(keys: ModelKeys, fields: Fields) -> Fields:
    layers, heads = fields["num_hidden_layers"], fields["num_attention_heads"]
    keys.expect("rope.dimension_count", 0)
    dense, bound = keys.count(DENSE_LAYERS, 0, least=0), keys.get(_LOWER_BOUND, None)
    if bound is not None and not (type(bound) is float and bound < 0):
        raise keys.wrong(_LOWER_BOUND, "a negative number")
    has_index = keys.numbers(_OWN_INDEX, layers, [True] * layers)
    return (
        read_router(keys)
        | deepseek4.read_streams(keys, fields)
        | {
            "layer_types": read_layer_types(keys, fields),
            "mlp_layer_types": ["dense" if index < dense else "sparse" for index in range(layers)],
            "indexer_types": ["full" if own else "shared" for own in has_index],
            "index_kpool_always_select_tail": keys.flag(_TAIL, True),
            "num_key_value_heads": heads,
            "linear_num_heads": heads,
            "linear_lower_bound": bound,
        }
    )


def _write(config: Any) -> dict[str, Any]:
    bound = config.linear_lower_bound
    return (
        write_router(config)
        | deepseek4.write_streams(config)
        | ({} if bound is None else {_LOWER_BOUND: float(bound)})
        | {
            KEY_HEADS: [int(kind != LINEAR) for kind in config.layer_types],
            DENSE_LAYERS: config.mlp_layer_types.count("dense"),
            _OWN_INDEX: [kind == "full" for kind in config.indexer_types],
            _TAIL: config.index_kpool_always_select_tail,
            "attention.layer_norm_epsilon": 1e-6,
            "attention.key_length": config.kv_lora_rank,
            "attention.value_length": config.kv_lora_rank,
            "rope.dimension_count": 0,
        }
    )


ROWS = (
    Architecture(
        "glm5-next",
        "glm5_next_text",
        _block,
        WIDTH | deepseek.SHARED_EXPERTS | deepseek4.INDEXER | _SIZES,
        deepseek4.NUMBERS,
        assumed=SILU | NO_BIAS,
        read=_read,
        write=_write,
        # No layer rotates.
        idle_keys=("rope.*",),
        has_usual_heads=False,
        rope_types=(),
        can_tie=False,
        base="model.language_model",
        wrapper=Wrapper(
            "glm5_next",
            "Glm5NextForConditionalGeneration",
            "model.visual",
            "Glm5NextVisionModel",
            _LEAST_SIGHT,
        ),
    ),
)
