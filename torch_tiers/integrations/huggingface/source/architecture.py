"""The blocks of a transformers model, and how many positions pass through each."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import transformers
from torch import nn
from transformers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from torch_tiers._base import transformers_private

_CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_POOLS = (nn.MaxPool2d, nn.AvgPool2d)
_POSITION_LIMITS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_ctx")
# The usual input, for convolutional models whose config gives no size.
_IMAGE_SIDE = 224


@dataclass(frozen=True)
class Tower:
    """An encoder or a decoder: a stack of blocks over one kind of input.

    For one sample, `positions` enter the first block, and `maps` has the elements that each
    convolution reads and writes.
    """

    module: nn.Module
    config: Any
    blocks: list[nn.Module]
    positions: int
    maps: dict[nn.Module, tuple[int, int]]
    is_text: bool


def setting(config: Any, *names: str, default: int = 0) -> int:
    """The first of these attributes that is a positive number; of a list, the largest."""
    for name in names:
        value = getattr(config, name, None)
        value = max(value, default=0) if isinstance(value, (list, tuple)) else value
        if isinstance(value, int) and value > 0:
            return int(value)
    return default


def projections(module: nn.Module) -> Iterator[tuple[str, int, int]]:
    """The name, input width and output width of each linear layer."""
    for name, child in module.named_modules():
        if isinstance(child, nn.Linear):
            yield name, child.in_features, child.out_features
        elif isinstance(child, Conv1D):
            yield name, child.nx, child.nf


def towers(model: nn.Module, context: int) -> list[Tower]:
    """Each part of the model that has blocks of its own; the whole model if none has."""
    found: dict[nn.Module, list[nn.Module]] = {}
    marked = transformers_private.block_class_names(model)
    _collect(model, model, marked, found)
    return [_tower(owner, blocks, context) for owner, blocks in (found or {model: [model]}).items()]


def _collect(
    module: nn.Module, owner: nn.Module, marked: set[str], found: dict[nn.Module, list[nn.Module]]
) -> None:
    def is_marked(part: nn.Module) -> bool:
        return isinstance(part, GradientCheckpointingLayer) or type(part).__name__ in marked

    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    for child in module.children():
        listed = isinstance(module, nn.ModuleList) and any(p.ndim > 1 for p in child.parameters())
        if listed and (is_marked(child) or not any(map(is_marked, child.modules()))):
            found.setdefault(owner, []).append(child)
        else:
            _collect(child, owner, marked, found)


def _tower(module: Any, blocks: list[nn.Module], context: int) -> Tower:
    config = module.config
    inner = [m for m in module.modules() if isinstance(m, transformers.PreTrainedModel)][1:]
    foreign = {part for model in inner for part in model.modules()}
    own = [part for part in module.modules() if part not in foreign]
    vocab = setting(config, "vocab_size", default=2**62)
    is_text = any(isinstance(part, nn.Embedding) and part.num_embeddings >= vocab for part in own)
    convs = [part for part in own if isinstance(part, _CONVS)]
    if is_text or not convs:
        patch, side = setting(config, "patch_size"), setting(config, "image_size")
        patches = (side // patch) ** 2 + 1 if patch and side and not is_text else 0
        return Tower(module, config, blocks, patches or _allowed(config, own, context), {}, is_text)
    if isinstance(convs[0], nn.Conv1d):
        frames = setting(config, "max_source_positions", default=context)
        maps = _feature_maps(own, frames * math.prod(conv.stride[0] for conv in convs))
        return Tower(module, config, blocks, frames, maps, False)
    side = setting(config, "image_size", "max_length", default=_IMAGE_SIDE)
    maps = _feature_maps(own, side**2 * setting(config, "num_frames", default=1))
    added = 2 + setting(config, "num_register_tokens") + setting(config, "num_detection_tokens")
    positions = maps[convs[0]][1] // convs[0].out_channels + added
    return Tower(module, config, blocks, positions, maps, False)


def _allowed(config: Any, modules: list[nn.Module], context: int) -> int:
    """Only a table of positions is a hard limit: rotary and relative ones run on past theirs."""
    limit = setting(config, *_POSITION_LIMITS, default=context)
    tables = (part.num_embeddings for part in modules if isinstance(part, nn.Embedding))
    vocab = setting(config, "vocab_size")
    has_table = any(limit <= rows <= limit + 2 and rows != vocab for rows in tables)
    return min(context, limit) if has_table else context


def _feature_maps(modules: list[nn.Module], positions: int) -> dict[nn.Module, tuple[int, int]]:
    """Follows the strides. A convolution is taken to read the latest map with its channels."""
    maps: dict[nn.Module, tuple[int, int]] = {}
    latest: dict[int, int] = {}
    channels = 0
    for part in modules:
        if isinstance(part, _POOLS) and channels and len(maps) == 1:
            stride = part.stride
            latest[channels] //= stride**2 if isinstance(stride, int) else math.prod(stride)
        elif isinstance(part, _CONVS):
            read = latest.get(part.in_channels, positions)
            channels = part.out_channels
            latest[channels] = math.ceil(read / math.prod(part.stride))
            # What comes from no earlier convolution is at most as fine as the first one's output.
            positions = positions if maps else latest[channels]
            maps[part] = (read * part.in_channels, latest[channels] * channels)
    return maps
