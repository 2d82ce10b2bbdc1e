"""The architectures that are read and written. A new one is a row here and its tensor names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch_tiers.checkpoints.gguf.metadata import Metadata
from torch_tiers.integrations.huggingface.gguf import tensor_names
from torch_tiers.integrations.huggingface.gguf.links import Link
from torch_tiers.integrations.huggingface.gguf.tensor_names import HEAD, Links

Fields = dict[str, Any]
"""The settings of a config, by transformers' names."""

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_PATTERN = "attention.sliding_window_pattern"
_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"


def _nothing(*_: Any) -> Fields:
    return {}


@dataclass(frozen=True)
class Architecture:
    """A key is given without the architecture's name, with which it starts in a file."""

    name: str
    model_type: str
    block: Callable[[Any], Links]
    sizes: Mapping[str, str] = field(default_factory=dict)
    """The key of each whole number in the config, beyond those that all architectures have."""
    numbers: Mapping[str, str] = field(default_factory=dict)
    assumed: Mapping[str, Any] = field(default_factory=dict)
    """Settings that no key holds, since llama.cpp knows only these values."""
    read: Callable[[Metadata, Fields], Fields] = _nothing
    """Gives the settings that are no single key, from the keys and the other settings."""
    write: Callable[[Any], dict[str, Any]] = _nothing
    """Gives the keys of those settings."""
    rope_types: tuple[str, ...] = ("default", "linear", "yarn")
    rotates_part: bool = False
    """Whether the rotation may cover only the first features of a head."""
    can_tie: bool = True
    outer: Links = field(default_factory=lambda: tensor_names.OUTER)
    base: str = "model"
    blocks: str = "layers"

    def links(self, config: Any) -> Links:
        """Every parameter that a model of this config might have, by its name."""
        found = {f"{self.base}.{name}": link for name, link in self.outer.items()}
        block = self.block(config)
        for index in range(config.num_hidden_layers):
            start = f"{self.base}.{self.blocks}.{index}"
            found |= {f"{start}.{name}": link.in_block(index) for name, link in block.items()}
        return found | {HEAD: Link(("output.weight",))}


def _every(period: int, layers: int) -> list[bool]:
    """False for the last layer of each period."""
    return [period == 0 or index % period < period - 1 for index in range(layers)]


def _read_windows(keys: Metadata, fields: Fields, period: int) -> Fields:
    layers, window = fields["num_hidden_layers"], keys.count("attention.sliding_window", 0, least=0)
    if isinstance(keys.get(_PATTERN, period), list):
        slides = keys.numbers(_PATTERN, layers)
    else:
        slides = _every(keys.count(_PATTERN, period, least=0), layers)
    types = [_SLIDING if window and slide else _FULL for slide in slides]
    return {"layer_types": types, "sliding_window": window or fields["max_position_embeddings"]}


def _write_windows(config: Any, period: int) -> dict[str, Any]:
    slides = [kind == _SLIDING for kind in config.layer_types]
    pattern = {} if slides == _every(period, len(slides)) else {_PATTERN: slides}
    return {"attention.sliding_window": config.sliding_window, **pattern}


def _read_gemma3(keys: Metadata, fields: Fields) -> Fields:
    sizes = "num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim"
    near = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10000.0)}
    if (gain := keys.number("rope.scaling.attn_factor", 1.0)) != 1:
        # llama.cpp applies it in every layer. YaRN by a factor of 1 does nothing else.
        near |= {"rope_type": "yarn", "factor": 1.0, "attention_factor": gain}
        near["original_max_position_embeddings"] = fields["max_position_embeddings"]
    return _read_windows(keys, fields, 6) | {
        "query_pre_attn_scalar": tensor_names.gemma3_query_scalar(*map(fields.__getitem__, sizes)),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
        "rope_parameters": {_FULL: fields["rope_parameters"], _SLIDING: near},
    }


def _write_gemma3(config: Any) -> dict[str, Any]:
    return _write_windows(config, 6) | {
        "rope.freq_base_swa": float(config.rope_parameters[_SLIDING]["rope_theta"]),
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }


def _read_gpt_oss(keys: Metadata, fields: Fields) -> Fields:
    """The model's ramp does not end on whole features. llama.cpp has no key to say so."""
    rope = fields["rope_parameters"]
    ramp = {"truncate": False} if rope["rope_type"] == "yarn" else {}
    return _read_windows(keys, fields, 2) | {"rope_parameters": rope | ramp}


def _read_qwen35(keys: Metadata, fields: Fields) -> Fields:
    layers, recurrent = fields["num_hidden_layers"], "attention.recurrent_layers"
    usual = _every(keys.count("full_attention_interval", 4), layers)
    sections = [int(size) for size in keys.numbers("rope.dimension_sections", 3) if size >= 0]
    positions = {"mrope_section": sections, "mrope_interleaved": True}
    return {
        "layer_types": [_LINEAR if x else _FULL for x in keys.numbers(recurrent, layers, usual)],
        "linear_value_head_dim": keys.count("ssm.inner_size") // fields["linear_num_value_heads"],
        "rope_parameters": fields["rope_parameters"] | positions,
    }


def _write_qwen35(config: Any) -> dict[str, Any]:
    """On text, all axes of a position are the same, so any sections that cover the pairs do."""
    recurrent = [kind == _LINEAR for kind in config.layer_types]
    pairs = int(config.head_dim * config.rope_parameters["partial_rotary_factor"]) // 2
    return {
        "attention.recurrent_layers": recurrent,
        "full_attention_interval": [*recurrent, False].index(False) + 1,
        "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
    }


def _read_phi3(keys: Metadata, fields: Fields) -> Fields:
    context = fields["max_position_embeddings"]
    original = keys.count(_ORIGINAL_CONTEXT, context)
    window = keys.count("attention.sliding_window", 0, least=0)
    return {"original_max_position_embeddings": original, "sliding_window": window or None}


def _read_mistral3(keys: Metadata, fields: Fields) -> Fields:
    context = fields["max_position_embeddings"]
    original = keys.count(_ORIGINAL_CONTEXT, context, least=0) or context
    rope = {"original_max_position_embeddings": original, **fields["rope_parameters"]}
    rope["llama_4_scaling_beta"] = keys.number("attention.temperature_scale", 0.0)
    return {"rope_parameters": rope, "sliding_window": None}


def _write_mistral3(config: Any) -> dict[str, Any]:
    rope, context = config.rope_parameters, config.max_position_embeddings
    return {
        "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
        _ORIGINAL_CONTEXT: int(rope.get("original_max_position_embeddings") or context),
    }


_SILU = {"hidden_act": "silu"}
_WIDTH = {"intermediate_size": "feed_forward_length"}
_ROUTES = {"num_experts_per_tok": "expert_used_count"}
_EXPERTS = _ROUTES | {"num_local_experts": "expert_count"}
_EXPERT_WIDTH = {"moe_intermediate_size": "expert_feed_forward_length"}
_SHARED_EXPERTS = _ROUTES | _EXPERT_WIDTH | {"num_experts": "expert_count"}
_SHARED_EXPERTS |= {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
_DELTA_NET = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_NO_WINDOW = _SILU | {"use_sliding_window": False}
_NO_BIAS = {"attention_bias": False}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}

_LLAMA = Architecture(
    "llama",
    "llama",
    tensor_names.llama,
    _WIDTH,
    assumed=_SILU,
    rope_types=("default", "linear", "yarn", "llama3", "longrope"),
)
_MISTRAL = replace(_LLAMA, model_type="mistral")
_GRANITE = replace(_LLAMA, name="granite", model_type="granite", numbers=_MULTIPLIERS)
_QWEN35 = Architecture(
    "qwen35",
    "qwen3_5_text",
    tensor_names.qwen35,
    _WIDTH | _DELTA_NET,
    assumed=_SILU | _NO_BIAS,
    read=_read_qwen35,
    write=_write_qwen35,
    rotates_part=True,
    outer=tensor_names.OUTER_AROUND_ZERO,
)

ARCHITECTURES = (
    _LLAMA,
    _MISTRAL,
    replace(_MISTRAL, model_type="mixtral", sizes=_WIDTH | _EXPERTS),
    replace(
        _LLAMA, name="mistral3", model_type="ministral3", read=_read_mistral3, write=_write_mistral3
    ),
    _GRANITE,
    replace(
        _GRANITE,
        name="granitemoe",
        model_type="granitemoe",
        block=tensor_names.granite_moe,
        sizes=_WIDTH | _EXPERTS,
    ),
    Architecture("qwen2", "qwen2", tensor_names.qwen, _WIDTH, assumed=_NO_WINDOW),
    Architecture(
        "qwen2moe",
        "qwen2_moe",
        tensor_names.qwen,
        _SHARED_EXPERTS,
        assumed=_NO_WINDOW | _ALL_SPARSE | {"norm_topk_prob": False},
        can_tie=False,
    ),
    Architecture("qwen3", "qwen3", tensor_names.qwen, _WIDTH, assumed=_NO_WINDOW | _NO_BIAS),
    Architecture(
        "qwen3moe",
        "qwen3_moe",
        tensor_names.qwen,
        _EXPERTS | _EXPERT_WIDTH,
        assumed=_NO_WINDOW | _NO_BIAS | _ALL_SPARSE | {"norm_topk_prob": True},
    ),
    _QWEN35,
    replace(
        _QWEN35, name="qwen35moe", model_type="qwen3_5_moe_text", sizes=_SHARED_EXPERTS | _DELTA_NET
    ),
    Architecture(
        "gemma3",
        "gemma3_text",
        tensor_names.gemma3,
        _WIDTH,
        assumed=_NO_BIAS
        | {"hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": None}
        | {"use_bidirectional_attention": False},
        read=_read_gemma3,
        write=_write_gemma3,
        outer=tensor_names.OUTER_AROUND_ZERO,
    ),
    Architecture(
        "phi3",
        "phi3",
        tensor_names.phi3,
        _WIDTH,
        assumed=_SILU,
        read=_read_phi3,
        # llama.cpp ignores this window, so a model that needs one must not pass as written.
        write=lambda _: {"attention.sliding_window": 0},
        rope_types=("default", "longrope"),
        rotates_part=True,
    ),
    Architecture(
        "gpt-oss",
        "gpt_oss",
        tensor_names.gpt_oss,
        _EXPERTS | {"intermediate_size": "expert_feed_forward_length"},
        assumed={"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        read=_read_gpt_oss,
        write=lambda config: _write_windows(config, 2),
        can_tie=False,
    ),
    Architecture(
        "gpt2",
        "gpt2",
        tensor_names.gpt2,
        numbers={"layer_norm_epsilon": "attention.layer_norm_epsilon"},
        assumed={"activation_function": "gelu_new", "scale_attn_weights": True}
        | {"scale_attn_by_inverse_layer_idx": False},
        read=lambda keys, _: {"n_inner": keys.count("feed_forward_length")},
        write=lambda config: {"feed_forward_length": config.n_inner or 4 * config.n_embd},
        rope_types=(),
        outer=tensor_names.GPT2_OUTER,
        base="transformer",
        blocks="h",
    ),
)
"""Where several have one name, a file is read as the first that agrees on having experts."""
