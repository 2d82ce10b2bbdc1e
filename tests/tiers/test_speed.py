"""The speed that a plan predicts, against arithmetic on round numbers."""

import dataclasses

import pytest

from torch_tiers.hardware import Bandwidth
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.plan.budget_split import MemoryNeeds, split_budget
from torch_tiers.tiers.plan.placement import Item, Kind, Tier, TierBytes
from torch_tiers.tiers.plan.speed import TokenCost, assumption, decode_rate

MB = 10**6
RATES = Bandwidth(ram_bytes_per_s=10_000 * MB, disk_bytes_per_s=1000 * MB)
DENSE, STACK = Item(100 * MB, 1000), Item(400 * MB, 1000, Kind.ROUTED, MB)
COST = TokenCost(routed_share=0.25)


def holding(nbytes, *items):
    split = split_budget(MemoryNeeds(items), BudgetOptions(ram="1GiB", gpu=0).resolve())
    return dataclasses.replace(split, weight_limits=TierBytes(0, nbytes))


@pytest.mark.parametrize(
    ("items", "held", "milliseconds"),
    [
        ((DENSE,), 100 * MB, 10),
        ((DENSE,), 0, 10 + 100),
        ((DENSE, STACK), 500 * MB, 20),
        ((DENSE, STACK), 100 * MB, 20 + 100 + 0.2),  # One stack misses.
    ],
)
def test_a_token_takes_the_time_of_its_bytes(items, held, milliseconds):
    rate = decode_rate(holding(held, *items), RATES, COST, dict.fromkeys(Tier, 0))
    assert 1000 / rate == pytest.approx(milliseconds)


def test_a_mixtures_plan_says_what_it_assumes():
    said = assumption(holding(300 * MB, DENSE, STACK), COST)
    assert "uses 25% of the experts, and finds 77% of those in memory" in said
    assert assumption(holding(0, DENSE), COST) is None
