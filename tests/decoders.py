"""Tiny decoders in pairs that hold the same packed weights: one fused, and one left alone."""

import copy

import torch
import transformers

import torch_tiers as tt
from torch_tiers.engine.drafting import KEY, Drafting

VOCAB = 160
SIZES = {
    **{"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None},
    **{"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
    "initializer_range": 0.1,
}
WINDOWS = {
    **{"use_sliding_window": True, "sliding_window": 8},
    "layer_types": ["full_attention", "sliding_attention"],
}
DELTA_NET = {
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 24},
    "layer_types": ["linear_attention", "full_attention"],
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "qwen2": ("qwen2", WINDOWS),
    "qwen3": ("qwen3", {}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "granite": (
        "granite",
        {"residual_multiplier": 0.3, "attention_multiplier": 0.1, "embedding_multiplier": 3.0},
    ),
    "gemma2": ("gemma2", WINDOWS | {"attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", WINDOWS),
    "gemma4": (
        "gemma4_text",
        {
            **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 8},
            **{"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 512},
            **{"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 32},
            **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        },
    ),
    "phi3": ("phi3", {"partial_rotary_factor": 0.75}),
    "glm4": ("glm4", {}),
    "olmo3": ("olmo3", WINDOWS),
    "gpt2": ("gpt2", {}),
    "gpt-neox": ("gpt_neox", {}),
    "cohere": ("cohere", {}),
    "qwen3.5": ("qwen3_5_text", DELTA_NET),
    "qwen3-next": ("qwen3_next", DELTA_NET | {"mlp_only_layers": [0, 1]}),
}

GROUPED = {
    **{"n_routed_experts": 16, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2},
    **{"moe_intermediate_size": 64, "routed_scaling_factor": 1.5, "n_shared_experts": 1},
}
LATENT = {
    **{"num_key_value_heads": 4, "kv_lora_rank": 96, "q_lora_rank": 64, "head_dim": 16},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 48},
}
DEEPSEEK = GROUPED | LATENT | {"first_k_dense_replace": 1}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 24, "mamba_chunk_size": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
KIMI = {"linear_num_heads": 2, "linear_head_dim": 64, "linear_conv_kernel_dim": 4}
FEW_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
SCALED = {
    **{"rope_type": "yarn", "rope_theta": 1e4, "factor": 100.0},
    **{"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 7},
}
# The families of large models: other routers, latent attention, and other recurrences.
LARGE_FAMILIES = {
    "deepseek v3": ("deepseek_v3", DEEPSEEK),
    "deepseek v2": (
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "glm-4.5": ("glm4_moe", GROUPED | {"first_k_dense_replace": 1, "use_qk_norm": True}),
    "glm-4.7 flash": ("glm4_moe_lite", GROUPED | LATENT | {"rope_interleave": False}),
    "minimax m2": ("minimax_m2", FEW_EXPERTS),
    "mistral 4": (
        "mistral4",
        DEEPSEEK
        | {"head_dim": 48, "max_position_embeddings": 700}
        | {"rope_parameters": SCALED | {"partial_rotary_factor": 1 / 3}},
    ),
    "ministral 3": ("ministral3", {"rope_parameters": SCALED, "max_position_embeddings": 700}),
    "llama 4": (
        "llama4_text",
        FEW_EXPERTS
        | {"no_rope_layers": [1, 0], "moe_layers": [1], "intermediate_size_mlp": 256}
        | {"attention_chunk_size": 11, "floor_scale": 7, "attn_scale": 0.5},
    ),
    "kimi linear": (
        "kimi_linear",
        GROUPED | LATENT | KIMI | HYBRID | {"mlp_layer_types": ["dense", "sparse"]},
    ),
    "nemotron-h": (
        "nemotron_h",
        GROUPED
        | {"layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"]}
        | {"mamba_num_heads": 8, "mamba_head_dim": 18, "ssm_state_size": 32, "n_groups": 2}
        | {"moe_shared_expert_intermediate_size": 64, "moe_latent_size": 64, "chunk_size": 16}
        | {"num_hidden_layers": 4},
    ),
    "granite 4": (
        "granitemoehybrid",
        MAMBA | HYBRID | FEW_EXPERTS | {"shared_intermediate_size": 96, "residual_multiplier": 0.3},
    ),
    "lfm2 moe": (
        "lfm2_moe",
        {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_experts": 8}
        | {"num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
    "falcon-h1": (
        "falcon_h1",
        MAMBA
        | {"mamba_d_ssm": 256, "mamba_n_groups": 2, "mamba_rms_norm": True}
        | {"key_multiplier": 0.7, "attention_in_multiplier": 0.9, "attention_out_multiplier": 0.8}
        | {"ssm_in_multiplier": 1.2, "ssm_out_multiplier": 0.6, "mlp_multipliers": [0.7, 1.3]}
        | {"ssm_multipliers": [0.9, 0.8, 1.1, 1.2, 0.7], "lm_head_multiplier": 0.5},
    ),
}
INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 70}
GATED_STREAMS = DELTA_NET | {
    **{"layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 32},
    **{"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32},
    **{"indexer_budget": 68, "indexer_compress_ratio": 4},
}
# Those with sparse attention, of which the last two have several streams of hidden states.
SPARSE_FAMILIES = {
    "deepseek v3.2": ("deepseek_v32", DEEPSEEK | INDEXER),
    "glm-5": (
        "glm_moe_dsa",
        DEEPSEEK | INDEXER | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    ),
    "qwen4": ("qwen4_text", GATED_STREAMS),
    "glm-5 next": (
        "glm5_next_text",
        GROUPED
        | LATENT
        | KIMI
        | INDEXER
        | {"qk_rope_head_dim": 0, "head_dim": 0, "index_topk": 68, "index_kpool": 4}
        | {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "sparse", "dense"]}
        | {"layer_types": ["linear_attention", *["indexed_attention"] * 2]}
        | {"indexer_types": ["full", "full", "shared"]},
    ),
}
NOT_AUTOMATIC = {"mistral4": "Mistral4ForCausalLM"}


def floats(family="llama", **overrides):
    model_type, settings = (FAMILIES | LARGE_FAMILIES | SPARSE_FAMILIES).get(family, (family, {}))
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(SIZES | settings | overrides)
    )
    if model_type == "glm5_next_text":  # Only its wrapper has a head.
        tower = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
        tower |= {"out_hidden_size": 128, "projection_intermediate_size": 32}
        config = transformers.Glm5NextConfig(text_config=config, vision_config=tower)
        model = transformers.Glm5NextForConditionalGeneration(config).eval()
    elif model_type in NOT_AUTOMATIC:
        model = getattr(transformers, NOT_AUTOMATIC[model_type])(config).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) / 5)
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "expert_bias")):
                buffer.normal_(std=0.1)
    return model


def pair(family="llama", format="int8", dtype=torch.float32, **overrides):
    ordinary = tt.quantize(floats(family, **overrides).to(dtype), format)
    return tt.optimize(copy.deepcopy(ordinary)), ordinary


def undrafted(model):
    vars(model)[KEY] = Drafting(is_on=False)
    return model


def each_attention(families):
    """Gemma 2's cap on scores needs eager attention. Only the first few take both kinds."""
    cases = [(family, "eager" if family == "gemma2" else "sdpa") for family in families]
    return cases + [(family, "eager") for family in list(families)[:3]]


def tokens(batch=2, length=12):
    return torch.randint(3, VOCAB, (batch, length))


def note(model):
    return tt.report(model).notes["fusion"]


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def assert_as_good(fused, ordinary, run):
    """The kernels' tolerance: no further from the dequantized fp32 model than the ordinary path."""
    exact = run(tt.materialize(copy.deepcopy(ordinary)).float())
    assert error(run(fused), exact) <= 1.25 * error(run(ordinary), exact)
    assert note(fused)["fused_calls"] > 0
    assert note(fused)["ordinary_calls"] == {}


def in_steps(model, ids, sizes, mask=None, cache=None):
    """The logits of `ids`, fed through a cache so many tokens at a time."""
    logits, seen = [], 0
    for part in ids.split(sizes, dim=1):
        seen += part.shape[1]
        out = model(part, cache=cache, attention_mask=None if mask is None else mask[:, :seen])
        cache = out.cache
        logits.append(out.logits)
    return torch.cat(logits, dim=1)
