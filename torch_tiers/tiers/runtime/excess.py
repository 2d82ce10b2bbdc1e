"""The warning that a budget was passed: by how much, why, and what to do about it."""

from __future__ import annotations

import enum
import warnings
from dataclasses import dataclass

from torch_tiers._base.units import MiB, format_size, round_up
from torch_tiers.errors import TiersWarning, option
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.placement import Tier

# Thread stacks and a math library's first buffers are no reason to warn about a tiny budget.
_TOLERATED_BYTES = 16 * MiB


@dataclass(frozen=True)
class Peak:
    """The most that some work has used, and the most beside weights that could have given way."""

    used_bytes: int = 0
    need_bytes: int = 0

    def including(self, used_bytes: int, need_bytes: int) -> Peak:
        if used_bytes <= self.used_bytes and need_bytes <= self.need_bytes:
            return self
        return Peak(max(self.used_bytes, used_bytes), max(self.need_bytes, need_bytes))


_SMALLER = f"use a smaller {option('batch')} or {option('context')}"


class Cause(enum.Enum):
    """What the work was, or what stood in its way. The value is for the warning."""

    LOADING = "loading took more than was planned"
    GRAPH = (
        "gradients are on, so the pass kept its activations for backward. Call the model under "
        "torch.no_grad(), or to train it, load it with training=True or use torch_tiers.checkpoint"
    )
    PASS = _SMALLER
    TRAINING = (
        f"{_SMALLER}. Your own tensors in a step count too, such as the "
        "logits of a loss that is taken outside the model"
    )
    DISK_CAP = f"raise {option('disk')}, which has no space for the weights that would give way"
    FORK = "offload the model in this process, since a forked child cannot write weights to disk"


class ExcessWarner:
    """Warns once, and again only of a peak that is a tenth higher than the one it has named."""

    def __init__(self, tier: Tier, budget: Budget) -> None:
        self._name = str(tier)
        self._spelled = budget.spelled[self._name]
        self._place = "on disk" if tier is Tier.RAM else "elsewhere"
        self._limit_bytes = self._quiet_bytes = (budget.gpu_bytes, budget.ram_bytes)[tier]
        self._other_bytes = budget.other_ram_bytes if tier is Tier.RAM else 0
        self._pending, self._cause = Peak(), Cause.PASS

    def add(self, peak: Peak, cause: Cause) -> None:
        if peak.used_bytes > self._pending.used_bytes:
            self._cause = cause
        self._pending = self._pending.including(peak.used_bytes, peak.need_bytes)

    def tell(self) -> None:
        """Warns of what was added since the last call, if that passed the budget."""
        peak, cause, self._pending = self._pending, self._cause, Peak()
        if peak.used_bytes <= self._quiet_bytes or peak.need_bytes <= _TOLERATED_BYTES:
            return
        self._quiet_bytes = peak.used_bytes + max(peak.used_bytes // 10, _TOLERATED_BYTES)
        excess = format_size(peak.used_bytes - self._limit_bytes)
        message = f"{self._spelled} is passed by {excess}: {self._advice(peak, cause)}."
        warnings.warn(TiersWarning(message), stacklevel=2)

    def _advice(self, peak: Peak, cause: Cause) -> str:
        if cause is Cause.LOADING:
            return f"{cause.value}. {self._raise_to(peak.used_bytes)}"
        if cause is Cause.GRAPH:
            return cause.value
        if peak.need_bytes <= self._limit_bytes:
            return (
                "this work took more at once than was planned, before weights could give way. "
                "They will from now on. To plan for it, pass a larger batch, context or example"
            )
        is_stuck = cause in (Cause.DISK_CAP, Cause.FORK)
        where = "" if is_stuck else f" even with the weights {self._place}"
        return f"this work does not fit{where}. {self._raise_to(peak.need_bytes)}, or {cause.value}"

    def _raise_to(self, need_bytes: int) -> str:
        """With a seventh to spare, since staging grows with the budget, and the heap varies."""
        nbytes = need_bytes * 8 // 7 + self._other_bytes
        return f"Raise {option(self._name)} to {round_up(nbytes, MiB) // MiB} MiB"
