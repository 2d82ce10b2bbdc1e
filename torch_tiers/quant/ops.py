"""Aten ops that read a weight: views and copies stay lazy, products run on the stored bytes."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torch_tiers._base.torch_private import (
    Op,
    in_backward,
    is_composite,
    is_parameter,
    without_modes,
)
from torch_tiers.errors import TiersError
from torch_tiers.quant import compiled, products, writes
from torch_tiers.quant.blob import MemoryBlob, Use
from torch_tiers.quant.codecs import FLOAT_FORMATS
from torch_tiers.quant.geometry import Geometry, as_run
from torch_tiers.quant.read_only import ReadOnlyCopy
from torch_tiers.quant.tensor import (
    WeightTensor,
    call_converted,
    implements,
    is_whole,
    unpacked,
    weight_of,
    wrap,
)

aten = torch.ops.aten
_Tensor = torch.Tensor


@implements(None)
def _any_op(op: Op, *args: Any, **kwargs: Any) -> Any:
    if _is_composite(op):
        return op.decompose(*args, **kwargs)
    if op.is_view and isinstance(args[0], WeightTensor):
        return _view(op, *args, **kwargs)
    if targets := [t for t in writes.written(op, args, kwargs) if isinstance(t, WeightTensor)]:
        return writes.write_through(op, targets, args, kwargs)
    return _on_unpacked(op, *args, **kwargs)


_is_composite = functools.cache(is_composite)


def _on_unpacked(op: Op, *args: Any, **kwargs: Any) -> Any:
    """The dense fallback."""
    use = Use.GRADIENT if in_backward() else Use.COMPUTE

    def plain(value: Any) -> Any:
        if not isinstance(value, WeightTensor):
            return value
        if (weight := weight_of(value)) is None:
            return compiled.unpack(value)
        if weight.fixed:
            weight.record.slow_ops[op.overloadpacket.__name__] += 1
        return unpacked(value, use)

    return call_converted(op, plain, args, kwargs)


def _alias(
    tensor: WeightTensor, geometry: Geometry, dtype: torch.dtype | None = None
) -> WeightTensor:
    dtype = dtype or tensor._dtype
    return _like(tensor, type(tensor)(tensor._key, tensor._layout, geometry, dtype, tensor.device))


def _like(tensor: WeightTensor, result: WeightTensor) -> WeightTensor:
    if tensor._is_data:
        result._is_data = True
    return result


@implements(aten.detach.default, aten.alias.default)
def _same_view(op: Op, tensor: WeightTensor) -> Any:
    # Not `_is_data`, so that `nn.Parameter(weight.data)` is a weight like any other.
    return type(tensor)(tensor._key, tensor._layout, tensor._geometry, tensor._dtype, tensor.device)


@implements(aten.t.default)
def _transpose(op: Op, tensor: WeightTensor) -> Any:
    return _alias(tensor, tensor._geometry.transposed()) if tensor.ndim <= 2 else NotImplemented


@implements(
    aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default
)
def _view(op: Op, tensor: WeightTensor, *args: Any, **kwargs: Any) -> Any:
    """Lets torch work out the geometry, on a tensor without memory."""
    layout = tensor._layout
    with without_modes():
        base = torch.empty(layout.rows * layout.cols, dtype=tensor._dtype, device="meta")
        result = op(base.as_strided(*tensor._geometry), *args, **kwargs)
    if not isinstance(result, _Tensor):
        return [_alias(tensor, Geometry.of(view)) for view in result]
    if result.dtype != tensor._dtype:
        values, weight = _on_unpacked(op, tensor, *args, **kwargs).clone(), weight_of(tensor)
        return values if weight is None else ReadOnlyCopy(values, weight.record.name)
    return _alias(tensor, Geometry.of(result))


@implements(aten.clone.default, aten._to_copy.default)
def _copy(op: Op, tensor: WeightTensor, **options: Any) -> Any:
    dtype, device = options.get("dtype") or tensor._dtype, options.get("device") or tensor.device
    if device.type == "cpu":
        device = torch.device("cpu")  # accelerate numbers the CPU when there are several ranks.
    if device.type == "meta":
        return torch.empty(tensor.shape, dtype=dtype, device=device)
    # Autocast copies a slice or transpose of a weight to cast it, and autograd keeps that copy.
    is_cast = tensor._run is not None and dtype != tensor._dtype
    keeps_order = options.get("memory_format") in (None, torch.preserve_format)
    if dtype not in FLOAT_FORMATS or not (is_whole(tensor) or (is_cast and keeps_order)):
        return NotImplemented
    if (weight := weight_of(tensor)) is None:
        return _alias(tensor, tensor._geometry, dtype)
    weight = weight.copy()
    if device.type != tensor.device.type or device.index not in (None, tensor.device.index):
        if device.type == "cpu" and not is_parameter(tensor) and weight.blob.folder is not None:
            return NotImplemented  # A state dict is being saved, and gets the plain values.
        if not isinstance(weight.blob, MemoryBlob):
            raise TiersError(
                f"{weight.record.name} is offloaded and computes on {tensor.device}, so it cannot "
                f"move to {device}. Call materialize first."
            )
        weight.move(
            MemoryBlob(
                weight.blob.read(0, weight.blob.nbytes).to(device), weight.layout.panel_bytes
            )
        )
    return _like(tensor, wrap(weight, dtype, tensor._geometry))


@implements(
    *(
        getattr(aten, name).default
        for kind in ("empty", "zeros", "ones", "full")
        for name in (f"{kind}_like", f"new_{kind}")
    ),
    aten.rand_like.default,
    aten.randn_like.default,
    aten.new_empty_strided.default,
)
def _shaped_like(op: Op, tensor: WeightTensor, *args: Any, **kwargs: Any) -> Any:
    """These read no values."""
    stand_in = torch.empty((), dtype=tensor._dtype, device=tensor.device).expand(tensor.shape)
    return op(stand_in, *args, **kwargs)


@implements(aten.mm.default)
def _mm(op: Op, left: _Tensor, right: _Tensor) -> Any:
    if isinstance(right, WeightTensor):
        return _product(left, right, None)
    assert isinstance(left, WeightTensor)
    result = _product(right.t(), _alias(left, left._geometry.transposed()), None)
    return result if result is NotImplemented else result.t().contiguous()


@implements(aten.addmm.default)
def _addmm(op: Op, bias: _Tensor, x: _Tensor, right: _Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    if not isinstance(right, WeightTensor) or isinstance(bias, WeightTensor):
        return NotImplemented
    if (beta, alpha) != (1, 1) or bias.shape != right.shape[1:] or bias.dtype != x.dtype:
        return NotImplemented
    return _product(x, right, bias)


@implements(aten.bmm.default)
def _bmm(op: Op, left: _Tensor, right: _Tensor) -> Any:
    """A stack is multiplied slice by slice. So is one matrix that `matmul` has expanded."""
    if not isinstance(right, WeightTensor) or right.ndim != 3 or left.shape[:1] != right.shape[:1]:
        return NotImplemented
    if isinstance(left, WeightTensor) or left.ndim != 3 or not len(left):
        return NotImplemented
    count = 1 if right.stride(0) == 0 else len(right)
    slices = [_alias(right, _slice(right._geometry, index)) for index in range(count)]
    inputs = [left.flatten(0, 1)] if count == 1 else left.unbind()
    if not all(map(_fits, inputs, slices)):
        return NotImplemented
    results = [_product(x, matrix, None) for x, matrix in zip(inputs, slices, strict=True)]
    return (results[0] if count == 1 else torch.cat(results)).view(*left.shape[:2], right.shape[2])


@implements(aten._grouped_mm.default)
def _grouped_mm(
    op: Op, x: _Tensor, stack: _Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Runs of tokens, each with its own slice of a stack. A slice without tokens is not read."""
    if not isinstance(stack, WeightTensor) or weight_of(stack) is None or offs is None:
        return NotImplemented
    if (x.ndim, stack.ndim) != (2, 3) or bias is not None or out_dtype not in (None, x.dtype):
        return NotImplemented
    if not _fits(x, _alias(stack, _slice(stack._geometry, 0))):
        return NotImplemented
    if not x.is_cpu and _is_stack_of_runs(stack) and offs.shape == stack.shape[:1]:
        result = products.grouped_on_gpu(x, stack._weight, offs)
        if result is not NotImplemented:
            return result
    ends = [0, *offs.tolist()]
    chosen = [index for index in range(len(ends) - 1) if ends[index] < ends[index + 1]]
    found = [as_run(_slice(stack._geometry, index).transposed(), stack._layout) for index in chosen]
    runs = list(filter(None, found))
    if len(runs) < len(chosen):
        return NotImplemented
    tokens = [slice(ends[index], ends[index + 1]) for index in chosen]
    return products.grouped(x, stack._weight, [*zip(tokens, runs, strict=True)], stack.shape[2])


def _is_stack_of_runs(stack: WeightTensor) -> bool:
    """Whether its slices, transposed, are all the weight's rows in order."""
    layout, (count, _, height) = stack._layout, stack._geometry.size
    ends = (as_run(_slice(stack._geometry, i).transposed(), layout) for i in (0, count - 1))
    wanted = [(0, height, False), (layout.rows - height, layout.rows, False)]
    return count * height == layout.rows and [*ends] == wanted


def _slice(stack: Geometry, index: int) -> Geometry:
    size, stride, offset = stack
    return Geometry(size[1:], stride[1:], offset + index * stride[0])


def _fits(x: _Tensor, right: WeightTensor) -> bool:
    """Whether `x @ right` is a product of plain tokens and a run of rows, or its transpose."""
    if (
        right._run is None
        or (right._is_data and right._layout.format.packed)
        or isinstance(x, WeightTensor)
        or x.layout != torch.strided
        or x.ndim != 2
    ):
        return False
    return (x.shape[1], x.dtype, x.device) == (right.shape[0], right._dtype, right.device)


def _product(x: _Tensor, right: WeightTensor, bias: _Tensor | None) -> Any:
    """`x @ right + bias`."""
    if (run := right._run) is None or not _fits(x, right):
        return NotImplemented
    run = run._replace(flipped=not run.flipped)
    if (weight := weight_of(right)) is None:
        return compiled.linear(x, right._key, *run, bias, right.shape[1])
    if not len(x):
        return x.new_empty(0, right.shape[1])
    return products.linear(x, weight, run, bias)


@implements(aten.embedding.default)
def _embedding(op: Op, table: _Tensor, indices: _Tensor, *options: Any, **named: Any) -> Any:
    if not isinstance(table, WeightTensor) or table._run is None or table._run.flipped:
        return NotImplemented
    if indices.dtype not in (torch.int32, torch.int64) or indices.device != table.device:
        return NotImplemented
    if (weight := weight_of(table)) is None:
        start, stop, _ = table._run
        return compiled.gather(table._key, start, stop, indices, table._dtype, table.shape[1])
    return products.gather(weight, table._run, indices, table._dtype)


@implements(aten.index_select.default)
def _index_select(op: Op, table: _Tensor, dim: int, indices: _Tensor) -> Any:
    return _embedding(op, table, indices) if dim == 0 and indices.ndim == 1 else NotImplemented


@implements(aten.index.Tensor)
def _index(op: Op, tensor: _Tensor, indices: list[_Tensor | None]) -> Any:
    """`table[ids]` and `stack[ids]` fetch only what is named."""
    chosen = indices[0] if len(indices) == 1 else None
    if not isinstance(tensor, WeightTensor) or chosen is None or chosen.dtype != torch.int64:
        return NotImplemented
    if tensor.ndim == 2:
        return _embedding(op, tensor, torch.where(chosen < 0, chosen + len(tensor), chosen))
    if tensor.ndim != 3 or weight_of(tensor) is None or not 0 < chosen.numel() < len(tensor):
        return NotImplemented
    slices = [tensor[index] for index in chosen.reshape(-1).tolist()]
    return _on_unpacked(aten.stack.default, slices).view(*chosen.shape, *tensor.shape[1:])
