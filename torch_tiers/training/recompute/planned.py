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
from torch_tiers.training.optim.gradients import training_bytes
from torch_tiers.training.recompute.activation_offload import Offloader
from torch_tiers.training.recompute.strategies import Adaptive, RecomputeAll, Strategy

# With so many tokens for each thread, an SSD reads a weight sooner than a CPU multiplies by it.
_TOKENS_THAT_HIDE_A_READ = 128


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
        gives_way = hides_reads and has_file and not budget.gpu_bytes
        # Training is given a wider margin than the plan has kept.
        margin_bytes = min((budget.gpu_bytes or budget.ram_bytes) // 16, 512 * MiB)
        self._streams, self._free_bytes = free_bytes < 0, free_bytes - margin_bytes
        self._all_bytes = limit_bytes - margin_bytes if gives_way else None
        """The room if all weights give way, where that is worth it."""
        self._spare_bytes: int | None = None

    def _begin_pass(self) -> None:
        self._spare_bytes = None

    def budget_bytes(self, held_bytes: int, device: torch.device) -> int | None:
        if self._spare_bytes is None:
            self._spare_bytes = self._room_bytes() * 3 // 4  # A quarter is for the heap's holes.
        # The block that is running is part of the plan.
        spare_bytes = self._spare_bytes
        return max(spare_bytes + self._block_bytes if spare_bytes > 0 else 0, self.least_bytes)

    def _room_bytes(self) -> int:
        model = self._model()
        trained = [x for x in (() if model is None else model.parameters()) if x.requires_grad]
        resident_bytes = training_bytes(trained, spills=False)
        # DDP's buckets hold every gradient, wherever the optimizer keeps them.
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        least_bytes = training_bytes(trained, spills=not has_ranks)
        spills = max(least_bytes, self._free_bytes) < resident_bytes
        if self._all_bytes is not None and (self._streams or spills):
            # Where bytes stream anyway, a block that is kept saves more than resident ones do.
            return self._all_bytes - least_bytes
        return self._free_bytes - resident_bytes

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
