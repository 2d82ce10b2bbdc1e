import errno
import random
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from disk_samples import (
    Child,
    failing,
    file_size_limit,
    linux_only,
    listing,
    noise,
    open_files,
    tensor_of,
    whole,
)

from torch_tiers._base.system import system
from torch_tiers.errors import BudgetError, StorageError, TiersWarning
from torch_tiers.storage import Scratch, check_folder

MiB = 2**20


def filled(scratch, data):
    extent = scratch.allocate(len(data))
    extent.write(0, tensor_of(data))
    return extent


def on_disk_bytes(folder):
    return sum(link.stat().st_blocks * 512 for link in open_files(folder))


def test_nothing_is_made_before_first_use_and_nothing_has_a_name(tmp_path):
    scratch = Scratch(tmp_path / "spill")
    assert (scratch.used_bytes, listing(tmp_path)) == (0, {})
    child = Child(lambda pause: (filled(scratch, noise(MiB)), pause())).paused()
    assert listing(tmp_path) == {"spill": None}
    child.kill()
    assert listing(tmp_path) == {"spill": None}


def test_threads_that_allocate_and_free_at_random_never_share_space(tmp_path):
    scratch = Scratch(tmp_path)

    def churn(seed):
        rng, live = random.Random(seed), []
        for _ in range(200):
            data = rng.randbytes(rng.choice([0, 1, 4096, 4097, 30_000]))
            live.append((filled(scratch, data), data))
            if rng.random() < 0.7:
                extent, data = live.pop(rng.randrange(len(live)))
                assert whole(extent) == data
        return live

    with ThreadPoolExecutor(4) as pool:
        live = [pair for pairs in pool.map(churn, range(4)) for pair in pairs]
    assert all(whole(extent) == data for extent, data in live)
    assert scratch.used_bytes == sum(-(-len(data) // 4096) * 4096 for _, data in live)
    live.clear()
    assert scratch.used_bytes == 0


@linux_only
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
def test_freed_neighbours_are_reused_as_one(tmp_path, order):
    scratch = Scratch(tmp_path)
    extents = dict(enumerate(scratch.allocate(MiB) for _ in range(4)))
    for index in order:
        del extents[index]
    extents[0] = scratch.allocate(3 * MiB)
    assert [link.stat().st_size for link in open_files(tmp_path)] == [4 * MiB]


@linux_only
@pytest.mark.parametrize("can_reserve", [True, False])
def test_space_is_claimed_at_once_and_given_back(tmp_path, monkeypatch, can_reserve):
    if not can_reserve:
        monkeypatch.setattr("torch_tiers.storage.direct.DirectFile.reserve", lambda *_: False)
    scratch = Scratch(tmp_path)
    first, large, last = filled(scratch, b"a"), scratch.allocate(80 * MiB), filled(scratch, b"z")
    assert on_disk_bytes(tmp_path) >= 80 * MiB
    del large
    assert scratch.used_bytes == 8192
    assert on_disk_bytes(tmp_path) < MiB
    assert (whole(first), whole(last)) == (b"a", b"z")
    del first, last
    assert open_files(tmp_path) == []
    assert whole(filled(scratch, b"again")) == b"again"


def test_the_limit_counts_live_extents(tmp_path):
    scratch = Scratch(tmp_path, limit_bytes=4 * MiB)
    held = [scratch.allocate(MiB), scratch.allocate(3 * MiB)]
    with pytest.raises(BudgetError, match=r"disk=4\.00 MiB is too small.*6\.00 MiB") as caught:
        scratch.allocate(2 * MiB)
    assert caught.value.needed_bytes == 6 * MiB
    held.pop()
    assert scratch.allocate(2 * MiB).writable


@linux_only
def test_fragments_do_not_take_the_file_past_the_limit(tmp_path):
    scratch = Scratch(tmp_path, limit_bytes=8 * MiB)
    held = [scratch.allocate(MiB) for _ in range(8)][1::2]
    held.append(scratch.allocate(4 * MiB))
    assert on_disk_bytes(tmp_path) < 8.1 * MiB


def test_a_full_disk_is_an_error_after_which_work_goes_on(tmp_path):
    scratch = Scratch(tmp_path)
    kept = filled(scratch, b"kept")
    with pytest.raises(StorageError, match=r"too little disk space.*is free"):
        scratch.allocate(2 * shutil.disk_usage(tmp_path).total)
    with pytest.raises(StorageError, match="File too large"), file_size_limit(2 * MiB):
        scratch.allocate(3 * MiB)
    assert scratch.used_bytes == 4096
    with file_size_limit(2 * MiB):
        assert whole(filled(scratch, b"x" * MiB)) == b"x" * MiB
    assert whole(kept) == b"kept"


def test_scratch_outlives_its_object_and_its_folder(tmp_path):
    scratch = Scratch(tmp_path / "spill")
    first = filled(scratch, b"one")
    (tmp_path / "spill").rmdir()
    second = filled(scratch, b"two")
    del scratch
    assert (whole(first), whole(second)) == (b"one", b"two")


def test_a_child_reads_what_it_inherits_and_cannot_damage_it(tmp_path):
    scratch = Scratch(tmp_path)
    held = [filled(scratch, noise(9000, seed)) for seed in range(2)]

    def work(pause):
        assert whole(held[0]) == noise(9000, 0)
        assert not held[0].writable
        with pytest.raises(StorageError, match="belongs to the parent"):
            held[0].write(0, tensor_of(b"x"))
        del held[0]
        own = [filled(scratch, b"c" * 9000) for _ in range(3)]
        pause()
        assert [whole(extent) for extent in own] == [b"c" * 9000] * 3

    child = Child(work).paused()
    held.append(filled(scratch, noise(9000, 2)))
    assert child.resume().exit_code() == 0
    assert [whole(extent) for extent in held] == [noise(9000, seed) for seed in range(3)]
    assert all(extent.writable for extent in held)


@linux_only
def test_what_a_child_inherited_is_reused_only_after_it_exits(tmp_path):
    scratch = Scratch(tmp_path)
    held = [filled(scratch, noise(MiB, seed)) for seed in range(2)]

    def work(pause):
        pause()
        assert whole(held[0]) == noise(MiB, 0)

    child = Child(work).paused()
    del held[0]
    for _ in range(3):
        filled(scratch, bytes(MiB))
    assert child.resume().exit_code() == 0
    held += [scratch.allocate(MiB), scratch.allocate(MiB)]
    assert [link.stat().st_size for link in open_files(tmp_path)] == [3 * MiB]


@linux_only
def test_forks_amid_busy_threads_neither_hang_nor_leak_descriptors(tmp_path):
    scratch = Scratch(tmp_path)
    kept = filled(scratch, b"kept")
    before = len(list(Path("/proc/self/fd").iterdir()))

    def work(pause):
        assert whole(kept) + whole(filled(scratch, b" new")) == b"kept new"

    with ThreadPoolExecutor(2) as pool:
        busy = [pool.submit(lambda: whole(filled(scratch, b"x"))) for _ in range(1000)]
        assert [Child(work).exit_code() for _ in range(8)] == [0] * 8
    assert {future.result() for future in busy} == {b"x"}
    assert len(list(Path("/proc/self/fd").iterdir())) <= before + 1


def test_a_folder_is_created_with_its_parents_under_home(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    assert check_folder("~/a b/é", MiB) == tmp_path / "a b" / "é"
    assert listing(tmp_path) == {"a b": None, "a b/é": None}


@pytest.mark.parametrize("name", ["file", "file/below"])
def test_a_file_in_the_way_of_a_folder_is_named(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="file is not a folder"):
        check_folder(tmp_path / name)


def test_a_read_only_folder_is_a_clear_error(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "unnamed", failing(errno.EROFS))
    with pytest.raises(StorageError, match=r"Cannot write to .*Read-only file system\. Choose"):
        Scratch(tmp_path).allocate(1)


@linux_only
def test_a_folder_in_ram_warns_once_and_works():
    if " /dev/shm tmpfs rw" not in Path("/proc/mounts").read_text():
        pytest.skip("there is no tmpfs to write to")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        scratch = Scratch(folder)
        with pytest.warns(TiersWarning, match="tmpfs, which is RAM"):
            scratch.allocate(1)
        assert whole(filled(scratch, noise(9000))) == noise(9000)
