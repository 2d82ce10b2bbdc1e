"""Proves that the config which is read from a file's keys computes what the model's own does."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
import transformers

from torch_tiers.checkpoints.gguf.reader import GgufCheckpoint
from torch_tiers.errors import FormatError
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture
from torch_tiers.integrations.huggingface.gguf.config import unsupported
from torch_tiers.integrations.huggingface.gguf.model import GgufModel
from torch_tiers.integrations.huggingface.gguf.rope import frequencies, of_layer, rotated_width
from torch_tiers.integrations.huggingface.gguf.tensor_names import head_dim

# Every other setting that a config's class declares must come back, also one that we have not met.
_NOT_COMPARED = {
    # Only for training, for other heads, or for how the same values are computed.
    *("initializer_range", "attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "pretraining_tp"),
    *("summary_activation", "summary_first_dropout", "summary_proj_to_labels", "summary_type"),
    *("summary_use_proj", "reorder_and_upcast_attn", "use_cache"),
    *("num_mtp_layers", "num_nextn_predict_layers"),
    # The tensors and the tokenizer carry these.
    *("tie_word_embeddings", "intermediate_size", "n_inner"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    # These count by their effect.
    *("rope_parameters", "original_max_position_embeddings", "head_dim"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
}
# transformers' masks and caches obey these in any config.
_UNDECLARED = {"is_causal": True, "attention_chunk_size": None, "is_heterogeneous": False}


def check_config(config: Any, architecture: Architecture, checkpoint: GgufCheckpoint) -> None:
    """Raises, naming the first setting that `checkpoint` would not give back."""
    back = GgufModel.of(checkpoint).config()[0].get_text_config()
    declared = _field_names(config) - _field_names(transformers.PreTrainedConfig) - _NOT_COMPARED
    names = dict.fromkeys(sorted(declared - set(architecture.idle_settings))) | _UNDECLARED
    for index in range(config.num_hidden_layers if _has_own_layers(config) else 1):
        for name, usual in names.items():
            own, found = (getattr(of_layer(each, index), name, usual) for each in (config, back))
            if not _is_same(own, found):
                raise unsupported(architecture, name, own, [found])
    if _mixers(config) != _mixers(back):
        raise unsupported(architecture, "layer_types", config.layer_types, [_mixers(back)])
    if (own := _windows(config)) != _windows(back):
        window = next(filter(None, own), None)
        raise FormatError(
            f"This model has sliding_window={window}, which llama.cpp does not apply so to "
            f"{architecture.name}. Lower max_position_embeddings to {window} in the model's "
            "config, or write a folder instead."
        )
    if architecture.rope_types:
        kinds = [kind for kind, x in config.rope_parameters.items() if isinstance(x, dict)]
        for kind in kinds or [None]:
            types = getattr(config, "layer_types", None) or []
            if kind in types or kind not in ("sliding_attention", "full_attention"):
                index = types.index(kind) if kind in types else 0
                _check_rope(of_layer(config, index), of_layer(back, index), architecture, kind)


def _has_own_layers(config: Any) -> bool:
    return of_layer(config, 0) is not config


def _mixers(config: Any) -> list[str]:
    """The kind of each layer, whatever its window."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return ["full_attention" if kind == "sliding_attention" else kind for kind in kinds]


def _field_names(config: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config)}


def _is_same(own: Any, found: Any) -> bool:
    """A number has been through float32."""
    if isinstance(own, float) and isinstance(found, (int, float)):
        return math.isclose(own, found, rel_tol=1e-6)
    if isinstance(own, (list, tuple)) and isinstance(found, (list, tuple)):
        return len(own) == len(found) and all(map(_is_same, own, found))
    return bool(own == found or not (own or found))


def _windows(config: Any) -> list[int | None]:
    """That of each layer. None where it sees the whole of the longest text."""
    window = getattr(config, "sliding_window", None)
    window = window if window and window < config.max_position_embeddings else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _check_rope(config: Any, back: Any, architecture: Architecture, kind: str | None) -> None:
    own, found = (x.rope_parameters[kind] if kind else x.rope_parameters for x in (config, back))

    def rotation(each: Any, rope: Any) -> torch.Tensor:
        width = rotated_width(rope, head_dim(each), architecture.rotates_part)
        # longrope has other frequencies past its original length.
        edge = own.get("original_max_position_embeddings") or config.max_position_embeddings
        lengths = min(edge, config.max_position_embeddings), config.max_position_embeddings
        parts = (frequencies(each, width, kind, length) for length in lengths)
        return torch.cat([torch.cat([x, x.new_tensor([gain])]) for x, gain in parts])

    first, second = rotation(config, own), rotation(back, found)
    is_same = first.shape == second.shape and torch.allclose(first, second, rtol=2e-4, atol=0)
    if own.get("llama_4_scaling_beta"):
        names = "llama_4_scaling_beta", "original_max_position_embeddings"
        is_same = is_same and all(_is_same(own[name], found.get(name)) for name in names)
    if hasattr(config, "kv_lora_rank"):
        # Latent attention also scales its scores by this.
        is_same = is_same and _is_same(own.get("mscale_all_dim"), found.get("mscale_all_dim"))
    if not is_same:
        shown = {name: x for name, x in own.items() if not _is_same(x, found.get(name))}
        shown |= {"truncate": own["truncate"]} if "truncate" in own else {}
        raise FormatError(
            f"llama.cpp cannot rotate the positions of {architecture.name} with {shown or own}, as "
            "this model's rope_parameters ask. Write a folder instead."
        )
