import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from disk_samples import Child, listing, store, whole

from torch_tiers.storage import CacheEntry, StoredFile, clear_entries, list_entries


def convert(folder, source, format="q4"):
    key = {"source": source, "format": format}
    return store(CacheEntry(folder, key).path, {"w": source.encode()}, key)


def test_the_path_depends_on_the_whole_key_and_not_on_its_order(tmp_path):
    def path(**key):
        return CacheEntry(tmp_path, key).path

    assert path(source="org/Model-1.7B", a=1, b=[2]) == path(b=[2], a=1, source="org/Model-1.7B")
    assert path(source="org/Model-1.7B").name.startswith("org--Model-1.7B-")
    assert len({path(source="a/b"), path(source="a--b"), path(source="a/b", skip=["x"])}) == 3
    assert listing(tmp_path) == {}


@pytest.mark.parametrize(
    "source", ["../../up", "/", "", ".", "模型 x", "a\0b\n", "x" * 999, "C:\\m"]
)
def test_any_source_gets_a_listed_file_inside_the_folder(tmp_path, source):
    path = convert(tmp_path, source)
    assert path.parent == tmp_path
    assert [(entry.path, entry.source) for entry in list_entries(tmp_path)] == [(path, source)]


def test_processes_and_threads_convert_each_model_once(tmp_path):
    def load(source):
        entry = CacheEntry(tmp_path / "cache", {"source": source, "format": "q4"})
        with entry.lock():
            if not entry.path.exists():
                with (tmp_path / "log").open("a") as log:
                    log.write(source)
                time.sleep(0.1)
                convert(tmp_path / "cache", source)
        assert whole(StoredFile(entry.path).tensors["w"].extent) == source.encode()

    def work(pause):
        pause()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(load, "abab"))

    children = [Child(work).paused() for _ in range(3)]
    assert [child.exit_code() for child in [c.resume() for c in children]] == [0, 0, 0]
    assert sorted((tmp_path / "log").read_text()) == ["a", "b"]
    assert len(listing(tmp_path / "cache")) == 2


def test_the_lock_never_has_two_holders(tmp_path):
    entry, inside = CacheEntry(tmp_path, {"source": "a"}), []

    def hold(index):
        with entry.lock():
            inside.append(index)
            time.sleep(0.001)
            return inside.pop() == index and not inside

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(hold, range(200)))


def test_a_dead_holder_releases_the_lock_though_its_own_child_lives(tmp_path):
    entry = CacheEntry(tmp_path, {"source": "a"})
    wait, finish = os.pipe()

    def hold(pause):
        with entry.lock():
            if os.fork() == 0:
                os.close(finish)
                os.read(wait, 1)
                os._exit(0)
            pause()

    def take(pause):
        with entry.lock():
            pass

    try:
        Child(hold).paused().kill()
        assert Child(take).exit_code() == 0
    finally:
        os.close(finish)
        os.close(wait)
    assert listing(tmp_path) == {}


def test_a_listing_tells_size_source_format_and_damage(tmp_path):
    good, bad = convert(tmp_path, "org/good", "int8"), convert(tmp_path, "org/bad")
    os.truncate(bad, 100)
    found = {entry.path: entry for entry in list_entries(tmp_path)}
    assert (found[good].source, found[good].format, found[good].damage) == (
        "org/good",
        "int8",
        None,
    )
    assert (found[good].nbytes, found[bad].nbytes) == (good.stat().st_size, 100)
    assert "cut short" in found[bad].damage
    assert list_entries(tmp_path / "missing") == clear_entries(tmp_path / "missing") == []


def test_using_an_entry_dates_it_and_listing_does_not(tmp_path):
    for source, seconds in [("a", 1000), ("b", 2000)]:
        os.utime(convert(tmp_path, source), (seconds, seconds))
    for _ in range(2):
        assert [(e.source, e.last_used) for e in list_entries(tmp_path)] == [
            ("b", 2000),
            ("a", 1000),
        ]
    entry = CacheEntry(tmp_path, {"source": "a", "format": "q4"})
    entry.mark_used()
    assert [e.source for e in list_entries(tmp_path)] == ["a", "b"]
    assert entry.path.stat().st_mtime == 1000


def test_clearing_removes_only_our_own_matching_files(tmp_path):
    store(tmp_path / "saved.safetensors", {"w": b"mine"}, {"source": "org/Small"})
    (tmp_path / "notes.txt").write_text("mine")
    users = listing(tmp_path)
    small, large, cut = (convert(tmp_path, name) for name in ("org/Small", "org/Large", "org/Cut"))
    os.truncate(cut, 10)
    running = StoredFile(small).tensors["w"].extent
    assert clear_entries(tmp_path, "absent") == []
    assert [entry.path for entry in clear_entries(tmp_path, "org/small")] == [small]
    assert [entry.path for entry in clear_entries(tmp_path, "org/L*e")] == [large]
    assert [entry.path for entry in clear_entries(tmp_path)] == [cut]
    assert list_entries(tmp_path) == [] and whole(running) == b"org/Small"
    del running  # Under Wine its file has a name until then.
    assert listing(tmp_path) == users
