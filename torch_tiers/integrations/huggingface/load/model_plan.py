"""The plan for a transformers model, at the caller's batch and context."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from torch_tiers._base.torch_private import tensors_in
from torch_tiers.errors import TiersError, option
from torch_tiers.integrations.huggingface.load.expert_tensors import listing_bytes
from torch_tiers.integrations.huggingface.load.workload import Workload, footprint
from torch_tiers.loading.config_sizes import setting
from torch_tiers.loading.footprint.measure import Footprint
from torch_tiers.loading.format_choice import FormatChoice
from torch_tiers.loading.load_plan import LoadPlan, loading_needs
from torch_tiers.loading.options import LoadOptions
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.speed import TokenCost
from torch_tiers.training.pieces.modules import is_long

# Python and small ops, for each fused block of each decoded token.
_SECONDS_PER_BLOCK = 1e-4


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
    work = Workload(batch, context, *how)
    use = footprint(model, work, options.example)
    if options.kv_format and takes_chunks and not use.cache.paged_bytes:
        reason = use.why_whole or "it is no decoder with plain layers of keys and values"
        raise TiersError(
            f"{option('kv_format', options.kv_format)} cannot apply to {type(model).__name__}, "
            f"since {reason}. Drop it."
        )
    occasion = f"{option('batch', batch)}, " * (batch > 1) + option("context", context)
    words: dict[str, Any] = {"occasion": occasion, "remedy": _remedy(model, options, use, batch)}
    needs = loading_needs(model, choice, listing_bytes(model, choice.slots))
    is_packed = any(layout.format.packed for layout in choice.layouts.values())
    needs = dataclasses.replace(needs, has_long_products=options.training and is_packed)
    uses = [use]
    if options.training and not budget.gpu_bytes and is_long(batch * context) and not use.is_bound:
        uses += _smaller_footprints(model, work, options.example, use)
    words["least_activation_bytes"] = uses[-1].activation_bytes
    plans = [LoadPlan.of(choice, needs, dataclasses.replace(x, **words), budget) for x in uses]
    return next((p for p in plans if p.split.least_ram_bytes <= budget.ram_bytes), plans[-1])


def _smaller_footprints(
    model: Any, work: Workload, example: Any, use: Footprint
) -> list[Footprint]:
    """Of training in pieces, and then with offloading too, each if it needs less than the last."""
    found = [use]
    for offloads in False, True:
        thrifty = dataclasses.replace(work, in_pieces=True, offloads=offloads)
        other = footprint(model, thrifty, example)
        if not other.is_bound and other.activation_bytes < found[-1].activation_bytes:
            found.append(other)
    return found[1:]


def _remedy(model: Any, options: LoadOptions, use: Footprint, batch: int) -> str:
    """Every way to need less."""
    ways = ["lower " + f"{option('batch')} or " * (batch > 1) + option("context")]
    if use.cache.paged_bytes:
        smaller = {"q4": "", "int8": "q4"}.get(str(options.kv_format), "int8 or q4")
        ways += [f"set {option('kv_format')} to {smaller}"] * bool(smaller)
        ways += [f"set {option('dtype')} to bfloat16"] * (model.dtype.itemsize > 2)
        ways += [f"lower {option('bits')}"]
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


def token_cost(model: Any, draft_bytes: int | None) -> TokenCost:
    config = model.config.get_text_config()
    experts = setting(config, "num_local_experts", "num_experts", "n_routed_experts", default=1)
    routes = setting(config, "num_experts_per_tok", "moe_topk", "top_k_experts", default=experts)
    blocks = setting(config, "num_hidden_layers", default=1)
    return TokenCost(min(routes / experts, 1.0), blocks * _SECONDS_PER_BLOCK, draft_bytes)
