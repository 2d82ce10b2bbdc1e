import gc
import mmap
import os
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

from torch_tiers import hardware
from torch_tiers._base.units import GiB, MiB
from torch_tiers.errors import BudgetError
from torch_tiers.memory.caches import PoolStats, empty_cache, register_cache
from torch_tiers.memory.pool import MemoryPool, size_class


def take(pool, nbytes):
    return pool.empty(nbytes, torch.uint8)


def resident_bytes():
    return psutil.Process().memory_info().rss


def pretend_memory(monkeypatch, limit_bytes, available_bytes):
    memory = SimpleNamespace(limit_bytes=limit_bytes, available_bytes=available_bytes)
    monkeypatch.setattr(hardware, "read_memory", lambda: memory)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex128])
@pytest.mark.parametrize("shape", [(), (1,), (7,), (3, 5), [2, 1, 4], torch.Size([4, 0]), 9])
def test_a_tensor_is_laid_out_as_torch_would_and_starts_on_a_page(shape, dtype):
    tensor, plain = MemoryPool().empty(shape, dtype), torch.empty(shape, dtype=dtype)
    assert (tensor.shape, tensor.stride(), tensor.dtype) == (plain.shape, plain.stride(), dtype)
    assert tensor.untyped_storage().nbytes() == plain.untyped_storage().nbytes()
    assert tensor.data_ptr() % mmap.PAGESIZE == 0


@pytest.mark.parametrize(("shape", "error"), [((-2, -3), ValueError), ((2.5,), TypeError)])
def test_a_bad_shape_takes_nothing(shape, error):
    pool = MemoryPool()
    with pytest.raises(error):
        pool.empty(shape)
    assert pool.stats() == PoolStats(0, 0, 0, 0, 0)


def test_a_size_class_wastes_at_most_an_eighth_or_a_page():
    for nbytes in (2**n + extra for n in range(1, 40) for extra in (-1, 0, 1, 2**n // 3)):
        reserved = size_class(nbytes)
        assert 0 <= reserved - nbytes <= max(nbytes / 8, mmap.PAGESIZE - 1)
        assert reserved % mmap.PAGESIZE == 0
        assert size_class(reserved) == reserved


def test_the_limit_counts_what_is_reserved_for_one_byte_over_a_power_of_two():
    with pytest.raises(BudgetError, match=r'limit="8.5MiB".*9.00 MiB') as refusal:
        take(MemoryPool("8.5MiB"), 8 * MiB + 1)
    assert refusal.value.needed_bytes == 9 * MiB
    pool = MemoryPool("9MiB")
    tensor = take(pool, 8 * MiB + 1)
    assert (tensor.numel(), pool.live_bytes) == (8 * MiB + 1, 9 * MiB)


@pytest.mark.parametrize(
    "view", [lambda t: t[3:], torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage]
)
def test_a_buffer_comes_back_when_its_last_view_dies(view):
    pool = MemoryPool()
    tensor = take(pool, MiB)
    address, survivor = tensor.data_ptr(), view(tensor)
    del tensor
    assert pool.stats() == PoolStats(0, 1, MiB, 0, MiB)
    del survivor
    assert pool.stats() == PoolStats(0, 1, 0, MiB, MiB)
    assert pool.empty((256, 1024)).data_ptr() == address
    assert (pool.hits, pool.misses) == (1, 1)


def test_autograd_holds_a_buffer_until_backward():
    pool = MemoryPool()
    weight = torch.ones(4, 4, requires_grad=True)
    loss = (weight * pool.empty((4, 4)).fill_(3)).sum()
    pool.empty((4, 4)).fill_(5)
    loss.backward()
    assert torch.equal(weight.grad, torch.full((4, 4), 3.0))
    assert pool.live_bytes == 0


def test_inference_mode_and_the_default_device_do_not_reach_the_tensor():
    with torch.inference_mode(), torch.device("meta"):
        tensors = [MemoryPool().empty(shape) for shape in ((2, 3), (0,))]
    assert [(t.is_inference(), t.device.type) for t in tensors] == [(False, "cpu")] * 2


def test_cached_buffers_give_way_to_the_limit_oldest_first():
    pool = MemoryPool("7MiB")
    for size in (3, 1, 2):
        take(pool, size * MiB)
    held = take(pool, 4 * MiB)
    assert pool.stats() == PoolStats(0, 4, 4 * MiB, 3 * MiB, 7 * MiB)
    with pytest.raises(BudgetError):
        take(pool, 4 * MiB)
    del held
    assert take(pool, 7 * MiB).numel() == 7 * MiB


def test_above_the_cache_limit_a_buffer_is_unmapped_with_no_further_call():
    pool = MemoryPool(cache_limit="40MiB")
    first, second = take(pool, 32 * MiB).fill_(1), take(pool, 32 * MiB).fill_(2)
    before = resident_bytes()
    del first
    assert before - resident_bytes() > 30 * MiB
    assert (pool.live_bytes, pool.cached_bytes) == (32 * MiB, 0)
    del second
    assert (pool.live_bytes, pool.cached_bytes) == (0, 32 * MiB)


def test_setting_the_cache_limit_takes_effect_at_once():
    pool = MemoryPool()
    take(pool, MiB)
    held = take(pool, 2 * MiB)
    pool.cache_limit = 4096
    assert (pool.cache_limit, pool.cached_bytes) == (4096, 0)
    pool.cache_limit = None
    del held
    assert pool.cached_bytes == 2 * MiB


@pytest.mark.parametrize("option", ["limit", "cache_limit"])
def test_a_thousand_changing_shapes_stay_within_the_limit(option):
    pool, draw = MemoryPool(**{option: "16MiB"}), random.Random(0)
    for _ in range(1000):
        pair = [pool.empty((draw.randint(1, 1024), draw.randint(1, 1024))) for _ in range(2)]
        del pair
        assert pool.cached_bytes <= 16 * MiB
    assert pool.peak_bytes <= 16 * MiB
    assert pool.hits > 0


def test_trimming_gives_pages_back_to_the_system():
    pool = MemoryPool()
    take(pool, 32 * MiB).fill_(1)
    take(pool, MiB)
    before = resident_bytes()
    pool.trim(keep_bytes=MiB)
    assert before - resident_bytes() > 30 * MiB
    assert pool.cached_bytes == MiB


def test_memory_pressure_drops_the_cache(monkeypatch):
    pretend_memory(monkeypatch, GiB, GiB)
    pool = MemoryPool()
    take(pool, 8 * MiB)
    take(pool, 16 * MiB)
    assert pool.cached_bytes == 24 * MiB
    pretend_memory(monkeypatch, GiB, 10 * MiB)
    held = take(pool, 32 * MiB)
    assert (pool.live_bytes, pool.cached_bytes) == (held.numel(), 0)


def test_a_percentage_is_of_the_memory_limit(monkeypatch):
    pretend_memory(monkeypatch, GiB, GiB)
    assert MemoryPool(cache_limit="25%").cache_limit == 256 * MiB


@pytest.mark.parametrize("nbytes", [2**60, 2**70])
def test_more_than_the_system_gives_is_a_budget_error(nbytes):
    pool = MemoryPool()
    take(pool, MiB)
    with pytest.raises(BudgetError, match="refused"):
        take(pool, nbytes)
    assert pool.live_bytes == 0


def test_a_tensor_outlives_its_pool_and_does_not_keep_it():
    pool = MemoryPool()
    tensor, watcher = pool.empty((64, 64)).fill_(2), weakref.ref(pool)
    del pool
    assert watcher() is None
    assert tensor.sum() == 2 * 64 * 64


def test_threads_never_share_a_live_buffer():
    pool = MemoryPool(cache_limit=48 << 10)

    def work(mark):
        held = []
        for step in range(1000):
            held = [*held[-2:], pool.empty(1024 * (1 + step % 3)).fill_(mark)]
            assert held[0].eq(mark).all()
            if step % 97 == 0:
                pool.trim()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert (pool.hits + pool.misses, pool.live_bytes) == (4000, 0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_its_own_buffers():
    pool = MemoryPool()
    tensor = pool.empty(16).fill_(1)
    take(pool, MiB)
    if (child := os.fork()) == 0:
        works = False
        try:
            works = pool.cached_bytes == 0 and tensor.add_(pool.empty(16).fill_(1)).sum() == 32
        finally:
            os._exit(0 if works else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert (tensor.sum(), pool.cached_bytes) == (16, MiB)


def test_empty_cache_reaches_every_pool_and_what_holds_its_buffers():
    class Holder(list):
        trim = list.clear

    pools = [MemoryPool(), MemoryPool()]
    holder = Holder([take(pools[0], MiB)])
    register_cache(holder)
    take(pools[1], MiB)
    empty_cache()
    assert [pool.live_bytes + pool.cached_bytes for pool in pools] == [0, 0]
    watcher = weakref.ref(holder)
    del holder
    gc.collect()
    assert watcher() is None


@pytest.mark.parametrize("initialised", [False, True])
def test_empty_cache_reaches_a_gpu_only_once_it_is_initialised(monkeypatch, initialised):
    calls = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: initialised)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: calls.append("device"))
    monkeypatch.setattr(torch.accelerator, "empty_host_cache", lambda: calls.append("pinned"))
    empty_cache()
    assert calls == (["device", "pinned"] if initialised else [])
