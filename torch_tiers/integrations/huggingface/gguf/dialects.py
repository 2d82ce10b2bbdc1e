"""Files that other converters wrote, chiefly Ollama's, under the names that llama.cpp's would give.

Ollama's files differ in their keys, leave out what its own engine assumed, and hold the parts of a
model that see and hear beside the language model.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from torch_tiers.checkpoints.gguf.metadata import Metadata
from torch_tiers.checkpoints.gguf.reader import GgufCheckpoint

_ARCHITECTURE, _SPLITTING = "general.architecture", "tokenizer.ggml.pre"
_ARCHITECTURES = {"gptoss": "gpt-oss", "qwen25vl": "qwen2vl", "glm4moelite": "deepseek2"}
_KEYS = {
    "attention.head_dim": "attention.key_length",
    "head_dim": "attention.key_length",
    "mrope_sections": "rope.dimension_sections",
    "norm_top_k_prob": "expert_weights_norm",
    "rope.freq_base_local": "rope.freq_base_swa",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.mrope_section": "rope.dimension_sections",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
    "ffn_latent_in.weight": "ffn_latent_down.weight",
    "ffn_latent_out.weight": "ffn_latent_up.weight",
    "ssm_dt": "ssm_dt.bias",
}
_OWN_TENSORS = {"gpt-oss": {"ffn_norm.weight": "post_attention_norm.weight"}}
# Sight, hearing, what projects those into the text, and a head for drafts under its first names.
_OTHER_PARTS = "v.", "a.", "mm.", "model.vision_tower.", "mtp."

# Where a file names no splitting, that of the only tokenizer which the family has had.
_SPLITTINGS = {
    "gpt-oss": "gpt-4o",
    "lfm2(moe)?": "lfm2",
    "llama4": "llama4",
    "mistral3": "tekken",
    "qwen35.*": "qwen35",
    "qwen[23].*": "qwen2",
}
_LLAMA3_TOKENS = {"<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>"}

_GEMMA3_KEYS = "rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image"
_GEMMA3_EPSILON = "attention.layer_norm_rms_epsilon"
_GEMMA3_LONG_CONTEXT = 131072
_GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if loop.first or loop.previtem.role != 'system' %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}{{ '\\n' }}{% endif %}"
    "{{ message.content | trim }}{{ '\\n\\n' if message.role == 'system' else '<end_of_turn>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}{% endif %}"
)


def standardized(checkpoint: GgufCheckpoint) -> GgufCheckpoint:
    """Only the language model. Where a file has a key under both names, llama.cpp's holds."""
    metadata = checkpoint.metadata
    own = metadata.text(_ARCHITECTURE)
    name = _ARCHITECTURES.get(own, own)
    values = {key: x for key, x in metadata.values.items() if not key.startswith(f"{own}.")}
    for key in sorted(metadata.under(own), key=_KEYS.__contains__):
        values.setdefault(f"{name}.{_KEYS.get(key, key)}", metadata.values[f"{own}.{key}"])
    values = _left_out(metadata) | values | {_ARCHITECTURE: name} | _tokenizer(metadata, name)
    renamed, tensors = _TENSORS | _OWN_TENSORS.get(name, {}), {}
    for stored_name, stored in checkpoint.tensors.items():
        if not stored_name.startswith(_OTHER_PARTS):
            *block, rest = stored_name.split(".", 2)
            usual = ".".join([*block, renamed.get(rest, rest)])
            tensors[stored_name if usual in checkpoint.tensors else usual] = stored
    return replace(checkpoint, metadata=replace(metadata, values=values), tensors=tensors)


def _left_out(metadata: Metadata) -> dict[str, Any]:
    """What Ollama's engine assumed of a family."""
    name = metadata.text(_ARCHITECTURE)
    keys = metadata.under(name)
    if name == "gptoss":
        return {"gpt-oss.rope.scaling.type": "yarn"}
    is_ollamas = _GEMMA3_EPSILON not in keys or any(key in keys for key in _GEMMA3_KEYS)
    if name != "gemma3" or not is_ollamas:
        return {}
    found: dict[str, Any] = {_GEMMA3_EPSILON: 1e-6, "rope.freq_base": 1e6}
    if keys.count("context_length") >= _GEMMA3_LONG_CONTEXT:
        found |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    named = {f"{name}.{key}": value for key, value in found.items()}
    return named | {"tokenizer.chat_template": _GEMMA3_TEMPLATE}


def _tokenizer(metadata: Metadata, architecture: str) -> dict[str, str]:
    """The keys that a file lacks, or has wrong, of the kind of its tokenizer."""
    keys = metadata.under("tokenizer.ggml")
    kind, splitting = keys.text("model", ""), keys.text("pre", "")
    if (kind, splitting) == ("llama", "gemma4") and "merges" in keys:
        return {"tokenizer.ggml.model": "gemma4"}
    if kind != "gpt2" or splitting not in ("", "default") or "tokens" not in keys:
        return {}
    if _LLAMA3_TOKENS.intersection(keys.texts("tokens")) == _LLAMA3_TOKENS:
        return {_SPLITTING: "llama-bpe"}
    usual = (name for pattern, name in _SPLITTINGS.items() if re.fullmatch(pattern, architecture))
    return {_SPLITTING: next(usual, "default")}
