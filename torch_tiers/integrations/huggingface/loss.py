"""The loss of a transformers language model, without its logits ever existing whole.

The model's own forward and loss function run unchanged. Only the head is put off: it returns lazy
logits, which follow what the model does to them as far as its cross entropy.
"""

from __future__ import annotations

import inspect
import threading
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from torch_tiers._base.mixins import add_mixin, can_remove_mixin, remove_mixin
from torch_tiers._base.notes import drop_notes, notes
from torch_tiers._base.units import MiB, Size, parse_size
from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface import trl_loss
from torch_tiers.training.loss.lazy_logits import lazy_logits
from torch_tiers.training.recompute.recorder import should_record

M = TypeVar("M", bound=nn.Module)

_KEY = "_tiers_loss_chunk_bytes"
_CACHES = ("cache", "past_key_values", "cache_params")


def use_chunked_loss(model: M, chunk_size: Size = 32 * MiB) -> M:
    """Has `model(..., labels=...)` take its loss in chunks of `chunk_size` while gradients are on.

    The loss and gradients stay the same. `outputs.logits` is computed if it is used, which has to
    be before the head's weights change. In training mode such a call keeps no KV cache unless it
    asks for one. `model` may be wrapped, by peft or DDP, before or after.

        use_chunked_loss(model)(input_ids=ids, labels=ids).loss.backward()
    """
    chunk_bytes = parse_size(chunk_size, "chunk_size")
    language_model = _language_model(model)
    language_model.__dict__[_KEY] = chunk_bytes
    add_mixin(language_model, _ChunkedLoss)
    notes(language_model)["loss"] = {"chunked": True}
    return model


def chunk_bytes_of(module: nn.Module) -> int | None:
    """The chunk size that `use_chunked_loss` has set on this very module."""
    return vars(module).get(_KEY)


def remove_chunked_loss(model: M) -> M:
    """Undoes `use_chunked_loss`, if it was called."""
    for module in model.modules():
        if module.__dict__.pop(_KEY, None) is not None:
            drop_notes(module, "loss")
        for mixin in (_ChunkedLoss, _LazyHead):
            if can_remove_mixin(module, mixin):
                remove_mixin(module, mixin)
    return model


def _language_model(model: nn.Module) -> nn.Module:
    for module in model.modules():
        # Asked of the class, since peft's wrappers pass on what they do not have.
        if hasattr(type(module), "get_output_embeddings") and _head(module) is not None:
            return module
    raise TiersError(
        f"{type(model).__name__} has no language-model head, so there is no loss to take in "
        "chunks. Load it with AutoModelForCausalLM."
    )


def _head(model: Any) -> nn.Module | None:
    head = model.get_output_embeddings()
    return head if isinstance(head, nn.Module) else None


@dataclass(frozen=True)
class _Request:
    """Asks `head` for lazy logits during one call of its model."""

    head: nn.Module
    chunk_bytes: int
    note: dict[str, Any]


_thread = threading.local()


class _ChunkedLoss(nn.Module):
    def get_output_embeddings(self) -> Any:
        """TRL asks for the head just before it takes a loss of its own over the head's weight."""
        head = super().get_output_embeddings()  # type: ignore[misc]
        if _KEY in vars(self) and (weight := getattr(head, "weight", None)) is not None:
            trl_loss.limit_tiles(weight, vars(self)[_KEY])
        return head

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        run = super().forward
        if not torch.is_grad_enabled() or torch.compiler.is_compiling() or _KEY not in vars(self):
            return run(*args, **kwargs)
        names = list(inspect.signature(type(self).forward).parameters)[1:]
        given = dict(zip(names, args, strict=False)) | kwargs
        note: dict[str, Any] = {"chunked": False}
        notes(self)["loss"] = note
        if given.get("labels") is None:
            note["reason"] = "the model was called without labels"
            return run(*args, **kwargs)
        wants_cache = any(given.get(name) is not None for name in ("use_cache", *_CACHES))
        if self.training and "use_cache" in names[len(args) :] and not wants_cache:
            # It would hold every layer's keys and values, which checkpointing has just dropped.
            kwargs["use_cache"] = False
        # Looked up at each call: LoRA and `resize_token_embeddings` put another head in place.
        head = _head(self)
        if head is None or _is_sharded(head):
            note["reason"] = "the head is missing" if head is None else "the head is sharded"
            return run(*args, **kwargs)
        add_mixin(head, _LazyHead)
        outer = getattr(_thread, "request", None)
        _thread.request = _Request(head, vars(self)[_KEY], note)
        try:
            output = run(*args, **kwargs)
        finally:
            _thread.request = outer
        if not note["chunked"]:
            note.setdefault("reason", "the loss is not a cross entropy over the head's output")
        return output


class _LazyHead(nn.Module):
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        run, request = super().forward, getattr(_thread, "request", None)
        if request is None or request.head is not self or kwargs or len(args) != 1:
            return run(*args, **kwargs)
        hidden = args[0]
        is_usual = type(hidden) is torch.Tensor and hidden.dim() >= 2 and hidden.numel() > 0
        if not is_usual or not torch.is_grad_enabled() or not should_record():
            return run(hidden)
        return lazy_logits(run, list(self.parameters()), hidden, request.chunk_bytes, request.note)


def _is_sharded(head: nn.Module) -> bool:
    """Whether hooks gather the head's weights or inputs, and would be missed by a later call."""
    return any(hasattr(type(module), "unshard") for module in head.modules()) or any(
        hasattr(weight, "placements") for weight in head.parameters()
    )
