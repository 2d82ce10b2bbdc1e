"""The strategy of a model that was loaded for training: it recomputes what its budget demands."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from torch_tiers._base.units import MiB
from torch_tiers.storage import Scratch
from torch_tiers.tiers.plan.budget_split import BudgetSplit
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.training.recompute.activation_offload import Offloader
from torch_tiers.training.recompute.strategies import Adaptive, RecomputeAll, Strategy

# With so many tokens for each thread, an SSD reads a weight sooner than a CPU multiplies by it.
_TOKENS_THAT_HIDE_A_READ = 128
# An adapter, its gradient and two moments.
_TRAINING_COPIES = 4


class Planned(Strategy):
    """Gives activations the memory that the plan, and whatever is trained by now, leave over.

    `block_bytes` is what the plan expects a block to save, at `tokens` a step.
    """

    def __init__(self, model: nn.Module, split: BudgetSplit, block_bytes: int, tokens: int) -> None:
        self._model, self._block_bytes = weakref.ref(model), block_bytes
        budget, needs = split.budget, split.needs
        limit_bytes = split.weight_limits[Tier.GPU if budget.gpu_bytes else Tier.RAM]
        free_bytes = limit_bytes - sum(item.nbytes for item in needs.items)
        self.least_bytes = max(free_bytes, 0) // 2
        """What activations get beyond the plan, however much is trained."""
        hides_reads = tokens >= _TOKENS_THAT_HIDE_A_READ * torch.get_num_threads()
        # An expert meets only some of the tokens.
        hides_reads &= not any(item.slices for item in needs.items)
        has_file = needs.stored_bytes > 0 or needs.is_saved
        if free_bytes < 0 and hides_reads and has_file and not budget.gpu_bytes:
            # Where weights stream anyway, a block that is kept saves more than resident ones do.
            free_bytes = limit_bytes
        # Training is given a wider margin than the plan has kept.
        self._free_bytes = free_bytes - min((budget.gpu_bytes or budget.ram_bytes) // 16, 512 * MiB)

    def budget_bytes(self, held_bytes: int, device: torch.device) -> int | None:
        model = self._model()
        weights = () if model is None else model.parameters()
        trained_bytes = sum(4 * weight.numel() for weight in weights if weight.requires_grad)
        # A quarter is left for the heap's holes.
        spare_bytes = (self._free_bytes - _TRAINING_COPIES * trained_bytes) * 3 // 4
        # The block that is running is part of the plan.
        return max(spare_bytes + self._block_bytes if spare_bytes > 0 else 0, self.least_bytes)

    def __repr__(self) -> str:
        return "Adaptive(what the budget leaves)"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is of another model, so it takes only the share that depends on none."""
        return (Adaptive, (self.least_bytes,)) if self.least_bytes >= MiB else (RecomputeAll, ())


class PlannedOffload(Planned):
    """For a budget that cannot hold even the input of each block. No block is recomputed.

    Attention takes most of a long step, and reading its result back is faster than repeating it.
    """

    def __init__(
        self, model: nn.Module, split: BudgetSplit, block_bytes: int, tokens: int, scratch: Scratch
    ) -> None:
        super().__init__(model, split, block_bytes, tokens)
        self._scratch = scratch

    def _offloader(self) -> Offloader:
        return Offloader(self._scratch)

    def __repr__(self) -> str:
        return "Offload(what the budget cannot hold)"
