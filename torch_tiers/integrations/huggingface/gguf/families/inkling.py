"""Inkling 2, and its kind whose middle layers run several times."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch_tiers.integrations.huggingface.gguf import tensor_names as names
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    EPSILON,
    GATING,
    KEY_HEADS,
    ROUTED_EXPERTS,
    SIGMOID,
    SILU,
    WINDOW,
)
from torch_tiers.integrations.huggingface.gguf.keys import ModelKeys
from torch_tiers.integrations.huggingface.gguf.links import Link, Stacked
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links

_NEAR, _FAR = "hybrid_sliding", "hybrid"
_PATTERN = "attention.sliding_window_pattern"
_SIZES = {
    "head_dim": "attention.key_length",
    "swa_head_dim": "attention.key_length_swa",
    "conv_kernel_size": "shortconv.l_cache",
    "d_rel": "attention.relative_length",
    "unpadded_vocab_size": "vocab_size_unpadded",
}
# No tensor need be as large as these.
_COUNTS = {
    "sliding_window_size": WINDOW,
    "rel_extent": "attention.relative_extent",
    "log_scaling_n_floor": "attention.log_scale_floor",
    "n_layers_per_attn_res_block": "attn_res.block_size",
}
_NUMBERS = {
    "rms_norm_eps": EPSILON,
    "route_scale": "expert_weights_scale",
    "mlp_gate_softcap": "activation.situ_beta",
    "mlp_up_softcap": "activation.situ_linear_beta",
    "final_logit_softcapping": "final_logit_softcapping",
    "qk_l2_clip_threshold": "attention.qk_clip",
    "rel_l2_clip_threshold": "attention.relative_clip",
    "log_scaling_alpha": "attention.log_scale_alpha",
}
_LOOP = {
    "loop_layer_index_start": "loop.start",
    "loop_layer_index_end": "loop.end",
    "loop_num_passes": "loop.count",
    "loop_gate_rank": "loop.gate_rank",
}
# A layer without a window has its kernels by lag, the latest position first.
_BY_LAG: dict[str, Any] = {
    "transposed": True,
    "to_model": lambda x: x.flip(-1),
    "to_file": lambda x: x.flip(0),
}


def _attention() -> Links:
    layers = {f"{x}_proj.linear": f"attn_{x}" for x in "qkv"}
    layers |= {"o_proj.linear": "attn_output", "o_proj.gate_proj": "attn_gate"}
    layers |= {"relative_position_bias.linear": "attn_rel"}
    small = {f"{x}_proj.sconv.weight_proj": f"attn_{x}_conv_proj" for x in "kv"}
    found = names.linears(layers) | names.linears(
        small | {"sink_proj": "attn_sink_proj"}, is_packable=False
    )
    for x in "kv":
        name = f"attn_{x}_conv.weight"
        found[f"{x}_proj.sconv.conv1d.weight"] = names.convolution(name)
        found[f"{x}_proj.sconv.static_weight"] = Link((name,), is_packable=False, **_BY_LAG)
    return found | {
        "q_proj.norm.scale": names.vector("attn_q_clip.weight"),
        "relative_position_bias.norm.scale": names.vector("attn_rel_clip.weight"),
        "relative_position_bias.proj": Link(
            ("attn_rel_bias.weight",), transposed=True, is_packable=False
        ),
    }


def _block(config: Any) -> Links:
    norms = names.NORMS | {f"{x}_input_layernorm": f"attn_{x}_inp_norm" for x in "qkv"}
    return (
        names.norms(norms)
        | names.inside("self_attn", _attention())
        | names.experts()
        | names.router_bias()
        | {
            "mlp.experts.gate_up_proj": Link(("ffn_gate_up_exps.weight",)),
            "attention_input.query": names.vector("attn_res_query.weight"),
            "mlp_input.query": names.vector("ffn_res_query.weight"),
            "post_attention_convolution.conv1d.weight": names.convolution("attn_post_conv.weight"),
            "post_mlp_convolution.conv1d.weight": names.convolution("ffn_post_conv.weight"),
        }
    )


def _loop_block(config: Any) -> Links:
    parts = {"down_proj": "down", "message_gate_proj": "gain", "forget_gate_proj": "forget"}
    gates = {
        f"{own}_message_gate.{part}": f"loop_{theirs}_ctrl_{name}"
        for own, theirs in {"q": "q", "k": "k", "v": "v", "mlp": "ffn"}.items()
        for part, name in parts.items()
    }
    return _block(config) | names.linears(gates, is_packable=False)


def _outer(config: Any) -> Links:
    norm = names.norms({"embed_tokens.embed_norm": "token_embd_norm"})
    return (
        names.outer(config) | norm | {"final_input.query": names.vector("output_res_query.weight")}
    )


def _loop_outer(config: Any) -> Links:
    looped = range(config.loop_layer_index_start, config.loop_layer_index_end)
    queries = tuple(f"blk.{index}.loop_msg_query.weight" for index in looped)
    return _outer(config) | {"message_input.query": Stacked(queries, is_packable=False)}


def _head(config: Any) -> Link:
    shape = config.vocab_size, config.hidden_size
    return Link(("output.weight",), stored_shape=shape, kept_rows=config.unpadded_vocab_size)


def _read(keys: ModelKeys, fields: Fields) -> Fields:
    layers = fields["num_hidden_layers"]
    keys.expect(GATING, SIGMOID)
    keys.expect("rope.dimension_count", 0)
    types = [_NEAR if slides else _FAR for slides in keys.numbers(_PATTERN, layers)]
    heads = keys.sizes(KEY_HEADS, layers)
    by_type = dict.fromkeys((_NEAR, _FAR), heads[0]) | dict(zip(types, heads, strict=True))
    return {name: keys.count(key) for name, key in _COUNTS.items()} | {
        "layer_types": types,
        "num_key_value_heads": by_type[_FAR],
        "swa_num_key_value_heads": by_type[_NEAR],
        "swa_num_attention_heads": fields["num_attention_heads"],
    }


def _write(config: Any) -> dict[str, Any]:
    slides = [kind == _NEAR for kind in config.layer_types]
    return {key: getattr(config, name) for name, key in _COUNTS.items()} | {
        _PATTERN: slides,
        KEY_HEADS: [
            config.swa_num_key_value_heads if x else config.num_key_value_heads for x in slides
        ],
        "attention.value_length": config.head_dim,
        "attention.value_length_swa": config.swa_head_dim,
        "rope.dimension_count": 0,
    }


_INKLING = Architecture(
    "inkling2",
    "inkling2_text",
    _block,
    ROUTED_EXPERTS | _SIZES,
    _NUMBERS,
    assumed=SILU,
    read=_read,
    write=_write,
    has_usual_heads=False,
    rope_types=(),
    can_tie=False,
    outer=_outer,
    head=_head,
)

ROWS = (
    _INKLING,
    replace(
        _INKLING,
        name="inkling2_loop",
        model_type="inkling2_loop_text",
        block=_loop_block,
        sizes=ROUTED_EXPERTS | _SIZES | _LOOP,
        write=lambda config: _write(config) | {"loop.varying": config.loop_num_passes == 1},
        # It only says that fewer passes would do too.
        idle_keys=("loop.varying",),
        outer=_loop_outer,
    ),
)
