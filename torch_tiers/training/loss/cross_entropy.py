"""Cross entropy over an output head, a few tokens at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from torch_tiers.quant.float_gradients import add_product
from torch_tiers.training.gradient_sums import wide_dtype, zero_gradient
from torch_tiers.training.recompute.call_state import Modes
from torch_tiers.training.recompute.saved_tensors import saved_apart

_Gradients = list[torch.Tensor | None]


@dataclass(frozen=True)
class Head:
    """`project` makes each token's logits from its hidden state, with the trainable `weights`."""

    project: Callable[[torch.Tensor], torch.Tensor]
    weights: Sequence[torch.Tensor]
    chunk_tokens: int
    dtype: torch.dtype
    """The narrowest that the logits pass through."""


def summed_cross_entropy(head: Head, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The sum of the losses of `hidden` (tokens, width) against `targets`, in fp32 or wider."""
    return _ChunkedLoss.apply(head, torch.is_grad_enabled(), targets, hidden, *head.weights)


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradients in forward, while each chunk is at hand, so no logit is made twice."""

    @staticmethod
    def forward(
        ctx: Any,
        head: Head,
        is_training: bool,
        targets: torch.Tensor,
        hidden: torch.Tensor,
        *weights: torch.Tensor,
    ) -> torch.Tensor:
        ctx.head, ctx.modes = head, Modes([hidden.device])
        # float16 gradients have to wait for the loss scale, which arrives in backward.
        is_early = is_training and any(ctx.needs_input_grad) and head.dtype is not torch.float16
        loss, gradients = _sweep(head, hidden, targets, 1.0 if is_early else None)
        for_hidden, *ctx.for_weights = gradients or [None]
        # The hidden states' gradient grows with the batch, so it is saved as an activation.
        ctx.save_for_backward(targets, for_hidden, hidden, *weights)
        ctx.has_gradients = is_early
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        targets, for_hidden, *inputs = ctx.saved_tensors
        scales_first = ctx.head.dtype is torch.float16
        if ctx.has_gradients:
            gradients: _Gradients = [for_hidden.clone(), *ctx.for_weights]
            # They are scaled in place and given away, so a second backward pass makes them again.
            ctx.has_gradients, ctx.for_weights = False, None
        else:
            with ctx.modes.restored():
                _, gradients = _sweep(ctx.head, inputs[0], targets, scale if scales_first else 1.0)
        if not scales_first:
            gradients = [None if each is None else each.mul_(scale) for each in gradients]
        pairs = zip(gradients, inputs, strict=True)
        return None, None, None, *(None if g is None else g.to(x.dtype) for g, x in pairs)


def _sweep(
    head: Head, hidden: torch.Tensor, targets: torch.Tensor, scale: torch.Tensor | float | None
) -> tuple[torch.Tensor, _Gradients]:
    """The loss and, unless `scale` is None, `scale` times its gradients: hidden, then weights."""
    losses = hidden.new_zeros(len(targets), dtype=wide_dtype(head.dtype))
    sums = _Sums(head.weights)
    hidden_gradient = None if scale is None else torch.empty_like(hidden)
    with saved_apart():
        for start in range(0, len(targets), head.chunk_tokens):
            span = slice(start, start + head.chunk_tokens)
            chunk = hidden[span].detach().requires_grad_(scale is not None)
            losses[span], gradient = _chunk_loss(head, chunk, targets[span], scale, sums)
            if hidden_gradient is not None:
                hidden_gradient[span] = 0 if gradient is None else gradient
    if scale is None:
        return losses.sum(), []
    if not len(targets):
        return losses.sum(), [hidden_gradient, *(zero_gradient(weight) for weight in head.weights)]
    return losses.sum(), [hidden_gradient, *sums.totals]


def _chunk_loss(
    head: Head,
    chunk: torch.Tensor,
    targets: torch.Tensor,
    scale: torch.Tensor | float | None,
    sums: _Sums,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    with torch.set_grad_enabled(scale is not None), nullcontext() if scale is None else sums:
        logits = head.project(chunk)
    with torch.autocast("cpu" if chunk.is_meta else chunk.device.type, enabled=False):
        scores = torch.log_softmax(logits.detach(), -1, dtype=wide_dtype(logits.dtype))
        losses = F.nll_loss(scores, targets, reduction="none", ignore_index=-1)
        if scale is None:
            return losses, None
        scores.exp_()
        scores[torch.arange(len(targets), device=targets.device), targets] -= 1
        seed = (scores.mul_(scale) if torch.is_tensor(scale) else scores).to(logits.dtype)
        # The edge stands for the logits, whose memory the head's backward can then have.
        edge = torch.autograd.graph.get_gradient_edge(logits)
        del logits, scores
        found = torch.autograd.grad([edge], [chunk, *head.weights], [seed], allow_unused=True)
    for index, gradient in enumerate(found[1:]):
        if gradient is not None:
            sums.total(index).add_(gradient)
    return losses, found[0]


class _Sums(TorchFunctionMode):
    """The weights' gradients so far. Those of linear layers are added to in place.

    Left to autograd, each chunk would make a temporary as large as the head.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._weights = weights
        self._indices = {id(weight): index for index, weight in enumerate(weights)}
        self.totals: _Gradients = [None] * len(weights)

    def total(self, index: int) -> torch.Tensor:
        if (total := self.totals[index]) is None:
            total = self.totals[index] = zero_gradient(self._weights[index])
        return total

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear or kwargs or not args[0].requires_grad or args[1].dim() != 2:
            return func(*args, **(kwargs or {}))
        inputs, *operands = args
        weight_at, bias_at = (self._indices.get(id(each)) for each in (*operands, None)[:2])
        output = func(inputs, *(t.detach() if id(t) in self._indices else t for t in operands))

        def add(gradient: torch.Tensor) -> None:
            rows = gradient.flatten(0, -2)
            if weight_at is not None:
                total = self.total(weight_at)
                seen = inputs.detach().flatten(0, -2).to(rows.dtype)
                add_product(total, rows.to(total.dtype).T, seen.to(total.dtype))
            if bias_at is not None:
                total = self.total(bias_at)
                total.add_(rows.sum(0, dtype=total.dtype))

        if weight_at is not None or bias_at is not None:
            output.register_hook(add)
        return output
