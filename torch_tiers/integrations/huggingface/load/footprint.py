"""The memory that a model needs beside its weights, estimated from its shapes.

Each count below is of the tensors that transformers' eager code keeps alive at once. Stages that
follow one another (attention, the MLP, the head) count by their maximum, not their sum.
"""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torch_tiers._base import transformers_private
from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface.source.architecture import (
    Tower,
    projections,
    setting,
    towers,
)

_FP32 = 4
_LOSS_CHUNK_BYTES = 32 * MiB
# Top-p sampling holds the last logits, their sorted copy, int64 indices, a softmax and a sum.
_SAMPLING_BYTES_PER_TOKEN = 10 * _FP32
# Tiles of fused attention and packed panels of a matrix product, for each thread.
_KERNEL_BYTES = MiB
_ONE_STEP_ACTIVATIONS = ("silu", "swish", "relu", "gelu", "gelu_pytorch_tanh")


@dataclass(frozen=True)
class Footprint:
    """`kv_bytes + activation_bytes` is the peak. The last two fields are for training only.

    `block_bytes` is what the largest block saves for backward when it is not checkpointed, and
    `blocks` is how many there are.
    """

    kv_bytes: int
    activation_bytes: int
    block_bytes: int = 0
    blocks: int = 0


@dataclass(frozen=True)
class _Block:
    """Bytes for one sample: its input, its cache, its peak in inference, and what it saves."""

    input_bytes: int
    kv_bytes: int
    peak_bytes: int
    saved_bytes: int


def footprint(
    model: Any, *, batch: int, context: int, dtype: torch.dtype, training: bool = False
) -> Footprint:
    """The peak, weights aside, of a forward pass with every logit, or of `generate`.

    `context` counts tokens, or frames of speech after the convolutions, and stops at the end of a
    model's table of positions. An image is of the config's size, one a sample. Beams count as
    batch. With `training`, every block is checkpointed, and the loss is taken in chunks.

    >>> footprint(outline, batch=1, context=256, dtype=torch.float32).kv_bytes  # doctest: +SKIP
    100663296
    """
    for name, value in (("batch", batch), ("context", context)):
        if not isinstance(value, int) or value < 1:
            raise TiersError(f"{name}={value!r} is not a whole number of 1 or more.")
    parts = towers(model, context)
    size = dtype.itemsize
    longest = max(tower.positions for tower in parts)
    caches = model.can_generate() or bool(getattr(model.config, "use_cache", False))
    kv_bytes = kept_bytes = peak_bytes = block_bytes = count = 0
    for tower in parts:
        blocks = [_block(tower, block, longest, size, training, batch) for block in tower.blocks]
        # Some models run one block many times.
        repeats = max(1, setting(tower.config, "num_hidden_layers") if len(blocks) == 1 else 1)
        count += len(blocks) * repeats
        inputs = [block.input_bytes for block in blocks]
        loose = _loose_maps(tower)
        if caches and tower.is_text:
            kv_bytes += sum(block.kv_bytes for block in blocks)
        # The embeddings and the result outlive the blocks, and an encoder's outlive the encoder.
        kept_bytes += 2 * max(inputs)
        if training:
            kept_bytes += repeats * sum(inputs) + 6 * max(inputs) + 4 * size * sum(loose)
        elif len(parts) > 1 or getattr(tower.config, "use_weighted_layer_sum", False):
            kept_bytes += 0 if tower.is_text else sum(inputs)
        peak_bytes = max(peak_bytes, 4 * size * max(loose, default=0))
        peak_bytes = max(peak_bytes, *(block.peak_bytes for block in blocks))
        block_bytes = max(block_bytes, *(block.saved_bytes for block in blocks))
    head_bytes = _head_bytes(model, parts, batch, size, training)
    fixed_bytes = _KERNEL_BYTES * torch.get_num_threads() + _largest_kernel_bytes(parts, size)
    if training:
        peak_bytes = max(batch * (block_bytes + peak_bytes), head_bytes)
        total_bytes = batch * kept_bytes + peak_bytes + fixed_bytes
        return Footprint(0, total_bytes, batch * block_bytes, count)
    peak_bytes = max(batch * peak_bytes + fixed_bytes, head_bytes)
    return Footprint(batch * kv_bytes, batch * kept_bytes + peak_bytes)


def _loose_maps(tower: Tower) -> list[int]:
    """The sizes of the feature maps outside any block."""
    inside = {part for block in tower.blocks for part in block.modules()}
    return [max(sizes) for conv, sizes in tower.maps.items() if conv not in inside]


def _largest_kernel_bytes(parts: list[Tower], size: int) -> int:
    """oneDNN reorders a convolution's weight into a copy."""
    convs: list[Any] = [conv for tower in parts for conv in tower.maps]
    counts = (c.in_channels // c.groups * c.out_channels * math.prod(c.kernel_size) for c in convs)
    return size * max(counts, default=0)


def _block(
    tower: Tower, block: nn.Module, longest: int, size: int, training: bool, batch: int
) -> _Block:
    config = tower.config
    layers = list(projections(block))
    maps = [max(tower.maps[part]) for part in block.modules() if part in tower.maps]
    map_peak, map_saved = 5 * size * max(maps, default=0), 3 * size * sum(maps)
    if maps and not layers:
        return _Block(size * max(maps), 0, map_peak, map_saved)
    hidden = setting(config, "hidden_size", default=max((n for _, n, _ in layers), default=1))
    tokens = tower.positions
    if tower.maps and hasattr(config, "depths"):
        # Each stage of a pyramid is wider and has fewer positions; the first holds the most.
        stem: Any = next(iter(tower.maps))
        first = stem.out_channels
        hidden = max(first, min((n for _, n, _ in layers), default=first))
        tokens = math.ceil(tokens * first / hidden)
    stream = hidden * size
    norm = 3 * hidden * _FP32
    mlp, mlp_saved = _mlp_bytes(config, block, layers, hidden, size)
    state, scan = _recurrent_bytes(config, block, tokens)
    kv = mixing = scores = shared = 0
    if not state:
        crosses = any("cross" in n or "encoder_attn" in n or "EncDec" in n for n, _, _ in layers)
        keys = max(tokens, longest) if crosses else tokens
        kv, mixing = _attention_widths(config, hidden)
        scores, shared = _score_bytes(tower, block, tokens, keys, size, training, batch)
        kv *= size * (tokens + keys * crosses)
        if getattr(config, "is_encoder_decoder", False) and not crosses and tower.is_text:
            kv *= not any("Attention" in type(part).__name__ for part in block.modules())
        mixing = mixing * size * keys
        scores *= 1 + (crosses and training)
    peak = (
        tokens * 2 * stream
        + max(tokens * max(mlp, norm), mixing + scores, scan + tokens * mlp * bool(state))
        + shared
    )
    norms = sum("Norm" in type(part).__name__ for part in block.modules())
    linear = size * sum(n for name, n, _ in layers if "expert" not in name and n <= hidden)
    saved = tokens * (norms * hidden * (_FP32 + size) + linear + mlp_saved) + mixing + scores + scan
    return _Block(tokens * stream, kv + state, max(peak, map_peak), saved + map_saved)


def _mlp_bytes(
    config: Any, block: nn.Module, layers: list[tuple[str, int, int]], hidden: int, size: int
) -> tuple[int, int]:
    """For one token: the peak of the feed-forward part, and what it saves for backward."""
    inner = max((n for _, n, _ in layers), default=hidden)
    widest = max((n for _, _, n in layers), default=hidden)
    names = ("hidden_act", "hidden_activation", "activation_function", "dense_act_fn")
    activation = next(filter(None, (getattr(config, name, None) for name in names)), None)
    # An activation written in Python, such as GPT-2's, has temporaries of its own.
    simple = activation in _ONE_STEP_ACTIVATIONS
    peak = max((3 if simple else 5) * inner, widest + 2 * inner * (widest > inner)) + hidden
    saved = (4 if simple else 8) * inner
    stacks = [
        p.shape
        for m in block.modules()
        for p in m.parameters(recurse=False)
        if p.ndim == 3 and not hasattr(m, "kernel_size")
    ]
    if stacks:
        routes = setting(config, "num_experts_per_tok", "moe_topk", "top_k", default=2)
        wide = max(shape[1] * shape[2] // hidden for shape in stacks)
        routed = routes * (3 * wide * size + 4 * hidden * _FP32)
        return peak * size + routed, saved * size + routed
    return peak * size, saved * size


def _recurrent_bytes(config: Any, block: nn.Module, tokens: int) -> tuple[int, int]:
    """The state of a state-space block, and the peak of its scan, which runs in fp32."""
    decay = next((p for name, p in block.named_parameters() if name.endswith("A_log")), None)
    if decay is None:
        return 0, 0
    conv = sum(p.numel() for p in block.parameters() if p.ndim == 3 and p.shape[1] == 1)
    if decay.ndim == 2:
        return _FP32 * (decay.numel() + conv), 4 * _FP32 * tokens * decay.numel()
    heads = decay.numel()
    width = setting(config, "mamba_d_head", "mamba_head_dim", "linear_value_head_dim", "head_dim")
    state = setting(config, "mamba_d_state", "ssm_state_size", "linear_key_head_dim", "state_size")
    chunk = setting(config, "mamba_chunk_size", "chunk_size", default=64)
    padded = math.ceil(tokens / chunk) * chunk
    scan = padded * heads * (chunk * (max(width, state) + 5) + 2 * width * state)
    return _FP32 * (heads * width * state + conv), _FP32 * scan


def _heads(config: Any) -> int:
    names = ("num_attention_heads", "num_heads", "decoder_attention_heads", "attention_heads")
    return setting(config, *names, default=1)


def _attention_widths(config: Any, hidden: int) -> tuple[int, int]:
    """For one token: the elements cached, and those alive while attention runs."""
    heads = _heads(config)
    key = setting(config, "qk_head_dim", "head_dim", "d_kv", default=math.ceil(hidden / heads))
    value = setting(config, "v_head_dim", default=key)
    groups = setting(config, "num_key_value_heads", default=heads)
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", 0):
        groups = 1
    # Queries, keys and values, before and after rotation, repeated for each head, and the result.
    return groups * (key + value), heads * (5 * key + 3 * value)


def _score_bytes(
    tower: Tower, block: nn.Module, queries: int, keys: int, size: int, training: bool, batch: int
) -> tuple[int, int]:
    """The score matrices of one attention, and the masks and biases that all blocks share."""
    config = tower.config
    if not any("Att" in type(part).__name__ for part in block.modules()):
        return 0, 0
    if tower.maps and (window := setting(config, "window_size")):
        keys = min(keys, window**2)
    pairs, heads = queries * keys, _heads(config)
    settings = config.to_dict()
    biased = any("relative" in name and value for name, value in settings.items())
    drops = training and any(
        "drop" in name and ("att" in name or name == "dropout_rate") and value
        for name, value in settings.items()
    )
    uneven = setting(config, "v_head_dim") != setting(config, "qk_head_dim")
    # torch's fused CPU kernel has no dropout, and wants keys as wide as values.
    attention = transformers_private.attention_implementation(config)
    fused = attention not in (None, "eager") and not (drops or uneven)
    windowed = setting(config, "sliding_window", "attention_chunk_size", default=keys + 1) <= keys
    causal = any(getattr(part, "is_causal", False) for part in block.modules())
    masked = tower.is_text and (batch > 1 or windowed or not fused or not causal)
    shared = pairs * masked * (size + 1) * (1 + windowed)
    if biased:
        shared += pairs * (2 * heads * size + 4 * torch.int64.itemsize)
    if fused and not (biased and training):
        return 0, shared
    copies = 3 + 2 * drops + biased + bool(getattr(config, "attn_logit_softcapping", None))
    return pairs * heads * copies * _FP32, shared


def _head_bytes(model: Any, parts: list[Tower], batch: int, size: int, training: bool) -> int:
    """The peak of what follows the blocks: mostly the logits."""
    inside = {part for tower in parts for block in tower.blocks for part in block.modules()}
    heads = [m for m in model.modules() if isinstance(m, nn.Linear) and m not in inside]
    if not heads:
        return 0
    head = max(heads, key=lambda layer: layer.out_features)
    tower = next((tower for tower in reversed(parts) if tower.is_text), parts[-1])
    pooled = "ImageClassification" in type(model).__name__
    rows = batch * (1 if pooled else tower.positions)
    logits = rows * head.out_features
    hidden_bytes = 2 * rows * head.in_features * size
    if training:
        return hidden_bytes + 4 * min(logits * _FP32, _LOSS_CHUNK_BYTES)
    names = [name for name, value in tower.config.to_dict().items() if value]
    names += [name for name, _ in model.named_buffers(recurse=False)]
    copies = 1 + any("logit" in name or "lm_head_mult" in name for name in names)
    upcast = size < _FP32 and "float" in inspect.unwrap(type(model).forward).__code__.co_names
    sampling_bytes = batch * head.out_features * _SAMPLING_BYTES_PER_TOKEN * model.can_generate()
    return hidden_bytes + logits * (copies * size + upcast * _FP32) + sampling_bytes
