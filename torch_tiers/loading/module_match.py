"""Fits a file's tensors to a module's parameters and buffers by name. It changes nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from torch_tiers._base.torch_private import tensor_tables
from torch_tiers.errors import StorageError
from torch_tiers.quant import parameters
from torch_tiers.quant.parameters import Slot
from torch_tiers.tiers.module.save import with_extra_state

_MOST_LISTED = 12
# Files from before torch 0.4.1 lack it, and it counts only for a batch norm without momentum.
_BATCH_COUNT = "num_batches_tracked"


@dataclass
class Match:
    """What the module is to hold, or all the ways in which the file does not fit it."""

    slots: list[Slot] = field(default_factory=list)
    """The module's, tied as the file has them: moving a module to `meta` can undo ties."""
    values: dict[str, Tensor] = field(default_factory=dict)
    """By each name of each parameter."""
    buffers: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    different: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, module: nn.Module, stored: Mapping[str, Tensor]) -> Match:
        match, stateful = cls(), dict(with_extra_state(module))
        match._add_parameters(module, stored)
        match._add_buffers(module, stored)
        known = {*_tensor_names(module), *stateful}
        match.missing += [name for name in stateful if name not in stored]
        match.unknown += [name for name in stored if name not in known]
        return match

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.unknown) + len(self.different)

    def check(self, label: object, module: nn.Module) -> None:
        persistent = module.state_dict(keep_vars=True) if self.missing else {}
        reasons = [f"it lacks {_listed(self.missing)}"] * bool(self.missing)
        reasons += [f"it has {_listed(self.unknown)}, which the module lacks"] * bool(self.unknown)
        reasons += [_listed(self.different, "; ")] * bool(self.different)
        way_out = "Build the module as it was when it was saved."
        if any(name not in persistent for name in self.missing):
            way_out += (
                " A state dict has no buffer that is not persistent, so make those with "
                'device="cpu", or build the module under accelerate.init_empty_weights().'
            )
        if hasattr(module, "from_pretrained"):
            way_out += " If its own from_pretrained renames these, use tt.from_pretrained."
        if reasons:
            kind = type(module).__name__
            raise StorageError(f"{label} does not fit this {kind}: {'; '.join(reasons)}. {way_out}")

    def _add_parameters(self, module: nn.Module, stored: Mapping[str, Tensor]) -> None:
        groups: dict[int, Slot] = {}
        for slot in parameters.slots(module):
            # safetensors keeps one name of a tied weight.
            if not (found := [stored[name] for name in slot.names if name in stored]):
                self.missing.append(slot.name)
            elif self._has_shape(slot.name, values := found[0], slot.tensor):
                if any(each is not values and not torch.equal(each, values) for each in found):
                    self.different.append(f"{' and '.join(slot.names)} are not tied in it")
                self.values |= dict.fromkeys(slot.names, values)
                # No second slot for a parameter: `replace` would search the process for its holder.
                if (group := groups.setdefault(id(values), slot)) is not slot:
                    group.names += slot.names
                    group.holders += slot.holders
        self.slots = list(groups.values())

    def _add_buffers(self, module: nn.Module, stored: Mapping[str, Tensor]) -> None:
        persistent = module.state_dict(keep_vars=True).keys()
        parameter_names = dict(module.named_parameters(remove_duplicate=False))
        present = dict(module.named_buffers(remove_duplicate=False))
        shared = {id(old): stored[name] for name, old in present.items() if name in stored}
        for name in _tensor_names(module):
            old = present.get(name)
            values = stored.get(name, shared.get(id(old)))
            if name in parameter_names or (old is None and values is None):
                continue
            if old is not None and name not in persistent and not old.is_meta:
                continue
            if values is None and name.rpartition(".")[2] == _BATCH_COUNT:
                values = torch.tensor(0, device="cpu")
            if values is None:
                self.missing.append(name)
            elif old is None or name not in persistent or self._has_shape(name, values, old):
                self.buffers[name] = values

    def _has_shape(self, name: str, values: Tensor, own: Tensor) -> bool:
        wanted = "uninitialised" if nn.parameter.is_lazy(own) else tuple(own.shape)
        if tuple(values.shape) != wanted:
            self.different.append(f"its {name} is {tuple(values.shape)}, not {wanted}")
        return tuple(values.shape) == wanted


def best_match(
    module: nn.Module, state_dicts: Mapping[str, Mapping[str, Tensor]], label: object
) -> tuple[Match, Mapping[str, Tensor]]:
    """The one state dict of a file that fits, also under a wrapper's prefix such as `module.`."""
    nearest = {}
    for key, stored in state_dicts.items():
        tries = ((Match.of(module, each), each) for each in _without_prefixes(stored))
        nearest[key] = min(tries, key=lambda pair: pair[0].faults)
    fitting = [key for key, (match, _) in nearest.items() if not match.faults]
    if len(fitting) > 1:
        raise StorageError(
            f"{label} has a state dict for this {type(module).__name__} under each of "
            f"{_listed([*map(repr, fitting)])}. Save the one that you want in a file of its own."
        )
    found = min(nearest.values(), key=lambda pair: (not pair[1], pair[0].faults))
    found[0].check(label, module)
    return found


def _without_prefixes(stored: Mapping[str, Tensor]) -> Iterator[Mapping[str, Tensor]]:
    """As it is, and then without ever more of what all its names start with."""
    yield stored
    while len({name.partition(".")[:2] for name in stored}) == 1 and "." in next(iter(stored)):
        yield (stored := {name.partition(".")[2]: tensor for name, tensor in stored.items()})


def _tensor_names(module: nn.Module) -> Iterator[str]:
    for prefix, part in module.named_modules(remove_duplicate=False):
        for table in tensor_tables(part):
            yield from (f"{prefix}.{name}" if prefix else name for name in table)


def _listed(items: list[str], joint: str = ", ") -> str:
    more = len(items) - _MOST_LISTED
    return joint.join(items[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)
