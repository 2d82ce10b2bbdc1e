"""Quantizing a tensor, or every large weight of a module."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch
from torch import nn

from torch_tiers._base.notes import drop_notes, notes
from torch_tiers.errors import FormatError
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quant import parameters
from torch_tiers.quant.blob import MemoryBlob
from torch_tiers.quant.codecs import FLOAT_FORMATS, find_format
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.selection import Formats, Skip, label, select
from torch_tiers.quant.tensor import QuantizedTensor, rows_of, weight_of, whole_weight, wrap
from torch_tiers.quant.weight import NewBlob, Record, Weight


def quantize_tensor(tensor: torch.Tensor, format: str) -> QuantizedTensor:
    layout = Layout.of(tensor.shape, find_format(format))
    if tensor.dtype not in FLOAT_FORMATS or tensor.layout != torch.strided or not tensor.numel():
        raise FormatError(
            f"Only a dense float tensor with elements can be quantized; this one is "
            f"{tensor.dtype}, {tensor.layout}, of shape {tuple(tensor.shape)}."
        )
    packed = wrap(convert(tensor, layout, "The tensor"), tensor.dtype)
    assert isinstance(packed, QuantizedTensor)
    return packed


def quantize_module(
    module: nn.Module, format: Formats, skip: Skip, ready: Mapping[str, Weight] | None = None
) -> None:
    """Converts every chosen weight before it replaces any, so a failure changes nothing.

    `ready` holds, by name, weights that have been converted already.
    """
    slots = parameters.slots(module)
    selection = select(module, slots, format, skip)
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
            weights[key] = (ready or {}).get(slot.name) or convert(slot.tensor, layout, slot.name)
        changes.append((slot, wrap(weights[key], slot.tensor.dtype)))
    old = None
    parameters.replace(changes)
    if changes:
        drop_notes(module, "chosen", "calibration")
    notes(module).update(format=label(format), skipped=skipped)
    for weight in weights.values():
        weight.blob.settle()
    trim_heap()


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
    if (old := whole_weight(tensor)) is not None:
        record = replace(old.record, name=name)
        new_blob = new_blob or old.blob.like
    new_blob = new_blob or functools.partial(MemoryBlob.empty, device=tensor.device)
    return Weight.encode(rows_of(tensor, layout), layout, new_blob, record, fixed=fixed)
