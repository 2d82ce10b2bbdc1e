"""The CUDA side of caching_allocator, against a model of torch's allocator as its manual has it."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from torch_tiers._base.units import GiB
from torch_tiers.errors import TiersError
from torch_tiers.memory.allocator import caching_allocator


class Gpu:
    """Caches freed blocks, and empties the cache before it refuses to pass its share of 8 GiB."""

    def __init__(self):
        self.live, self.cached, self.share = [], [], 1.0
        self.requests = self.mallocs = self.peak = 0

    def allocate(self, gibibytes):
        if gibibytes in self.cached:
            self.cached.remove(gibibytes)
        else:
            if sum(self.live + self.cached) + gibibytes > 8 * self.share:
                self.empty_cache()
            if sum(self.live) + gibibytes > 8 * self.share:
                raise torch.OutOfMemoryError
            self.mallocs += 1
        self.live.append(gibibytes)
        self.requests, self.peak = self.requests + 1, max(self.peak, sum(self.live + self.cached))

    def free(self, gibibytes):
        self.live.remove(gibibytes)
        self.cached.append(gibibytes)

    def largest_block(self):
        for gibibytes in range(8, 0, -1):
            with contextlib.suppress(torch.OutOfMemoryError):
                self.allocate(gibibytes)
                self.free(gibibytes)
                self.empty_cache()
                return gibibytes

    def empty_cache(self):
        self.cached.clear()

    def memory_stats(self, index):
        return {
            "allocation.all.allocated": self.requests,
            "num_device_alloc": self.mallocs,
            "allocated_bytes.all.current": sum(self.live) * GiB,
            "reserved_bytes.all.current": sum(self.live + self.cached) * GiB,
            "reserved_bytes.all.peak": self.peak * GiB,
        }


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_properties": lambda index: SimpleNamespace(total_memory=8 * GiB),
        "get_per_process_memory_fraction": lambda index: gpu.share,
        "set_per_process_memory_fraction": lambda share, index: setattr(gpu, "share", share),
        "memory_stats": gpu.memory_stats,
        "empty_cache": gpu.empty_cache,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return gpu


def test_the_tightest_limit_holds_and_the_earlier_one_comes_back(gpu):
    torch.cuda.set_per_process_memory_fraction(0.75, 0)
    with caching_allocator("4GiB", device="cuda"):
        for limit, largest in (("25%", 2), ("16GiB", 4), (None, 4)):
            with caching_allocator(limit, device="cuda:0"):
                assert gpu.largest_block() == largest
        assert gpu.largest_block() == 4
    assert gpu.largest_block() == 6


def test_the_earlier_limit_comes_back_after_running_out_of_memory(gpu):
    with pytest.raises(torch.OutOfMemoryError), caching_allocator("2GiB", device="cuda"):
        gpu.allocate(3)
    assert gpu.largest_block() == 8


def test_counts_cover_the_block_and_the_cache_is_given_back_after_it(gpu):
    gpu.allocate(1)
    with caching_allocator(device="cuda") as pool:
        for _ in range(5):
            gpu.allocate(2)
            gpu.free(2)
        pool.trim(keep_bytes=2 * GiB)
        assert (pool.hits, pool.misses, pool.cached_bytes) == (4, 1, 2 * GiB)
        assert (pool.live_bytes, pool.peak_bytes) == (GiB, 3 * GiB)
    assert not gpu.cached
    gpu.allocate(1)
    assert (pool.hits, pool.misses) == (4, 1)


def test_counts_survive_a_reset_of_torchs_own(gpu):
    with caching_allocator(device="cuda") as pool:
        gpu.allocate(1)
        assert pool.misses == 1
        gpu.requests = gpu.mallocs = 0
        assert pool.misses == 1
        gpu.allocate(2)
        assert pool.misses == 2


def test_a_missing_gpu_is_named(gpu, monkeypatch):
    with pytest.raises(TiersError, match=r"cuda:3.*1 GPU"):
        caching_allocator(device="cuda:3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TiersError, match="no CUDA GPU"):
        caching_allocator(device="cuda")
