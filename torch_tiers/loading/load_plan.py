"""From the formats of a model's weights to the split of its budget. No weight is read."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from torch_tiers._base.notes import notes
from torch_tiers._base.units import KiB, MiB
from torch_tiers.loading.footprint.measure import Footprint
from torch_tiers.loading.format_choice import FormatChoice
from torch_tiers.loading.lazy_head import limit_logits
from torch_tiers.tiers.machine import read_machine
from torch_tiers.tiers.module.needs import needs_of
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.budget_split import BudgetSplit, MemoryNeeds, split_budget
from torch_tiers.tiers.plan.forecast import Plan, forecast
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.plan.speed import TokenCost
from torch_tiers.tiers.runtime.store import Store

# Measured: code that is paged in on first use, threads' stacks, and the tiles of a conversion.
PROCESS_OVERHEAD_BYTES = 44 * MiB
_OBJECT_BYTES_PER_PARAMETER = 12 * KiB


@dataclass(frozen=True)
class HeadPlan:
    """A head for multi-token prediction. It is no part of the model, but shares its store."""

    module: Any
    choice: FormatChoice


@dataclass(frozen=True)
class LoadPlan:
    """How each weight is stored, what the model needs beside them, and what goes on each tier."""

    choice: FormatChoice
    footprint: Footprint
    split: BudgetSplit
    head: HeadPlan | None = None

    @classmethod
    def of(cls, choice: FormatChoice, needs: MemoryNeeds, use: Footprint, budget: Budget) -> Self:
        return cls(choice, use, split_budget(use.added_to(needs), budget))

    def with_needs(self, **changes: Any) -> LoadPlan:
        """The same, split again for other needs."""
        needs = dataclasses.replace(self.split.needs, **changes)
        return dataclasses.replace(self, split=split_budget(needs, self.split.budget))

    def with_reserve(self, *, activation_bytes: int = 0, ram_bytes: int = 0) -> LoadPlan:
        """The same with more set aside: on the device that computes, and in RAM."""
        needs = self.split.needs
        return self.with_needs(
            activation_bytes=(needs.activation_bytes or 0) + activation_bytes,
            overhead_bytes=needs.overhead_bytes + ram_bytes,
        )

    def with_head(self, head: HeadPlan, source_name: str, ram_bytes: int) -> LoadPlan:
        """The same with its weights, and with `ram_bytes` for its work."""
        needs, choice = self.split.needs, head.choice
        own = needs_of(head.module, choice.slots, choice.layouts)
        ram_bytes += len(choice.slots) * _OBJECT_BYTES_PER_PARAMETER
        file_bytes = choice.file_contents(source_name).file_bytes() if needs.stored_bytes else 0
        return dataclasses.replace(self, head=head).with_needs(
            items=needs.items + own.items,
            small_bytes=needs.small_bytes + own.small_bytes,
            buffer_bytes=needs.buffer_bytes + own.buffer_bytes,
            overhead_bytes=needs.overhead_bytes + ram_bytes,
            stored_bytes=needs.stored_bytes + file_bytes,
        )

    @property
    def all_weights(self) -> FormatChoice:
        """The model's and the head's."""
        if self.head is None:
            return self.choice
        choice, own = self.choice.with_converted(self.head.choice.converted), self.head.choice
        return dataclasses.replace(
            choice, slots=choice.slots + own.slots, layouts=choice.layouts | own.layouts
        )

    def as_promised(self) -> LoadPlan:
        """The same, for a budget that the plan from the config alone has accepted.

        A checkpoint can hold a little more than its config tells, such as a head of its own where
        the config ties it. What is kept spare beside the weights takes up the difference.
        """
        needs, budget = self.split.needs, self.split.budget
        ram_bytes = min(self.split.least_ram_bytes - budget.ram_bytes, needs.overhead_bytes)
        gpu_bytes = min(self.split.least_gpu_bytes - budget.gpu_bytes, needs.workspace_bytes)
        if max(ram_bytes, gpu_bytes) <= 0:
            return self
        return self.with_needs(
            overhead_bytes=needs.overhead_bytes - max(ram_bytes, 0),
            workspace_bytes=needs.workspace_bytes - max(gpu_bytes, 0),
        )

    def install_prefill(self, model: Any, store: Store) -> None:
        """Has a placed language model take its prompts, and keep its cache, as was planned."""
        from torch_tiers.engine.prefill import planned_stack  # It imports transformers.

        split = self.split
        if (plan := self.footprint.prefill) is None:
            if self.footprint.lazy_rows:
                weight_bytes = sum(item.nbytes for item in split.needs.items)
                spare_bytes = max(split.shared[split.near] - weight_bytes, 0)
                limit_logits(model, self.footprint.lazy_rows, spare_bytes)
            if self.footprint.why_whole:
                notes(model)["context"] = {"prompts_go_whole": self.footprint.why_whole}
            return
        # On a GPU, pages cost launches and gain nothing where all fits as it is.
        is_plain = split.near is Tier.GPU and not plan.kv_format
        is_plain = is_plain and split.filled.totals[Tier.GPU] == sum(split.totals.values())
        is_plain = is_plain and split.cache_totals()[Tier.GPU] == split.needs.kv_bytes
        planned_stack.install(model, store, dataclasses.replace(plan, pages_cache=not is_plain))

    def forecast(self, original_bytes: int, cost: TokenCost | None = None) -> Plan:
        choice, machine = self.all_weights, read_machine(self.split.budget)
        plan = forecast(self.split, machine, choice.format, choice.layouts, original_bytes, cost)
        return dataclasses.replace(plan, chosen=choice.chosen)


def loading_needs(model: Any, choice: FormatChoice, more_bytes: int = 0) -> MemoryNeeds:
    """The weights, and what it takes to load them, with the source's own `more_bytes` of RAM."""
    needs, layouts = needs_of(model, choice.slots, choice.layouts), choice.layouts.values()
    tiles = (min(layout.tile_rows, layout.rows) * layout.cols * 4 for layout in layouts)
    return dataclasses.replace(
        needs,
        workspace_bytes=max(needs.workspace_bytes, *tiles, 0),
        overhead_bytes=PROCESS_OVERHEAD_BYTES
        + more_bytes
        + len(choice.slots) * _OBJECT_BYTES_PER_PARAMETER,
    )
