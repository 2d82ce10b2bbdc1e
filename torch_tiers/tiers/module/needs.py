"""What a module needs of the tiers, from its shapes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torch_tiers._base.loops import loop_of
from torch_tiers.kernels import gpu
from torch_tiers.quant import parameters
from torch_tiers.quant.codecs import FLOAT_FORMATS
from torch_tiers.quant.layout import Layout, is_filter
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.selection import is_lookup_table
from torch_tiers.quant.tensor import whole_weight
from torch_tiers.tiers.module.weights_file import is_worth_moving
from torch_tiers.tiers.plan.budget_split import MemoryNeeds
from torch_tiers.tiers.plan.placement import Item, Kind


def layouts_in_place(slots: list[Slot]) -> dict[str, Layout]:
    """By name, the layouts of the parameters that can move as they are."""
    ordinary = (slot for slot in slots if parameters.is_ordinary(slot.tensor))
    return {slot.name: layout for slot in ordinary if (layout := _layout_in_place(slot.tensor))}


def _layout_in_place(tensor: torch.Tensor) -> Layout | None:
    """The layout in which a tensor moves unchanged, or None if it stays where it is."""
    if (weight := whole_weight(tensor)) is not None:
        return weight.layout
    if nn.parameter.is_lazy(tensor) or not is_worth_moving(tensor):
        return None
    return Layout.of(tensor.shape, FLOAT_FORMATS[tensor.dtype])


def repeated_parts(module: nn.Module) -> dict[nn.Module, int]:
    """The modules in the blocks that a config says are looped over, and how often each runs."""
    found: dict[nn.Module, int] = {}
    for stack in module.modules():
        config, layers = vars(stack).get("config"), getattr(stack, "layers", None)
        start, end, count = loop_of(config)
        if count > 1 and isinstance(layers, nn.ModuleList):
            found |= {part: count for block in list(layers)[start:end] for part in block.modules()}
    return found


def item_of(slot: Slot, layout: Layout, repeated: Mapping[nn.Module, int]) -> Item:
    uses = max(repeated.get(holder, 1) for holder, _ in slot.holders)
    nbytes, granule_bytes, shape = layout.nbytes, layout.panel_bytes, layout.shape
    if is_lookup_table(slot):
        return Item(nbytes, granule_bytes, Kind.TABLE)
    if len(shape) == 3 and shape[0] > 1 and not _is_unpacked_whole(slot, layout):
        is_even = layout.rows % (shape[0] * layout.panel_rows) == 0
        return Item(
            nbytes,
            granule_bytes,
            Kind.ROUTED,
            nbytes // shape[0] * is_even,
            layout.format.has_product,
            uses=uses,
        )
    return Item(nbytes, granule_bytes, uses=uses)


def needs_of(module: nn.Module, slots: list[Slot], layouts: Mapping[str, Layout]) -> MemoryNeeds:
    """`layouts` are those of the slots that move, by name. Activations are left unknown."""
    moving = [(slot, layouts[slot.name]) for slot in slots if slot.name in layouts]
    repeated = repeated_parts(module)
    on_gpu = (
        gpu.workspace_bytes(layout.rows * layout.cols, is_ours=layout.format.has_product)
        for slot, layout in moving
        if layout.format.dtype != slot.tensor.dtype
    )
    return MemoryNeeds(
        items=tuple(item_of(slot, layout, repeated) for slot, layout in moving),
        small_bytes=sum(parameters.stored_bytes(s.tensor) for s in slots if s.name not in layouts),
        buffer_bytes=sum(map(parameters.stored_bytes, module.buffers())),
        workspace_bytes=max((_unpacked_bytes(*pair) for pair in moving), default=0),
        gpu_workspace_bytes=max(on_gpu, default=0),
    )


def _is_unpacked_whole(slot: Slot, layout: Layout) -> bool:
    return is_filter(layout.shape) or any(
        hasattr(holder, "kernel_size") for holder, _ in slot.holders
    )


def _unpacked_bytes(slot: Slot, layout: Layout) -> int:
    size = slot.tensor.element_size()
    if _is_unpacked_whole(slot, layout):
        return layout.rows * layout.cols * size
    if isinstance(rnn := slot.holders[0][0], nn.RNNBase):
        return sum(weight.numel() for weight in rnn.parameters()) * size
    return 0


def call_with(module: nn.Module, example: Any) -> Any:
    """A mapping is keyword arguments, a tuple is positional ones, and all else is the only one."""
    if isinstance(example, Mapping):
        return module(**example)
    return module(*example) if type(example) is tuple else module(example)
