"""The native ops as autograd sees them. Each saves its inputs, and next to nothing else."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_tiers.fusion.matchers.activation import FORMULAS
from torch_tiers.kernels import training as native
from torch_tiers.kernels.decoder import Function

_Gradients = tuple[Tensor | None, ...]


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        ctx.numbers = epsilon, offset
        ctx.save_for_backward(x, weight)
        return native.norm(x, weight, epsilon, offset)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> _Gradients:
        (x, weight), (epsilon, offset) = ctx.saved_tensors, ctx.numbers

        def normed(x: Tensor) -> Tensor:
            return F.rms_norm(x.float(), x.shape[-1:], eps=epsilon)

        if torch.is_grad_enabled():
            found = _with_graph(lambda x, w: normed(x) * (w.float() + offset), gradient, x, weight)
            return *found, None, None
        for_x, for_weight = None, None
        if ctx.needs_input_grad[1]:
            for_weight = normed(x).mul_(gradient).sum_to_size(weight.shape)
        if ctx.needs_input_grad[0]:
            for_x = native.norm(x, weight, epsilon, offset, gradient)
        return for_x, for_weight, None, None


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, function: Function) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(gate, up)
        return native.gated(gate, up, function)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> _Gradients:
        gate, up = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_with_graph(
                lambda a, b: FORMULAS[ctx.function](a) * b, gradient, gate, up
            ), None
        return *native.gated_gradients(gate, up, ctx.function, gradient), None


class AddLowRank(torch.autograd.Function):
    """`start + scale * x @ down.T @ up.T`."""

    @staticmethod
    def forward(
        ctx: Any, start: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        hidden, ctx.scale = native.narrow(x, down), scale
        ctx.save_for_backward(x, down, up, hidden)
        return native.mix(hidden, up.T, _blank(start), scale, start=start)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> _Gradients:
        (x, down, up, hidden), scale = ctx.saved_tensors, ctx.scale
        if torch.is_grad_enabled():

            def change(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
                return F.linear(F.linear(x.to(down.dtype), down), up) * scale

            return gradient, *_with_graph(change, gradient, x, down, up), None
        _, for_x, for_down, for_up, _ = ctx.needs_input_grad
        for_hidden = native.narrow(gradient, up.T)
        return (
            gradient,
            native.mix(for_hidden, down, _blank(x), scale) if for_x else None,
            native.mix(for_hidden.T, x, _blank(down), scale) if for_down else None,
            native.mix(hidden.T, gradient, _blank(up.T), scale).T.contiguous() if for_up else None,
            None,
        )


class Attend(torch.autograd.Function):
    """Takes the fields of an `Attended`. As torch's own kernel, it has no second derivative."""

    @staticmethod
    def forward(ctx: Any, head_cols: int, scale: float, *given: Any) -> Tensor:
        out, logsumexp = native.attend(native.Attended(*given), head_cols, scale)
        ctx.numbers = head_cols, scale
        ctx.save_for_backward(*given, out, logsumexp)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> _Gradients:
        (*given, out, logsumexp), (head_cols, scale) = ctx.saved_tensors, ctx.numbers
        found = native.attend_gradients(
            native.Attended(*given), head_cols, scale, out, logsumexp, gradient
        )
        return None, None, *found, None, None, None


def _blank(like: Tensor) -> Tensor:
    return like.new_empty(like.shape)


def _with_graph(formula: Callable[..., Tensor], gradient: Tensor, *inputs: Tensor) -> _Gradients:
    """For `create_graph`. Aliases keep what one input owes to another out of the result."""
    aliases = [x.view_as(x) for x in inputs]
    out, wanted = formula(*aliases), [x for x in aliases if x.requires_grad]
    if not wanted:
        return (None,) * len(inputs)
    found = iter(torch.autograd.grad(out, wanted, gradient.to(out.dtype), create_graph=True))
    return tuple(next(found) if x.requires_grad else None for x in aliases)
