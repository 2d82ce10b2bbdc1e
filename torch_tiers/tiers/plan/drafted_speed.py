"""How fast a model would decode with drafts, and whether a draft model would pay."""

from __future__ import annotations

import dataclasses

from torch_tiers._base.units import MiB, format_size
from torch_tiers.hardware import Bandwidth
from torch_tiers.tiers.plan.budget_split import BudgetSplit
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.plan.speed import TokenBytes, TokenCost, pass_seconds

# About how many tokens a pass of so many rows settles: a fit to SmolLM2-1.7B-Instruct, greedy.
_ROWS = 1, 4, 8, 16, 32
_SETTLED_ALONE = {
    "chat": (1, 1.1, 1.2, 1.25, 1.3),
    "code": (1, 1.3, 1.45, 1.6, 1.7),
    "edit": (1, 3.5, 6, 9, 11),
}
_SETTLED_WITH_A_MODEL = {
    "chat": (1, 2.2, 2.7, 3.1, 3.5),
    "code": (1, 3.2, 4.9, 6.4, 8),
    "edit": (1, 3.7, 7, 10, 12),
}
# Families have a member of about this share of a larger one, and within these sizes in `q4`.
_DRAFT_SHARE, _LEAST_DRAFT_BYTES, _MOST_DRAFT_BYTES = 0.1, 64 * MiB, 512 * MiB
# A smaller gain is within the error of the estimate.
_WORTHWHILE = 1.25


def drafted_rates(
    split: BudgetSplit, rates: Bandwidth | None, cost: TokenCost
) -> dict[str, float] | None:
    """Tokens a second by kind of task, each at its best width. None if it cannot be told."""
    if rates is None or split.budget.gpu_bytes or cost.draft_bytes is None:
        return None
    passes = [pass_seconds(split, rates, cost, dict.fromkeys(Tier, 0), rows) for rows in _ROWS]
    step_s = cost.draft_bytes / rates.ram_bytes_per_s

    def best(settled: tuple[float, ...]) -> float:
        # A draft model goes about one step further than turns out to be right.
        return max(
            n / (s + step_s * (n + 1) * (n > 1)) for n, s in zip(settled, passes, strict=True)
        )

    table = _SETTLED_WITH_A_MODEL if cost.draft_bytes else _SETTLED_ALONE
    return {task: best(settled) for task, settled in table.items()} if passes[0] else None


def draft_advice(split: BudgetSplit, rates: Bandwidth | None, cost: TokenCost) -> str | None:
    """Says so if a draft model would pay on a chat, or if the one that is named would not."""
    if (own := drafted_rates(split, rates, cost)) is None:
        return None
    typical_bytes = min(int(TokenBytes.of(split).total.total() * _DRAFT_SHARE), _MOST_DRAFT_BYTES)
    other_bytes = 0 if cost.draft_bytes else typical_bytes
    room_bytes = split.weight_limits[Tier.RAM] + (cost.draft_bytes or 0) - other_bytes
    if room_bytes < 0 or 0 < other_bytes < _LEAST_DRAFT_BYTES:
        return None
    other = drafted_rates(
        dataclasses.replace(
            split, weight_limits=split.weight_limits.replacing(Tier.RAM, room_bytes)
        ),
        rates,
        dataclasses.replace(cost, draft_bytes=other_bytes),
    )
    assert other is not None
    speed = f"about {other['chat']:.1f} tokens/s on a chat"
    if cost.draft_bytes and other["chat"] > own["chat"]:
        return f"The draft model would not pay. Without it, expect {speed}."
    if other_bytes and other["chat"] > _WORTHWHILE * own["chat"]:
        size = format_size(other_bytes)
        return f"A draft model of the same family would pay: {speed}, if it takes {size}."
    return None
