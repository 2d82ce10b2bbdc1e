"""One set of files in place of another, so that no moment shows files of both.

All old files leave before any new one arrives. Those that a loader cannot do without leave first
and arrive last, so a set that is incomplete is refused. Until the end both sets are kept in a
work folder, from which `recover` completes one of them after a kill.
"""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from torch_tiers._base.system import system
from torch_tiers.errors import StorageError

NEW = "new"
_OLD = "old"
# Holds the patterns of `last`, and exists for as long as the target may be incomplete.
_JOURNAL = "journal"
_OLD_HAS_LEFT = "old-has-left"
# Larger files are taken to differ, since comparing them would fill the page cache.
_COMPARED_BYTES = 32 << 20


def replace_files(work: Path, target: Path, last: Sequence[str], stale: Iterable[Path]) -> None:
    """Moves the files of `work / NEW` into `target`, and the `stale` ones out of it."""
    new = work / NEW
    names = files_in(new)
    folders = [path.relative_to(new) for path in sorted(new.rglob("*")) if is_folder(path)]
    for name in (*folders, *names):
        if (target / name).exists() and (target / name).is_dir() != is_folder(new / name):
            raise StorageError(
                f"Cannot replace {target / name}: one is a file and the other a folder. "
                "Remove it, or save elsewhere."
            )
    dropped = set(stale) - set(names)
    changed = [name for name in names if not _is_same(new / name, target / name)]
    # Each step's undoing is noted before the step, so that Ctrl-C can come at any point.
    with ExitStack() as undo:
        for name in folders:
            if not (target / name).exists():
                undo.callback(_remove_if_empty, target / name)
                (target / name).mkdir()
        if len(changed) > 1 or dropped:
            old = dropped | {name for name in names if os.path.lexists(target / name)}
            _exchange(work, target, _in_order(old, last), _in_order(names, last), last, undo)
        elif changed:  # One rename does it, and a reader never finds the file missing.
            system.replace(new / changed[0], target / changed[0])
            system.sync_folder((target / changed[0]).parent)
        undo.pop_all()
    emptied = {parent for name in dropped for parent in name.parents[:-1]} - set(folders)
    for name in sorted(emptied, reverse=True):
        _remove_if_empty(target / name)


def recover(work: Path) -> None:
    """Completes the old set or the new one, in the folder that holds a killed process's `work`."""
    if not is_folder(work) or not (work / _JOURNAL).is_file():
        return
    source = work / (NEW if (work / _OLD_HAS_LEFT).exists() else _OLD)
    last = (work / _JOURNAL).read_text(encoding="utf-8", errors="replace").splitlines()
    names = _in_order(files_in(source), list(filter(None, last))) if is_folder(source) else []
    # A name that is taken shows that something else has been saved there since.
    if not any(os.path.lexists(work.parent / name) for name in names):
        _move(names, source, work.parent, ExitStack())
    (work / _JOURNAL).unlink()


def files_in(folder: Path) -> list[Path]:
    """Relative to `folder`, at any depth. A link counts as a file."""
    return [path.relative_to(folder) for path in sorted(folder.rglob("*")) if not is_folder(path)]


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _exchange(
    work: Path, target: Path, old: list[Path], new: list[Path], last: Sequence[str], undo: ExitStack
) -> None:
    # Elsewhere only if another process made the target while this one was writing.
    if work.parent == target:
        undo.callback((work / _JOURNAL).unlink, missing_ok=True)
        (work / _JOURNAL).write_text("\n".join(last), encoding="utf-8")
    _move(old[::-1], target, work / _OLD, undo)
    undo.callback((work / _OLD_HAS_LEFT).unlink, missing_ok=True)
    (work / _OLD_HAS_LEFT).touch()
    system.sync_folder(work)
    _move(new, work / NEW, target, undo)
    (work / _JOURNAL).unlink(missing_ok=True)


def _move(names: list[Path], source: Path, target: Path, undo: ExitStack) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        undo.callback(_move_back, source / name, target / name)
        system.replace(source / name, target / name)
    for folder in {side / name.parent for name in names for side in (source, target)}:
        system.sync_folder(folder)


def _move_back(source: Path, moved: Path) -> None:
    if not os.path.lexists(source):
        system.replace(moved, source)


def _in_order(names: Iterable[Path], last: Sequence[str]) -> list[Path]:
    def rank(name: Path) -> int:
        return max((index for index, each in enumerate(last) if name.match(each)), default=-1)

    return sorted(names, key=lambda name: (rank(name), name))


def _is_same(new: Path, old: Path) -> bool:
    if new.is_symlink() or old.is_symlink() or not os.access(old, os.R_OK):
        return False
    filecmp.clear_cache()
    return new.stat().st_size <= _COMPARED_BYTES and filecmp.cmp(new, old, shallow=False)


def _remove_if_empty(folder: Path) -> None:
    if is_folder(folder) and not any(folder.iterdir()):
        folder.rmdir()
