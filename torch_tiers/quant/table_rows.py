"""Ops that name some rows of a table. They fetch, and write back, only those."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_tiers._base.torch_private import Op, is_transformed
from torch_tiers.quant import products
from torch_tiers.quant.geometry import Run
from torch_tiers.quant.tensor import (
    WeightTensor,
    implements,
    overrides,
    unpacked,
    weight_of,
    whole_weight,
)
from torch_tiers.quant.weight import Weight

aten = torch.ops.aten


@overrides(F.embedding_bag)
def _embedding_bag(func: Any, input: Tensor, weight: Tensor, **options: Any) -> Any:
    """Bags of a small table that has each named row once. Autograd leads back through both."""
    if weight_of(weight) is None or weight.ndim != 2 or is_transformed():
        return NotImplemented
    if input.is_nested or input.is_floating_point() or not input.numel():
        return NotImplemented
    padding = options["padding_idx"]
    if padding is not None and not -len(weight) <= padding < len(weight):
        return NotImplemented
    named, places = input.unique(return_inverse=True)
    if padding is not None:
        padding %= len(weight)
        options["padding_idx"] = next(iter((named == padding).nonzero().flatten().tolist()), None)
    lookup = {name: options.pop(name) for name in ("max_norm", "norm_type", "sparse")}
    return func(places.to(input.dtype), F.embedding(named, weight, padding, **lookup), **options)


@implements(aten.add_.Tensor, aten.sub_.Tensor)
def _add_sparse(op: Op, table: Tensor, other: Any, **options: Any) -> Any:
    """The step of an optimizer over a sparse gradient."""
    if not (isinstance(other, Tensor) and other.is_sparse and other.sparse_dim() == 1):
        return NotImplemented
    if other.shape != table.shape:
        return NotImplemented
    summed = other.coalesce()
    return _edit(table, summed.indices()[0], lambda rows, _: op(rows, summed.values(), **options))


@implements(
    aten.index_add_.default,
    aten.index_copy_.default,
    aten.index_fill_.int_Scalar,
    aten.index_fill_.int_Tensor,
)
def _write_indexed(op: Op, table: Tensor, dim: int, index: Tensor, values: Any, **more: Any) -> Any:
    if dim != 0:
        return NotImplemented
    return _edit(table, index, lambda rows, places: op(rows, 0, places, unpacked(values), **more))


@implements(aten.index_put_.default)
def _put(op: Op, table: Tensor, indices: list[Any], values: Tensor, *args: Any) -> Any:
    if len(indices) != 1 or indices[0] is None:
        return NotImplemented
    return _edit(table, indices[0], lambda rows, at: op(rows, [at], unpacked(values), *args))


@implements(aten.embedding_renorm_.default)
def _renorm(op: Op, table: Tensor, index: Tensor, *args: Any) -> Any:
    return _edit(table, index, lambda rows, places: op(rows, places, *args))


def _edit(table: Tensor, index: Tensor, change: Callable[[Tensor, Tensor], object]) -> Any:
    """`change` gets the rows that `index` names, each once, and `index` as places among those."""
    weight = whole_weight(table)
    if weight is None or table.ndim != 2 or weight.layout.transposed:
        return NotImplemented
    if index.dtype not in (torch.int32, torch.int64) or isinstance(index, WeightTensor):
        return NotImplemented
    named, places = index.unique(return_inverse=True)
    if not len(named) or named[0] < 0 or named[-1] >= len(table):
        return NotImplemented  # Which negative indices are allowed, torch knows.
    rows = products.gather(weight, Run(0, len(table), False), named, table.dtype)
    before = None if weight.holds(table.dtype) else rows.clone()
    change(rows, places.to(index.dtype))
    if before is None or not torch.equal(rows, before):
        weight.widen(table.dtype)
        _store(weight, named.tolist(), rows)
    return table


def _store(weight: Weight, named: list[int], rows: Tensor) -> None:
    """One write for each run of neighbouring rows."""
    breaks = [place for place in range(1, len(named)) if named[place] != named[place - 1] + 1]
    for first, end in itertools.pairwise([0, *breaks, len(named)]):
        shift = named[first] - first

        def values(start: int, stop: int, shift: int = shift) -> Tensor:
            return rows[start - shift : stop - shift]

        weight.write(first + shift, end + shift, values, rows.dtype)
