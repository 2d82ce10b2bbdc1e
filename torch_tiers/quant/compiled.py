"""The ops that stand for a weight in a compiled graph. Each takes the weight's key.

Eager code never calls them: a custom op costs several times as much as a direct call.
"""

from __future__ import annotations

import torch

from torch_tiers.quant import products
from torch_tiers.quant.geometry import Geometry, Run
from torch_tiers.quant.tensor import WeightTensor, wrap
from torch_tiers.quant.weight import Weight

_Tensor = torch.Tensor
_library = torch.library.Library("torch_tiers", "DEF")
for _schema in (
    "linear(Tensor x, Tensor key, int start, int stop, bool flipped, Tensor? bias, int features)",
    "gather(Tensor key, int start, int stop, Tensor indices, ScalarType dtype, int cols)",
    "unpack(Tensor key, int[] size, int[] stride, int offset, ScalarType dtype, Device device)",
):
    # A CUDA graph would replay the addresses and copies of one call, and weights move.
    _library.define(f"{_schema} -> Tensor", tags=(torch.Tag.cudagraph_unsafe,))


def _linear(
    x: _Tensor, key: _Tensor, start: int, stop: int, flipped: bool, bias: _Tensor | None, _: int
) -> _Tensor:
    return products.linear(x, Weight.find(key), Run(start, stop, flipped), bias)


def _gather(
    key: _Tensor, start: int, stop: int, indices: _Tensor, dtype: torch.dtype, _: int
) -> _Tensor:
    return products.gather(Weight.find(key), Run(start, stop, False), indices, dtype)


def _unpack(
    key: _Tensor, size: list[int], stride: list[int], offset: int, dtype: torch.dtype, _: object
) -> _Tensor:
    weight = Weight.find(key)
    if weight.fixed:
        weight.record.slow_ops["compiled op"] += 1
    return wrap(weight, dtype, Geometry(tuple(size), tuple(stride), offset)).dequantize()


for _name, _run, _shape in (
    ("linear", _linear, lambda x, *rest: x.new_empty(x.shape[0], rest[-1])),
    ("gather", _gather, lambda *a: a[3].new_empty((*a[3].shape, a[5]), dtype=a[4])),
    ("unpack", _unpack, lambda *a: torch.empty(a[1], dtype=a[4], device=a[5])),
):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torch_tiers::{_name}", _shape, lib=_library)

linear = torch.ops.torch_tiers.linear.default
gather = torch.ops.torch_tiers.gather.default


def unpack(tensor: WeightTensor) -> _Tensor:
    op = torch.ops.torch_tiers.unpack.default
    return op(tensor._key, *tensor._geometry, tensor._dtype, tensor.device)
