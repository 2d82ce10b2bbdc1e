"""A model's config from the keys of a GGUF file, and the keys from a config."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torch_tiers._base.transformers_private import causal_class_name
from torch_tiers.checkpoints.gguf.metadata import Metadata
from torch_tiers.checkpoints.gguf.reader import GgufCheckpoint
from torch_tiers.errors import FormatError
from torch_tiers.integrations.huggingface.gguf.architectures import (
    ARCHITECTURES,
    Architecture,
    Fields,
)
from torch_tiers.integrations.huggingface.gguf.rope import (
    read_rope,
    rope_of,
    rotated_width,
    write_rope,
)
from torch_tiers.integrations.huggingface.gguf.tensor_names import head_dim
from torch_tiers.storage.failures import damaged, quoted

_SIZES = {"hidden_size": "embedding_length", "num_attention_heads": "attention.head_count"}
_EPSILON = "attention.layer_norm_rms_epsilon"
_BIASES = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_down.bias"}
_TOKEN_IDS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
_TABLE = "token_embd.weight"


def architecture_in(metadata: Metadata) -> Architecture:
    name, kind = metadata.text("general.architecture"), metadata.text("general.type", "model")
    if kind != "model":
        raise FormatError(
            f"{metadata.path} holds {quoted(kind)} weights, not a model. Name the model's file."
        )
    if not (named := [each for each in ARCHITECTURES if each.name == name]):
        known = ", ".join(dict.fromkeys(each.name for each in ARCHITECTURES))
        raise FormatError(
            f"{metadata.path} is of the architecture {quoted(name)}, and torch_tiers reads GGUF "
            f"only of {known}. Load the model that it was made from."
        )
    has_experts = bool(metadata.count(f"{name}.expert_count", 0, least=0))
    agreeing = (each for each in named if ("expert_count" in each.sizes.values()) == has_experts)
    return next(agreeing, named[0])


def architecture_of(config: Any) -> Architecture:
    """Raises for what keys could say and llama.cpp cannot run. `check_config` finds the rest."""
    known = {each.model_type: each for each in ARCHITECTURES}
    if (found := known.get(config.model_type)) is None:
        raise FormatError(
            f"A {config.model_type} model cannot be written as GGUF: only {', '.join(known)} can. "
            "Write a folder instead."
        )
    if found.rope_types and (kind := rope_of(config)["rope_type"]) not in found.rope_types:
        raise unsupported(found, "rope_type", kind, found.rope_types)
    if "linear_key_head_dim" in found.sizes:
        keys, values = config.linear_key_head_dim, config.linear_value_head_dim
        if keys != values:
            raise unsupported(found, "linear_value_head_dim", values, [keys])
    return found


def unsupported(
    architecture: Architecture, name: str, value: Any, allowed: Sequence[Any]
) -> FormatError:
    return FormatError(
        f"This model has {name}={value!r}, and llama.cpp runs {architecture.name} only with "
        f"{' or '.join(map(repr, allowed))}. Write a folder instead."
    )


def read_fields(checkpoint: GgufCheckpoint, architecture: Architecture) -> Fields:
    """No size may pass the largest in the file's tensors, which bounds all that is built on it."""
    tensors, keys = checkpoint.tensors, checkpoint.metadata.under(architecture.name)
    if _TABLE not in tensors or len(tensors[_TABLE].shape) != 2:
        raise damaged(keys.path, f"it lacks the matrix {_TABLE}, so it holds no whole model")
    if not keys.flag("attention.causal", True):
        raise FormatError(
            f"{keys.path} is an encoder, and torch_tiers reads GGUF only of decoders."
        )
    most = max(max(stored.shape) for stored in tensors.values())
    sizes = _SIZES | dict(architecture.sizes)
    fields: Fields = {name: keys.count(key, most=most) for name, key in sizes.items()}
    fields |= {name: keys.number(key) for name, key in architecture.numbers.items()}
    if "num_experts_per_tok" in fields:
        keys.count("expert_used_count", most=keys.count("expert_count"))
    blocks = keys.count("block_count", most=len(tensors))
    # Blocks that predict further tokens come last, and transformers has no use for them.
    extra = keys.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
    vocab_size, ids = tensors[_TABLE].shape[0], checkpoint.metadata.under("tokenizer.ggml")
    for name, key in _TOKEN_IDS.items():
        index = ids.count(f"{key}_token_id", vocab_size, least=-1, most=2**32)
        fields[name] = index if 0 <= index < vocab_size else None
    fields |= {name: True for name, bias in _BIASES.items() if bias in tensors}
    fields |= {
        "architectures": [causal_class_name(architecture.model_type)],
        "dtype": checkpoint.dtype,
        "vocab_size": vocab_size,
        "tie_word_embeddings": "output.weight" not in tensors,
        "num_hidden_layers": blocks - extra,
        "max_position_embeddings": keys.count("context_length"),
    }
    if architecture.rope_types:
        fields |= _read_attention(checkpoint, architecture, fields, most)
    return {**fields, **architecture.assumed, **architecture.read(keys, fields)}


def write_keys(
    config: Any, architecture: Architecture
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The file's keys, and the tensors that stand for settings."""
    context = config.max_position_embeddings
    tensors: dict[str, torch.Tensor] = {}
    keys: dict[str, Any] = {"block_count": config.num_hidden_layers, "context_length": context}
    keys["vocab_size"] = config.vocab_size
    keys |= {key: getattr(config, name) for name, key in {**_SIZES, **architecture.sizes}.items()}
    keys |= {key: float(getattr(config, name)) for name, key in architecture.numbers.items()}
    if architecture.rope_types:
        size = head_dim(config)
        width = rotated_width(rope_of(config), size, architecture.rotates_part)
        rotation, tensors = write_rope(config, width, "llama3" in architecture.rope_types)
        keys |= rotation | {_EPSILON: float(config.rms_norm_eps)}
        keys["attention.head_count_kv"] = config.num_key_value_heads
        keys["attention.key_length"] = keys["attention.value_length"] = size
    keys |= architecture.write(config)
    named = {f"{architecture.name}.{key}": value for key, value in keys.items()}
    return {"general.architecture": architecture.name, **named}, tensors


def _read_attention(
    checkpoint: GgufCheckpoint, architecture: Architecture, fields: Fields, most: int
) -> Fields:
    keys, heads = checkpoint.metadata.under(architecture.name), fields["num_attention_heads"]
    size = keys.count("attention.key_length", max(fields["hidden_size"] // heads, 2), 2, most)
    least = 2 if architecture.rotates_part else size
    width = keys.count("rope.dimension_count", size, least, size)
    rope = read_rope(checkpoint, keys, width)
    if architecture.rotates_part:
        rope["partial_rotary_factor"] = width / size
    return {
        "head_dim": size,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads, most=heads),
        "rms_norm_eps": keys.number(_EPSILON),
        "rope_parameters": rope,
    }
