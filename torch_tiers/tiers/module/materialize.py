"""Undoing all that has been done to a module's weights."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import ExitStack

import torch
from torch import nn

from torch_tiers._base.mixins import mixins_of, remove_mixin
from torch_tiers._base.notes import drop_notes
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quant import parameters
from torch_tiers.quant.tensor import WeightTensor, plain_values, weight_of
from torch_tiers.tiers.module import hooks
from torch_tiers.tiers.module.install import move_buffers
from torch_tiers.tiers.module.weights_file import STORED_NOTES
from torch_tiers.tiers.runtime.gpu_handle import GpuHandle
from torch_tiers.tiers.runtime.store import store_of

_PIECE_ELEMENTS = 1 << 20
_NOTES = "format", "skipped", "budget", "cache", "source", "activation_bytes", "context", "mtp_head"


class RemovableMixin:
    """Marks a mixin that `materialize` takes away, along with the attributes that it names."""

    _tiers_state: tuple[str, ...] = ()


def unpacked_in_ram(tensor: WeightTensor) -> torch.Tensor:
    """The values, unpacked where they are, a few rows at a time."""
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    source, target = torch.atleast_1d(tensor.detach()), torch.atleast_1d(plain)
    step = max(_PIECE_ELEMENTS * len(target) // max(target.numel(), 1), 1)
    for part, place in zip(source.split(step), target.split(step), strict=True):
        place.copy_(plain_values(part))
    return plain


def materialize_module(module: nn.Module) -> None:
    """Unpacks every weight before it replaces any, so a failure changes nothing.

    A module that is spread over a GPU's tiers ends up in RAM, since the GPU may be too small.
    """
    slots, cpu = parameters.slots(module), torch.device("cpu")
    blobs = [weight.blob for slot in slots if (weight := weight_of(slot.tensor))]
    to_ram = any(isinstance(blob, GpuHandle) for blob in blobs)
    plain: dict[Hashable, torch.Tensor] = {}
    changes = []
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        # A GPU's budget goes on holding, since only pieces are unpacked there.
        for store in () if to_ram else filter(None, set(map(store_of, blobs))):
            stack.enter_context(store.ungoverned())
        for slot in slots:
            if isinstance(slot.tensor, WeightTensor):
                if (key := parameters.values_key(slot.tensor)) not in plain:
                    tensor = slot.tensor
                    plain[key] = unpacked_in_ram(tensor) if to_ram else tensor.dequantize()
                changes.append((slot, plain[key]))
            elif to_ram and not (slot.tensor.is_cpu or slot.tensor.is_meta):
                changes.append((slot, slot.tensor.to(cpu)))
    parameters.replace(changes)
    if to_ram:
        move_buffers(module, cpu)
    hooks.unwatch(module)
    for part in module.modules():
        drop_notes(part, *_NOTES, *STORED_NOTES)
        for mixin in mixins_of(part):
            if issubclass(mixin, RemovableMixin):
                remove_mixin(part, mixin)
                for name in mixin._tiers_state:
                    part.__dict__.pop(name, None)
    trim_heap()
