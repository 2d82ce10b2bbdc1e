"""Cuts one call of a decoder stack into calls on a few tokens each, and joins their outputs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers._base import transformers_private
from torch_tiers._base.mixins import add_mixin, original_class
from torch_tiers.engine.prefill.call_hints import hinting, hints, main_input
from torch_tiers.memory.heap import trim_heap
from torch_tiers.tiers.module.materialize import RemovableMixin

CACHE_NAMES = "cache", "past_key_values", "cache_params"
WHOLE_OUTPUTS = "output_attentions", "output_router_logits"
PICTURE_TOKENS, PICTURE_STATES = "visual_pos_masks", "deepstack_visual_embeds"
"""A flag for each token, and for some of the layers a row to add to each flagged token."""
TOKEN_MARKS = "token_type_ids", "mm_token_type_ids", PICTURE_TOKENS
# By name, the dimension that counts an argument's tokens.
_TOKEN_DIMENSIONS = {
    **dict.fromkeys(("input_ids", "inputs_embeds", "per_layer_inputs"), 1),
    **dict.fromkeys(("position_ids", "cache_position", *TOKEN_MARKS), -1),
}
# These are the loss's, and only pass through a stack.
_FOR_LOSS = "num_items_in_batch", "shift_labels", "labels"
_UNDERSTOOD = {
    *(*CACHE_NAMES, *_FOR_LOSS, PICTURE_STATES),
    *("use_cache", "return_dict", "output_hidden_states", "logits_to_keep"),
}


@functools.cache
def argument_names(cls: Any) -> tuple[str, ...]:
    found = list(inspect.signature(cls.forward).parameters.values())[1:]
    return tuple(each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD)


def cache_argument(module: nn.Module) -> str:
    """The argument of its forward that takes the cache, or "" without one."""
    return next((n for n in CACHE_NAMES if n in argument_names(original_class(module))), "")


def text_decoder(model: Any) -> Any:
    """The innermost part that takes text: without a head, and without encoders of pictures."""
    inner = model.get_decoder() if transformers_private.is_model(model) else model
    if inner is model and transformers_private.is_model(model) and model.can_generate():
        # `base_model_prefix` does not always name the part under the head.
        parts = [part for part in model.children() if transformers_private.is_model(part)]
        inner = parts[0] if len(parts) == 1 else model
    if inner is model or not isinstance(inner, nn.Module) or not cache_argument(inner):
        return model
    return text_decoder(inner)


def why_whole(options: Mapping[str, Any], config: Any, past: int) -> str | None:
    """The reason, if the call cannot be cut or has an argument that no probe has tried."""
    tokens = main_input(options).shape[1]
    for name in WHOLE_OUTPUTS:
        if asks_for(name, options, config):
            return f"{name} is on"
    if options.get("is_causal") is False:
        return "attention is not causal"
    for name, value in options.items():
        if value is None or value is False or name in _UNDERSTOOD:
            continue
        if isinstance(value, (dict, list, tuple)) and not value:
            continue
        if name == "attention_mask":
            if not isinstance(value, Tensor) or value.shape[1:] != (past + tokens,):
                return "the mask is not one flag for each token"
            if value.max() > 1:
                return "sequences are packed into one row"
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
    run: Callable[..., Any],
    options: Mapping[str, Any],
    spans: Sequence[tuple[int, int]],
    past: int,
    kept: int,
) -> Any:
    """`options` hold a cache. With `kept`, the output has only so many of the last tokens."""
    tokens, positions = main_input(options).shape[1], options.get("position_ids")
    first = max(tokens - kept, 0) if kept else 0
    last: Tensor | None = None
    layers: list[Tensor | None] = []
    is_trimmed = False
    last_position = past + tokens - 1 if positions is None else int(positions.max())
    with hinting(last_position=max(last_position, hints.last_position or 0)):
        for start, stop in spans:
            output = None  # Or it would live on beside the next.
            output = run(**_cut(options, start, stop, past))
            trim_heap()  # Each chunk's mask is longer than the last, and fits none of its holes.
            # Some stacks give only the last `logits_to_keep` rows of a call.
            is_trimmed |= output.last_hidden_state.shape[1] < stop - start
            last = _put(last, output.last_hidden_state, stop - first, tokens - first)
            if (states := output.get("hidden_states")) is not None:
                pairs = zip(layers or [None] * len(states), states, strict=True)
                layers = [_put(whole, part, stop, tokens) for whole, part in pairs]
    assert output is not None and last is not None
    output.last_hidden_state = last[:, -options["logits_to_keep"] :] if is_trimmed else last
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
    if isinstance(chunk.get("logits_to_keep"), Tensor):
        chunk["logits_to_keep"] = 0  # It names rows of the whole prompt, which the head picks.
    if chunk.get(PICTURE_STATES) is not None:
        columns = options[PICTURE_TOKENS].nonzero()[:, 1]
        is_inside = (start <= columns) & (columns < stop)
        chunk[PICTURE_STATES] = [rows[is_inside] for rows in chunk[PICTURE_STATES]]
    return chunk


def _put(whole: Tensor | None, part: Tensor | None, stop: int, tokens: int) -> Tensor | None:
    """Writes a chunk's states up to token `stop`. Those before token 0 are dropped."""
    if part is None or stop <= 0:
        return whole
    start = stop - part.shape[1]
    if whole is None:
        whole = part.new_empty((len(part), tokens, *part.shape[2:]))
    whole[:, max(start, 0) : stop] = part[:, max(-start, 0) :]
    return whole


def follows_length(module: nn.Module) -> bool:
    """Whether it is a rotary embedding whose frequencies depend on a call's greatest position."""
    kinds = vars(module).get("rope_type", ())
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    return any(kind == "longrope" or "dynamic" in kind for kind in kinds)


def usual_length(model: nn.Module) -> int | None:
    """The length past which a sequence's angles depend on that length, if there is one."""
    lengths = []
    for part in filter(follows_length, model.modules()):
        rope = vars(part)["config"].rope_parameters
        for own in rope.values() if isinstance(part.rope_type, dict) else [rope]:
            if (kind := (own or {}).get("rope_type", "")) == "longrope":
                lengths.append(own["original_max_position_embeddings"])
            elif "dynamic" in kind:
                lengths.append(part.original_max_seq_len)
    return min(lengths, default=None)


def forget_longest(model: nn.Module) -> None:
    """A dynamic rotation keeps the frequencies of the longest call, until it meets a short one."""
    for part in filter(follows_length, model.modules()):
        kinds: Any = part.rope_type
        start = torch.zeros(1, 1, dtype=torch.long, device=next(part.buffers()).device)
        for kind in kinds if isinstance(kinds, dict) else [None]:
            part(start.float(), start, *[kind] * (kind is not None))


def rotate_by_whole_length(model: nn.Module) -> None:
    for part in filter(follows_length, model.modules()):
        add_mixin(part, WholeLengthRotation)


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
