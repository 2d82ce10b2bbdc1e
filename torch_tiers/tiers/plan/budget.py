"""A budget in bytes. `tiers/machine.py` makes one from what the caller typed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from torch_tiers.tiers.plan.policies import Policy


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
