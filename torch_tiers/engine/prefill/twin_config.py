"""Shrinks a language model's config, and keeps what kind of model it describes.

Sizes are told by their names. Any other large number is taken for a length past which something
changes, such as a window, and becomes short, so that a short prompt gets past it too.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

HEAD_WIDTH = 16
_EXPERTS = 4
# An indexer sums ReLUs over its heads. With few, many keys tie at 0, and which of those are picked
# depends on the length of the call.
_INDEXER_HEADS = 32
_LAYER_COUNT = re.compile(r"(n|num)_(hidden_)?layers?|decoder_layers")
# Names of tokens, and counts and places of layers.
_KEPT = re.compile(r".*(token_id|token_index|_ids?|_idxs?|_offset|seed|pattern)|.*layers?(_.*)?")
_POSITION_LIMIT = re.compile(r"max_(position_embeddings|seq_len|target_positions)|n_positions")


@dataclass(frozen=True)
class TwinSize:
    heads: int = 2
    vocab: int = 128
    length: int = 8
    """Of windows and their like."""
    positions: int = 32
    """The limit of positions. A table of them must cover the prompt, and other models run on."""
    layers: int | None = None
    """Only so many of the first layers, or else all."""


def layer_count(settings: Mapping[str, Any]) -> int:
    counts = (value for name, value in settings.items() if _LAYER_COUNT.fullmatch(name))
    return max((count for count in counts if type(count) is int), default=0)


def shrink(settings: Mapping[str, Any], size: TwinSize) -> dict[str, Any]:
    """Takes and gives what a config's `to_dict` does.

    >>> shrink({"hidden_size": 4096, "sliding_window": 1024, "rms_norm_eps": 1e-6}, TwinSize())
    {'hidden_size': 32, 'sliding_window': 8, 'rms_norm_eps': 1e-06}
    """
    layers = layer_count(settings)
    kept = min(size.layers or layers, layers)
    return _shrink(settings, settings, size, layers, kept)


def _shrink(
    part: Mapping[str, Any], settings: Mapping[str, Any], size: TwinSize, layers: int, kept: int
) -> dict[str, Any]:
    settings = {**settings, **part}  # A layer's own settings go before the model's.
    rules = _rules(settings, size)

    def shrunk(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            if name == "per_layer_config":
                value = {key: each for key, each in value.items() if int(key) < kept}
            return _shrink(value, settings, size, layers, kept)
        if isinstance(value, (list, tuple)):
            if name.endswith("rope_section"):
                return _sections(settings, value)
            if name in ("short_factor", "long_factor"):
                return value[-_rotary_pairs(settings, len(value)) :]
            return [
                shrunk(name, each) for each in (value[:kept] if len(value) == layers else value)
            ]
        if name == "partial_rotary_factor" and _is_rotated_share(settings, value):
            return 0.5  # The twin's two parts are equally wide.
        if type(value) is not int or value <= 0:
            return value
        if _LAYER_COUNT.fullmatch(name):
            return min(value, kept)
        for pattern, small in rules:
            if re.fullmatch(pattern, name):
                return small(value) if callable(small) else small
        return value if _KEPT.fullmatch(name) else min(value, size.length)

    return {name: shrunk(str(name), value) for name, value in part.items()}


def _rules(settings: Mapping[str, Any], size: TwinSize) -> list[tuple[Any, Any]]:
    """For the first pattern that a name matches, the new number or how it follows from the old."""
    heads, width = size.heads, size.heads * HEAD_WIDTH
    old_heads = settings.get("num_attention_heads", 1)
    # Latent attention joins a rotated and a plain part of each head.
    joined = (settings.get("qk_rope_head_dim") or 0) + (settings.get("qk_nope_head_dim") or 0)
    expansion = settings.get("mamba_expand") or settings.get("expand") or 2
    return [
        (r"pad(ding)?_(token_id|index)", lambda old: old if old < size.vocab else 0),
        (r".*vocab(ulary)?_size(_per_layer_input|_base)?", size.vocab),
        (_POSITION_LIMIT, size.positions),
        (r"original_max_position_embeddings", 2 * size.length),
        (r"index(er)?_(n|num)_heads", _at_most(_INDEXER_HEADS)),
        (r"(n_mamba|mamba_n|mamba_num)_heads", int(expansion * heads)),
        (r"num_heads", int(expansion * heads) if "expand" in settings else heads),
        (r"attention_hidden_size", lambda old: width * old // settings["hidden_size"]),
        (
            r"attention_head_dim",
            lambda old: HEAD_WIDTH * old * old_heads // settings["hidden_size"],
        ),
        (r"mamba_d_ssm", int(expansion * width)),
        (
            r".*(key_value|kv|kv_n)_heads",
            lambda old: heads if old == old_heads else min(old, heads // 2),
        ),
        (r"(.*_)?(heads?|heads_per_layer)(?<!d_head)(?<!dim_head)", heads),
        (r"(qk_)?head_dim", lambda old: HEAD_WIDTH * (2 if old == joined else 1)),
        (r".*(head_?dim|d_head|dim_head|head_size)|kv_channels|d_kv", HEAD_WIDTH),
        (r"rotary_dim", HEAD_WIDTH // 2),
        (r".*(experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|shared_experts)", _at_most(2)),
        (r".*(experts|expert_num)", _at_most(_EXPERTS)),
        (r".*groups?", 1),
        (r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|expert_dim)|d_?ff|[nd]_inner", 2 * width),
        (r".*(hidden_size.*|embed(ding)?_(dim|size)|proj_dim|_width)(?<!conv1d_width)", width),
        (r"d_model|n_embd|emb_dim|.*lora_rank", width),
    ]


def _is_rotated_share(settings: Mapping[str, Any], factor: float | None) -> bool:
    """Whether it gives the rotated one of the two parts of a latent attention's head."""
    rotated, plain = (settings.get(f"qk_{part}_head_dim") for part in ("rope", "nope"))
    return bool(factor and rotated and plain and round(factor * (rotated + plain)) == rotated)


def _at_most(most: int) -> Any:
    return lambda old: min(old, most)


def _rotary_pairs(settings: Mapping[str, Any], old_pairs: int) -> int:
    """As large a share of the small head as `old_pairs` is of the real one."""
    width = settings.get("qk_rope_head_dim") or settings.get("head_dim")
    width = width or settings["hidden_size"] // settings["num_attention_heads"]
    return int(max(old_pairs * HEAD_WIDTH // width, 1))


def _sections(settings: Mapping[str, Any], old: Any) -> list[int]:
    """How the rotated pairs are shared out among time, height and width."""
    pairs = _rotary_pairs(settings, sum(old))
    share = max(pairs // len(old), 1)
    # Sections that are as long as each other stay so, and an odd one takes the rest.
    odd = min(range(len(old)), key=lambda index: old.count(old[index]))
    return [pairs - share * (len(old) - 1) if index == odd else share for index in range(len(old))]
