"""The parts that many architectures share, by their names in transformers and in llama.cpp.

The names, and the ways in which llama.cpp rearranges a weight, are those of its converter and its
loader.
"""

from __future__ import annotations

from typing import Any

from torch_tiers.integrations.huggingface.gguf.links import Link, Swap

Links = dict[str, Link]

HEAD = "lm_head.weight"
TABLE = Link(("token_embd.weight",))
NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
LATER_NORMS = NORMS | {"post_attention_layernorm": "post_attention_norm"}
HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
DECAY = {"to_model": lambda x: (-x).log(), "to_file": lambda x: -x.exp()}
"""The steps of a recurrent layer's `A_log`."""


def vector(*names: str, **steps: Any) -> Link:
    return Link(names, is_matrix=False, is_packable=False, **steps)


def convolution(name: str, **steps: Any) -> Link:
    """One with a kernel for each channel."""
    return Link((name,), unit_dim=1, is_packable=False, **steps)


def linear(module: str, name: str, rows: Swap | None = None, **steps: Any) -> Links:
    return {
        f"{module}.weight": Link((f"{name}.weight",), rows=rows, **steps),
        f"{module}.bias": vector(f"{name}.bias", rows=rows),
    }


def linears(names: dict[str, str], **steps: Any) -> Links:
    parts = (linear(module, name, **steps) for module, name in names.items())
    return {name: link for part in parts for name, link in part.items()}


def inside(module: str, links: Links) -> Links:
    return {f"{module}.{name}": link for name, link in links.items()}


def norms(names: dict[str, str]) -> Links:
    return {
        f"{module}.{kind}": vector(f"{name}.{kind}")
        for module, name in names.items()
        for kind in ("weight", "bias")
    }


def norms_around_zero(names: dict[str, str], scale: float = 1.0) -> Links:
    """These multiply by 1 + weight, and llama.cpp's by the weight alone."""
    steps = {"to_model": lambda x: x / scale - 1, "to_file": lambda x: (x + 1) * scale}
    return {f"{module}.weight": vector(f"{name}.weight", **steps) for module, name in names.items()}


def attention(rotated: Swap | None = None, module: str = "self_attn", out: str = "o_proj") -> Links:
    turning = linears({"q_proj": "attn_q", "k_proj": "attn_k"}, rows=rotated)
    return inside(module, turning | linears({"v_proj": "attn_v", out: "attn_output"}))


def mlp(module: str = "mlp", suffix: str = "") -> Links:
    return linears({f"{module}.{n}_proj": f"ffn_{n}{suffix}" for n in ("gate", "up", "down")})


def joined_mlp() -> Links:
    return linears({"mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"})


def gate_and_up(kind: str = "weight", **steps: Any) -> Link:
    """Of a stack of experts. A file has them apart or joined."""
    joined = Link((f"ffn_gate_up_exps.{kind}",), **steps)
    return Link((f"ffn_gate_exps.{kind}", f"ffn_up_exps.{kind}"), otherwise=joined, **steps)


def stacks(**steps: Any) -> Links:
    return {
        "experts.gate_up_proj": gate_and_up(**steps),
        "experts.down_proj": Link(("ffn_down_exps.weight",), **steps),
    }


def experts(module: str = "mlp", router: str = "gate", **steps: Any) -> Links:
    return inside(module, linear(router, "ffn_gate_inp", is_packable=False) | stacks(**steps))


def router_bias(name: str = "mlp.gate.e_score_correction_bias") -> Links:
    return {name: vector("exp_probs_b.bias")}


def outer(config: Any) -> Links:
    return {"embed_tokens.weight": TABLE} | norms({"norm": "output_norm"})


def outer_around_zero(config: Any) -> Links:
    return outer(config) | norms_around_zero({"norm": "output_norm"})


def head_dim(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def pairs(config: Any) -> Swap:
    """Here llama.cpp rotates neighbouring features, and transformers the halves of a head."""
    return Swap((-1, head_dim(config) // 2, 2, 1))
