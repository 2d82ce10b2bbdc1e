"""A budget in bytes. `tiers/machine.py` makes one from what the caller typed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from torch_tiers.tiers.plan.placement import Item
from torch_tiers.tiers.plan.policies import Policy
from torch_tiers.tiers.plan.rates import Rates


@dataclass(frozen=True)
class Budget:
    """What a model may use. `gpu_bytes` is 0 on the CPU, and `disk_bytes` None without a cap."""

    ram_bytes: int
    gpu_bytes: int
    disk_bytes: int | None
    device: torch.device
    folder: Path
    policy: Policy
    spelled: Mapping[str, str]
    """By tier, how to name its budget in a message."""
    ram_is_free: bool = False
    """Whether the RAM is what happened to be free, and so differs from run to run."""
    rates: Rates = field(default_factory=Rates)
    cuda_major: int | None = None
    """A CUDA device's compute capability. Below 8, bfloat16 is only emulated."""
    other_ram_bytes: int = 0
    """What else the user's RAM holds: a model's draft, or a draft's model. Messages add it."""

    def cpu_tokens(self, item: Item) -> int:
        """For up to so many tokens, the CPU multiplies what a GPU does not hold of `item`."""
        return self.policy._cpu_tokens(item, self.rates) if self.gpu_bytes else 0
