"""Proves that for one token a stack only embeds, runs its blocks in order, and normalizes.

The stack's own forward runs on a twin whose parts are stand-ins, which check what they are given.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from torch_tiers._base.transformers_private import (
    ATTENTION_KEY,
)
from torch_tiers.decode import call_checks
from torch_tiers.decode.matchers import NotFusable
from torch_tiers.decode.probe import bare_copy

_PAST = 2


class _StandIn(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self._function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def check(stack: Any) -> None:
    """Raises `NotFusable` unless the stack passes, with positions given and without."""
    for positions in None, torch.tensor([[7], [5]], device="cpu"):
        try:
            is_same = _agrees(stack, positions)
        except Exception as error:
            # The twin runs foreign code, and however that fails, the stack is not the pattern.
            raise NotFusable(f"the probe failed ({type(error).__name__}: {error})") from error
        if not is_same:
            raise NotFusable("the stack computes something else than the pattern")


def _agrees(stack: Any, positions: Tensor | None) -> bool:
    ids = torch.tensor([[3], [4]], device="cpu")
    mask = torch.tensor([[1, 1, 1], [0, 1, 1]], device="cpu")
    cache, count, findings = DynamicCache(), len(stack.layers), []
    for index in range(count):
        cache.update(*torch.zeros(2, 2, 1, _PAST, 2, device="cpu"), index)
    wanted = torch.tensor([[_PAST]], device="cpu") if positions is None else positions
    angles = object()

    def embed(ids: Tensor) -> Tensor:
        return ids[..., None] * torch.tensor([1e-3, -7.0, 1e5], dtype=torch.float32, device="cpu")

    def rotate(x: Tensor, position_ids: Tensor) -> object:
        findings.append(torch.equal(position_ids, wanted))
        return angles

    def block(index: int) -> nn.Module:
        def run(x: Tensor, **options: Any) -> Tensor:
            call_checks.check_options(options, {})
            findings.append(options["position_embeddings"] is angles and options["cache"] is cache)
            findings.append(torch.equal(options["attention_mask"], mask.bool()[:, None, None]))
            return x.roll(1, -1) * 1.01 + index

        return _StandIn(run)

    twin = bare_copy(stack, children=False)
    twin.config = copy.copy(stack.config)
    vars(twin.config)[ATTENTION_KEY] = "sdpa"
    twin.embed_tokens, twin.rotary_emb, twin.norm = map(_StandIn, (embed, rotate, Tensor.neg))
    twin.layers = nn.ModuleList(map(block, range(count)))
    output = twin(input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache)

    x = embed(ids) * getattr(stack, "embedding_multiplier", 1)
    for index in range(count):
        x = x.roll(1, -1) * 1.01 + index
    return (
        findings == [True] * (1 + 2 * count)
        and type(output) is BaseModelOutputWithPast
        and list(output) == ["last_hidden_state", "cache"]
        and output.cache is cache
        and torch.equal(output.last_hidden_state, -x)
    )
