"""End tokens and sampling settings, between a generation config and a file's keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import transformers

from torch_tiers.checkpoints.gguf.metadata import Metadata
from torch_tiers.errors import FormatError

_TOKENS, _SAMPLING = "tokenizer.ggml", "general.sampling"
_OWN = "torch_tiers.generation"
"""What llama.cpp takes from its caller, or infers, and so has no key for."""

# llama.cpp stops at the token of each of these roles, and at any that is spelled as one of _ENDS.
_ROLES = "eos", "eot", "eom", "fim_sep", "fim_rep", "fim_pad"
_ENDS = frozenset(
    {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end|>", "<|return|>", "<|call|>"}
    | {
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|eot|>",
        "<eos>",
        "<turn|>",
        "<|tool_response>",
        "[e~[",
    }
    | {"<\uff5cend\u2581of\u2581sentence\uff5c>"}
)
_KEYS = {"top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_KEYS |= {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
# transformers' defaults and its order. llama.cpp has others.
_RANDOM = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_ORDER = "penalties;temperature;top_k;top_p;min_p"
_LENGTHS = "max_length", "max_new_tokens"
_KEPT = {*_KEYS, *_LENGTHS, "do_sample", "suppress_tokens", "eos_token_id"}
# These change how an answer is computed or returned, and none of its tokens.
_HARMLESS = (
    *("_", "transformers_version", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_", "max_cache_len", "compile_", "disable_compile", "low_memory"),
    *("continuous_batching", "prefill_chunk_size", "max_time", "output_", "return_dict"),
    *("assistant_", "is_assistant", "num_assistant", "target_lookbehind", "speculation_type"),
    *("use_mtp", "prompt_lookup", "max_matching_ngram_size", "num_return_sequences"),
    *("renormalize_logits", "remove_invalid_values", "early_stopping", "length_penalty"),
)
_OFF_AT_ONE = {"num_beams", "num_beam_groups", "typical_p", "guidance_scale"}
_OFF_AT_ONE |= {"encoder_repetition_penalty"}


def read_generation_config(metadata: Metadata, fields: Mapping[str, Any]) -> Any:
    """`fields` are the settings of the model's config."""
    keys, own = metadata.under(_SAMPLING), metadata.under(_OWN)
    found = {name: keys.number(key, None) for name, key in _KEYS.items() if name != "top_k"}
    found["top_k"] = max(keys.count("top_k", least=-1), 0) if "top_k" in keys else None
    if found["temperature"] == 0:
        found |= {"do_sample": False, "temperature": own.number("temperature", None)}
    elif any(found[name] is not None for name in _RANDOM):
        found["do_sample"] = True
    found |= {name: own.count(name, None) for name in _LENGTHS}
    found |= {name: fields[name] for name in ("bos_token_id", "pad_token_id")}
    found["min_p"] = found["min_p"] or None
    size = fields["vocab_size"]
    tokens = {
        "eos_token_id": _read_ends(metadata),
        "suppress_tokens": metadata.under(_TOKENS).whole_numbers("suppress_tokens"),
    }
    found |= {name: [x for x in ids if 0 <= x < size] or None for name, ids in tokens.items()}
    return transformers.GenerationConfig(**{k: x for k, x in found.items() if x is not None})


def sampling_keys(config: Any, context: int) -> dict[str, Any]:
    """Raises for a setting that changes the answer and that llama.cpp reads from no key."""
    if config is None:
        return {}
    for name in vars(transformers.GenerationConfig()).keys() - _KEPT:
        value = getattr(config, name, None)
        is_off = value == 1 if name in _OFF_AT_ONE else not (value or name.endswith("_id"))
        if not (value is None or is_off or name.startswith(_HARMLESS)):
            raise FormatError(
                f"This model generates with {name}={value!r}, which GGUF cannot hold. Take it out "
                "of the generation config, or write a folder instead."
            )
    given = {name: value for name in _KEYS if (value := getattr(config, name)) is not None}
    own = {name: value for name in _LENGTHS if (value := getattr(config, name))}
    if config.do_sample:
        given = _RANDOM | given
    elif given or config.do_sample is not None:
        own |= {"temperature": float(given["temperature"])} if "temperature" in given else {}
        given["temperature"] = 0.0
    keys: dict[str, Any] = {
        _KEYS[name]: max(int(x), 0) if name == "top_k" else float(x) for name, x in given.items()
    }
    keys |= {"sequence": _ORDER} if config.do_sample else {}
    keys |= {"penalty_last_n": context} if "repetition_penalty" in given else {}
    named = {f"{_SAMPLING}.{key}": value for key, value in keys.items()}
    if config.suppress_tokens:
        named[f"{_TOKENS}.suppress_tokens"] = list(config.suppress_tokens)
    return named | {f"{_OWN}.{key}": value for key, value in own.items()}


def with_ends(keys: Mapping[str, Any], ends: Sequence[int]) -> dict[str, Any]:
    """A tokenizer's keys, with roles that make llama.cpp stop at each of `ends`."""
    first, *others = roles = [f"{_TOKENS}.{role}_token_id" for role in _ROLES]
    found = {key: x for key, x in keys.items() if key not in others or x in ends}
    tokens = keys.get(f"{_TOKENS}.tokens", [])
    spelled = _spelled_ends(tokens)
    taken = {found[role] for role in roles if role in found}
    free = [role for role in roles if role not in found]
    left = [end for end in ends if end not in taken and (end not in spelled or first in free)]
    if len(left) > len(free):
        raise FormatError(
            f"This model has {len(ends)} end tokens, and GGUF can make llama.cpp stop at only "
            f"{len(ends) - len(left) + len(free)} of them. List fewer as eos_token_id in the "
            "generation config, or write a folder instead."
        )
    if any(tokens[end] == "<|end|>" for end in ends if tokens and end not in spelled):
        raise FormatError(
            "This model stops at <|end|>, which llama.cpp never does where there is a <|return|>. "
            "Write a folder instead."
        )
    found |= dict(zip(free, left, strict=False))
    return found | ({f"{_OWN}.end_token_ids": list(ends)} if ends else {})


def _read_ends(metadata: Metadata) -> list[int]:
    keys = metadata.under(_TOKENS)
    roles = [keys.count(f"{role}_token_id", -1, least=-1, most=2**32) for role in _ROLES]
    if listed := metadata.under(_OWN).whole_numbers("end_token_ids"):
        return list(dict.fromkeys(listed + roles))
    spelled = _spelled_ends(keys.texts("tokens")) if "tokens" in keys else []
    # Only Ollama writes this list.
    return list(dict.fromkeys(roles + keys.whole_numbers("eos_token_ids") + spelled))


def _spelled_ends(tokens: Any) -> list[int]:
    ends = {text: index for index, text in enumerate(tokens) if text in _ENDS}
    if ends.keys() >= {"<|return|>", "<|call|>"}:
        # There it ends only a part of the answer, such as the reasoning.
        ends.pop("<|end|>", None)
    return list(ends.values())
