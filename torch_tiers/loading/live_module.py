"""A module that has its weights already, as a source for `offload` and `plan`."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from torch_tiers.loading.footprint.measure import Footprint, measure_example
from torch_tiers.loading.format_choice import FormatChoice
from torch_tiers.loading.load_plan import LoadPlan
from torch_tiers.loading.source import LoadSource
from torch_tiers.quant import parameters
from torch_tiers.quant.selection import label, select
from torch_tiers.quant.tensor import weight_of
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.module.needs import layouts_in_place, needs_of
from torch_tiers.tiers.module.report import report
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.forecast import Plan
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.handle import Handle
from torch_tiers.tiers.runtime.store import Store


@dataclass(frozen=True)
class LiveModule(LoadSource):
    """Its weights move as they are. A plan also takes the format that `quantize` would give."""

    module: nn.Module
    footprint: Footprint | None = None
    """Where the module is not measured by calling it, as a pipeline's models are not."""

    def build(self) -> nn.Module:
        return self.module

    def choose_formats(self, model: Any) -> FormatChoice:
        slots, format = parameters.slots(model), self.options.format
        layouts = layouts_in_place(slots)
        if format is not None:
            layouts |= select(model, slots, format, self.options.skip).layouts
        return FormatChoice(label(format) if format else None, slots, layouts, {}, {})

    def measure(self, model: Any, choice: FormatChoice) -> LoadPlan:
        use = self.footprint or measure_example(model, self.options.example)
        return LoadPlan.of(choice, needs_of(model, choice.slots, choice.layouts), use, self.budget)

    def forecast(self, model: Any, plan: LoadPlan) -> Plan:
        now = report(model)
        shown = plan.forecast(now.original_bytes)
        return dataclasses.replace(shown, format=shown.format or now.format)

    def finish(self, model: Any, store: Store, plan: LoadPlan) -> None:
        """The notes on its formats stay as they are."""


def budget_for(module: nn.Module, limits: BudgetOptions, *, described: bool = False) -> Budget:
    """What is free counts the memory that the module's parameters take already."""
    held: Counter[Tier] = Counter()
    for tensor in (slot.tensor for slot in parameters.slots(module) if not slot.tensor.is_meta):
        blob = weight.blob if (weight := weight_of(tensor)) else None
        if not tensor.is_cpu and isinstance(blob, Handle):
            held.update({tier: blob.tier_bytes(tier) for tier in Tier})
        elif not tensor.is_cpu or blob is None or blob.resident is not None:
            held[Tier.RAM if tensor.is_cpu else Tier.GPU] += parameters.stored_bytes(tensor)
    return limits.resolve(
        held_bytes=held[Tier.RAM], held_gpu_bytes=held[Tier.GPU], described=described
    )
