"""Torch functions that are handled above autograd: the hot path, and what reads raw memory."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F

from torch_tiers._base.torch_private import is_parameter, is_transformed
from torch_tiers._base.units import MiB
from torch_tiers.errors import FormatError
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quant import float_gradients, products, read_only
from torch_tiers.quant.bound_linear import PLAIN
from torch_tiers.quant.tensor import (
    WeightTensor,
    overrides,
    thaw,
    weight_of,
)

_Tensor = torch.Tensor
# From this size on, the C library maps new memory and leaves its heap's idle pages unused.
_MAPPED_BYTES = 32 * MiB


def make_room_for_gradient(tensor: _Tensor, dtype: torch.dtype) -> None:
    """Says that a dense gradient of `tensor`, which may be any tensor, is about to be made."""
    if (weight := weight_of(tensor)) is not None:
        if (nbytes := tensor.numel() * dtype.itemsize) >= _MAPPED_BYTES:
            trim_heap()
        weight.blob.make_room(nbytes)


class _Linear(torch.autograd.Function):
    """`F.linear` that keeps the weight as it is stored, and fetches it again for backward."""

    @staticmethod
    def forward(ctx: Any, x: _Tensor, weight: WeightTensor, bias: _Tensor | None) -> _Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        assert weight._run is not None
        # Autograd refuses in-place ops on a view that a custom Function returns.
        return products.linear(x, weight._weight, weight._run, bias, is_forward=True).detach()

    @staticmethod
    def backward(ctx: Any, *grads: _Tensor) -> tuple[_Tensor | None, ...]:
        (grad,), (x, weight) = grads, ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        flat = grad.reshape(-1, grad.shape[-1])
        x_gradient = grad @ weight.to(grad.dtype) if for_x else None
        if for_weight:
            make_room_for_gradient(weight, grad.dtype)
        return (
            x_gradient,
            float_gradients.product(flat.t(), x.reshape(-1, x.shape[-1])) if for_weight else None,
            flat.sum(0) if for_bias else None,
        )


@overrides(F.linear)
def _linear(func: Any, input: _Tensor, weight: _Tensor, bias: _Tensor | None = None) -> Any:
    """Anything unusual is left to torch, which also raises its own errors for a misfit."""
    if not isinstance(weight, WeightTensor) or weight._run is None or type(input) is not _Tensor:
        return NotImplemented
    x, dtype, (features, width) = input, weight._dtype, weight._geometry.size
    if x.is_nested or x.is_sparse or x.shape[-1:] != (width,) or x.device != weight.device:
        return NotImplemented
    if bias is not None and (type(bias) not in PLAIN or bias.shape != (features,)):
        return NotImplemented
    if torch.is_autocast_enabled(x.device.type) and torch.float64 not in (dtype, x.dtype):
        dtype = torch.get_autocast_dtype(x.device.type)
        x = x.to(dtype) if x.is_floating_point() else x
        bias = None if bias is None else bias.to(dtype)
    if x.dtype != dtype or (bias is not None and bias.dtype != dtype) or is_transformed():
        return NotImplemented
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Linear.apply(x, weight, bias)
    return products.linear(x, weight._weight, weight._run, bias)


@overrides(F.embedding)
def _embedding(func: Any, input: _Tensor, weight: _Tensor, *args: Any, **kwargs: Any) -> Any:
    """A lookup reads a few rows, and its backward makes a dense gradient as large as the table."""
    if not isinstance(weight, WeightTensor) or not weight.requires_grad or is_transformed():
        return NotImplemented
    rows = func(input, weight, *args, **kwargs)
    if rows.grad_fn is not None and not kwargs.get("sparse"):
        table = weight.detach()
        rows.grad_fn.register_prehook(lambda _: make_room_for_gradient(table, table.dtype))
    return rows


@overrides(_Tensor.tolist)
def _tolist(func: Any, tensor: WeightTensor) -> Any:
    return func(tensor.dequantize())


@overrides(*read_only.EXPORTS)
def _export(func: Any, tensor: WeightTensor, *args: Any, **options: Any) -> Any:
    return read_only.export(func, tensor._weight.record.name, tensor.dequantize(), *args, **options)


@overrides(_Tensor.share_memory_)
def _share(func: Any, tensor: WeightTensor) -> Any:
    raise FormatError(
        f"{tensor._weight.record.name} has no memory to share. "
        "Load the model in each process, or call materialize first."
    )


@overrides(_Tensor.requires_grad_, _Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _ask_for_gradient(func: Any, tensor: WeightTensor, requires_grad: bool = True) -> Any:
    if not (requires_grad and tensor._fixed):
        if is_parameter(tensor) and (weight := weight_of(tensor)) is not None and weight.fixed:
            weight.record.trainable = False
        return NotImplemented
    if is_parameter(tensor) and tensor._weight.is_deep_copy:
        # peft's `modules_to_save` trains a deep copy, and leaves the original frozen.
        thaw(tensor)
        return NotImplemented
    refuse = functools.partial(_refuse_gradient, tensor._weight.record.name, tensor.format)
    if is_parameter(tensor):
        refuse()
    # `nn.Parameter(tensor)` sets the flag unasked, so there the error waits for a backward pass.
    result = func(tensor, True)
    tensor.register_hook(refuse)
    return result


def _refuse_gradient(name: str, format: str, grad: object = None) -> None:
    raise FormatError(
        f"{name} is stored as {format}, which is frozen and has no gradient. Leave its "
        "requires_grad off and train adapters, or keep it float with skip= or materialize."
    )
