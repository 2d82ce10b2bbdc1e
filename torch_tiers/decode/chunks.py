"""Cuts one call of a decoder stack into calls on a few tokens each, and joins their outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers.decode.call_hints import hinting, hints, main_input
from torch_tiers.memory.heap import trim_heap
from torch_tiers.tiers.module.offload import RemovableMixin

CACHE_NAMES = "cache", "past_key_values", "cache_params"
# By name, the dimension that counts an argument's tokens.
_TOKEN_DIMENSIONS = {
    **dict.fromkeys(("input_ids", "inputs_embeds", "per_layer_inputs"), 1),
    **dict.fromkeys(("position_ids", "cache_position", "token_type_ids", "mm_token_type_ids"), -1),
}
# These reach a stack, which does nothing with them.
_UNREAD = "num_items_in_batch", "shift_labels", "labels", "logits_to_keep"
_WHOLE_OUTPUTS = "output_attentions", "output_router_logits"
_SETTINGS = (bool, int, float, str, type(None))


def why_whole(options: Mapping[str, Any], config: Any, past: int) -> str | None:
    """The reason, if chunks might not give what the whole call gives."""
    tokens = main_input(options).shape[1]
    for name in _WHOLE_OUTPUTS:
        if asks_for(name, options, config):
            return f"{name} is on"
    if options.get("is_causal", getattr(config, "is_causal", None)) is False:
        return "attention is not causal"
    for name, value in options.items():
        if isinstance(value, _SETTINGS) or name in CACHE_NAMES or name in _UNREAD:
            continue
        if isinstance(value, (dict, list, tuple)) and not value:
            continue
        if name == "attention_mask":
            if not isinstance(value, Tensor) or value.shape[1:] != (past + tokens,):
                return "the mask is not one flag for each token"
        elif name not in _TOKEN_DIMENSIONS or not isinstance(value, Tensor):
            return f"the argument {name} is given"
        elif value.shape[_TOKEN_DIMENSIONS[name]] != tokens:
            return f"{name} is not as long as the input"
    return None


def is_packed(options: Mapping[str, Any]) -> bool:
    """Whether a row holds several sequences. transformers parts them only without a cache."""
    positions = options.get("position_ids")
    if options.get("attention_mask") is not None or not isinstance(positions, Tensor):
        return False
    return bool((positions.diff() != 1).any())


def asks_for(name: str, options: Mapping[str, Any], config: Any) -> bool:
    given = options.get(name)
    return bool(getattr(config, name, False) if given is None else given)


def run_in_chunks(
    run: Callable[..., Any], options: Mapping[str, Any], size: int, past: int, kept: int
) -> Any:
    """`options` hold a cache. With `kept`, the output has only so many of the last tokens."""
    tokens, positions = main_input(options).shape[1], options.get("position_ids")
    first = max(tokens - kept, 0) if kept else 0
    last: Tensor | None = None
    layers: list[Tensor | None] = []
    with hinting(last_position=past + tokens - 1 if positions is None else int(positions.max())):
        for start in range(0, tokens, size):
            stop = min(start + size, tokens)
            output = None  # Or it would live on beside the next.
            output = run(**_cut(options, start, stop, past))
            trim_heap()  # Each chunk's mask is longer than the last, and fits none of its holes.
            last = _put(last, output.last_hidden_state, start - first, tokens - first)
            if (states := output.get("hidden_states")) is not None:
                pairs = zip(layers or [None] * len(states), states, strict=True)
                layers = [_put(whole, part, start, tokens) for whole, part in pairs]
    assert output is not None
    output.last_hidden_state = last
    if layers:
        output.hidden_states = tuple(layers)
    return output


def _cut(options: Mapping[str, Any], start: int, stop: int, past: int) -> dict[str, Any]:
    chunk = dict(options)
    for name, dimension in _TOKEN_DIMENSIONS.items():
        if chunk.get(name) is not None:
            chunk[name] = chunk[name].narrow(dimension, start, stop - start)
    if chunk.get("attention_mask") is not None:
        chunk["attention_mask"] = chunk["attention_mask"][:, : past + stop]
    return chunk


def _put(whole: Tensor | None, part: Tensor | None, start: int, tokens: int) -> Tensor | None:
    """Writes a chunk's states from token `start` on. Those before token 0 are dropped."""
    if part is None or (stop := start + part.shape[1]) <= 0:
        return whole
    if whole is None:
        whole = part.new_empty((len(part), tokens, *part.shape[2:]))
    whole[:, max(start, 0) : stop] = part[:, max(-start, 0) :]
    return whole


def follows_length(module: nn.Module) -> bool:
    """Whether it is a rotary embedding whose frequencies depend on a call's greatest position."""
    kinds = vars(module).get("rope_type", ())
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    return any(kind == "longrope" or "dynamic" in kind for kind in kinds)


class WholeLengthRotation(RemovableMixin, nn.Module):
    """Gives a chunk the frequencies of its whole prompt, by showing it one more position."""

    def forward(self, /, x: Any, position_ids: Any = None, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or hints.last_position is None:
            return super().forward(x, position_ids, *args, **kwargs)
        longer = nn.functional.pad(position_ids, (0, 1), value=hints.last_position)
        angles = super().forward(x, longer, *args, **kwargs)
        if isinstance(angles, Tensor):
            return angles[..., :-1, :]
        return tuple(each[..., :-1, :] for each in angles)
