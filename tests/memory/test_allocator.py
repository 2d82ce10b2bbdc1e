import ctypes
import gc
import os
import random
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from torch_tiers import hardware
from torch_tiers._base.units import GiB, KiB, MiB
from torch_tiers.errors import BudgetError, StorageError, TiersError
from torch_tiers.memory.allocator import build, caching_allocator
from torch_tiers.memory.allocator.cpu import CpuAllocator
from torch_tiers.memory.caches import empty_cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the shim needs Linux")

# Ends with a block open, a keeper alive, and tensors from before, within and after a block.
UNTIDY_PROGRAM = """
import torch
from torch_tiers.memory.allocator import caching_allocator
from torch_tiers.memory.allocator.cpu import CpuAllocator
before = torch.ones(1 << 20)
keeper = CpuAllocator(keep_cache=True)
with keeper:
    within = torch.ones(1 << 20)
after = torch.ones(1 << 20)
caching_allocator().__enter__()
last = before + within + after
print(int(last.sum()))
"""


@pytest.fixture(scope="module", autouse=True)
def first_users(tmp_path_factory):
    """Two processes that race to fill an empty cache folder, which the other tests then use."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_TIERS_CACHE", str(tmp_path_factory.mktemp("cache é")))
        command = [sys.executable, "-c", UNTIDY_PROGRAM]
        with ThreadPoolExecutor(2) as threads:
            yield list(
                threads.map(
                    lambda _: subprocess.run(command, capture_output=True, text=True), range(2)
                )
            )


def take(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8)


def resident_bytes():
    return psutil.Process().memory_info().rss


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def fake_compiler(monkeypatch, folder, script):
    compiler = folder / "compiler"
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("TORCH_TIERS_CACHE", str(folder))


@pytest.mark.slow
def test_processes_that_race_to_build_both_work_and_exit_cleanly(first_users):
    outcomes = [(run.returncode, run.stdout, run.stderr) for run in first_users]
    assert outcomes == [(0, f"{3 << 20}\n", "")] * 2
    assert {file.suffix for file in build.built_shim().parent.iterdir()} == {".so"}


@pytest.mark.parametrize("kind", ["transformer", "convolution"])
def test_training_is_identical_and_has_no_miss_from_the_third_step(kind):
    def train(after_step):
        torch.manual_seed(0)
        if kind == "transformer":
            net = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
            inputs = torch.randn(16, 128, 128)
        else:
            net = torch.nn.Sequential(*(torch.nn.Conv2d(16, 16, 3) for _ in range(2)))
            inputs = torch.randn(16, 16, 64, 64)
        optimizer = torch.optim.AdamW(net.parameters())
        for _ in range(5):
            net(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step()
        return list(net.parameters())

    misses = []
    with caching_allocator() as pool:
        pooled = train(lambda: misses.append(pool.misses))
    assert 0 < misses[1] == misses[-1] < pool.hits
    assert all(map(torch.equal, pooled, train(lambda: None)))


def test_a_repeated_request_faults_no_page():
    with caching_allocator():
        take(64 * MiB).fill_(1)
        before = page_faults()
        for _ in range(10):
            take(64 * MiB).fill_(1)
        # Fresh memory would take 320 faults even on huge pages.
        assert page_faults() - before < 32


def test_a_thousand_changing_shapes_keep_the_cache_within_the_limit_and_tensors_apart():
    draw, held = random.Random(0), []
    with caching_allocator(limit="8MiB") as pool:
        for step in range(1000):
            held.append((take(int(2 ** draw.uniform(12, 23))).fill_(step % 256), step % 256))
            while len(held) > draw.randint(0, 40):
                tensor, mark = held.pop(draw.randrange(len(held)))
                assert torch.aminmax(tensor) == (mark, mark)
            assert pool.cached_bytes <= 8 * MiB
    assert pool.hits > 100


def test_freed_blocks_are_split_and_merged_for_other_sizes():
    with caching_allocator() as pool:
        take(96 * MiB)
        misses, peak_bytes = pool.misses, pool.peak_bytes
        for count in range(2, 25):
            parts = [take(90 * MiB // count) for _ in range(count)]
            del parts[::2], parts
        take(96 * MiB)
        assert (pool.misses, pool.peak_bytes) == (misses, peak_bytes)


def test_tensors_outlive_the_block_and_then_go_to_the_system():
    with caching_allocator() as pool:
        survivor, grower = take(32 * MiB).fill_(7), take(MiB).fill_(3)
        take(32 * MiB).fill_(1)
    assert pool.cached_bytes == 0
    assert torch.aminmax(survivor) == (7, 7)
    assert torch.aminmax(grower.resize_(8 * MiB)[:MiB]) == (3, 3)
    before = resident_bytes()
    del survivor
    assert before - resident_bytes() >= 28 * MiB
    assert (pool.hits, pool.misses) == (0, 3)


def test_a_raw_pointer_may_be_freed_on_the_other_side_of_the_block():
    # As oneDNN does: c10::GetCPUAllocator()->raw_deleter(), the fifth entry of the vtable.
    def raw_free(address):
        get_allocator = c10["_ZN3c1015GetCPUAllocatorEv"]
        get_allocator.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
        allocator = get_allocator()
        deleter = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(allocator[0][4])(allocator)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(deleter)(address)

    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    alloc_cpu = c10["_ZN3c109alloc_cpuEm"]
    alloc_cpu.restype, alloc_cpu.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    foreign = alloc_cpu(MiB)
    with caching_allocator() as pool:
        live_bytes = pool.live_bytes
        raw_free(foreign)
        raw_free(None)
        assert pool.live_bytes == live_bytes
        opaque = torch.ones(512, 512).to_mkldnn()
    assert pool.live_bytes == live_bytes + MiB
    assert opaque.to_dense().sum() == 512 * 512
    del opaque
    assert pool.live_bytes == live_bytes


def test_nested_blocks_share_the_cache_under_the_tightest_limit():
    with caching_allocator("64MiB") as outer:
        take(32 * MiB)
        with caching_allocator("8MiB") as inner, outer:
            assert inner.cached_bytes == 8 * MiB
            take(4 * MiB)
        take(32 * MiB)
        assert outer.cached_bytes >= 30 * MiB
    assert [(pool.hits, pool.misses) for pool in (outer, inner)] == [(1, 2), (1, 0)]
    assert outer.cached_bytes == 0


def test_a_keeper_holds_the_cache_between_steps_until_it_dies():
    keeper, observer = CpuAllocator(keep_cache=True), caching_allocator()
    for _ in range(3):
        with keeper:
            take(16 * MiB)
        take(16 * MiB)
    assert (keeper.hits, keeper.misses) == (2, 1)
    assert observer.cached_bytes >= 14 * MiB
    del keeper
    gc.collect()
    assert observer.cached_bytes == 0


def test_a_total_limit_shrinks_the_cache_as_live_bytes_grow():
    total_bytes = caching_allocator().live_bytes + 16 * MiB
    with CpuAllocator(total_limit_bytes=total_bytes) as pool:
        take(16 * MiB)
        held = [take(MiB) for _ in range(12)]
        assert 0 < pool.cached_bytes <= 4 * MiB
        assert pool.peak_bytes <= total_bytes
        held.append(take(32 * MiB))
        assert pool.cached_bytes == 0


def test_trim_empty_cache_and_pressure_give_memory_back(monkeypatch):
    with caching_allocator() as pool:
        take(32 * MiB).fill_(1)
        before = resident_bytes()
        pool.trim(8 * MiB)
        assert pool.cached_bytes == 8 * MiB
        assert before - resident_bytes() >= 20 * MiB
        empty_cache()
        assert pool.cached_bytes == 0
        take(32 * MiB)
        memory = SimpleNamespace(limit_bytes=GiB, available_bytes=0)
        monkeypatch.setattr(hardware, "read_memory", lambda: memory)
        with pool:
            assert pool.cached_bytes == 0


def test_threads_allocate_while_blocks_open_and_close():
    def work(mark):
        held = []
        for step in range(300):
            with caching_allocator("16MiB"):
                held = [*held[-2:], take((40 + step % 7 * 400) * KiB).fill_(mark)]
            assert torch.aminmax(held[0]) == (mark, mark)

    pool = caching_allocator()
    live_bytes = pool.live_bytes
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert (pool.live_bytes, pool.cached_bytes) == (live_bytes, 0)


def test_forked_workers_allocate_while_a_thread_of_the_parent_does():
    def churn():
        while running:
            take(MiB)

    running = True
    with caching_allocator(), ThreadPoolExecutor(1) as threads:
        samples = torch.arange(8.0)[:, None].repeat(1, 16384)
        churning = threads.submit(churn)
        try:
            loader = torch.utils.data.DataLoader(
                samples,
                batch_size=4,
                num_workers=1,
                multiprocessing_context="fork",
                collate_fn=lambda rows: torch.stack([row.mul_(2) for row in rows]),
                timeout=60,
            )
            epochs = [torch.cat(list(loader)) for _ in range(3)]
        finally:
            running = False
        churning.result()
    assert samples[:, 0].tolist() == list(range(8))
    assert all(torch.equal(epoch, 2 * samples) for epoch in epochs)


def test_an_impossible_request_fails_as_it_does_in_torch():
    with caching_allocator() as pool:
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            take(2**60)
        take(MiB)
        take(MiB)
    assert pool.hits == 1


def test_the_profiler_still_sees_allocations():
    with caching_allocator(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        take(4 * MiB)
    usage = {event.key: event.self_cpu_memory_usage for event in profile.key_averages()}
    assert usage["aten::empty"] == 4 * MiB


def test_bad_arguments_are_refused():
    with pytest.raises(BudgetError, match="limit=8"):
        caching_allocator(8)
    with pytest.raises(TiersError, match='device="meta"'):
        caching_allocator(device="meta")


def test_a_built_library_needs_no_compiler_but_a_damaged_one_is_never_loaded(monkeypatch, tmp_path):
    library = build.built_shim()
    copy = tmp_path / library.relative_to(os.environ["TORCH_TIERS_CACHE"])
    copy.parent.mkdir(parents=True)
    copy.write_bytes(library.read_bytes())
    monkeypatch.setenv("TORCH_TIERS_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert build.built_shim() == copy
    copy.write_bytes(library.read_bytes()[:5000])
    with pytest.raises(TiersError, match=r"no C\+\+ compiler"):
        build.built_shim()


def test_a_failed_compile_is_quoted(monkeypatch, tmp_path):
    fake_compiler(monkeypatch, tmp_path, "echo 'error: no member named allocate' >&2; exit 1")
    with pytest.raises(TiersError, match="no member named allocate"):
        build.built_shim()


def test_a_library_that_kills_its_process_is_caught_by_the_probe(monkeypatch, tmp_path):
    source = tmp_path / "dies.cpp"
    source.write_text('#include <signal.h>\nextern "C" bool tiers_install() { return raise(9); }')
    source.write_text(source.read_text() + '\nextern "C" void tiers_configure() {}')
    script = f'for last; do :; done; c++ -shared -fPIC {source} -o "$last"'
    fake_compiler(monkeypatch, tmp_path, script)
    with pytest.raises(TiersError, match=r"separate process failed \(Killed\)"):
        build.built_shim()
    assert not list(tmp_path.rglob("*.so"))


def test_an_unusable_cache_folder_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_TIERS_CACHE", str(tmp_path / "file"))
    with pytest.raises(StorageError, match="TORCH_TIERS_CACHE"):
        build.built_shim()


def test_another_system_is_told_so(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(TiersError, match="needs Linux"):
        build.built_shim()
