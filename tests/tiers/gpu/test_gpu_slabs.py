"""Experts on a GPU reserve little more than their bytes, and free them when they leave."""

import dataclasses
import gc
import itertools
import math
from array import array
from collections import Counter

import pytest
import torch

import torch_tiers as tt
from torch_tiers._base.units import GiB, MiB
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.budget_split import MemoryNeeds, split_budget
from torch_tiers.tiers.plan.placement import Item, Kind, Tier
from torch_tiers.tiers.runtime.store import Store

EXPERTS = 64
# The two matrices of one of Qwen3-30B-A3B's experts, in q4.
SLICE_BYTES = 2048 * 1536 * 9 // 16, 2048 * 768 * 9 // 16


@pytest.fixture
def stacks(rig, tmp_path):
    return in_ram(rig, tmp_path, layers=1)


def in_ram(rig, tmp_path, layers):
    """Two stacks for each layer, in which each expert's bytes are its number."""
    tt.empty_cache()
    items = tuple(Item(EXPERTS * n, 2048 * 9, Kind.ROUTED, n) for n in SLICE_BYTES) * layers
    spelled = {"gpu": f"gpu={layers}GiB", "ram": f"ram={layers}GiB"}
    budget = Budget(layers * GiB, layers * GiB, None, rig.device, tmp_path, tt.Smart(), spelled)
    store = Store(split_budget(MemoryNeeds(items), budget))
    limit(store, 0)
    handles = [store.allocate("stack", item, i) for i, item in enumerate(items)]
    for handle, nbytes in zip(handles, itertools.cycle(SLICE_BYTES)):
        for expert in range(EXPERTS):
            handle.write(expert * nbytes, torch.full((nbytes,), expert, dtype=torch.uint8))
    rig.watch()
    return store, handles


def limit(store, gpu_bytes):
    limits = store.split.weight_limits._replace(gpu_bytes=gpu_bytes)
    store.replan(dataclasses.replace(store.split, weight_limits=limits))


def assert_intact(handles):
    for handle, nbytes in zip(handles, itertools.cycle(SLICE_BYTES)):
        for expert in range(EXPERTS):
            data = handle.read_into_ram(expert * nbytes, (expert + 1) * nbytes)
            assert data.min() == data.max() == expert


def reserved_bytes(rig, handles):
    """In simulation, the segments that torch's allocator would cut these allocations from."""
    if rig.machine is None:
        tt.empty_cache()
        return torch.cuda.memory_reserved(rig.device)
    chunks = [chunk for handle in handles for chunk in handle._held.values() if not chunk.is_cpu]
    storages = {c.untyped_storage().data_ptr(): c.untyped_storage().nbytes() for c in chunks}
    total = 0
    for size, count in Counter(storages.values()).items():
        segment = 2 if size <= MiB else 20 if size < 10 * MiB else 2 * math.ceil(size / 2 / MiB)
        total += math.ceil(count / (segment * MiB // size)) * segment * MiB
    return total


def test_experts_reserve_little_more_than_their_bytes(rig, tmp_path):
    """A real allocator may also leave part of one 20 MiB segment unused, however many there are."""
    layers = 1 if rig.machine else 12
    store, handles = in_ram(rig, tmp_path, layers)
    before_bytes = reserved_bytes(rig, handles)
    for handle in handles:
        handle.move(range(56), Tier.GPU)
    assert store.ledger[Tier.GPU] == (held_bytes := layers * 56 * sum(SLICE_BYTES))
    # An allocation for each would reserve 176 MiB for each layer's 142.
    assert reserved_bytes(rig, handles) - before_bytes <= 1.03 * held_bytes
    assert_intact(handles)


def test_experts_that_give_way_or_change_places_free_their_bytes(rig, stacks):
    store, handles = stacks
    generator = torch.Generator().manual_seed(0)
    for gpu_bytes in (140 * MiB, 140 * MiB, 100 * MiB, 97 * MiB, 120 * MiB, 0):
        for handle in handles:
            handle.table.heat[:] = array("d", 100 * torch.rand(EXPERTS, generator=generator))
        limit(store, gpu_bytes)
        held_bytes = store.ledger[Tier.GPU]
        assert gpu_bytes - 2 * MiB < held_bytes <= gpu_bytes
        # torch counts the end of a block that is too short to split off.
        assert held_bytes <= rig.used_bytes <= held_bytes * (1 if rig.machine else 1.05)
        assert_intact(handles)
    assert rig.peak_bytes <= 140 * MiB + GiB // 32


def test_a_readers_view_outlives_its_place(rig, stacks):
    handle, nbytes = stacks[1][0], SLICE_BYTES[0]
    handle.move(range(14), Tier.GPU)
    view = handle.read(3 * nbytes, 4 * nbytes)
    handle.move([3], Tier.RAM)
    handle.move(range(14, 28), Tier.GPU)
    assert view.cpu().unique().tolist() == [3]


def test_experts_leave_a_gpu_that_has_no_byte_to_spare(machine, rig, stacks):
    store, handles = stacks
    limit(store, 140 * MiB)
    gc.collect()
    machine.capacity_bytes = machine.used_bytes
    limit(store, 130 * MiB)
    assert 128 * MiB < rig.used_bytes == store.ledger[Tier.GPU] <= 130 * MiB
    assert_intact(handles)
