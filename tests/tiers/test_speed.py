"""The speed that a plan predicts, against arithmetic on round numbers."""

import dataclasses

import pytest

from torch_tiers.hardware import Bandwidth
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.plan.budget_split import MemoryNeeds, split_budget
from torch_tiers.tiers.plan.drafted_speed import draft_advice, drafted_rates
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


LARGE = Item(1000 * MB, 1000)
GUESSING = TokenCost(draft_bytes=0)


def test_a_pass_that_waits_for_the_disk_settles_its_drafts_for_nothing():
    drafted = drafted_rates(holding(0, LARGE), RATES, GUESSING)
    assert drafted == pytest.approx({"chat": 1.3 / 1.1, "code": 1.7 / 1.1, "edit": 11 / 1.1})
    assert drafted_rates(holding(0, LARGE), RATES, TokenCost()) is None


def test_drafts_gain_a_streamed_mixture_nothing_on_a_chat_and_cost_it_nothing():
    split, cost = holding(100 * MB, DENSE, STACK), TokenCost(0.25, draft_bytes=0)
    plain = decode_rate(split, RATES, cost, dict.fromkeys(Tier, 0))
    assert drafted_rates(split, RATES, cost)["chat"] == pytest.approx(plain)


def test_a_plan_says_when_a_draft_model_would_pay():
    assert "would pay" in draft_advice(holding(400 * MB, LARGE), RATES, GUESSING)
    assert draft_advice(holding(50 * MB, LARGE), RATES, GUESSING) is None  # It has no room.
    assert draft_advice(holding(0, DENSE), RATES, GUESSING) is None  # None is that small.
    # This one pushes half of a model that would fit to the disk.
    named = TokenCost(draft_bytes=500 * MB)
    assert "would not pay" in draft_advice(holding(500 * MB, LARGE), RATES, named)
    assert draft_advice(holding(300 * MB, LARGE), RATES, TokenCost(draft_bytes=100 * MB)) is None
