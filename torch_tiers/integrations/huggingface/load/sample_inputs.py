"""The largest inputs that a batch and a context allow a model, without their data."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers.loading.config_sizes import setting
from torch_tiers.loading.footprint.dry_run import NeedsData

_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_ctx")
_SPECIAL_TOKENS = ("pad", "bos", "eos", "image", "video", "audio")
# The usual input, for convolutional models whose config gives no size.
_IMAGE_SIDE = 224


def sample_inputs(
    model: Any, batch: int, tokens: int, cached: int = 0, *, has_labels: bool = False
) -> dict[str, Any]:
    """Keyword arguments for a pass of `tokens`, after `cached`. Only tokens serve as labels.

    A language model that also takes pictures gets none here: see `sample_pictures`.
    """
    takes = inspect.signature(model.forward).parameters
    config, main = model.config, model.main_input_name
    length = allowed_tokens(model, cached + tokens)
    inputs: dict[str, Any] = {}
    is_paired = bool(getattr(config, "is_encoder_decoder", False)) and "decoder_input_ids" in takes
    if "input_ids" in takes and (main == "input_ids" or not is_paired):
        inputs["input_ids"] = _token_ids(config, batch, length if is_paired else length - cached)
        if "attention_mask" in takes:
            mask = inputs["attention_mask"] = torch.ones(batch, length, dtype=torch.int64)
            mask[1:, 0] = int(length == 1)  # Padding has the mask written out for every pair.
    if main in ("input_values", "input_features"):
        inputs[main] = _sound(model, batch, tokens)
    elif "pixel_values" in takes and (main == "pixel_values" or not model.can_generate()):
        inputs["pixel_values"] = sample_pictures(model, batch)
    if not inputs:
        raise NeedsData(f"its config does not give the shape of {main}")
    if is_paired:
        inputs["decoder_input_ids"] = _token_ids(config, batch, length - cached)
    targets = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    predicts = targets is not None and model.get_output_embeddings() is not None
    if has_labels and predicts and "labels" in takes:
        inputs["labels"] = targets
    return inputs


def sample_pictures(model: Any, *counts: int) -> Tensor:
    """Pictures of the config's size, as many as `counts` in each leading dimension."""
    config = model.config
    parts = (getattr(config, name, None) for name in ("vision_config", "encoder"))
    config = next(filter(None, parts), config)
    side = setting(config, "image_size", default=_IMAGE_SIDE)
    sides = getattr(config, "image_size", None)
    sides = sides if isinstance(sides, (list, tuple)) else (side, side)
    frames = [setting(config, "num_frames")] if setting(config, "num_frames") else []
    channels = setting(config, "num_channels", "in_channels", default=3)
    return torch.empty(*counts, *frames, channels, *sides, dtype=model.dtype, device="meta")


def _sound(model: Any, batch: int, frames: int) -> Tensor:
    """Waves that give `frames` after the convolutions, or a spectrogram of the config's length."""
    config = getattr(model.config, "encoder", None) or model.config
    bins = setting(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    if not bins:
        shape = [frames * setting(config, "inputs_to_logits_ratio", default=1)]
    elif setting(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        # Whisper takes a fixed length, which its convolutions halve.
        shape = [bins, 2 * config.max_source_positions]
    else:
        frames *= setting(config, "subsampling_factor", default=1)
        shape = [setting(config, "max_length", default=frames), bins]
    return torch.empty(batch, *shape, dtype=model.dtype, device="meta")


def _token_ids(config: Any, batch: int, length: int) -> Tensor:
    """An ordinary token, and the end of the text last, which some heads look for."""
    configs = config, config.get_text_config()
    names = [f"{kind}_token_id" for kind in _SPECIAL_TOKENS]
    special = [getattr(each, name, None) for each in configs for name in names]
    ordinary = next(token for token in range(len(special) + 1) if token not in special)
    ids = torch.full((batch, length), ordinary)
    if isinstance(end := getattr(configs[1], "eos_token_id", None), int):
        ids[:, -1] = end
    return ids


def allowed_tokens(model: Any, context: int) -> int:
    """Only a table of positions is a hard limit: rotary and relative ones run on past theirs."""
    config = model.config.get_text_config(decoder=True)
    limit = setting(config, *_POSITION_LIMITS, default=context)
    vocab = setting(config, "vocab_size")
    tables = (part.num_embeddings for part in model.modules() if isinstance(part, nn.Embedding))
    has_table = any(limit <= rows <= limit + 2 and rows != vocab for rows in tables)
    return min(context, limit) if has_table else context
