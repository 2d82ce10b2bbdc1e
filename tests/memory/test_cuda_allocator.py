"""The CUDA side of caching_allocator, against a stand-in for torch.cuda."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from torch_tiers._base.units import GiB
from torch_tiers.errors import TiersError
from torch_tiers.memory.allocator import caching_allocator
from torch_tiers.memory.caches import PoolStats


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(counts=Counter(), fractions={0: 0.75})

    def empty_cache():
        gpu.counts["reserved_bytes.all.current"] = gpu.counts["allocated_bytes.all.current"]

    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": lambda index: SimpleNamespace(total_memory=8 * GiB),
        "get_per_process_memory_fraction": gpu.fractions.get,
        "set_per_process_memory_fraction": lambda share, i: gpu.fractions.update({i: share}),
        "memory_stats": lambda index: dict(gpu.counts),
        "empty_cache": empty_cache,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return gpu


def test_the_tightest_limit_holds_and_the_earlier_one_comes_back(gpu):
    with caching_allocator("4GiB", device="cuda"):
        for limit, fraction in (("25%", 0.25), ("16GiB", 0.5), (None, 0.5)):
            with caching_allocator(limit, device="cuda:0"):
                assert gpu.fractions == {0: fraction}
        assert gpu.fractions == {0: 0.5}
    assert gpu.fractions == {0: 0.75}


def test_counts_cover_the_block_and_the_cache_is_given_back_after_it(gpu):
    gpu.counts.update({"allocation.all.allocated": 100, "num_device_alloc": 10})
    with caching_allocator(device="cuda") as pool:
        gpu.counts.update({"allocation.all.allocated": 7, "num_device_alloc": 2})
        gpu.counts["allocated_bytes.all.current"] = 300
        gpu.counts["reserved_bytes.all.current"] = gpu.counts["reserved_bytes.all.peak"] = 1000
        pool.trim(keep_bytes=700)
        assert pool.stats() == PoolStats(5, 2, 300, 700, 1000)
    gpu.counts["allocation.all.allocated"] += 50
    assert pool.stats() == PoolStats(5, 2, 300, 0, 1000)


def test_a_missing_gpu_is_named(gpu, monkeypatch):
    with pytest.raises(TiersError, match=r"cuda:3.*1 GPU"):
        caching_allocator(device="cuda:3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TiersError, match="no CUDA GPU"):
        caching_allocator(device="cuda")
