"""A loss without gradients, over more logits than the budget has room for.

The head then gives lazy logits. The loss is taken in chunks, and they are computed if read.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers._base.mixins import add_mixin
from torch_tiers.engine.prefill.call_hints import hints
from torch_tiers.tiers.module.materialize import RemovableMixin
from torch_tiers.training.loss.lazy_logits import lazy_logits


class _ScoredHead(RemovableMixin, nn.Module):
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        run = super().forward
        if torch.compiler.is_compiling() or not hints.loss_chunk_bytes:
            return run(*args, **kwargs)
        chunk_bytes, hints.loss_chunk_bytes = hints.loss_chunk_bytes, 0
        if kwargs or len(args) != 1 or type(args[0]) is not Tensor or torch.is_grad_enabled():
            return run(*args, **kwargs)
        return lazy_logits(run, list(self.parameters()), args[0], chunk_bytes, {})


def postpone_logits(model: Any, chunk_bytes: int) -> None:
    """Has the head's next call on this thread give lazy logits."""
    if isinstance(head := model.get_output_embeddings(), nn.Module):
        add_mixin(head, _ScoredHead)
        hints.loss_chunk_bytes = chunk_bytes
