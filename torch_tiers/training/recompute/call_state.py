"""What a call depends on besides its arguments, kept so that it can be repeated exactly."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from torch_tiers._base.torch_private import copied_forward_hooks, tensor_tables, write_count
from torch_tiers._base.units import KiB
from torch_tiers.training.recompute.saved_tensors import is_plain

# Running statistics are small, and BatchNorm changes them without counting a write. Masks and
# tables are large and constant, so those are only watched.
_COPIED_BUFFER_BYTES = 256 * KiB


class Modes:
    """The random generators and autocast settings of the CPU and of `devices`, as they are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = [device for device in set(devices) if device.type not in ("cpu", "meta")]
        self._generators = self._read_generators()
        self._autocast = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in self._devices)}
            if torch.amp.is_autocast_available(kind)
        }

    @contextmanager
    def restored(self, *, generators: bool = True) -> Iterator[None]:
        """Goes back to those settings for a block, after which the present ones go on."""
        with ExitStack() as stack:
            if generators:
                stack.callback(self._write_generators, self._read_generators())
                self._write_generators(self._generators)
            for kind, (dtype, enabled) in self._autocast.items():
                # A cached cast would outlive the block if backward itself runs under autocast.
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield

    def _read_generators(self) -> list[torch.Tensor]:
        others = (torch.get_device_module(device).get_rng_state(device) for device in self._devices)
        return [torch.get_rng_state(), *others]

    def _write_generators(self, states: list[torch.Tensor]) -> None:
        torch.set_rng_state(states[0])
        for device, state in zip(self._devices, states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)


class ModuleState:
    """The parameters, buffer values, hooks and training flags of `modules` and all below them."""

    def __init__(
        self, modules: Iterable[nn.Module], copied_bytes: float = _COPIED_BUFFER_BYTES
    ) -> None:
        # Entries are (table, key, value). Parameters are here because `functional_call` puts the
        # module's own back before backward runs.
        self._kept: list[tuple[dict[str, Any], str, Any]] = []
        self._copied: list[tuple[dict[str, Any], str, torch.Tensor]] = []
        self._watched: list[tuple[torch.Tensor, int]] = []
        for module in (inner for outer in modules for inner in outer.modules()):
            parameters, buffers = tensor_tables(module)
            self._kept.append((vars(module), "training", module.training))
            # peft hands arguments to its layers by hooks that it removes before backward.
            self._kept += [(vars(module), *entry) for entry in copied_forward_hooks(module).items()]
            self._kept += [(parameters, key, value) for key, value in parameters.items()]
            for key, value in buffers.items():
                if value is not None and is_plain(value) and value.nbytes <= copied_bytes:
                    self._copied.append((buffers, key, _clone(value)))
                    continue
                self._kept.append((buffers, key, value))
                if value is not None:
                    self._watched.append((value, write_count(value)))

    def is_restorable(self) -> bool:
        """False once a buffer that was too large to copy has been overwritten."""
        return all(write_count(buffer) == writes for buffer, writes in self._watched)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Puts that state in place for a block, whose changes to buffers are then thrown away."""
        copies = [(table, key, _clone(value)) for table, key, value in self._copied]
        entries = [entry for entry in (*self._kept, *copies) if entry[1] in entry[0]]
        present = [(table, key, table[key]) for table, key, _ in entries]
        try:
            for table, key, value in entries:
                table[key] = value
            yield
        finally:
            for table, key, value in present:
                table[key] = value


def _clone(buffer: torch.Tensor) -> torch.Tensor:
    return buffer.detach().clone().requires_grad_(buffer.requires_grad)


def own_storages(modules: Iterable[nn.Module]) -> dict[int, torch.UntypedStorage]:
    """The storages of the modules' plain parameters and buffers, by identity."""
    storages = (
        tensor.untyped_storage()
        for outer in modules
        for module in outer.modules()
        for table in tensor_tables(module)
        for tensor in table.values()
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    )
    return {id(storage): storage for storage in storages}
