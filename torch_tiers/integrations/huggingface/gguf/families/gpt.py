"""GPT-2 and gpt-oss."""

from __future__ import annotations

from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    EXPERTS,
    KEY_HEADS,
    read_windows,
    write_windows,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.links import Link
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links


def _oss_block(config: Any) -> Links:
    vectors = {"is_matrix": False, "is_packable": False}
    experts = {
        "gate_up_proj": names.gate_and_up(is_interleaved=True, transposed=True),
        "gate_up_proj_bias": names.gate_and_up("bias", is_interleaved=True, **vectors),
        "down_proj": Link(("ffn_down_exps.weight",), transposed=True),
        "down_proj_bias": names.vector("ffn_down_exps.bias"),
    }
    return (
        names.norms(names.LATER_NORMS)
        | names.attention()
        | {"self_attn.sinks": names.vector("attn_sinks.weight")}
        | names.linear("mlp.router", "ffn_gate_inp", is_packable=False)
        | names.inside("mlp.experts", experts)
    )


def _gpt2_block(config: Any) -> Links:
    layers = {"attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"}
    layers |= {"mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}
    norms = names.norms({"ln_1": "attn_norm", "ln_2": "ffn_norm"})
    return norms | names.linears(layers, transposed=True)


def _gpt2_outer(config: Any) -> Links:
    positions = Link(("position_embd.weight",), is_packable=False)
    return names.norms({"ln_f": "output_norm"}) | {
        "wte.weight": names.TABLE,
        "wpe.weight": positions,
    }


def _read_oss(keys: ModelKeys, fields: Fields) -> Fields:
    """The model's ramp does not end on whole features, which most files do not say."""
    rope = fields["rope_parameters"]
    ramp = {"truncate": False} if rope["rope_type"] == "yarn" else {}
    return read_windows(keys, fields, 2) | {
        "rope_parameters": ramp | rope,
        "intermediate_size": keys.matrix("blk.*.ffn_down_exps.weight")[1],
    }


def _write_oss(config: Any) -> dict[str, Any]:
    return write_windows(config, 2) | {"expert_feed_forward_length": config.intermediate_size}


ROWS = (
    Architecture(
        "gpt-oss",
        "gpt_oss",
        _oss_block,
        EXPERTS,
        assumed={"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        read=_read_oss,
        write=_write_oss,
        can_tie=False,
    ),
    Architecture(
        "gpt2",
        "gpt2",
        _gpt2_block,
        numbers={"layer_norm_epsilon": "attention.layer_norm_epsilon"},
        assumed={"activation_function": "gelu_new", "scale_attn_weights": True}
        | {"scale_attn_by_inverse_layer_idx": False},
        read=lambda keys, _: {"n_inner": keys.size("feed_forward_length")},
        write=lambda config: {"feed_forward_length": config.n_inner or 4 * config.n_embd},
        idle_keys=(KEY_HEADS,),
        has_usual_heads=False,
        rope_types=(),
        outer=_gpt2_outer,
        base="transformer",
        blocks="h",
    ),
)
