"""What a module needs of the tiers, from its shapes and, if there is one, an example input."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torch_tiers._base.torch_private import DispatchMode, tensors_in
from torch_tiers.errors import TiersError
from torch_tiers.hardware.nested import move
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

# The ops' own temporaries and the heap's idle pages are not seen by counting tensors.
_UNSEEN_SHARE = 0.5


def layout_in_place(tensor: torch.Tensor) -> Layout | None:
    """The layout in which a tensor moves unchanged, or None if it stays where it is."""
    if (weight := whole_weight(tensor)) is not None:
        return weight.layout
    if nn.parameter.is_lazy(tensor) or not is_worth_moving(tensor):
        return None
    return Layout.of(tensor.shape, FLOAT_FORMATS[tensor.dtype])


def item_of(slot: Slot, layout: Layout) -> Item:
    nbytes, granule_bytes, shape = layout.nbytes, layout.panel_bytes, layout.shape
    if is_lookup_table(slot):
        return Item(nbytes, granule_bytes, Kind.TABLE)
    if len(shape) == 3 and shape[0] > 1 and not _is_unpacked_whole(slot, layout):
        is_even = shape[1] % layout.panel_rows == 0
        return Item(nbytes, granule_bytes, Kind.ROUTED, nbytes // shape[0] * is_even)
    return Item(nbytes, granule_bytes)


def needs_of(module: nn.Module, slots: list[Slot], layouts: Mapping[str, Layout]) -> MemoryNeeds:
    """`layouts` are those of the slots that move, by name. Activations are left unknown."""
    moving = [(slot, layouts[slot.name]) for slot in slots if slot.name in layouts]
    packed = (layout.rows * layout.cols for _, layout in moving if layout.format.packed)
    return MemoryNeeds(
        items=tuple(item_of(slot, layout) for slot, layout in moving),
        small_bytes=sum(parameters.stored_bytes(s.tensor) for s in slots if s.name not in layouts),
        buffer_bytes=sum(map(parameters.stored_bytes, module.buffers())),
        workspace_bytes=max((_unpacked_bytes(*pair) for pair in moving), default=0),
        gpu_workspace_bytes=gpu.workspace_bytes(max(packed, default=0)),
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


def measure_activations(module: nn.Module, example: Any) -> int:
    """The memory that a forward pass without gradients takes. The module is left as it was."""
    modes = [(part, part.training) for part in module.modules()]
    devices = {parameter.device for parameter in module.parameters()}
    if len(devices) == 1 and (device := devices.pop()).type != "meta":
        example = move(example, device)
    watcher = _LiveBytes(module)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), watcher:
            call_with(module.eval(), example)
    except TiersError:
        raise
    except Exception as error:
        raise TiersError(
            f"{type(module).__name__} does not run on the example ({type(error).__name__}: "
            f"{error}). Pass a tensor, a tuple of arguments, or a dict of keyword arguments."
        ) from error
    finally:
        for part, training in modes:
            part.training = training
    return int(watcher.peak_bytes * (1 + _UNSEEN_SHARE))


class _LiveBytes(DispatchMode):
    """Follows the storages that ops return, apart from the module's own."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        own = (*module.parameters(), *module.buffers())
        self._own = [t.untyped_storage() for t in own if _has_storage(t)]
        self._seen = set(map(id, self._own))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in filter(_has_storage, tensors_in(result)):
            storage = tensor.untyped_storage()
            # Our staging and workspace buffers cannot be resized, and are planned for apart.
            if id(storage) not in self._seen and storage.resizable():
                self._seen.add(id(storage))
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _free(self, key: int, nbytes: int) -> None:
        self._seen.discard(key)
        self.live_bytes -= nbytes


def _has_storage(value: Any) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
