"""A model that is loaded for training recomputes only what its budget demands."""

import copy
import gc
from dataclasses import replace

import pytest
import torch
from torch import nn

import torch_tiers as tt
from torch_tiers._base.notes import read_notes
from torch_tiers._base.units import MiB
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.plan.budget_split import MemoryNeeds, split_budget
from torch_tiers.tiers.plan.placement import Item, TierBytes
from torch_tiers.training.recompute.planned import Planned

BLOCKS, MANY_TOKENS = 8, 1 << 20


def planned(weight_mib, tokens=MANY_TOKENS, *, trains=False, is_saved=True):
    """Weights may take 12 MiB. A block has 0.5 MiB of parameters, and saves 2 MiB."""
    blocks = (
        nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.GELU(), nn.Linear(512, 128))
        for _ in range(BLOCKS)
    )
    model = nn.Sequential(*blocks).requires_grad_(trains)
    needs = MemoryNeeds((Item(weight_mib * MiB, 1),), is_saved=is_saved)
    budget = BudgetOptions(ram="16MiB", device="cpu").resolve()
    split = replace(split_budget(needs, budget), weight_limits=TierBytes(0, 12 * MiB))
    return tt.checkpoint(model, Planned(model, split, 2 * MiB, tokens))


def kept_blocks(model):
    model(torch.ones(512, 128, requires_grad=True))
    return BLOCKS - read_notes(model)["checkpoint"]["recomputed"]


def test_streamed_weights_give_their_memory_to_activations():
    assert 0 < kept_blocks(planned(100)) * 2 * MiB < 12 * MiB


@pytest.mark.parametrize("options", [{"tokens": 16}, {"is_saved": False}, {"trains": True}])
def test_they_keep_it_for_few_tokens_without_a_file_or_if_they_train(options):
    assert kept_blocks(planned(100, **options)) == 0


def test_state_that_an_optimizer_keeps_on_disk_leaves_its_room_to_activations(on_disk):
    model = on_disk(nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(64))))
    needs = MemoryNeeds((Item(64 * MiB, 1),), is_saved=True)
    split = split_budget(needs, BudgetOptions(ram="128MiB", device="cpu").resolve())
    strategy = Planned(model, split, 0, MANY_TOKENS)

    def room_bytes():
        strategy._begin_pass()
        return strategy.budget_bytes(0, torch.device("cpu")) - strategy.least_bytes

    assert room_bytes() == 0  # Gradients and moments would take 192 MiB.
    optimizer = tt.AdamW(model.parameters())
    assert 0 < room_bytes() < 128 * MiB - strategy.least_bytes
    del optimizer
    gc.collect()
    assert room_bytes() == 0


def test_weights_that_fit_stay_resident():
    assert kept_blocks(planned(12)) == 0


def test_a_copy_does_not_count_on_the_memory_of_the_original():
    assert kept_blocks(copy.deepcopy(planned(100))) == 0
