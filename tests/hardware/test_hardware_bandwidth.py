import errno
import json
import os
import shutil
import sys
import zlib
from types import SimpleNamespace

import pytest
import torch

from torch_tiers.errors import StorageError, TiersWarning
from torch_tiers.hardware import bandwidth, measure, measure_disk, measure_ram, remembered

MiB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs O_DIRECT")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, and one small pass for each measurement."""
    monkeypatch.setenv("TORCH_TIERS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(bandwidth, "_RAM_BYTES", (4 * MiB, 4 * MiB))
    monkeypatch.setattr(bandwidth, "_FILE_BYTES", 16 * MiB)
    monkeypatch.setattr(bandwidth, "_RAM_SECONDS", 0)
    monkeypatch.setattr(bandwidth, "_READ_SECONDS", 0)
    return tmp_path / "cache"


@pytest.fixture
def data_file(tmp_path):
    """Shorter than one read and not a whole number of sectors."""
    path = tmp_path / "data"
    path.write_bytes(os.urandom(MiB + 1))
    return path


def test_a_measurement_is_remembered_and_leaves_only_its_record(tmp_path):
    folder = tmp_path / "new" / "spill"
    assert remembered(folder) is None
    found = measure(folder)
    assert found.ram_bytes_per_s > 0 and found.disk_bytes_per_s > 0
    assert remembered(folder) == remembered(tmp_path / "same disk") == remembered() == found
    assert [path.suffix for path in tmp_path.rglob("*") if path.is_file()] == [".json"]


@linux_only
def test_another_disk_or_thread_count_is_not_measured(monkeypatch):
    measure()
    assert remembered("/proc") is None
    threads = torch.get_num_threads()
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads + 1)
    assert remembered() is None


def test_a_damaged_or_foreign_record_counts_as_not_measured(cache):
    found = measure()
    (path,) = cache.rglob("*.json")
    text = path.read_text()
    edits = [{"version": 1}, {"key": {}}]
    edits += [{"ram_bytes_per_s": bad} for bad in (None, "1", -1.0, 0.0, float("nan"), True)]
    spoiled = [json.dumps(json.loads(text) | edit).encode() for edit in edits]
    for content in [b"", b"\xff\x00", b"[]", b"[" * 100_000, text[:-9].encode(), *spoiled]:
        path.write_bytes(content)
        assert remembered() is None, content
    path.write_text(text)
    assert remembered() == found


def test_an_unwritable_cache_warns_and_still_answers(tmp_path, cache):
    cache.write_text("a file, not a folder")
    with pytest.warns(TiersWarning, match="TORCH_TIERS_CACHE"):
        assert measure(tmp_path).disk_bytes_per_s > 0


def test_an_unusable_or_full_folder_is_named(tmp_path, data_file, monkeypatch):
    with pytest.raises(StorageError, match=r"data.spill"):
        measure(data_file / "spill")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=MiB))
    with pytest.raises(StorageError, match=r"1\.00 MiB free"):
        measure(tmp_path)


@pytest.mark.parametrize("name", ["missing", "empty", "."])
def test_only_a_file_with_data_can_be_timed(tmp_path, name):
    (tmp_path / "empty").touch()
    with pytest.raises(StorageError, match="not a file that holds data"):
        measure_disk(tmp_path / name)


@linux_only
def test_the_scratch_file_is_nameless_and_incompressible(tmp_path, monkeypatch):
    seen, real = [], os.preadv

    def spy(descriptor, buffers, offset):
        count = real(descriptor, buffers, offset)
        seen.append((os.fstat(descriptor).st_nlink, len(zlib.compress(buffers[0][:4096])) > 4096))
        return count

    monkeypatch.setattr(os, "preadv", spy)
    measure(tmp_path)
    assert set(seen) == {(0, True)}


@linux_only
@pytest.mark.parametrize("refused_at", ["fcntl", "read"])
def test_buffered_reads_stand_in_for_direct_ones(data_file, monkeypatch, refused_at):
    import fcntl

    control, read, events = fcntl.fcntl, os.preadv, []

    def refusing_control(file, command, flags=0):
        if refused_at == "fcntl" and flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return control(file, command, flags)

    def refusing_read(descriptor, buffers, offset):
        if control(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        events.append("read")
        return read(descriptor, buffers, offset)

    monkeypatch.setattr(fcntl, "fcntl", refusing_control)
    monkeypatch.setattr(os, "preadv", refusing_read)
    monkeypatch.setattr(os, "posix_fadvise", lambda *_: events.append("drop"))
    assert measure_disk(data_file) > 0
    first = events.index("read")
    assert events[first - 1 : first + 2] == ["drop", "read", "drop"]


def test_rates_are_bytes_over_seconds(data_file, monkeypatch):
    ticks = iter(range(1000))
    monkeypatch.setattr(bandwidth, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    assert measure_ram() == 4 * MiB
    # The clock is read at the start, after the one read, and at the end.
    assert measure_disk(data_file) == (MiB + 1) / 2


def test_the_ram_buffer_is_modest_when_memory_is_short(monkeypatch):
    monkeypatch.setattr(bandwidth, "read_memory", lambda: SimpleNamespace(available_bytes=8 * MiB))
    monkeypatch.setattr(bandwidth, "_seconds", lambda op: 1.0)
    assert measure_ram() == 2 * MiB
