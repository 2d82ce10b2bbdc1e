"""A model's config from the keys of a GGUF file, and the keys from a config."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from torch_tiers._base.transformers_private import causal_class_name
from torch_tiers.checkpoints.gguf.reader import GgufCheckpoint
from torch_tiers.errors import FormatError
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture, Fields
from torch_tiers.integrations.huggingface.gguf.families import ARCHITECTURES
from torch_tiers.integrations.huggingface.gguf.families.shared_keys import (
    EPSILON,
    KEY_HEADS,
    WINDOW,
)
from torch_tiers.integrations.huggingface.gguf.keys import REMEDY, ModelKeys
from torch_tiers.integrations.huggingface.gguf.rope import (
    read_rope,
    rope_of,
    rotated_width,
    write_rope,
)
from torch_tiers.integrations.huggingface.gguf.tensor_names import head_dim
from torch_tiers.storage.failures import damaged, quoted

_SIZES = {"hidden_size": "embedding_length", "num_attention_heads": "attention.head_count"}
_BIASES = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_down.bias"}
_TOKEN_IDS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
_TABLE = "token_embd.weight"


def architecture_in(checkpoint: GgufCheckpoint) -> Architecture:
    metadata = checkpoint.metadata
    name, kind = metadata.text("general.architecture"), metadata.text("general.type", "model")
    if kind != "model":
        raise FormatError(
            f"{metadata.path} holds {quoted(kind)} weights, not a model. Name the model's file."
        )
    if not (named := [each for each in ARCHITECTURES if each.name == name]):
        known = ", ".join(dict.fromkeys(each.name for each in ARCHITECTURES))
        raise FormatError(
            f"{metadata.path} is of the architecture {quoted(name)}, and torch_tiers reads GGUF "
            f"only of {known}. {REMEDY}"
        )
    keys = ModelKeys(checkpoint, name)
    found = next((each for each in named if each.reads(keys)), named[0])
    if found.model_type not in transformers.CONFIG_MAPPING:
        raise FormatError(
            f"{metadata.path} holds a {found.model_type} model, which transformers "
            f"{transformers.__version__} does not know. Upgrade transformers."
        )
    return found


def architecture_of(config: Any) -> Architecture:
    """Raises for what keys could say and llama.cpp cannot run. `check_config` finds the rest."""
    typed = (each for each in ARCHITECTURES if each.model_type == config.model_type)
    if (found := next((each for each in typed if each.writes(config)), None)) is None:
        known = ", ".join(dict.fromkeys(each.model_type for each in ARCHITECTURES))
        raise FormatError(
            f"A {config.model_type} model cannot be written as GGUF: only {known} can. "
            "Write a folder instead."
        )
    if found.rope_types and (kind := rope_of(config)["rope_type"]) not in found.rope_types:
        raise unsupported(found, "rope_type", kind, found.rope_types)
    for name, value in found.required(config).items():
        if (own := getattr(config, name)) != value:
            raise unsupported(found, name, own, [value])
    return found


def unsupported(
    architecture: Architecture, name: str, value: Any, allowed: Sequence[Any]
) -> FormatError:
    return FormatError(
        f"This model has {name}={value!r}, and llama.cpp runs {architecture.name} only with "
        f"{' or '.join(map(repr, allowed))}. Write a folder instead."
    )


def read_fields(checkpoint: GgufCheckpoint, architecture: Architecture) -> Fields:
    """Raises for a key of the architecture that we do not know."""
    tensors, keys = checkpoint.tensors, ModelKeys(checkpoint, architecture.name)
    if _TABLE not in tensors or len(tensors[_TABLE].shape) != 2:
        raise damaged(keys.path, f"it lacks the matrix {_TABLE}, so it holds no whole model")
    if not keys.flag("attention.causal", True):
        raise FormatError(
            f"{keys.path} is an encoder, and torch_tiers reads GGUF only of decoders."
        )
    sizes = _SIZES | dict(architecture.sizes)
    fields: Fields = {name: keys.size(key) for name, key in sizes.items()}
    fields |= {name: keys.number(key) for name, key in architecture.numbers.items()}
    if (used := fields.get("num_experts_per_tok", 0)) and used > keys.size("expert_count"):
        raise keys.wrong("expert_used_count", "at most the number of experts")
    if "nextn_predict_layers" in keys and not keys.has_tensor("blk.0.*"):
        raise FormatError(f"{keys.path} holds only a head for drafts. Name the model's file.")
    blocks = keys.count("block_count", most=len(tensors))
    # Blocks that predict further tokens come last, and transformers has no use for them.
    extra = keys.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
    vocab_size, ids = tensors[_TABLE].shape[0], checkpoint.metadata.under("tokenizer.ggml")
    for name, key in _TOKEN_IDS.items():
        index = ids.count(f"{key}_token_id", vocab_size, least=-1, most=2**32)
        fields[name] = index if 0 <= index < vocab_size else None
    wrapper = architecture.wrapper
    fields |= {name: True for name, bias in _BIASES.items() if bias in tensors}
    fields |= {
        "architectures": [
            wrapper.class_name if wrapper else causal_class_name(architecture.model_type)
        ],
        "dtype": checkpoint.dtype,
        "vocab_size": vocab_size,
        "tie_word_embeddings": "output.weight" not in tensors,
        "num_hidden_layers": blocks - extra,
        "max_position_embeddings": keys.count("context_length"),
    }
    if architecture.has_usual_heads:
        fields |= _read_heads(keys, architecture, fields)
    fields = {**fields, **architecture.assumed, **architecture.read(keys, fields)}
    # A window as long as the longest text hides nothing.
    window = checkpoint.metadata.count(f"{architecture.name}.{WINDOW}", 0, least=0)
    is_wide = window >= fields["max_position_embeddings"]
    keys.check_all_read([*architecture.idle_keys, *[WINDOW] * is_wide])
    return fields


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
    if architecture.has_usual_heads:
        size = head_dim(config)
        width = rotated_width(rope_of(config), size, architecture.rotates_part)
        rotation, tensors = write_rope(config, width, "llama3" in architecture.rope_types)
        keys |= rotation | {EPSILON: float(getattr(config, architecture.epsilon))}
        keys[KEY_HEADS] = config.num_key_value_heads
        keys["attention.key_length"] = keys["attention.value_length"] = size
    for key, value in architecture.write(config).items():
        (tensors if isinstance(value, torch.Tensor) else keys)[key] = value
    named = {f"{architecture.name}.{key}": value for key, value in keys.items()}
    return {"general.architecture": architecture.name, **named}, tensors


def _read_heads(keys: ModelKeys, architecture: Architecture, fields: Fields) -> Fields:
    heads = fields["num_attention_heads"]
    size = keys.size("attention.key_length", max(fields["hidden_size"] // heads, 2), least=2)
    least = 2 if architecture.rotates_part else size
    width = keys.count("rope.dimension_count", size, least, size)
    rope = read_rope(keys, width)
    if architecture.rotates_part:
        rope["partial_rotary_factor"] = width / size
    # A hybrid may have no layer with attention.
    key_heads = keys.size(KEY_HEADS, heads, least=0 if keys.is_list(KEY_HEADS) else 1) or heads
    if key_heads > heads:
        raise keys.wrong(KEY_HEADS, f"at most {heads:,}")
    return {
        "head_dim": size,
        "num_key_value_heads": key_heads,
        architecture.epsilon: keys.number(EPSILON),
        "rope_parameters": rope,
    }
