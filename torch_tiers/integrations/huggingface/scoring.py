"""The loss of a language model without gradients, taken a few tokens at a time.

transformers would hold an fp32 copy of all logits and their log-softmax beside the logits.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers._base import transformers_private
from torch_tiers.training.loss.lazy_logits import LazyLogits

_CHUNK_LOGITS = 1 << 19


def use_chunked_scoring(model: Any) -> None:
    """Has `model(ids, labels=ids)` need little beyond its logits, if its loss is the usual one."""
    if model.can_generate() and transformers_private.has_causal_loss(model):
        model.loss_function = causal_loss


def has_chunked_scoring(model: Any) -> bool:
    return any(value is causal_loss for value in vars(model).values())


def remove_chunked_scoring(model: Any) -> None:
    transformers_private.forget_loss_function(model, causal_loss)


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """transformers' own loss, which is called on each chunk."""
    whole_loss = transformers_private.causal_loss_function()
    is_watched = torch.is_grad_enabled() or torch.compiler.is_compiling()
    # Lazy logits take their own loss in chunks.
    if is_watched or isinstance(logits, LazyLogits) or logits.numel() <= _CHUNK_LOGITS:
        given = num_items_in_batch, ignore_index, shift_labels
        return whole_loss(logits, labels, vocab_size, *given, **options)
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    rows, targets = logits.reshape(-1, vocab_size), shift_labels.reshape(-1).to(logits.device)
    if num_items_in_batch is None:
        num_items_in_batch = (targets != ignore_index).sum()
    # At most 64 chunks, since each costs a few calls.
    step = max(_CHUNK_LOGITS // vocab_size, len(rows) // 64, 1)
    losses = [
        whole_loss(chunk, None, vocab_size, num_items_in_batch, ignore_index, own, **options)
        for chunk, own in zip(rows.split(step), targets.split(step), strict=True)
    ]
    return torch.stack(losses).sum()
