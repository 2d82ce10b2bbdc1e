"""`quantize`, for a tensor or for every large weight of a module."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import replace
from typing import TypeVar, overload

import torch
from torch import nn

from torch_tiers.errors import FormatError
from torch_tiers.memory.heap import trim_heap
from torch_tiers.notes import notes
from torch_tiers.quant import parameters
from torch_tiers.quant.blob import MemoryBlob
from torch_tiers.quant.formats import FLOAT_FORMATS, Layout, find_format
from torch_tiers.quant.selection import Skip, select
from torch_tiers.quant.tensor import QuantizedTensor, is_whole, rows_of, weight_of, wrap
from torch_tiers.quant.weight import NewBlob, Record, Weight

Module = TypeVar("Module", bound=nn.Module)


@overload
def quantize(tensor_or_module: torch.Tensor, format: str = "q4") -> QuantizedTensor: ...
@overload
def quantize(tensor_or_module: Module, format: str = "q4", *, skip: Skip = ()) -> Module: ...
def quantize(
    tensor_or_module: torch.Tensor | nn.Module, format: str = "q4", *, skip: Skip = ()
) -> torch.Tensor | nn.Module:
    """A `QuantizedTensor`, or the module itself with its large weights replaced by such tensors.

    `skip` takes names or globs of parameters or modules, or a predicate of a parameter's name;
    one that matches nothing is an error. Vectors and buffers stay as they are. Under `q4` and
    `q4_min`, embeddings and the output head become `int8`. A call that fails changes nothing.

        tt.quantize(net, "int8", skip=["head"])
    """
    chosen = find_format("int8" if format == "auto" else format)
    if isinstance(tensor_or_module, torch.Tensor):
        tensor = tensor_or_module
        if skip:
            raise FormatError("skip names parameters of a module, and this is a single tensor.")
        if tensor.dtype not in FLOAT_FORMATS or tensor.layout != torch.strided or not tensor.numel():
            raise FormatError(
                f"Only a dense float tensor with elements can be quantized; this one is "
                f"{tensor.dtype}, {tensor.layout}, of shape {tuple(tensor.shape)}."
            )
        return wrap(convert(tensor, Layout.of(tensor.shape, chosen), "The tensor"), tensor.dtype)

    module = tensor_or_module
    slots = parameters.slots(module)
    selection = select(module, slots, chosen, skip)
    skipped, changes = dict(selection.skipped), []
    weights: dict[Hashable, Weight] = {}
    for slot in slots:
        layout, old = selection.layouts.get(slot.name), weight_of(slot.tensor)
        if layout is None or (old is not None and old.fixed and old.layout == layout):
            continue
        if not parameters.is_ordinary(slot.tensor):
            skipped[slot.name] = f"a {type(slot.tensor).__name__}"
            continue
        key = parameters.values_key(slot.tensor)
        if key not in weights:
            weights[key] = convert(slot.tensor, layout, slot.name)
        changes.append((slot, wrap(weights[key], slot.tensor.dtype)))
    old = None
    parameters.replace(changes)
    notes(module).update(format=chosen.name, skipped=skipped)
    for weight in weights.values():
        weight.blob.settle()
    trim_heap()
    return module


def convert(
    tensor: torch.Tensor,
    layout: Layout,
    name: str,
    *,
    fixed: bool = True,
    new_blob: NewBlob | None = None,
) -> Weight:
    """A weight with the values of `tensor`, by default in the place where `tensor` is."""
    if tensor.is_meta:
        raise FormatError(f"{name} is on meta and has no values. Load them first, as with tt.load.")
    record = Record(name, tensor.numel() * tensor.element_size())
    if (old := weight_of(tensor)) is not None and is_whole(tensor):  # type: ignore[arg-type]
        record = replace(old.record, name=name)
        new_blob = new_blob or old.blob.like
    new_blob = new_blob or functools.partial(MemoryBlob.empty, device=tensor.device)
    return Weight.encode(rows_of(tensor, layout), layout, new_blob, record, fixed=fixed)
