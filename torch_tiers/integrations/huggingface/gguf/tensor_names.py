"""The weights of each architecture, by their names in transformers and in llama.cpp.

A function here gives all that one block of its family may have. The names, and the ways in which
llama.cpp rearranges a weight, are those of its converter and its loader.
"""

from __future__ import annotations

import math
from typing import Any

from torch_tiers.integrations.huggingface.gguf.links import Link, Swap

Links = dict[str, Link]

HEAD = "lm_head.weight"
GATE_AND_UP = "ffn_gate_exps.weight", "ffn_up_exps.weight"


def _vector(*names: str, **steps: Any) -> Link:
    return Link(names, is_matrix=False, is_packable=False, **steps)


def _linear(module: str, name: str, rows: Swap | None = None, **steps: Any) -> Links:
    return {
        f"{module}.weight": Link((f"{name}.weight",), rows=rows, **steps),
        f"{module}.bias": _vector(f"{name}.bias", rows=rows),
    }


def _norms(names: dict[str, str]) -> Links:
    return {
        f"{module}.{kind}": _vector(f"{name}.{kind}")
        for module, name in names.items()
        for kind in ("weight", "bias")
    }


def _norms_around_zero(names: dict[str, str], scale: float = 1.0) -> Links:
    """These multiply by 1 + weight, and llama.cpp's by the weight alone."""
    steps = {"to_model": lambda x: x / scale - 1, "to_file": lambda x: (x + 1) * scale}
    return {
        f"{module}.weight": _vector(f"{name}.weight", **steps) for module, name in names.items()
    }


def _attention(rotated: Swap | None = None) -> Links:
    return (
        _linear("self_attn.q_proj", "attn_q", rotated)
        | _linear("self_attn.k_proj", "attn_k", rotated)
        | _linear("self_attn.v_proj", "attn_v")
        | _linear("self_attn.o_proj", "attn_output")
    )


def _mlp(module: str = "mlp", suffix: str = "") -> Links:
    parts = (_linear(f"{module}.{n}_proj", f"ffn_{n}{suffix}") for n in ("gate", "up", "down"))
    return {name: link for part in parts for name, link in part.items()}


def _experts(module: str = "mlp", router: str = "gate") -> Links:
    return _linear(f"{module}.{router}", "ffn_gate_inp", is_packable=False) | {
        f"{module}.experts.gate_up_proj": Link(GATE_AND_UP),
        f"{module}.experts.down_proj": Link(("ffn_down_exps.weight",)),
    }


_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_LATER_NORMS = _NORMS | {"post_attention_layernorm": "post_attention_norm"}
_HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_SHARED_EXPERT = _mlp("mlp.shared_expert", "_shexp") | {
    "mlp.shared_expert_gate.weight": _vector("ffn_gate_inp_shexp.weight", unit_dim=0)
}

OUTER = {"embed_tokens.weight": Link(("token_embd.weight",))} | _norms({"norm": "output_norm"})
OUTER_AROUND_ZERO = OUTER | _norms_around_zero({"norm": "output_norm"})
GPT2_OUTER = _norms({"ln_f": "output_norm"}) | {
    "wte.weight": Link(("token_embd.weight",)),
    "wpe.weight": Link(("position_embd.weight",), is_packable=False),
}


def head_dim(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def _pairs(config: Any) -> Swap:
    """Here llama.cpp rotates neighbouring features, and transformers the halves of a head."""
    return Swap((-1, head_dim(config) // 2, 2, 1))


def llama(config: Any) -> Links:
    return _norms(_NORMS) | _attention(_pairs(config)) | _mlp() | _experts()


def granite_moe(config: Any) -> Links:
    return _norms(_NORMS) | _attention(_pairs(config)) | _experts("block_sparse_moe", "router")


def qwen(config: Any) -> Links:
    return _norms(_NORMS | _HEAD_NORMS) | _attention() | _mlp() | _experts() | _SHARED_EXPERT


def qwen35(config: Any) -> Links:
    """llama.cpp takes one value head of each key head in turn; transformers keeps them together."""
    keys = config.linear_num_key_heads
    heads = Swap((1, config.linear_num_value_heads // keys, keys, -1))
    values = Swap(heads.sizes, start=2 * keys * config.linear_key_head_dim)
    is_swapped = 1 not in heads.sizes[1:3]
    decay = {"to_model": lambda x: (-x).log(), "to_file": lambda x: -x.exp()}
    delta_net = {
        "in_proj_qkv.weight": Link(("attn_qkv.weight",), rows=values),
        "in_proj_z.weight": Link(("attn_gate.weight",), rows=heads),
        "in_proj_a.weight": Link(("ssm_alpha.weight",), rows=heads),
        "in_proj_b.weight": Link(("ssm_beta.weight",), rows=heads),
        "conv1d.weight": Link(("ssm_conv1d.weight",), rows=values, unit_dim=1, is_packable=False),
        "dt_bias": _vector("ssm_dt.bias", rows=heads),
        "A_log": _vector("ssm_a", rows=heads, **decay),
        "norm.weight": _vector("ssm_norm.weight"),
        "out_proj.weight": Link(("ssm_out.weight",), cols=heads if is_swapped else None),
    }
    mixers = _attention() | {f"linear_attn.{name}": link for name, link in delta_net.items()}
    norms = _norms_around_zero(_LATER_NORMS | _HEAD_NORMS)
    return norms | mixers | _mlp() | _experts() | _SHARED_EXPERT


def gemma3_query_scalar(layers: int, hidden_size: int, heads: int, head_size: int) -> int:
    """No key holds it. llama.cpp knows the one model that differs by its depth."""
    return hidden_size // heads if layers == 62 else head_size


def gemma3(config: Any) -> Links:
    """Any other scale of the queries goes into their norm."""
    sizes = config.num_hidden_layers, config.hidden_size, config.num_attention_heads
    scale = math.sqrt(gemma3_query_scalar(*sizes, config.head_dim) / config.query_pre_attn_scalar)
    around = {
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    norms = _norms_around_zero(_LATER_NORMS | _HEAD_NORMS | around)
    queries = _norms_around_zero({"self_attn.q_norm": "attn_q_norm"}, scale)
    return norms | queries | _attention() | _mlp()


def phi3(config: Any) -> Links:
    return (
        _norms(_NORMS)
        | _linear("self_attn.qkv_proj", "attn_qkv")
        | _linear("self_attn.o_proj", "attn_output")
        | _linear("mlp.gate_up_proj", "ffn_up")
        | _linear("mlp.down_proj", "ffn_down")
    )


def gpt_oss(config: Any) -> Links:
    experts = {
        "gate_up_proj": Link(GATE_AND_UP, is_interleaved=True, transposed=True),
        "gate_up_proj_bias": _vector("ffn_gate_exps.bias", "ffn_up_exps.bias", is_interleaved=True),
        "down_proj": Link(("ffn_down_exps.weight",), transposed=True),
        "down_proj_bias": _vector("ffn_down_exps.bias"),
    }
    return (
        _norms(_LATER_NORMS)
        | _attention()
        | {"self_attn.sinks": _vector("attn_sinks.weight")}
        | _linear("mlp.router", "ffn_gate_inp", is_packable=False)
        | {f"mlp.experts.{name}": link for name, link in experts.items()}
    )


def gpt2(config: Any) -> Links:
    return (
        _norms({"ln_1": "attn_norm", "ln_2": "ffn_norm"})
        | _linear("attn.c_attn", "attn_qkv", transposed=True)
        | _linear("attn.c_proj", "attn_output", transposed=True)
        | _linear("mlp.c_fc", "ffn_up", transposed=True)
        | _linear("mlp.c_proj", "ffn_down", transposed=True)
    )
