"""The head for multi-token prediction in a GGUF file. It is the block after the model's last."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.integrations.huggingface.gguf.architecture import Architecture
from torch_tiers.integrations.huggingface.gguf.links import Link
from torch_tiers.integrations.huggingface.gguf.model import GgufModel
from torch_tiers.integrations.huggingface.gguf.tensor_names import Links

_NORMS = {"enorm": "enorm", "hnorm": "hnorm", "norm": "shared_head_norm"}
_JOINING = "nextn.eh_proj.weight"
_COPIES_OF_ENDS = "nextn.embed_tokens.weight", "nextn.shared_head_head.weight"


def head_tensors(model: GgufModel) -> dict[str, LazyTensor]:
    """By the head's own names. Empty if the file has no head."""
    start, checkpoint = f"blk.{model.fields['num_hidden_layers']}.", model.checkpoint
    if not model.architecture.has_draft_head or start + _JOINING not in checkpoint.tensors:
        return {}
    # As the first block of a file that has nothing else.
    own = {
        name.replace(start, "blk.0.", 1): stored
        for name, stored in checkpoint.tensors.items()
        if name.startswith(start) and not name.endswith(_COPIES_OF_ENDS)
    }
    links = _outer_links(model.architecture, model.config()[0])
    outer = {name: link.in_block(0) for name, link in links.items()}
    return replace(
        model,
        checkpoint=replace(checkpoint, tensors=own),
        architecture=replace(model.architecture, outer=lambda _: outer),
    ).tensors()


def head_links(architecture: Architecture, config: Any) -> Links:
    """By the head's own names, for a model of this config."""
    block = {f"layers.0.{name}": link for name, link in architecture.block(config).items()}
    links = (_outer_links(architecture, config) | block).items()
    return {f"model.{name}": link.in_block(config.num_hidden_layers) for name, link in links}


def with_head(keys: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """A model's keys, for a file that also has its head."""
    start = architecture.name
    more = {f"{start}.block_count": keys[f"{start}.block_count"] + 1}
    if (name := f"{start}.attention.recurrent_layers") in keys:
        more[name] = [*keys[name], False]
    return keys | more | {f"{start}.nextn_predict_layers": 1}


def _outer_links(architecture: Architecture, config: Any) -> Links:
    """The head's norms are stored as the model's last one is."""
    norm = architecture.outer(config)["norm.weight"]
    norms = {f"{x}.weight": replace(norm, names=(f"nextn.{y}.weight",)) for x, y in _NORMS.items()}
    return norms | {"eh_proj.weight": Link((_JOINING,))}
