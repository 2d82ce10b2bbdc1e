import errno
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from disk_samples import Child, failing, file_size_limit, listing
from kills import left_by_kills

from torch_tiers.errors import StorageError
from torch_tiers.storage import staged_folder, sweep

NAMES = ["config", "extra", "sub/template", "weights"]
SAVED = {**dict.fromkeys(NAMES, b"new"), "sub": None}


def save(target, midway=lambda: None, content=b"new"):
    with staged_folder(
        target, last=("weights", "config"), stale=["shard-*", "templates"]
    ) as folder:
        (folder / "sub").mkdir()
        for name in NAMES:
            (folder / name).write_bytes(content)
        midway()


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def target(tmp_path):
    (tmp_path / "model").mkdir()
    for name in ("config", "weights", "notes"):
        (tmp_path / "model" / name).write_bytes(b"old")
    (tmp_path / "model" / "templates").mkdir()
    for name in ("shard-1", "templates/tools"):
        (tmp_path / "model" / name).write_bytes(b"old")
    return tmp_path / "model"


@pytest.fixture
def on_move(monkeypatch):
    def install(before=lambda path: None, after=lambda path: None):
        for name in ("replace", "rename"):

            def move(self, to, real=getattr(Path, name)):  # noqa: B008
                before(to)
                real(self, to)
                after(to)

            monkeypatch.setattr(Path, name, move)

    return install


def test_a_new_target_appears_by_one_rename(tmp_path, on_move):
    moves, target = [], tmp_path / "a" / "b"
    on_move(moves.append)
    save(target, lambda: moves.append(target.parent.exists()))
    assert moves == [False, target]
    assert listing(target) == SAVED
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert target.stat().st_mode == target.parent.stat().st_mode


def test_files_are_replaced_others_stay_and_the_last_goes_last(target, on_move):
    moves = []
    on_move(moves.append)
    save(target)
    assert listing(target) == {**SAVED, "notes": b"old"}
    assert moves[-1] == target / "config"


@pytest.mark.parametrize("name", ["model", "new/model"])
def test_ctrl_c_or_a_full_disk_in_the_block_leaves_nothing(target, tmp_path, name):
    before = listing(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path / name, interrupt)
    with pytest.raises(StorageError, match="model: File too large"), file_size_limit(2**20):
        save(tmp_path / name, content=bytes(2**21))
    assert listing(tmp_path) == before


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_ctrl_c_among_the_moves_puts_the_earlier_files_back(target, on_move, name, when):
    before, armed = listing(target), [True]
    on_move(**{when: lambda path: path == target / name and armed and armed.pop() and interrupt()})
    with pytest.raises(KeyboardInterrupt):
        save(target)
    assert listing(target) == before


@pytest.mark.parametrize("name", ["model", "new"])
def test_a_killed_save_is_swept_by_the_next(target, tmp_path, name):
    before = listing(tmp_path)
    Child(lambda pause: save(tmp_path / name, pause)).paused().kill()
    assert listing(tmp_path).items() > before.items()
    save(tmp_path / name)
    assert not [path for path in listing(tmp_path) if ".torch_tiers" in path]
    assert listing(tmp_path / name).items() >= SAVED.items()


def files(folder):
    found = listing(folder).items()
    return {name: data for name, data in found if data and not name.startswith(".torch_tiers")}


def test_no_kill_leaves_files_of_both_sets_and_a_sweep_completes_one(target):
    states = left_by_kills(lambda: save(target), target)
    old, new = files(states[0]), files(states[-1])
    assert new == {**dict.fromkeys(NAMES, b"new"), "notes": b"old"}
    assert sum("config" not in files(left) for left in states) >= 6
    for left in states:
        found = files(left)
        assert found.items() <= old.items() or found.items() <= new.items()
        if "weights" in found:
            assert {"config", *found} in (set(old), set(new))
        assert "config" not in found or found in (old, new)
        sweep(left)
        assert files(left) in (old, new)
        assert not list(left.glob(".torch_tiers*"))


def killed_before(name, target, on_move):
    def work(pause):
        on_move(lambda path: path == target / name and pause())
        save(target)

    Child(work).paused().kill()


def test_a_sweep_that_is_killed_is_completed_by_the_next(target, on_move):
    killed_before("extra", target, on_move)
    for left in left_by_kills(lambda: sweep(target), target):
        assert "config" not in files(left) or "weights" in files(left)
        sweep(left)
        assert files(left) == {**dict.fromkeys(NAMES, b"new"), "notes": b"old"}


def test_a_killed_save_does_not_replace_what_was_saved_since(target, on_move):
    killed_before("extra", target, on_move)
    (target / "config").write_bytes(b"later")
    sweep(target)
    assert files(target) == {"config": b"later", "notes": b"old"}


def test_where_one_file_changes_none_is_ever_missing(target):
    save(target)
    (target / "weights").write_bytes(b"old")
    for left in left_by_kills(lambda: save(target), target):
        assert files(left).keys() == {*NAMES, "notes"}
    assert listing(target) == {**SAVED, "notes": b"old"}


def test_saves_at_once_leave_the_files_of_one(tmp_path):
    for attempt in range(5):
        target = tmp_path / str(attempt)
        with ThreadPoolExecutor(4) as pool:
            saves = [pool.submit(save, target, content=bytes([i])) for i in range(4)]
        assert [future.result() for future in saves] == [None] * 4
        assert listing(target).keys() == SAVED.keys()
        assert len({(target / name).read_bytes() for name in NAMES}) == 1


def test_a_linked_target_is_followed_and_a_linked_file_is_replaced(target, tmp_path):
    (tmp_path / "blob").write_bytes(b"shared")
    (target / "extra").symlink_to("../blob")
    (tmp_path / "link").symlink_to(target)
    save(tmp_path / "link")
    assert listing(target) == {**SAVED, "notes": b"old"}
    assert (tmp_path / "blob").read_bytes() == b"shared"


def test_a_file_system_without_locks_still_saves(target, monkeypatch):
    pytest.importorskip("fcntl", reason="every file system of Windows has locks")
    monkeypatch.setattr("fcntl.flock", failing(errno.ENOLCK))
    save(target, midway=lambda: save(target, content=b"inner"))
    assert listing(target) == {**SAVED, "notes": b"old"}


def test_a_file_and_a_folder_do_not_replace_each_other(target):
    (target / "extra").mkdir()
    before = listing(target)
    with pytest.raises(StorageError, match="extra"):
        save(target)
    with pytest.raises(StorageError, match="notes is not a folder"):
        save(target / "notes")
    assert listing(target) == before
