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


def floats(family="llama", **overrides):
    model_type, settings = FAMILIES.get(family, (family, {}))
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) / 5)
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
