"""From the formats of a model's weights to the split of its budget. No weight is read."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torch_tiers._base.notes import notes
from torch_tiers._base.torch_private import tensors_in
from torch_tiers._base.units import KiB, MiB
from torch_tiers.engine.prefill import planned_stack
from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface.load.expert_tensors import listing_bytes
from torch_tiers.integrations.huggingface.load.footprint import Footprint, Workload, footprint
from torch_tiers.integrations.huggingface.load.format_choice import FormatChoice
from torch_tiers.integrations.huggingface.load.lazy_head import limit_logits
from torch_tiers.integrations.huggingface.load.options import LoadOptions
from torch_tiers.integrations.huggingface.source.architecture import setting
from torch_tiers.tiers.machine import read_machine
from torch_tiers.tiers.module.needs import needs_of
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.budget_split import BudgetSplit, MemoryNeeds, split_budget
from torch_tiers.tiers.plan.forecast import Plan, forecast
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.plan.speed import TokenCost
from torch_tiers.tiers.runtime.store import Store

# Measured: code that is paged in on first use, threads' stacks, and the tiles of a conversion.
_OVERHEAD_BYTES = 44 * MiB
_OBJECT_BYTES_PER_PARAMETER = 12 * KiB
# Python and small ops, for each fused block of each decoded token.
_SECONDS_PER_BLOCK = 1e-4


@dataclass(frozen=True)
class LoadPlan:
    """How each weight is stored, what the model needs beside them, and what goes on each tier."""

    choice: FormatChoice
    footprint: Footprint
    split: BudgetSplit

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

    def with_cache_file(self, file_bytes: int) -> LoadPlan:
        """The same with the weights in a stored file, if the cap on the disk allows one."""
        disk_bytes = self.split.budget.disk_bytes
        if disk_bytes is not None and disk_bytes < file_bytes:
            return self
        return self.with_needs(stored_bytes=file_bytes)

    def install_prefill(self, model: Any, store: Store) -> None:
        """Has a placed language model take its prompts, and keep its cache, as was planned."""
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

    def forecast(self, model: Any, original_bytes: int) -> Plan:
        """What `plan` shows the caller."""
        choice = self.choice
        config = model.config.get_text_config()
        experts = setting(config, "num_local_experts", "num_experts", "n_routed_experts", default=1)
        routes = setting(
            config, "num_experts_per_tok", "moe_topk", "top_k_experts", default=experts
        )
        blocks = setting(config, "num_hidden_layers", default=1)
        cost = TokenCost(min(routes / experts, 1.0), blocks * _SECONDS_PER_BLOCK)
        machine = read_machine(self.split.budget)
        plan = forecast(self.split, machine, choice.format, choice.layouts, original_bytes, cost)
        return dataclasses.replace(plan, chosen=choice.chosen)


def loading_needs(model: Any, choice: FormatChoice) -> MemoryNeeds:
    """The weights, and what it takes to load them. Activations are left unknown."""
    needs, layouts = needs_of(model, choice.slots, choice.layouts), choice.layouts.values()
    tiles = (min(layout.tile_rows, layout.rows) * layout.cols * 4 for layout in layouts)
    return dataclasses.replace(
        needs,
        workspace_bytes=max(needs.workspace_bytes, *tiles, 0),
        overhead_bytes=_OVERHEAD_BYTES + len(choice.slots) * _OBJECT_BYTES_PER_PARAMETER,
    )


def plan_load(
    model: Any,
    choice: FormatChoice,
    options: LoadOptions,
    budget: Budget,
    *,
    takes_chunks: bool = True,
) -> LoadPlan:
    """`model` is on `meta`, or has lazy weights. `takes_chunks` needs `install_prefill`."""
    device = budget.device if takes_chunks and not options.training else None
    how = options.training, device, options.kv_format, budget.cuda_major
    batch, context = _extent(Workload(options.batch, options.context, *how), options.example)
    use = footprint(model, Workload(batch, context, *how), options.example)
    if options.kv_format and takes_chunks and not use.cache.paged_bytes:
        reason = use.why_whole or "it is no decoder with plain layers of keys and values"
        raise TiersError(
            f"kv_format={options.kv_format!r} cannot apply to {type(model).__name__}, since "
            f"{reason}. Drop it."
        )
    idle_bytes = (
        use.prefill.costs.activation_bytes(batch, 1, 1) if use.prefill else use.activation_bytes
    )
    needs = loading_needs(model, choice)
    needs = dataclasses.replace(
        needs,
        kv_bytes=use.kv_bytes,
        cache=use.cache,
        activation_bytes=use.activation_bytes,
        lent_activation_bytes=max(use.activation_bytes - idle_bytes, 0),
        overhead_bytes=needs.overhead_bytes + listing_bytes(model, choice.slots),
        occasion=f"batch={batch}, context={context}" if batch > 1 else f"context={context}",
        remedy=_remedy(model, options, use, batch),
        basis=use.basis,
    )
    return LoadPlan(choice, use, split_budget(needs, budget))


def _remedy(model: Any, options: LoadOptions, use: Footprint, batch: int) -> str:
    """Every way to need less."""
    ways = ["lower batch or context" if batch > 1 else "lower context"]
    if use.cache.paged_bytes:
        smaller = {"q4": "", "int8": "q4"}.get(str(options.kv_format), "int8 or q4")
        ways += [f"set kv_format to {smaller}"] * bool(smaller)
        ways += ["set dtype to bfloat16"] * (model.dtype.itemsize > 2)
        ways += ["lower bits"]
    ways += ["pass an example with the pictures to expect"] * bool(use.pictures)
    return ", or ".join(ways)


def _extent(asked: Workload, example: Any) -> tuple[int, int]:
    """The batch and context, raised to those of the example."""
    example = dict(example) if isinstance(example, Mapping) else example
    batch, context = asked.batch, asked.tokens
    tensors = [t for t in tensors_in(example) if isinstance(t, torch.Tensor) and t.ndim > 1]
    # Beside tokens, the rows of other tensors may be patches or tiles, and a mask one of samples.
    tokens = [t for t in tensors if t.ndim == 2 and not t.is_floating_point()]
    if first := (tokens or tensors)[:1]:
        batch = max(batch, len(first[0]))
    if tokens and not (isinstance(example, dict) and "input_values" in example):
        context = max(context, tokens[0].shape[1])
    return batch, context
