import copy
import ctypes
import errno
import gc
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from disk_samples import (
    Child,
    SystemFile,
    cached_bytes,
    failing,
    linux_only,
    noise,
    open_files,
    raw,
    refuse_direct,
    store,
    tensor_of,
    whole,
)

from torch_tiers.errors import StorageError
from torch_tiers.memory.pool import MemoryPool
from torch_tiers.storage import READ_SLACK_BYTES, DiskFile, Scratch, StoredFile, pages

MiB = 2**20
DATA = noise(300_001)
FIFO = [os.mkfifo] if hasattr(os, "mkfifo") else []


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data.bin").write_bytes(DATA)
    return tmp_path / "data.bin"


@pytest.fixture(params=["direct", "flag", "transfer"])
def system(request, monkeypatch):
    refuse_direct(monkeypatch, request.param)
    return request.param


@pytest.mark.parametrize("offset", [0, 1, 7, 8, 4093, 4096, 8191])
def test_any_range_reads_right_and_is_aligned_like_its_start(path, offset, system):
    extent = DiskFile(path).extent(offset, len(DATA) - offset)
    asked = []
    for start in (0, 1, 2, 4, 7, 8, 4088, 4095, 4096, 5000):
        for stop in (start + 1, start + 4089, start + 4096, start + 8192, extent.nbytes):
            data = extent.read(start, stop, lambda n: asked.append(n) or pages(n))
            assert raw(data) == DATA[offset + start : offset + stop]
            assert data.data_ptr() % 8 == data.storage_offset() % 8 == start % 8
            assert asked.pop() <= stop - start + READ_SLACK_BYTES
            assert not asked
    assert system == "direct" or not extent.direct


def test_threads_read_one_extent_at_once(path, system):
    extent = DiskFile(path).extent(3, len(DATA) - 3)

    def read(seed):
        start, stop = sorted(random.Random(seed).sample(range(extent.nbytes), 2))
        return raw(extent.read(start, stop)) == DATA[3 + start : 3 + stop]

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(read, range(300)))


def test_writes_at_any_offset_from_any_address_change_only_their_range(tmp_path, system):
    expected = bytearray(noise(3 * MiB + 5))
    scratch = Scratch(tmp_path)
    before, extent, after = (scratch.allocate(n) for n in (10, len(expected), 10))
    for neighbour in (before, after):
        neighbour.write(0, tensor_of(b"0123456789"))
    extent.write(0, tensor_of(expected))
    source = pages(3 * MiB).copy_(tensor_of(noise(3 * MiB, seed=1)))
    rng = random.Random(0)
    for start in (0, 1, 4095, 4096, 12_345):
        for nbytes in (0, 1, 4095, 4096, 4097, 2 * MiB + 4096):
            data = source[rng.choice([0, 1, start]) :][:nbytes]
            extent.write(start, data)
            expected[start : start + nbytes] = raw(data)
            assert whole(extent) == expected
    extent.write(extent.nbytes - 3, source[:6:2])
    assert whole(extent) == expected[:-3] + raw(source[:6])[::2]
    assert whole(before) == whole(after) == b"0123456789"


def test_threads_write_neighbouring_ranges_of_one_block(tmp_path, system):
    extent = Scratch(tmp_path).allocate(20_000)
    with ThreadPoolExecutor(6) as pool:
        list(
            pool.map(lambda i: extent.write(i, tensor_of(DATA[i : i + 100])), range(0, 20_000, 100))
        )
    assert whole(extent) == DATA[:20_000]


@linux_only
@pytest.mark.parametrize("refused", [None, "flag", "transfer"])
def test_neither_reads_nor_writes_pile_up_in_the_page_cache(tmp_path, monkeypatch, refused):
    data = noise(24 * MiB + 77)
    (tmp_path / "control").write_bytes(data)
    assert cached_bytes(tmp_path / "control") > 12 * MiB
    refuse_direct(monkeypatch, refused)
    path = store(tmp_path / "stored", {"a": data})
    assert cached_bytes(path) < MiB
    stored = StoredFile(path)
    for start in range(0, 23 * MiB, 700_001):
        stored.tensors["a"].extent.read(start, start + 700_001)
    assert cached_bytes(path) < MiB
    stored.verify()
    assert cached_bytes(path) < MiB
    extent = Scratch(tmp_path / "scratch").allocate(len(data))
    extent.write(0, tensor_of(data))
    (descriptor,) = open_files(tmp_path / "scratch")
    assert cached_bytes(descriptor) < MiB
    assert whole(extent) == data
    assert cached_bytes(descriptor) < MiB


@linux_only
def test_direct_reads_are_used_wherever_the_file_system_allows(path):
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system refuses O_DIRECT")
    extent = DiskFile(path).extent(1, len(DATA) - 1)
    whole(extent)
    assert extent.direct


def test_a_read_lands_in_the_pooled_buffer_and_frees_it_without_the_collector(path):
    pool = MemoryPool()
    extent = DiskFile(path).extent(4104, 10_000)
    gc.disable()
    try:
        data = extent.read(0, 10_000, lambda n: pool.empty(n, torch.uint8))
        assert data.storage_offset() == 8
        assert pool.stats().live_bytes > 0
        del data
        assert pool.stats().live_bytes == 0
    finally:
        gc.enable()


def test_buffers_are_ordinary_cpu_tensors_whatever_the_mode(path):
    with torch.inference_mode(), torch.device("meta"):
        extent = DiskFile(path).extent(0, 64)
        made = [pages(0), pages(100), extent.read(0, 64), extent.read(3, 3)]
    assert [(t.is_inference(), t.device.type) for t in made] == [(False, "cpu")] * 4


@linux_only
def test_pages_are_private_and_unmapped_with_their_last_view():
    def is_mapped(address):
        spans = (line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines())
        return any(int(a, 16) <= address < int(b, 16) for a, b in (s.split("-") for s in spans))

    view = pages(256 * MiB)[128 * MiB :][:4]
    address = view.data_ptr()
    assert Child(lambda pause: ctypes.memset(address, 1, 4)).exit_code() == 0
    assert view.tolist() == [0] * 4
    assert is_mapped(address)
    del view
    assert not is_mapped(address)


@linux_only
def test_an_extent_outlives_its_name_and_closes_the_file_when_it_dies(path):
    extent = DiskFile(path).extent(5, 100)
    path.unlink()
    path.write_bytes(b"other")
    assert whole(extent) == DATA[5:105]
    assert len(open_files(path.parent)) == 1
    del extent
    assert open_files(path.parent) == []


def test_short_transfers_are_continued(tmp_path, monkeypatch):
    read, write = SystemFile.read_at, SystemFile.write_at
    monkeypatch.setattr(SystemFile, "read_at", lambda file, at, view: read(file, at, view[:1000]))
    monkeypatch.setattr(SystemFile, "write_at", lambda file, at, view: write(file, at, view[:1000]))
    assert whole(StoredFile(store(tmp_path / "f", {"a": DATA})).tensors["a"].extent) == DATA


@pytest.mark.parametrize("size", [0, 4096, 5000, len(DATA) - 1])
def test_a_file_cut_short_while_open_is_an_error(path, size, system):
    extent = DiskFile(path).extent(0, len(DATA))
    os.truncate(path, size)
    with pytest.raises(StorageError, match=r"data\.bin.*cut short"):
        whole(extent)


def test_a_failing_disk_is_an_error_that_names_the_file(path, monkeypatch):
    monkeypatch.setattr(SystemFile, "read_at", failing(errno.EIO))
    with pytest.raises(StorageError, match=r"data\.bin: Input/output error"):
        whole(DiskFile(path).extent(0, 10))


@pytest.mark.parametrize("make", [lambda path: None, Path.mkdir, *FIFO])
def test_what_is_not_a_file_is_refused_at_once(tmp_path, make):
    make(tmp_path / "thing")
    with pytest.raises(StorageError, match="thing"):
        DiskFile(tmp_path / "thing")


def test_bounds_are_checked(path):
    file = DiskFile(path)
    assert file.size == len(DATA)
    for offset, nbytes in [(-1, 2), (2, -1), (1, len(DATA)), (2**70, 1)]:
        with pytest.raises(StorageError, match="300,001"):
            file.extent(offset, nbytes)
    for start, stop in [(-1, 2), (3, 2), (0, 11)]:
        with pytest.raises(IndexError):
            file.extent(10, 10).read(start, stop)
    with pytest.raises(IndexError):
        Scratch(path.parent).allocate(10).write(1, pages(10))
    with pytest.raises(StorageError, match="open for reading"):
        file.extent(0, 10).write(0, pages(10))


@pytest.mark.parametrize(
    "allocate",
    [
        lambda n: pages(n - 1),
        lambda n: pages(n + 1)[1:],
        lambda n: pages(2 * n)[::2],
        lambda n: pages(4 * n).view(torch.float32),
        lambda n: torch.empty(n, dtype=torch.uint8, device="meta"),
    ],
)
def test_a_wrong_buffer_is_refused_before_it_is_touched(path, allocate):
    with pytest.raises(ValueError):
        DiskFile(path).extent(0, 10).read(0, 10, allocate)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_an_extent_cannot_be_duplicated(tmp_path, duplicate):
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        duplicate(Scratch(tmp_path).allocate(10))
