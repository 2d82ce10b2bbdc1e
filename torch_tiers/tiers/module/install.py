"""Puts a module's weights under a store. Every way of loading or offloading ends here."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from torch_tiers._base.notes import drop_notes, notes
from torch_tiers._base.progress import Advance
from torch_tiers._base.torch_private import owns_its_memory
from torch_tiers._base.units import MiB
from torch_tiers.errors import FormatError
from torch_tiers.memory.heap import keep_heap_tight, trim_heap
from torch_tiers.quant import parameters
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.quantize import convert
from torch_tiers.quant.tensor import weight_of, whole_weight, wrap
from torch_tiers.quant.weight import Record, Weight
from torch_tiers.storage import check_folder
from torch_tiers.tiers.module import hooks
from torch_tiers.tiers.module.needs import item_of, repeated_parts
from torch_tiers.tiers.plan.budget_split import BudgetSplit
from torch_tiers.tiers.plan.placement import Item, Tier
from torch_tiers.tiers.runtime.handle import Handle
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.tiers.runtime.store import Store

_TRIM_EVERY_BYTES = 8 * MiB


@dataclass(frozen=True)
class SlotValues:
    """The values that a slot is to hold. With a layout they go on the tiers, in that layout."""

    slot: Slot
    values: torch.Tensor
    layout: Layout | None = None
    dtype: torch.dtype | None = None
    """The dtype that the parameter is to have, if not that of the values."""


def install(
    module: nn.Module,
    incoming: Iterable[SlotValues],
    split: BudgetSplit,
    *,
    meter: Meter | None = None,
    advance: Advance | None = None,
) -> Store:
    """Fills a new store, and only then changes the module, so a failure leaves it as it was.

    If `incoming` is an iterator, the old values are let go one by one as RAM is pinned for them.
    """
    store = _replace_weights(list(incoming), split, advance, repeated_parts(module))
    attach_store(module, store, meter)
    return store


def _replace_weights(
    incoming: Sequence[SlotValues],
    split: BudgetSplit,
    advance: Advance | None,
    repeated: dict[nn.Module, int],
) -> Store:
    split.check()
    if split.filled.totals[Tier.DISK] and any(_needs_scratch(each) for each in incoming):
        check_folder(split.budget.folder, 0 if split.needs.stored_bytes else split.file_bytes)
    store = Store(split)
    makers: dict[Hashable, tuple[Handle, Callable[[], Weight]]] = {}
    keys = [parameters.values_key(each.values) for each in incoming]
    for position, (each, key) in enumerate(zip(incoming, keys, strict=True)):
        if each.layout is not None and key not in makers:
            item = item_of(each.slot, each.layout, repeated)
            makers[key] = _prepare(store, each, each.layout, item, position)
    store.settle()
    weights, untrimmed_bytes = {}, 0
    for key, (handle, make) in makers.items():
        weights[key] = make()
        if (untrimmed_bytes := untrimmed_bytes + handle.nbytes) >= _TRIM_EVERY_BYTES:
            untrimmed_bytes = 0
            trim_heap()  # It seldom reuses the hole of a converted tile.
        if advance is not None:
            advance(handle.nbytes)
    values = (
        _value(each, weights.get(key), store.device)
        for each, key in zip(incoming, keys, strict=True)
    )
    pairs = zip((each.slot for each in incoming), values, strict=True)
    parameters.replace([(slot, value) for slot, value in pairs if value is not slot.tensor])
    for key, weight in weights.items():
        weight.move(makers[key][0])
    return store


def attach_store(module: nn.Module, store: Store, meter: Meter | None) -> None:
    """Has a filled store watch the module and hold its budget."""
    move_buffers(module, store.device)
    store.release_adopted()
    hooks.watch(module, store)
    for part in module.modules():
        drop_notes(part, "budget")
    budget = store.split.budget
    notes(module)["budget"] = {"ram": budget.ram_bytes, "gpu": budget.gpu_bytes}
    if store.split.is_tight:
        keep_heap_tight(store)
    trim_heap()
    store.start(meter)


def move_buffers(module: nn.Module, device: torch.device) -> None:
    """Those on `meta` stay there."""
    map_buffers(module, lambda buffer: buffer if buffer.is_meta else buffer.to(device))


def map_buffers(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Those that are shared stay shared."""
    with torch.inference_mode(False):
        new = {id(buffer): convert(buffer) for buffer in module.buffers()}
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        if new[id(buffer)] is not buffer:
            set_tensor(module, name, new[id(buffer)])


def set_tensor(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Sets a parameter or a buffer by its dotted name."""
    holder, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(holder), attribute, tensor)


def _needs_scratch(incoming: SlotValues) -> bool:
    weight = whole_weight(incoming.values)
    is_stored = weight is not None and weight.layout == incoming.layout and weight.blob.source
    return incoming.layout is not None and not is_stored


def _prepare(
    store: Store, incoming: SlotValues, layout: Layout, item: Item, position: int
) -> tuple[Handle, Callable[[], Weight]]:
    """A handle, and a function that gives its weight once the store has placed it."""
    name, values, weight = incoming.slot.name, incoming.values, whole_weight(incoming.values)
    if values.is_meta:
        raise FormatError(f"{name} is on meta and has no values. Load them first, as with tt.load.")
    places = torch.device("cpu"), store.device
    if weight is not None and weight.layout == layout:
        blob = weight.blob
        handle = store.add(name, item, position, blob.source)
        if (data := blob.resident) is not None and data.device in places:
            handle.adopt(data, borrowed=len(blob.owners) > 1)
        elif blob.source is None:
            return handle, lambda: (blob.copy_to(handle), weight)[1]
        return handle, lambda: weight
    handle = store.add(name, item, position)
    is_as_stored = values.dtype == layout.format.dtype and values.is_contiguous()
    is_as_stored = is_as_stored and values.device in places
    if weight_of(values) is None and parameters.is_ordinary(values) and is_as_stored:
        borrowed = not owns_its_memory(values) or values.is_inference()
        # Through the storage, since a view would keep the parameter from being swapped in place.
        with torch.inference_mode(False):
            data = torch.empty(0, dtype=torch.uint8, device=values.device).set_(
                values.untyped_storage(),
                values.storage_offset() * values.itemsize,
                (item.nbytes,),
                (1,),
            )
        handle.adopt(data, borrowed=borrowed)
        return handle, lambda: Weight(layout, handle, Record(name, item.nbytes), fixed=False)
    fixed = layout.format.packed
    return handle, lambda: convert(values, layout, name, fixed=fixed, new_blob=lambda *_: handle)


def _value(incoming: SlotValues, weight: Weight | None, device: torch.device) -> torch.Tensor:
    values, dtype = incoming.values, incoming.dtype or incoming.values.dtype
    is_there = (values.dtype, values.device) == (dtype, device)
    if weight is None:
        return values if is_there else values.to(device, dtype)
    if weight is weight_of(values) and is_there:
        return values
    return wrap(weight, dtype, device=device)
