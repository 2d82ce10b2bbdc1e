"""How fast a model would decode, from the bytes that a token reads on each tier."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from torch_tiers.hardware import Bandwidth
from torch_tiers.tiers.plan.budget_split import BudgetSplit
from torch_tiers.tiers.plan.placement import Kind, Tier, tier_totals

# A token misses this power of the share of experts that is on disk. It is 1 for a router that picks
# at random, and this is the fit to Granite's in benchmarks/expert_cache.py.
_LOCALITY = 2.1
# What a miss costs its stack beyond the bytes, as measured with Granite on virtual disks.
_MISS_S = 2e-4
# One core multiplies packed bytes by rows at 55e9 a second with AVX2, and at 100e9 with AVX-512.
_CORE_ROW_BYTES_PER_S = 75e9


@dataclass(frozen=True)
class TokenCost:
    """What a decoded token costs beside its bytes."""

    routed_share: float = 1.0
    """The share of a stack of experts that a token reads."""
    seconds_per_token: float = 0.0
    """Python and small ops."""
    draft_bytes: int | None = None
    """The size of a draft model: 0 if tokens are guessed without one, and None if none are."""


@dataclass(frozen=True)
class TokenBytes:
    """The weights that a token may use, by kind, and the part of them that is on disk."""

    total: Counter[Kind]
    on_disk: Counter[Kind]

    @classmethod
    def of(cls, split: BudgetSplit) -> TokenBytes:
        found = cls(Counter(), Counter())
        for item, tiers in zip(split.needs.items, split.tiers, strict=True):
            if item.kind in (Kind.DENSE, Kind.ROUTED):
                found.total[item.kind] += item.nbytes * item.uses
                disk_bytes = tier_totals([split.cuts(item)], [tiers])[Tier.DISK]
                found.on_disk[item.kind] += disk_bytes * item.uses
        return found

    @property
    def missed_share(self) -> float:
        """Of the experts that are picked."""
        return (self.on_disk[Kind.ROUTED] / max(self.total[Kind.ROUTED], 1)) ** _LOCALITY


def pass_seconds(
    split: BudgetSplit, rates: Bandwidth, cost: TokenCost, cache: Mapping[Tier, int], rows: int = 1
) -> float:
    """Every byte that a pass uses is read from RAM, and the time of the disk is added.

    Dense weights are read ahead, but the disk then slows by about the time that they take in RAM.
    More rows are free until their products take longer than both. Each picks its own experts.
    """
    weights, picked = TokenBytes.of(split), 1 - (1 - cost.routed_share) ** rows
    dense_bytes, routed_bytes = weights.total[Kind.DENSE], weights.total[Kind.ROUTED]
    ram_s = (dense_bytes + picked * routed_bytes + sum(cache.values())) / rates.ram_bytes_per_s
    ahead_s = (weights.on_disk[Kind.DENSE] + cache[Tier.DISK]) / rates.disk_bytes_per_s
    row_bytes = dense_bytes + cost.routed_share * routed_bytes
    row_s = row_bytes / (max(split.budget.rates.cores, 1) * _CORE_ROW_BYTES_PER_S)
    missed = weights.missed_share
    misses = sum(1 - (1 - missed) ** (picked * item.slices) for item in split.needs.items)
    misses_s = missed * picked * routed_bytes / rates.disk_bytes_per_s + misses * _MISS_S
    return ram_s + max(ahead_s, (rows - 1) * row_s) + misses_s + cost.seconds_per_token


def decode_rate(
    split: BudgetSplit, rates: Bandwidth | None, cost: TokenCost, cache: Mapping[Tier, int]
) -> float | None:
    """Tokens a second without drafts."""
    if rates is None or split.budget.gpu_bytes:
        return None
    return 1 / seconds if (seconds := pass_seconds(split, rates, cost, cache)) else None


def assumption(split: BudgetSplit, cost: TokenCost) -> str | None:
    """What the rate of a mixture rests on."""
    weights = TokenBytes.of(split)
    if not weights.total[Kind.ROUTED] or split.budget.gpu_bytes:
        return None
    return (
        f"a token uses {cost.routed_share:.0%} of the experts, and finds "
        f"{1 - weights.missed_share:.0%} of those in memory"
    )
