"""The passes that a transformers model is planned for, and their footprint."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from torch_tiers import training
from torch_tiers._base import transformers_private
from torch_tiers._base.torch_private import tensors_in
from torch_tiers._base.units import MiB
from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface.load.chunk_pass import measure_chunks
from torch_tiers.integrations.huggingface.load.footprint_bound import bound
from torch_tiers.integrations.huggingface.load.sample_inputs import (
    allowed_tokens,
    sample_inputs,
    sample_pictures,
)
from torch_tiers.integrations.huggingface.loss import use_chunked_loss
from torch_tiers.integrations.huggingface.pieces import use_pieces
from torch_tiers.integrations.huggingface.scoring import use_chunked_scoring
from torch_tiers.integrations.huggingface.source.repository import one_line
from torch_tiers.loading.config_sizes import setting
from torch_tiers.loading.footprint.block_replay import BlockReplay
from torch_tiers.loading.footprint.dry_offload import DryOffload
from torch_tiers.loading.footprint.dry_run import NeedsData, meta_example, meta_twin
from torch_tiers.loading.footprint.live_bytes import LiveBytes, with_kernel_scratch
from torch_tiers.loading.footprint.measure import Footprint, measuring
from torch_tiers.loading.footprint.training_pass import (
    LORA_RANK,
    TRAINING_CODE_BYTES,
    add_adapter,
    run_backward,
)
from torch_tiers.loading.lazy_head import limit_logits
from torch_tiers.tiers.module.needs import call_with
from torch_tiers.training.recompute.blocks import find_blocks

# Top-p sampling holds the last logits, their sorted copy, int64 indices, a softmax and a sum.
_SAMPLING_BYTES_PER_LOGIT = 40
# Measured: the further code that convolutions page in.
_CONVOLUTION_CODE_BYTES = 4 * MiB
# Tokens are real in a dry run, so this caps what it allocates.
_MOST_TOKENS = 1 << 22
# A picture that is cut into tiles usually makes up to four by four, and an overview.
_MOST_TILES = 17
_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems")
_TEXT_INPUTS = {"input_ids", "attention_mask", "position_ids", "labels"}
# With pictures some models take a prompt whole, which is planned up to this length.
_PICTURE_PROMPT_TOKENS = 1024
# peft's default adapts two projections a block. A value, its gradient and two moments are fp32.
_LORA_BYTES_PER_WIDTH = 2 * 2 * LORA_RANK * 16


@dataclass(frozen=True)
class Workload:
    """One pass over `tokens` in each of `batch` samples.

    Tokens may be frames of speech after the convolutions, and they stop at the end of a model's
    table of positions. Beams count as batch. In `training`, backward follows, every block is
    recomputed, every linear layer has an adapter, and the loss is taken in chunks. With
    `chunked_on`, a language model takes them in chunks on that device, over a cache in pages.
    With `lazy_rows`, the head postpones its logits, as it does under a budget too small for them.
    """

    batch: int
    tokens: int
    training: bool = False
    chunked_on: torch.device | None = None
    kv_format: str | None = None
    cuda_major: int | None = None
    """The compute capability of a CUDA device, on which less attention is fused than on a CPU."""
    lazy_rows: int = 0
    """How many rows of logits the pass may ask for."""
    in_pieces: bool = False
    """Whether training cuts the blocks' parts along the sequence."""
    offloads: bool = False
    """Whether it sends what blocks save to the disk, and recomputes none."""

    def __post_init__(self) -> None:
        for name, value in (("batch", self.batch), ("context", self.tokens)):
            if not isinstance(value, int) or value < 1:
                raise TiersError(f"{name}={value!r} is not a whole number of 1 or more.")


_Pass = Callable[[Any, LiveBytes], Any]
"""Runs a model's twin on `meta`, and returns its output."""

# Choosing formats plans one model many times.
_known: weakref.WeakKeyDictionary[Any, dict[Hashable, Footprint]] = weakref.WeakKeyDictionary()


def footprint(model: Any, work: Workload, example: Any = None) -> Footprint:
    """The peak, weights aside, of a forward pass with every logit and its loss, or of `generate`.

    It also covers `example`. Without one, a model that takes pictures gets one for each sample.

    >>> footprint(outline, Workload(batch=1, tokens=256)).kv_bytes  # doctest: +SKIP
    100663296
    """
    known, key = _known.setdefault(model, {}), (work, id(example))
    if key not in known:
        with transformers_private.unlogged():
            chunked = _in_chunks(model, work)
            if isinstance(chunked, Footprint):
                use = _measure_all(model, work, example, chunked)
            else:
                whole = dataclasses.replace(work, lazy_rows=_lazy_rows(model, work))
                use = _measure_all(model, whole, example, None)
                use = dataclasses.replace(use, why_whole=chunked, lazy_rows=whole.lazy_rows)
            known[key] = _with_fixed_parts(model, work, use)
    return known[key]


def _lazy_rows(model: Any, work: Workload) -> int:
    is_planned = work.chunked_on is not None and model.can_generate()
    return work.batch * allowed_tokens(model, work.tokens) if is_planned else 0


def _measure_all(model: Any, work: Workload, example: Any, chunked: Footprint | None) -> Footprint:
    def run_example(twin: Any, counter: LiveBytes) -> Any:
        return call_with(twin, meta_example(example))

    guess = functools.partial(bound, model, (work.batch, work.tokens), work.training)
    own = chunked or _measure(model, work, functools.partial(_run_sample, work, True))
    if chunked and _is_text(example):
        example = None  # It has set the batch and the context.
    if isinstance(own, Footprint) and model.can_generate() and not (own.kv_bytes or work.training):
        # Some models keep no cache when they are given labels.
        cached = _measure(model, work, functools.partial(_run_sample, work, False))
        own = cached if isinstance(cached, str) else own.covering(cached)
    given = None if example is None else _measure(model, work, run_example)
    if isinstance(given, str):
        return guess(example, f"the example does not run without data ({given})")
    if isinstance(own, str):
        # The example is all that is known of inputs whose shape the config does not give.
        if given is not None and not model.can_generate():
            return given
        own = guess(None, f"the model does not run without data ({own})")
    if given is not None:
        return own.covering(given)
    is_paired = getattr(model.config, "is_encoder_decoder", False)
    if model.can_generate() and not is_paired and hasattr(model.config, "vision_config"):
        return _with_pictures(model, work, own)
    return own


def _in_chunks(model: Any, work: Workload) -> Footprint | str | None:
    """The footprint in chunks, or why there can be none. None if the model takes no prompts."""
    if work.chunked_on is None or not model.can_generate() or model.config.is_encoder_decoder:
        return None
    if work.batch * work.tokens > _MOST_TOKENS:
        return f"the context has more than {_MOST_TOKENS:,} tokens"
    how = work.kv_format, work.chunked_on, work.cuda_major, _sampling_bytes(model, work)
    try:
        return measure_chunks(_twin(model), work.batch, work.tokens, *how)
    # The model's code is foreign. It fails in its own way where it wants data.
    except Exception as error:
        return f"a dry run of the model in chunks failed ({one_line(error)})"


def _is_text(example: Any) -> bool:
    names = example.keys() if isinstance(example, Mapping) else ()
    is_tokens = (
        isinstance(example, Tensor) and example.ndim == 2 and not example.is_floating_point()
    )
    return is_tokens or ("input_ids" in names and set(names) <= _TEXT_INPUTS)


def _with_pictures(model: Any, work: Workload, text: Footprint) -> Footprint:
    """Adds the encoder's work on one picture a sample, in tiles if the model takes tiles."""
    lengths, saved_bytes = [], []

    def encode(*counts: int) -> Footprint | str:
        def run(twin: Any, counter: LiveBytes) -> Any:
            encoder = twin if hasattr(twin, "get_image_features") else twin.base_model
            output = encoder.get_image_features(sample_pictures(twin, *counts), return_dict=True)
            features = tensors_in(output.pooler_output)
            lengths.append(sum(each.numel() // each.shape[-1] for each in features))
            saved_bytes.append(counter.live_bytes)
            return output.pooler_output

        return _measure(model, work, run)

    count, found = 1, encode(work.batch)
    if isinstance(found, str) and not isinstance(encode(1, 1), str):
        count = min(max(work.tokens // max(lengths[-1], 1), 1), _MOST_TILES)
        found = encode(work.batch, count)
    if isinstance(found, str):
        return dataclasses.replace(text, basis="measured for text alone: pass example for pictures")
    if text.prefill is not None:
        tokens = min(work.tokens, _PICTURE_PROMPT_TOKENS)
        whole_bytes = text.prefill.costs.activation_bytes(work.batch, tokens, tokens)
        text = dataclasses.replace(text, activation_bytes=max(text.activation_bytes, whole_bytes))
    # The pictures stay while the text runs. In training, so does what their encoder has saved,
    # whose backward follows the text's.
    held_bytes = work.batch * sample_pictures(model, count).nbytes
    if work.training:
        found = dataclasses.replace(found, activation_bytes=found.activation_bytes + held_bytes)
        held_bytes += saved_bytes[-1]
    text = dataclasses.replace(text, activation_bytes=text.activation_bytes + held_bytes)
    basis = "measured with a picture" + f" of {count} tiles" * (count > 1)
    return dataclasses.replace(text.covering(found), basis=basis, pictures=count)


def _with_fixed_parts(model: Any, work: Workload, use: Footprint) -> Footprint:
    """Adds what no op shows: the heap's holes, kernels' scratch, and what follows the pass."""
    text = model.config.get_text_config(decoder=True)
    nbytes = with_kernel_scratch(use.activation_bytes)
    if work.training:
        nbytes += TRAINING_CODE_BYTES
        nbytes += use.blocks * setting(text, "hidden_size") * _LORA_BYTES_PER_WIDTH
    elif model.can_generate():
        nbytes = max(nbytes, _sampling_bytes(model, work))
    if any(isinstance(part, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) for part in model.modules()):
        nbytes += _CONVOLUTION_CODE_BYTES
    return dataclasses.replace(use, activation_bytes=nbytes)


def _sampling_bytes(model: Any, work: Workload) -> int:
    text = model.config.get_text_config(decoder=True)
    return work.batch * setting(text, "vocab_size") * _SAMPLING_BYTES_PER_LOGIT


def _run_sample(work: Workload, has_labels: bool, twin: Any, counter: LiveBytes) -> Any:
    if work.batch * work.tokens > _MOST_TOKENS:
        raise NeedsData(f"it has more than {_MOST_TOKENS:,} tokens")
    state: dict[str, Any] = {}
    takes = inspect.signature(twin.forward).parameters
    if "use_cache" in takes and twin.can_generate():
        state["use_cache"] = not work.training
    inputs = sample_inputs(twin, work.batch, work.tokens, has_labels=has_labels)
    output = twin(**inputs, **state)
    lacks_labels = has_labels and "labels" in takes and "labels" not in inputs
    if lacks_labels and isinstance(logits := getattr(output, "logits", None), Tensor):
        logits.float().log_softmax(-1)  # As any loss over classes would.
    return output


def _measure(model: Any, work: Workload, run: _Pass) -> Footprint | str:
    """The footprint of `run`, or why it cannot be had."""
    reason = ""
    # A block that is skipped leaves nothing in the cache, which a later block may read.
    for skips in True, False:
        try:
            return _dry_pass(model, work, run, skips)
        except NeedsData as error:
            return str(error)
        # The model's code is foreign, and fails in its own way where it wants data.
        except Exception as error:
            reason = f"{type(error).__name__}: {one_line(error)}"
    return reason


def _dry_pass(model: Any, work: Workload, run: _Pass, skips: bool) -> Footprint:
    twin = _twin(model)
    offload = DryOffload() if work.offloads else None
    if work.training:
        _prepare_training(twin, offload or training.RecomputeAll(), work.in_pieces)
    elif work.lazy_rows:
        limit_logits(twin, work.lazy_rows)
    blocks = [block.module for block in find_blocks(twin) if block.start is None]
    token_bytes = min(work.batch * work.tokens, _MOST_TOKENS) * 8
    with (
        measuring(twin, real_bytes=max(token_bytes, MiB), cuda_major=work.cuda_major) as counter,
        torch.set_grad_enabled(work.training),
    ):
        replay = BlockReplay(blocks, counter, offload, skips=skips)
        output = run(twin, counter)
        if work.training:
            run_backward(output, counter)
            replay.release()
            use = Footprint(0, counter.peak_bytes, replay.largest_bytes, replay.calls)
            return dataclasses.replace(
                use, in_pieces=work.in_pieces, offloaded_bytes=replay.offloaded_bytes
            )
        caches = _caches(output)
        del output
        kv_bytes = counter.live_bytes if caches else 0
        activation_bytes = counter.peak_bytes - kv_bytes
    return Footprint(kv_bytes, activation_bytes, replay.largest_bytes, replay.calls)


def _twin(model: Any) -> Any:
    twin = meta_twin(model)
    transformers_private.forget_output_hooks(twin)
    _use_torch_attention(twin)
    use_chunked_scoring(twin)
    return twin


def _use_torch_attention(twin: Any) -> None:
    """Other fused kernels do not run without data, and hold no more than torch's own does."""
    copies: dict[int, Any] = {}
    for part in twin.modules():
        if isinstance(config := vars(part).get("config"), PreTrainedConfig):
            name = transformers_private.attention_implementation(config) or ""
            if "flash" in name or "flex" in name:
                part.config = copy.deepcopy(config, copies)
                transformers_private.set_attention_implementation(part.config, "sdpa")


def _caches(output: Any) -> dict[str, Any]:
    fields = output if isinstance(output, Mapping) else {}
    return {name: value for name, value in fields.items() if name in _CACHES and value is not None}


def _prepare_training(twin: Any, strategy: training.Strategy, in_pieces: bool) -> None:
    """As the loader prepares a model, and with all that peft or a full fine-tuning would save."""
    head = twin.get_output_embeddings()
    for weight in twin.parameters():
        weight.requires_grad_(weight.ndim == 1 and weight.is_floating_point())
    for layer in twin.modules():
        if isinstance(layer, (nn.Linear, Conv1D)) and layer is not head:
            add_adapter(layer, *layer.weight.shape[:: 1 if isinstance(layer, Conv1D) else -1])
    training.checkpoint(twin, strategy)
    if in_pieces:
        use_pieces(twin)
    if head is not None:
        use_chunked_loss(twin)
    twin.train()
