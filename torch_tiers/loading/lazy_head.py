"""Logits that the budget has no room for, of a model that generates and takes its input whole.

`generate` reads only the last row of them, and a loss takes them a few rows at a time. So the head
gives lazy logits, and a speech or translation model is not planned for all of them at once.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from torch_tiers._base.mixins import add_mixin
from torch_tiers.loading.config_sizes import setting
from torch_tiers.tiers.module.materialize import RemovableMixin
from torch_tiers.training.loss.lazy_logits import lazy_logits

_KEY = "_tiers_logit_limits"
# A logit, its copy in fp32 and its log-softmax.
_BYTES_PER_LOGIT = 12
# Each chunk of a loss reads the head once.
_LEAST_ROWS, _MOST_CHUNKS = 8, 64


class _LimitedHead(RemovableMixin, nn.Module):
    """The mixin. Its state is the most rows that it computes at once, and what those take."""

    _tiers_state = (_KEY,)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        run = super().forward
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or _KEY not in vars(self):
            return run(*args, **kwargs)
        if kwargs or len(args) != 1 or type(hidden := args[0]) is not Tensor or hidden.ndim != 3:
            return run(*args, **kwargs)
        (batch, tokens, _), (rows, nbytes) = hidden.shape, vars(self)[_KEY]
        if tokens == 1 or batch * tokens <= rows:
            return run(hidden)
        return lazy_logits(run, list(self.parameters()), hidden, nbytes, {})


def limit_logits(model: Any, planned_rows: int, spare_bytes: int = 0) -> None:
    """Has the head postpone more logits than the least rows and `spare_bytes` hold.

    A model that has room for all of its `planned_rows` is left as it is.
    """
    vocab = setting(model.config.get_text_config(decoder=True), "vocab_size")
    if vocab and isinstance(head := model.get_output_embeddings(), nn.Module):
        row_bytes = vocab * _BYTES_PER_LOGIT
        rows = max(_LEAST_ROWS, planned_rows // _MOST_CHUNKS) + spare_bytes // row_bytes
        if rows < planned_rows:
            vars(head)[_KEY] = rows, rows * row_bytes
            add_mixin(head, _LimitedHead)
