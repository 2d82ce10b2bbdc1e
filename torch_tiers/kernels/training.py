"""The ops of a block that trains. csrc/training/calls.h is the other side.

Tensors may have any float dtype but float64, each its own. Every call checks their sizes.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tiers.errors import TiersError
from torch_tiers.kernels import library
from torch_tiers.kernels.decoder import Function
from torch_tiers.kernels.layout import DTYPE_NUMBERS
from torch_tiers.kernels.native import can_address, failure

GATE_FUNCTIONS = Function.SILU, Function.GELU, Function.GELU_TANH
_NO_FLOATS = 0, 0, 0, 0


class _Call:
    """Collects a call's fields, and keeps their tensors alive until it has run."""

    def __init__(self, name: str, *sizes: int) -> None:
        native = library.load()
        assert native is not None
        self._name, self._entry = name, getattr(native.library, f"tt_train_{name}")
        self.fields = [native.number, *sizes]
        self._held: list[Tensor] = []

    def require(self, condition: bool, x: Tensor) -> None:
        if not condition:
            raise TiersError(
                f"The native {self._name} cannot take a {type(x).__name__} of shape "
                f"{list(x.shape)} in {x.dtype} on {x.device}. Load the model with optimize=False."
            )

    def read(self, rows: int, cols: int, *tensors: Tensor | None) -> None:
        for x in tensors:
            if x is None:
                self.fields += _NO_FLOATS
                continue
            self.require(x.shape[-1] == cols and x.numel() == rows * cols and can_address(x), x)
            if x.is_contiguous():
                stride = cols
            else:
                x = x.reshape(rows, cols)
                x = x if x.stride(1) == 1 and x.stride(0) >= cols else x.contiguous()
                stride = x.stride(0)
                self._held.append(x)
            self.fields += x.data_ptr(), DTYPE_NUMBERS[x.dtype], stride, 1

    def result(self, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        out = like.new_empty(shape or like.shape, dtype=dtype)
        self.fields += out.data_ptr(), DTYPE_NUMBERS[out.dtype], out.shape[-1], 1
        return out

    def run(self, *numbers: float) -> None:
        fields = self.fields
        if status := self._entry(struct.pack(f"{len(fields)}q{len(numbers)}d", *fields, *numbers)):
            raise failure(status, self._name)


def _sizes(x: Tensor) -> tuple[int, int]:
    return x.shape[:-1].numel(), x.shape[-1]


def norm(
    x: Tensor, weight: Tensor, epsilon: float, offset: float, gradient: Tensor | None = None
) -> Tensor:
    """An RMS norm times `weight + offset`. Given the result's gradient, that of `x`."""
    call = _Call("norm", *(sizes := _sizes(x)))
    call.read(*sizes, x)
    call.read(1, sizes[1], weight)
    call.read(*sizes, gradient)
    out = call.result(x)
    call.run(epsilon, offset)
    return out


def gated(gate: Tensor, up: Tensor, function: Function) -> Tensor:
    """`function(gate) * up`."""
    call = _Call("gate", *(sizes := _sizes(gate)), function)
    call.read(*sizes, gate, up, None)
    out = call.result(gate, dtype=torch.promote_types(gate.dtype, up.dtype))
    call.read(*sizes, None)
    call.run()
    return out


def gated_gradients(
    gate: Tensor, up: Tensor, function: Function, gradient: Tensor
) -> tuple[Tensor, Tensor]:
    call = _Call("gate", *(sizes := _sizes(gate)), function)
    call.read(*sizes, gate, up, gradient)
    found = call.result(gate), call.result(up)
    call.run()
    return found


def narrow(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T` as [tokens, rows] of fp32, for a matrix of few rows."""
    (tokens, cols), matrix = _sizes(x), matrix.contiguous()
    call = _Call("narrow", tokens)
    call.require(can_address(matrix) and matrix.shape[1:] == (cols,), matrix)
    call.fields += matrix.data_ptr(), matrix.nbytes, DTYPE_NUMBERS[matrix.dtype], *matrix.shape
    call.read(tokens, cols, x)
    out = call.result(x, tokens, len(matrix), dtype=torch.float32)
    call.run()
    return out


def mix(
    factors: Tensor, x: Tensor, out: Tensor, scale: float = 1.0, *, start: Tensor | None = None
) -> Tensor:
    """Fills the contiguous `out` with `start + scale * factors @ x`. The factors are fp32."""
    (rows, depth), cols = factors.shape, x.shape[-1]
    call = _Call("mix", rows, depth, cols)
    call.require(can_address(factors), factors)
    call.require(out.is_contiguous(), out)
    call.fields += factors.data_ptr(), DTYPE_NUMBERS[factors.dtype], *factors.stride()
    call.read(depth, cols, x)
    call.read(rows, cols, start, out)
    call.run(scale)
    return out


class Attended(NamedTuple):
    """Samples that attend to themselves: [samples, tokens, heads * head_cols] of each part.

    The first features of each head rotate by halves, as many as there are cosines.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    cos: Tensor | None
    sin: Tensor | None
    """[samples or 1, tokens, features]."""
    mask: Tensor | None
    """[samples or 1, 1, tokens, tokens] of bool. Without one, attention is causal."""


def attend(given: Attended, head_cols: int, scale: float) -> tuple[Tensor, Tensor]:
    """The result, and each query's logsumexp."""
    samples, tokens, cols = given.query.shape
    out = given.query.new_empty(samples, tokens, cols)
    logsumexp = out.new_empty(samples, cols // head_cols, tokens, dtype=torch.float32)
    call = _attention_call(given, head_cols, out, logsumexp)
    call.fields += _NO_FLOATS * 4
    call.run(scale)
    return out, logsumexp


def attend_gradients(
    given: Attended, head_cols: int, scale: float, out: Tensor, logsumexp: Tensor, gradient: Tensor
) -> list[Tensor]:
    """Those of the queries, keys and values."""
    call = _attention_call(given, head_cols, out, logsumexp)
    call.read(*_sizes(out), gradient)
    found = [call.result(part, *out.shape) for part in given[:3] if part is not None]
    call.run(scale)
    if (group := out.shape[-1] // given.key.shape[-1]) > 1:
        found[1:] = (x.unflatten(-1, (-1, group, head_cols)).sum(-2).flatten(-2) for x in found[1:])
    return found


def _attention_call(given: Attended, head_cols: int, out: Tensor, logsumexp: Tensor) -> _Call:
    query, key, value, cos, sin, mask = given
    samples, tokens, cols = query.shape
    heads, kv_heads, rows = cols // head_cols, key.shape[-1] // head_cols, samples * tokens
    call = _Call("attention", samples, tokens, heads, kv_heads, head_cols)
    call.read(rows, heads * head_cols, query)
    call.read(rows, kv_heads * head_cols, key, value)
    call.read(rows, cols, out)
    is_whole = logsumexp.is_contiguous() and logsumexp.nbytes == 4 * heads * rows
    call.require(is_whole and can_address(logsumexp), logsumexp)
    is_shared = cos is None or len(cos) == 1
    turned_cols = 0 if cos is None else cos.shape[-1]
    call.fields += logsumexp.data_ptr(), turned_cols, 0 if is_shared else tokens
    call.read(tokens if is_shared else rows, turned_cols, cos, sin)
    if mask is None:
        call.fields += 0, 0, 0
    else:
        mask = mask.expand(samples, 1, tokens, tokens)
        has_rows = mask.stride(3) == 1 or tokens == 1
        call.require(mask.is_cpu and mask.dtype is torch.bool and has_rows, mask)
        call.fields += mask.data_ptr(), mask.stride(0), mask.stride(2)
    return call
