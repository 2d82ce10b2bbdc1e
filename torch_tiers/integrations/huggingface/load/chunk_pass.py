"""A dry run of a language model's chunks at the end of its context, over a cache in pages.

Two tokens show what each layer of the cache holds. The cache is then stretched to the context, so
the run takes no longer for a long context than for a short one.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from torch_tiers._base.torch_private import tensors_in
from torch_tiers._base.units import MiB, round_up
from torch_tiers.engine.prefill.chunk_probe import why_unproved
from torch_tiers.engine.prefill.chunks import CACHE_NAMES
from torch_tiers.engine.prefill.planned_stack import PrefillPlan, stacks_of
from torch_tiers.fusion.fingerprint import fingerprint
from torch_tiers.integrations.huggingface.load.sample_inputs import allowed_tokens, sample_inputs
from torch_tiers.integrations.huggingface.scoring import has_chunked_scoring
from torch_tiers.kernels.paged_attention import carried_floats
from torch_tiers.kv import latent_states, paged_cache
from torch_tiers.kv.lazy_states import states_of
from torch_tiers.kv.page_shape import PageShape
from torch_tiers.kv.page_span import PageSpan
from torch_tiers.loading.footprint.block_replay import BlockReplay
from torch_tiers.loading.footprint.live_bytes import with_kernel_scratch
from torch_tiers.loading.footprint.measure import Footprint, measuring
from torch_tiers.storage import results
from torch_tiers.tiers.plan.budget_split import PAGES_IN_FLIGHT, CacheNeeds
from torch_tiers.tiers.plan.chunking import ChunkCosts, chunk_range, scored_tokens
from torch_tiers.tiers.runtime.pages import PageSpace
from torch_tiers.training.recompute.blocks import find_blocks

# The kinds of layer whose bytes at the end of the context can be told from two tokens.
_LAYERS = (
    *("DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
    "DynamicCompressedLayer",
)
_OWN_CACHE = "the model has a cache of its own kind"
_STATES = "conv_states", "recurrent_states", "compressed_states", "compression_tails"
_META = torch.device("meta")


class _MetaSpan(PageSpan):
    """Allocates what a span would, on `meta`."""

    __slots__ = ("_real_device",)
    _real_device: torch.device

    @property
    def is_native(self) -> bool:
        return self.shape.is_native_on(self._real_device)

    def attend(self, query: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
        rows = query.transpose(1, 2).contiguous()
        size = *rows.shape[:3], carried_floats(rows.shape[3])
        _carried = torch.empty(size, dtype=torch.float32, device=_META)
        return torch.empty_like(rows).transpose(1, 2)

    def read(self, half: int) -> Tensor:
        out = torch.empty(self.size(half), dtype=self.shape.layout.dtype, device=_META)
        unpacking_bytes = self.shape.unpacking_bytes(len(self), self._real_device)
        torch.empty(unpacking_bytes, dtype=torch.uint8, device=_META)
        return out


def measure_chunks(
    twin: Any,
    batch: int,
    context: int,
    kv_format: str | None,
    device: torch.device,
    cuda_major: int | None,
    sampling_bytes: int,
) -> Footprint | str:
    """Or why prompts cannot go in chunks. `twin` is on `meta`, whose code may raise."""
    if not (stacks := stacks_of(twin)):
        return _OWN_CACHE
    context = allowed_tokens(twin, context)
    # A context of one chunk needs no proof until a longer prompt comes.
    reason = why_unproved(stacks[0], {}) if context > chunk_range(batch)[0] else None
    if reason and (len(stacks) == 1 or why_unproved(stacks[1], {})):
        return reason
    work = reason, batch, context, kv_format, device, cuda_major, sampling_bytes
    # No fingerprint follows a loss, so only the usual one is known.
    kept = results.current() if has_chunked_scoring(twin) else None
    if kept is None or (mark := fingerprint(twin)) is None:
        return _dry_run(twin, *work)
    if (fields := kept.get(key := ["chunk pass", mark, repr(work)])) is not None:
        return _restored(fields)
    if isinstance(found := _dry_run(twin, *work), Footprint):
        kept.put(key, dataclasses.asdict(found))
    return found


def _restored(fields: dict[str, Any]) -> Footprint:
    sizes = fields["prefill"]["costs"]
    costs = ChunkCosts(**sizes | {name: tuple(sizes[name]) for name in ("small", "large")})
    prefill = PrefillPlan(**fields["prefill"] | {"costs": costs})
    cache = CacheNeeds(**fields["cache"])
    return dataclasses.replace(Footprint(**fields), cache=cache, prefill=prefill)


def _dry_run(
    twin: Any,
    reason: str | None,
    batch: int,
    context: int,
    kv_format: str | None,
    device: torch.device,
    cuda_major: int | None,
    sampling_bytes: int,
) -> Footprint | str:
    """`reason` is why the outer stack cannot take chunks, if only the inner one does."""
    stacks, sizes = stacks_of(twin), chunk_range(batch)
    small, large = min(sizes[0], context), min(sizes[-1], context)
    latent_states.expand_in_runs(twin)
    takes = inspect.signature(twin.forward).parameters
    given: dict[str, Any] = {}
    noting = stacks[1 if reason else 0].register_forward_pre_hook(
        lambda _, __, kwargs: given.update(kwargs), with_kwargs=True
    )
    real_bytes = max(batch * context * 8, MiB)
    with measuring(twin, real_bytes=real_bytes, cuda_major=cuda_major) as counter:
        output = twin(**sample_inputs(twin, batch, min(context, 2)), use_cache=True)
        noting.remove()
        if reason and getattr(given.get("attention_mask"), "ndim", 0) != 2:
            return reason  # The wrapper makes the whole prompt's masks, which cannot be cut.
        is_embedded = given.get("inputs_embeds") is not None
        given.clear()
        name = next((name for name in CACHE_NAMES if name in takes), None)
        cache = _cache_in(output)
        if name is None or cache is None:
            return _OWN_CACHE
        logits = output.logits
        output_token_bytes = logits.shape[-1] * logits.element_size()
        state_bytes = twin.get_input_embeddings().weight.shape[1] * twin.dtype.itemsize
        output_token_bytes += state_bytes
        del output, logits
        shapes = _page_on_meta(cache, kv_format, device)
        counter.forget_holes()
        blocks = [block.module for block in find_blocks(twin) if block.start is None]
        # A block that is skipped shares no keys with later ones.
        is_shared = len(cache.layers) < len(blocks) or any(map(_is_idle, cache.layers))
        replay = BlockReplay(blocks, counter, skips=not is_shared)

        def peak_bytes(tokens: int, is_scored: bool) -> int:
            _stretch(cache, context - tokens)
            inputs = sample_inputs(twin, batch, tokens, context - tokens, has_labels=is_scored)
            if "logits_to_keep" in takes and not is_scored:
                inputs["logits_to_keep"] = 1
            if reason:  # The wrapper will not go on from a cache, and gives its decoder these.
                inputs["position_ids"] = torch.arange(context - tokens, context).expand(batch, -1)
            counter.restart_peak()
            before_bytes = counter.live_bytes + _plain_bytes(cache, tokens)
            twin(**inputs, **{name: cache}, use_cache=True)
            return max(counter.peak_bytes - before_bytes, 0)

        peaks = {small: peak_bytes(small, False)}
        block_bytes, calls = replay.largest_bytes, replay.calls
        scored_bytes = peak_bytes(min(scored_tokens(batch), context), True)
        if large > small:
            peaks[large] = peak_bytes(large, False)
        _stretch(cache, context)
        fixed_bytes = _plain_bytes(cache, context)
        fixed_bytes += sum(each.nbytes for name in _STATES for each in _states(cache, name))
    if is_embedded:
        # The wrapper embeds the whole prompt before its language model cuts it.
        fixed_bytes += batch * context * state_bytes
    paged_bytes, least_bytes = _page_bytes(shapes, context, device)
    few = batch * small, with_kernel_scratch(peaks[small])
    many = batch * large, with_kernel_scratch(max(peaks.values()))
    costs = ChunkCosts(batch, context, few, many, sampling_bytes)
    counts = len(cache.layers), paged_bytes // (batch * context), output_token_bytes
    return Footprint(
        kv_bytes=fixed_bytes + paged_bytes,
        activation_bytes=max(scored_bytes, peaks[small]),
        block_bytes=block_bytes,
        blocks=calls,
        cache=CacheNeeds(paged_bytes, least_bytes, kv_format, str(twin.dtype).split(".")[1]),
        prefill=PrefillPlan(costs, kv_format, name, *counts),
    )


def _page_bytes(
    shapes: list[tuple[PageShape, int | None]], context: int, device: torch.device
) -> tuple[int, int]:
    """All pages at the end of the context, and those that stay when all else has spilled."""
    held = [(shape, _held_tokens(shape, window, context)) for shape, window in shapes]
    paged_bytes = sum(shape.nbytes * tokens // shape.tokens for shape, tokens in held)
    # A short cache need not spill, but takes whole panels and whole pages of memory.
    whole_bytes = sum(
        tokens // shape.tokens * shape.nbytes + shape.filled_bytes(tokens % shape.tokens)
        for shape, tokens in held
    )
    least_bytes = sum(shape.filled_bytes(context) for shape, _ in shapes)
    if device.type != "cpu":  # There a page takes all its memory at once.
        whole_bytes = sum(-(-tokens // shape.tokens) * shape.nbytes for shape, tokens in held)
        least_bytes = sum(shape.nbytes for shape, _ in shapes)
    least_bytes += PAGES_IN_FLIGHT * max((shape.nbytes for shape, _ in shapes), default=0)
    return paged_bytes, min(least_bytes, whole_bytes)


def _cache_in(output: Any) -> Any:
    fields = output if isinstance(output, Mapping) and "logits" in output else {}
    cache: Any = next((value for name, value in fields.items() if name in CACHE_NAMES), None)
    known = {getattr(cache_utils, name, None) for name in _LAYERS}
    is_usual = paged_cache.is_dynamic(cache) and all(type(layer) in known for layer in cache.layers)
    return cache if is_usual and cache.get_seq_length() else None


class _MetaLayer:
    """Stands in for `update`, and stores nothing."""

    def __init__(self, layer: Any, shape: PageShape, device: torch.device) -> None:
        self._layer, self._shape, self._device = layer, shape, device

    def __call__(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        length, _offset = self._layer.get_mask_sizes(keys.shape[2])
        torch.cat((keys, values), -1)
        span = _MetaSpan(self._shape, PageSpace(), _META, [], 0, length)
        span._real_device = self._device
        return states_of(span)


def _page_on_meta(
    cache: Any, kv_format: str | None, device: torch.device
) -> list[tuple[PageShape, int | None]]:
    """The shape of each paged layer, and its window."""
    shapes = []
    for layer in cache.layers:
        if type(layer) in paged_cache.PAGED_CLASSES and _has_keys(layer):
            window = layer.sliding_window if layer.is_sliding else None
            shapes.append((PageShape.holding(layer.keys, layer.values, kv_format, window), window))
            layer.update = _MetaLayer(layer, shapes[-1][0], device)
    return shapes


def _has_keys(layer: Any) -> bool:
    return isinstance(keys := getattr(layer, "keys", None), Tensor) and keys.ndim == 4


def _is_idle(layer: Any) -> bool:
    return isinstance(layer, cache_utils.DynamicLayer) and not _has_keys(layer)


def _stretch(cache: Any, length: int) -> None:
    for layer in filter(_has_keys, cache.layers):
        for name in "keys", "values":
            batch, heads, _, width = (old := getattr(layer, name)).shape
            size = batch, heads, _kept(layer, length), width
            setattr(layer, name, old.new_empty(size))
        if layer.is_sliding:
            layer.cumulative_length = length
        for name, old in getattr(layer, "compressed_states", {}).items():
            tail = layer.compression_tails.get(name)  # It has a row for each token of a group.
            groups = -(-length // (1 if tail is None else tail.shape[1]))
            layer.compressed_states[name] = old.new_empty(len(old), groups, *old.shape[2:])
    for layer in cache.layers:
        if isinstance(vars(layer).get("cumulative_length_linear"), Tensor):
            layer.cumulative_length_linear = torch.tensor(length)


def _kept(layer: Any, length: int) -> int:
    return min(length, layer.sliding_window - 1) if layer.is_sliding else length


def _plain_bytes(cache: Any, tokens: int) -> int:
    """What `tokens` take in the layers of attention that are not paged."""
    plain = (layer for layer in filter(_has_keys, cache.layers) if "update" not in vars(layer))
    halves = ((layer, half) for layer in plain for half in (layer.keys, layer.values))
    return sum(
        half.shape[0] * half.shape[1] * _kept(layer, tokens) * half.shape[3] * half.element_size()
        for layer, half in halves
    )


def _states(cache: Any, name: str) -> list[Tensor]:
    held = tensors_in([getattr(layer, name, None) for layer in cache.layers])
    return [each for each in held if isinstance(each, Tensor)]


def _held_tokens(shape: PageShape, window: int | None, context: int) -> int:
    if window is None:
        return context
    return min(context, round_up(window, shape.tokens) + shape.tokens)
