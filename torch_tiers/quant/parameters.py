"""A module's parameters, each once however often it is tied, and how to replace them."""

from __future__ import annotations

import gc
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torch_tiers._base.torch_private import (
    PARAMETER_MARK,
    can_swap,
    share_gradient_hooks,
    tensor_tables,
)
from torch_tiers.errors import TiersError
from torch_tiers.quant.tensor import QuantizedTensor, WeightTensor, attributes, weight_of


@dataclass
class Slot:
    """One parameter and every place that holds it."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    holders: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]


def check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TiersError(f"Expected an nn.Module, not a {type(module).__name__}.")


def slots(module: nn.Module) -> list[Slot]:
    """In the order in which they were registered, which is mostly the order of use."""
    check_module(module)
    found: dict[int, Slot] = {}
    for prefix, holder in module.named_modules(remove_duplicate=False):
        for attribute, tensor in tensor_tables(holder)[0].items():
            if tensor is not None:
                slot = found.setdefault(id(tensor), Slot(tensor))
                slot.names.append(f"{prefix}.{attribute}" if prefix else attribute)
                slot.holders.append((holder, attribute))
    return list(found.values())


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor of torch's or ours, and no other library's subclass."""
    known = type(tensor) in (torch.Tensor, nn.Parameter) or isinstance(tensor, WeightTensor)
    return known and tensor.layout == torch.strided


def values_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that show the same memory in the same way."""
    if not is_ordinary(tensor) or tensor.is_meta or not tensor.numel():
        return id(tensor)
    weight = weight_of(tensor)
    place = (
        (tensor.device, tensor.data_ptr())
        if weight is None
        else (id(weight), tensor.storage_offset())
    )
    return place, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def stored_bytes(tensor: torch.Tensor) -> int:
    if nn.parameter.is_lazy(tensor):
        return 0
    weight = weight_of(tensor)
    return tensor.numel() * tensor.element_size() if weight is None else weight.layout.nbytes


def replace(changes: Iterable[tuple[Slot, torch.Tensor]]) -> None:
    """Gives each slot its new value, and keeps the ties, also those to other modules.

    What can fail happens first. A parameter that trains, or that may be unfrozen later, keeps its
    identity, so that an optimizer made earlier still holds it.
    """
    with torch.inference_mode(False):
        staged = [(slot, _as_parameter(value, slot.tensor)) for slot, value in changes]
    written = {id(slot) for slot, _ in staged if was_written(slot.tensor)}
    kept = [(slot, new) for slot, new in staged if _keeps_identity(slot.tensor, new)]
    swapped = {id(slot) for slot, _ in kept if can_swap(slot.tensor)}
    _refuse_to_orphan([slot for slot, new in kept if new.requires_grad and id(slot) not in swapped])
    outside = _tied_outside([slot for slot, _ in staged if id(slot) not in swapped])
    for slot, new in staged:
        old = slot.tensor
        grad = old.grad if new.requires_grad and not old.is_meta else None
        share_gradient_hooks(old, new)
        if id(slot) in swapped:
            torch.utils.swap_tensors(old, new)
            new = old
        if grad is not None and grad.dtype == new.dtype:
            new.grad = grad.to(new.device)
        slot.tensor = new
        for holder, attribute in slot.holders:
            setattr(holder, attribute, new)
        for table, attribute in outside.get(id(old), ()):
            table[attribute] = new
        if (weight := weight_of(new)) is not None:
            weight.is_deep_copy = False
            weight.record.was_written |= id(slot) in written


def was_written(tensor: torch.Tensor) -> bool:
    """Whether it is a weight of ours that has been written to since it was loaded."""
    return (weight := weight_of(tensor)) is not None and weight.record.was_written


def _tied_outside(slots: list[Slot]) -> dict[int, list[tuple[dict[str, Any], str]]]:
    """By a tensor's id, where modules other than its slot's hold it, as a child's sibling may."""
    # Looking through all objects takes long, so it is left out where nothing else can hold one.
    alone = _other_references(Slot(torch.empty(0)))
    real = (slot for slot in slots if is_ordinary(slot.tensor) and not slot.tensor.is_meta)
    held = {id(slot.tensor) for slot in real if _other_references(slot) > alone}
    found: dict[int, list[tuple[dict[str, Any], str]]] = {}
    for module in _living(nn.Module) if held else ():
        table = tensor_tables(module)[0] if "training" in vars(module) else {}  # Or half built.
        for attribute, tensor in table.items():
            if id(tensor) in held:
                found.setdefault(id(tensor), []).append((table, attribute))
    return found


def _other_references(slot: Slot) -> int:
    return sys.getrefcount(slot.tensor) - len({(id(holder), name) for holder, name in slot.holders})


def _living(kind: type) -> Iterator[Any]:
    return (each for each in gc.get_objects() if issubclass(type(each), kind))


def held_by_optimizers() -> set[int]:
    """The ids of the tensors that any living optimizer trains."""
    optimizers = _living(torch.optim.Optimizer)
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return {id(tensor) for group in groups for tensor in group["params"]}


@contextmanager
def standing_in(module: nn.Module, values: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """For a while, the named parameters and buffers are `values`."""
    with ExitStack() as stack:
        for name, value in values.items():
            holder, _, attribute = name.rpartition(".")
            own, buffers = tensor_tables(module.get_submodule(holder))
            table = own if attribute in own else buffers
            stack.callback(table.__setitem__, attribute, table[attribute])
            table[attribute] = value
        yield


def _as_parameter(value: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    weight, was = weight_of(value), weight_of(old)
    if weight is not None and weight.fixed:
        weight.record.trainable = old.requires_grad or bool(was and was.record.trainable)
        trainable = False
    else:
        trainable = old.requires_grad or bool(was and was.fixed and was.record.trainable)
    new = nn.Parameter(value, requires_grad=trainable and value.is_floating_point())
    if is_ordinary(old):
        new.__dict__.update({k: v for k, v in attributes(old).items() if k != PARAMETER_MARK})
    return new


def _keeps_identity(old: torch.Tensor, new: torch.Tensor) -> bool:
    is_fixed = isinstance(old, QuantizedTensor) or isinstance(new, QuantizedTensor)
    return not old.is_meta and (new.requires_grad or (is_ordinary(old) and not is_fixed))


def _refuse_to_orphan(replaced: list[Slot]) -> None:
    held = held_by_optimizers() if replaced else set()
    if names := [slot.name for slot in replaced if id(slot.tensor) in held]:
        raise TiersError(
            f"{names[0]} is held by an optimizer and by an autograd graph or a view, so it "
            "cannot be moved without the optimizer losing it. Delete earlier losses and "
            "outputs first, or make the optimizer afterwards."
        )
