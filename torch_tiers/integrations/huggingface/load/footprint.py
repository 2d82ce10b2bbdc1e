"""The memory that a model needs beside its weights, measured in a dry run of its own code."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import mmap
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from torch_tiers import training
from torch_tiers._base import transformers_private
from torch_tiers._base.torch_private import tensors_in
from torch_tiers._base.units import MiB, round_up
from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface.load.block_replay import BlockReplay
from torch_tiers.integrations.huggingface.load.footprint_bound import bound_bytes
from torch_tiers.integrations.huggingface.load.sample_inputs import sample_inputs, sample_pictures
from torch_tiers.integrations.huggingface.loss import use_chunked_loss
from torch_tiers.integrations.huggingface.scoring import use_chunked_scoring
from torch_tiers.integrations.huggingface.source.architecture import setting
from torch_tiers.integrations.huggingface.source.repository import one_line
from torch_tiers.tiers.module.dry_run import NeedsData, dry_run, hollow_copy, hollow_example
from torch_tiers.tiers.module.live_bytes import LiveBytes, with_heap_slack
from torch_tiers.tiers.module.needs import call_with
from torch_tiers.tiers.plan.budget_split import MEASURED
from torch_tiers.training.recompute.blocks import find_blocks

# Top-p sampling holds the last logits, their sorted copy, int64 indices, a softmax and a sum.
_SAMPLING_BYTES_PER_LOGIT = 40
# Tiles of fused attention and packed panels of a matrix product, for each thread.
_KERNEL_BYTES = MiB
# Measured: the further code that backward and an optimizer page in, and that convolutions do.
_TRAINING_CODE_BYTES, _CONVOLUTION_CODE_BYTES = 6 * MiB, 4 * MiB
# CTC holds the most: the log-softmax, its gradient, a contiguous copy, and the logits' gradient.
_LOSS_COPIES = 4
# Tokens are real in a dry run, so this caps what it allocates.
_MOST_TOKENS = 1 << 22
# A picture that is cut into tiles usually makes up to four by four, and an overview.
_MOST_TILES = 17
_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems")
_LORA_RANK = 8
# peft's default adapts two projections a block. A value, its gradient and two moments are fp32.
_LORA_BYTES_PER_WIDTH = 2 * 2 * _LORA_RANK * 16


@dataclass(frozen=True)
class Workload:
    """One pass over `tokens` in each of `batch` samples, after `cached` earlier ones.

    Tokens may be frames of speech after the convolutions, and they stop at the end of a model's
    table of positions. Beams count as batch. In `training`, backward follows, every block is
    recomputed, every linear layer has an adapter, and the loss is taken in chunks.
    """

    batch: int
    tokens: int
    cached: int = 0
    training: bool = False

    def __post_init__(self) -> None:
        for name, value in (("batch", self.batch), ("context", self.tokens)):
            if not isinstance(value, int) or value < 1:
                raise TiersError(f"{name}={value!r} is not a whole number of 1 or more.")


@dataclass(frozen=True)
class Footprint:
    """`kv_bytes + activation_bytes` is the peak, and `basis` says how it was found."""

    kv_bytes: int
    activation_bytes: int
    block_bytes: int = 0
    """The most that one block adds. In training that is what it saves if it is not recomputed."""
    blocks: int = 0
    basis: str = MEASURED
    pictures: int = 0
    """For each sample, how many pictures or tiles were assumed for want of an example."""

    @property
    def is_bound(self) -> bool:
        return not self.basis.startswith(MEASURED)

    @property
    def peak_bytes(self) -> int:
        return self.kv_bytes + self.activation_bytes

    def covering(self, other: Footprint) -> Footprint:
        """Enough for this work or for the other."""
        kv_bytes = max(self.kv_bytes, other.kv_bytes)
        return dataclasses.replace(
            self,
            kv_bytes=kv_bytes,
            activation_bytes=max(self.peak_bytes, other.peak_bytes) - kv_bytes,
            block_bytes=max(self.block_bytes, other.block_bytes),
            blocks=max(self.blocks, other.blocks),
        )


_Pass = Callable[[Any, LiveBytes], Any]
"""Runs a model's hollow copy, and returns its output."""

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
        with _unlogged():
            known[key] = _with_fixed_parts(model, work, _measure_all(model, work, example))
    return known[key]


def _measure_all(model: Any, work: Workload, example: Any) -> Footprint:
    def run_example(twin: Any, counter: LiveBytes) -> Any:
        return call_with(twin, hollow_example(example))

    own = _measure(model, work, functools.partial(_run_sample, work, True))
    if isinstance(own, Footprint) and model.can_generate() and not (own.kv_bytes or work.training):
        # Some models keep no cache when they are given labels.
        cached = _measure(model, work, functools.partial(_run_sample, work, False))
        own = cached if isinstance(cached, str) else own.covering(cached)
    given = None if example is None else _measure(model, work, run_example)
    if isinstance(given, str):
        return _bound(model, work, f"the example does not run without data ({given})", example)
    if isinstance(own, str):
        # The example is all that is known of inputs whose shape the config does not give.
        if given is not None and not model.can_generate():
            return given
        own = _bound(model, work, f"the model does not run without data ({own})", None)
    if given is not None:
        return own.covering(given)
    is_paired = getattr(model.config, "is_encoder_decoder", False)
    if model.can_generate() and not is_paired and hasattr(model.config, "vision_config"):
        return _with_pictures(model, work, own)
    return own


def _with_pictures(model: Any, work: Workload, text: Footprint) -> Footprint:
    """Adds the encoder's work on one picture a sample, in tiles if the model takes tiles."""
    lengths = []

    def encode(*counts: int) -> Footprint | str:
        def run(twin: Any, counter: LiveBytes) -> Any:
            encoder = twin if hasattr(twin, "get_image_features") else twin.base_model
            output = encoder.get_image_features(sample_pictures(twin, *counts), return_dict=True)
            features = tensors_in(output.pooler_output)
            lengths.append(sum(each.numel() // each.shape[-1] for each in features))
            return output.pooler_output

        return _measure(model, work, run)

    count, found = 1, encode(work.batch)
    if isinstance(found, str) and not isinstance(encode(1, 1), str):
        count = min(max(work.tokens // max(lengths[-1], 1), 1), _MOST_TILES)
        found = encode(work.batch, count)
    if isinstance(found, str):
        return dataclasses.replace(text, basis="measured for text alone: pass example for pictures")
    # The pictures stay while the text runs. In training, so does what their encoder has saved.
    held_bytes = found.peak_bytes if work.training else sample_pictures(model, count).nbytes
    held_bytes *= 1 if work.training else work.batch
    text = dataclasses.replace(text, activation_bytes=text.activation_bytes + held_bytes)
    basis = "measured with a picture" + f" of {count} tiles" * (count > 1)
    return dataclasses.replace(text.covering(found), basis=basis, pictures=count)


def _bound(model: Any, work: Workload, reason: str, example: Any) -> Footprint:
    tokens = work.cached + work.tokens
    kv_bytes, block_bytes, other_bytes = bound_bytes(model, work.batch, tokens, example)
    blocks = len(find_blocks(model))
    if work.training:
        kv_bytes, other_bytes = 0, other_bytes + kv_bytes + block_bytes
    basis = f"a generous bound, since {reason}"
    return Footprint(kv_bytes, block_bytes + other_bytes, block_bytes, blocks, basis)


def _with_fixed_parts(model: Any, work: Workload, use: Footprint) -> Footprint:
    """Adds what no op shows: the heap's holes, kernels' scratch, and what follows the pass."""
    text = model.config.get_text_config(decoder=True)
    nbytes = with_heap_slack(use.activation_bytes) + _KERNEL_BYTES * torch.get_num_threads()
    if work.training:
        nbytes += _TRAINING_CODE_BYTES
        nbytes += use.blocks * setting(text, "hidden_size") * _LORA_BYTES_PER_WIDTH
    elif model.can_generate():
        logits = work.batch * setting(text, "vocab_size")
        nbytes = max(nbytes, logits * _SAMPLING_BYTES_PER_LOGIT)
    if any(isinstance(part, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) for part in model.modules()):
        nbytes += _CONVOLUTION_CODE_BYTES
    return dataclasses.replace(use, activation_bytes=nbytes)


def _run_sample(work: Workload, has_labels: bool, twin: Any, counter: LiveBytes) -> Any:
    if work.batch * (work.cached + work.tokens) > _MOST_TOKENS:
        raise NeedsData(f"it has more than {_MOST_TOKENS:,} tokens")
    state: dict[str, Any] = {}
    takes = inspect.signature(twin.forward).parameters
    if "use_cache" in takes and twin.can_generate():
        state["use_cache"] = not work.training
    if work.cached:
        state |= _caches(twin(**sample_inputs(twin, work.batch, work.cached), **state))
        counter.peak_bytes = counter.live_bytes
    inputs = sample_inputs(twin, work.batch, work.tokens, work.cached, has_labels=has_labels)
    output = twin(**inputs, **state)
    lacks_labels = has_labels and "labels" in takes and "labels" not in inputs
    if lacks_labels and isinstance(logits := getattr(output, "logits", None), Tensor):
        logits.float().log_softmax(-1)  # As any loss over classes would.
    return output


def _measure(model: Any, work: Workload, run: _Pass) -> Footprint | str:
    """The footprint of `run`, or why it cannot be had."""
    reason = ""
    # A block that is skipped leaves nothing in the cache, which a later block or pass may read.
    for skips in (False,) if work.cached else (True, False):
        try:
            return _dry_pass(model, work, run, skips)
        except NeedsData as error:
            return str(error)
        # The model's code is foreign, and fails in its own way where it wants data.
        except Exception as error:
            reason = f"{type(error).__name__}: {one_line(error)}"
    return reason


def _dry_pass(model: Any, work: Workload, run: _Pass, skips: bool) -> Footprint:
    twin = hollow_copy(model)
    transformers_private.forget_output_hooks(twin)
    _use_torch_attention(twin)
    use_chunked_scoring(twin)
    if work.training:
        _prepare_training(twin)
    blocks = [block.module for block in find_blocks(twin) if block.start is None]
    token_bytes = min(work.batch * (work.cached + work.tokens), _MOST_TOKENS) * 8
    with dry_run(twin, max(token_bytes, MiB)) as counter, torch.set_grad_enabled(work.training):
        replay = BlockReplay(blocks, counter, skips=skips)
        output = run(twin, counter)
        if work.training:
            _backward(output, counter)
            return Footprint(0, counter.peak_bytes, replay.largest_bytes, replay.calls)
        caches = _caches(output)
        del output
        kv_bytes = counter.live_bytes if caches else 0
        activation_bytes = counter.peak_bytes - kv_bytes
        activation_bytes += int(kv_bytes * max(map(_page_slack, caches.values()), default=0))
    return Footprint(kv_bytes, activation_bytes, replay.largest_bytes, replay.calls)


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


def _page_slack(cache: Any) -> float:
    """A fused block keeps each head of its cache in whole pages, which adds this share."""
    keys = (getattr(layer, "keys", None) for layer in getattr(cache, "layers", ()))
    keys = (k for k in keys if isinstance(k, Tensor) and k.ndim == 4 and k.numel())
    sizes = [k.untyped_storage().nbytes() // (k.shape[0] * k.shape[1]) for k in keys]
    return sum(round_up(size, mmap.PAGESIZE) for size in sizes) / sum(sizes) - 1 if sizes else 0


def _prepare_training(twin: Any) -> None:
    """As the loader prepares a model, and with all that peft or a full fine-tuning would save."""
    head = twin.get_output_embeddings()
    for weight in twin.parameters():
        weight.requires_grad_(weight.ndim == 1 and weight.is_floating_point())
    for layer in twin.modules():
        if isinstance(layer, (nn.Linear, Conv1D)) and layer is not head:
            layer.register_forward_hook(_add_adapter)
    training.checkpoint(twin, training.RecomputeAll())
    if head is not None:
        use_chunked_loss(twin)
    twin.train()


def _add_adapter(layer: nn.Module, inputs: tuple[Tensor, ...], result: Tensor) -> Tensor:
    """LoRA's ops, which peft runs in fp32."""
    x = inputs[0].float()
    down = torch.empty(x.shape[-1], _LORA_RANK, device="meta", requires_grad=True)
    up = torch.empty(_LORA_RANK, result.shape[-1], device="meta", requires_grad=True)
    return (result + x @ down @ up * 2).to(result.dtype)


def _backward(output: Any, counter: LiveBytes) -> None:
    """From the loss, or without one from the first output that has a gradient."""
    fields = dict(output) if isinstance(output, Mapping) else output
    roots = (each for each in tensors_in(fields) if getattr(each, "requires_grad", False))
    if (root := next(roots, None)) is not None:
        loss_bytes = _LOSS_COPIES * root.numel() * torch.float32.itemsize
        counter.peak_bytes = max(counter.peak_bytes, counter.live_bytes + loss_bytes)
        loss = root.float().log_softmax(-1).sum() if root.ndim else root
        # Given the tensor itself, torch would hide the recomputation from the dry run's functions.
        edge = torch.autograd.graph.get_gradient_edge(loss)
        torch.autograd.backward([edge], [torch.ones_like(loss)])


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """transformers logs nothing from this thread, and what it says once is still to be said."""
    thread, handlers = threading.get_ident(), list(logging.get_logger().handlers)
    count = logging.warning_once.cache_info().currsize

    def is_of_another_thread(record: Any) -> bool:
        return bool(record.thread != thread)

    for handler in handlers:
        handler.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_of_another_thread)
        if logging.warning_once.cache_info().currsize != count:
            logging.warning_once.cache_clear()
