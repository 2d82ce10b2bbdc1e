"""What planning reads from this machine: budgets in bytes, free space and bandwidths."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from torch_tiers import hardware, kernels
from torch_tiers._base.paths import PathLike, as_path, cache_folder
from torch_tiers._base.units import GiB, Size, format_size, parse_size
from torch_tiers.errors import BudgetError, option
from torch_tiers.hardware.accelerators import find_gpus
from torch_tiers.memory.device import open_device
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.forecast import MachineFacts
from torch_tiers.tiers.plan.policies import Policy, check_policy
from torch_tiers.tiers.plan.rates import Rates

_DESCRIBED_CAPABILITY = 8, 0

DeviceLike = torch.device | str | int
MaxMemory = Mapping[int | str, Size]
"""accelerate's spelling of a budget: `{0: "6GiB", "cpu": "16GiB"}`."""


@dataclass(frozen=True)
class BudgetOptions:
    """The arguments that `offload`, `load`, `plan` and `from_pretrained` share."""

    gpu: Size | None = None
    ram: Size | None = None
    disk: Size | None = None
    device: DeviceLike | None = None
    offload_folder: PathLike | None = None
    policy: Policy | None = None
    max_memory: MaxMemory | None = None

    def resolve(
        self, *, held_bytes: int = 0, held_gpu_bytes: int = 0, described: bool = False
    ) -> Budget:
        """The held bytes are the model's already. A `described` GPU need not be there."""
        if self.max_memory is not None:
            return self._from_max_memory().resolve(
                held_bytes=held_bytes, held_gpu_bytes=held_gpu_bytes, described=described
            )
        folder = cache_folder() if self.offload_folder is None else as_path(self.offload_folder)
        memory = hardware.read_memory()
        if self.ram is None:
            margin_bytes = min(memory.available_bytes // 10, 2 * GiB)
            ranks = max(_launcher_count("LOCAL_WORLD_SIZE"), 1)
            ram_bytes = (memory.available_bytes - margin_bytes) // ranks + held_bytes
        else:
            ram_bytes = parse_size(self.ram, "ram", limit_bytes=memory.limit_bytes)
        disk_bytes = None
        if self.disk is not None:
            free_bytes = hardware.describe_folder(folder).free_bytes
            disk_bytes = parse_size(self.disk, "disk", limit_bytes=free_bytes)
        device, gpu_bytes = self._gpu(described, held_gpu_bytes)
        if device.type == "mps":  # Its memory is the RAM, so what is left out comes from one sum.
            free_bytes = ram_bytes if self.ram is None else memory.available_bytes - ram_bytes
            if self.gpu is None:
                share_bytes = free_bytes * 3 // 4 if self.ram is None else free_bytes * 9 // 10
                gpu_bytes = max(min(gpu_bytes, share_bytes + held_gpu_bytes), 1)
            if self.ram is None:
                ram_bytes = max(ram_bytes + held_gpu_bytes - gpu_bytes, 1)
        spelled = {
            "ram": _spelled("ram", self.ram, ram_bytes),
            "gpu": _spelled("gpu", self.gpu, gpu_bytes),
            "disk": option("disk", self.disk),
        }
        if self.ram is None and memory.source.startswith("ulimit"):
            spelled["ram"] += f" under {memory.source}"
        policy = check_policy(self.policy, has_gpu=gpu_bytes > 0)
        is_free = self.ram is None
        budget = Budget(ram_bytes, gpu_bytes, disk_bytes, device, folder, policy, spelled, is_free)
        if not gpu_bytes:
            return budget
        found = (gpu.capability for gpu in find_gpus() if gpu.device == device)
        capability = next(found, _DESCRIBED_CAPABILITY if device.type == "cuda" else None)
        return dataclasses.replace(
            budget, rates=_read_rates(folder), cuda_major=capability[0] if capability else None
        )

    def _gpu(self, described: bool, held_bytes: int) -> tuple[torch.device, int]:
        asked, cpu = _as_device(self.device), torch.device("cpu")
        if self.gpu is not None and parse_size(self.gpu, "gpu", limit_bytes=GiB) == 0:
            if asked not in (None, cpu):
                raise BudgetError(
                    f"{option('gpu', 0)} keeps off the GPU, but device is {asked}. Drop one."
                )
            return cpu, 0
        if asked == cpu:
            if self.gpu is not None:
                raise BudgetError(
                    f"{option('gpu', self.gpu)} is of no use on {option('device', 'cpu')}."
                )
            return cpu, 0
        found = [
            gpu
            for gpu in find_gpus()
            if asked is None
            or (asked.type == gpu.device.type and asked.index in (None, gpu.device.index or 0))
        ]
        if self.gpu is None and asked is None:
            # On a Mac the CPU has our kernels, and the same memory.
            found = [gpu for gpu in found if gpu.device.type != "mps"]
        if not found:
            if self.gpu is None and asked is None:
                return cpu, 0
            if described and self.gpu is not None:
                return asked or torch.device("cuda", 0), parse_size(self.gpu, "gpu")
            wish = option("gpu", self.gpu) if asked is None else option("device", str(asked))
            raise BudgetError(f"{wish} asks for a GPU that torch does not find. Leave it out.")
        gpu = found[_launcher_count("LOCAL_RANK") % len(found)]
        device = torch.device(gpu.device.type, gpu.device.index or 0)
        if self.gpu is None:
            return device, max(open_device(device).free_bytes() * 9 // 10, 1) + held_bytes
        gpu_bytes = parse_size(self.gpu, "gpu", limit_bytes=gpu.memory_bytes)
        if described:
            return device, gpu_bytes
        # Opened before anything is measured, since the driver's own RAM is under no budget.
        free_bytes = open_device(device).free_bytes() + held_bytes
        if gpu_bytes > gpu.memory_bytes:
            raise BudgetError(
                f"{option('gpu', self.gpu)} is more than the {format_size(gpu.memory_bytes)} that "
                f"{gpu.name} has. Lower {option('gpu')}, or leave it out to take what is free."
            )
        return device, max(min(gpu_bytes, free_bytes), 1)

    def _from_max_memory(self) -> BudgetOptions:
        if any(size is not None for size in (self.gpu, self.ram, self.disk)):
            raise BudgetError("Give either max_memory, or gpu, ram and disk; not both.")
        if not isinstance(self.max_memory, Mapping):
            raise BudgetError('max_memory is a dictionary, such as {0: "6GiB", "cpu": "16GiB"}.')
        sizes = dict(self.max_memory)
        ram, disk = sizes.pop("cpu", None), sizes.pop("disk", None)
        if len(sizes) > 1:
            raise BudgetError(
                f"max_memory names {len(sizes)} GPUs, and a process computes on one. "
                "Keep one, or start a rank for each."
            )
        device, gpu = sizes.popitem() if sizes else (self.device, 0)
        device = self.device if parse_size(gpu, "gpu", limit_bytes=GiB) == 0 else device
        return BudgetOptions(gpu, ram, disk, device, self.offload_folder, self.policy)


def read_machine(budget: Budget) -> MachineFacts:
    """What a forecast needs to know of the budget's folder, and of RAM."""
    free_bytes = hardware.describe_folder(budget.folder).free_bytes
    return MachineFacts(free_bytes, hardware.remembered(budget.folder))


def _read_rates(folder: Path) -> Rates:
    has_kernels = kernels.available_kernels()[-1] not in ("reference", "scalar")
    measured = hardware.remembered(folder)
    ram_bytes_per_s = None if measured is None else measured.ram_bytes_per_s
    return Rates(torch.get_num_threads() * has_kernels, ram_bytes_per_s)


def _as_device(device: DeviceLike | None) -> torch.device | None:
    if device is None:
        return None
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise BudgetError(
            f'{option("device", device)} is not a device, such as "cuda:0".'
        ) from error
    return torch.device("cpu") if found.type == "cpu" else found


def _launcher_count(variable: str) -> int:
    """0 without a launcher, which some scripts spell as -1."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _spelled(name: str, size: Size | None, nbytes: int) -> str:
    if size is None:
        return f"The {format_size(nbytes)} of free {'RAM' if name == 'ram' else 'GPU memory'}"
    if name == "gpu" and "%" not in str(size) and nbytes < parse_size(size, name):
        return f"{option(name, size)}, of which {format_size(nbytes)} is free,"
    return option(name, size)
