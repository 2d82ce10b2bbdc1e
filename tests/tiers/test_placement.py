import itertools
import random

import pytest
import torch
from torch import nn
from twins import mlp

import torch_tiers as tt
from torch_tiers._base.units import MiB, parse_size
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.plan.budget_split import MemoryNeeds, split_budget
from torch_tiers.tiers.plan.placement import Item, Tier


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("8GB", 8 * 10**9),
        ("8 GiB", 8 << 30),
        ("8g", 8 << 30),
        ("1.5gib", 3 << 29),
        ("50%", 500),
        (1 << 21, 1 << 21),
    ],
)
def test_sizes_as_people_type_them(text, nbytes):
    assert parse_size(text, limit_bytes=1000) == nbytes


@pytest.mark.parametrize("text", ["1,5GB", "-1GB", -5, "8", 8, "", "8 bits", "200%", True, 1.5])
def test_a_slip_shows_the_accepted_forms(text):
    with pytest.raises(tt.BudgetError, match='"8GiB"'):
        parse_size(text, "ram", limit_bytes=1000)


@pytest.mark.parametrize("seed", range(30))
def test_any_budget_from_the_least_up_is_kept(seed):
    rng = random.Random(seed)
    granules = [rng.choice([576, 36_864, 600_000]) for _ in range(rng.randint(1, 40))]
    items = tuple(Item(granule * rng.randint(1, 300), granule) for granule in granules)
    needs = MemoryNeeds(
        items, small_bytes=rng.randrange(MiB), activation_bytes=rng.randrange(64 * MiB)
    )
    least = split_budget(needs, BudgetOptions(ram=MiB, gpu=0).resolve()).least_ram_bytes
    for ram in (max(least, MiB) + int(1.7**power) for power in range(45)):
        split = split_budget(needs, BudgetOptions(ram=ram, gpu=0).resolve())
        totals = split.totals
        staging = split.staging_bytes if totals[Tier.DISK] else 0
        assert split.problem() is None
        assert totals[Tier.RAM] + staging + needs.activation_bytes <= ram
        assert sum(totals.values()) == needs.small_bytes + sum(item.nbytes for item in items)
        for item in items:
            cuts = split.cuts(item)
            assert all(0 < b - a < split.slot_bytes for a, b in itertools.pairwise(cuts))
            assert all(cut % item.granule_bytes == 0 for cut in cuts)


def test_resident_weights_are_spread_over_the_depth():
    with torch.device("meta"):
        net = mlp(width=1024, layers=60)
    needs = MemoryNeeds(
        tuple(Item(layer.weight.nbytes, 4096) for layer in net[::2]), activation_bytes=0
    )
    tiers = split_budget(needs, BudgetOptions(ram="128MiB", gpu=0).resolve()).tiers
    runs = [len(list(run)) for _, run in itertools.groupby(itertools.chain(*tiers))]
    assert max(runs) <= 3


def test_an_embedding_that_is_only_looked_up_leaves_ram_first():
    net = tt.offload(nn.Sequential(nn.Embedding(8192, 512), mlp(width=512, layers=8)), ram="16MiB")
    assert tt.report(net[1]).disk_bytes == 0 < tt.report(net[0]).disk_bytes


def test_offload_to_disk_spills_in_order_past_its_share():
    net = tt.offload(mlp(width=1024, layers=8), ram="64MiB", policy=tt.OffloadToDisk(0.25))
    assert [tt.report(layer).disk_bytes > 0 for layer in net[::2]] == [False] * 4 + [True] * 4


def test_the_plan_of_a_module_is_what_offload_then_does():
    net = mlp(width=1024, layers=8)
    plan = tt.plan(net, format="int8", ram="6MiB")
    assert not tt.report(net).formats
    report = tt.report(tt.offload(tt.quantize(net, "int8"), max_memory={"cpu": "6MiB"}))
    assert (plan.ram_bytes, plan.disk_bytes) == (report.ram_bytes, report.disk_bytes)
    assert plan.fits and plan.times_budget == pytest.approx(32 / 6, rel=0.01)
    assert "needs at least" in tt.plan(net, ram="100KiB").problem
