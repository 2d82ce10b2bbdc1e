"""What a kill leaves on disk, at each of a function's file operations in turn.

A killed process changes nothing more, so a copy of the folder that is taken just before an
operation is what a kill at that moment leaves. One run of the function gives all of them.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}
# Windows deletes these when they close.
_GONE_AT_A_KILL = shutil.ignore_patterns(".torch_tiers-*.scratch", ".torch_tiers-*.replaced")
_watchers = []


def _audit(event, arguments):
    if _watchers and (event in _CHANGES or event == "open"):
        watcher = _watchers.pop()  # Its own operations are not watched.
        try:
            watcher(event, arguments)
        finally:
            _watchers.append(watcher)


sys.addaudithook(_audit)


def _copy_file(source, target):
    if source.endswith(".lock"):  # It is empty, and Windows lets only its holder read it.
        Path(target).touch()
    else:
        shutil.copy2(source, target)


def left_by_kills(action, folder):
    """Calls `action()`, and returns a copy of `folder` for each state that a kill could leave.

    The first is the folder before and the last the folder after. The copies lie beside it.

        for left in left_by_kills(lambda: new.save_pretrained(folder), folder):
            assert loaded_or_refused(left) in (old_logits, new_logits, "refused")
    """
    folder = Path(os.path.realpath(folder))
    copies = Path(tempfile.mkdtemp(prefix="killed-", dir=folder.parent))
    states, seen = [], set()

    def copy(emptied=None):
        stats = {path: path.lstat() for path in folder.rglob("*") if path.suffix != ".lock"}
        files = ((path, s.st_ino, s.st_size, s.st_mtime_ns) for path, s in stats.items())
        state = emptied, frozenset(file for file in files if not file[0].is_dir())
        if state not in seen:
            seen.add(state)
            states.append(copies / str(len(states)))
            if folder.exists():
                shutil.copytree(folder, states[-1], True, _GONE_AT_A_KILL, _copy_file)
            if emptied:
                (states[-1] / emptied.relative_to(folder)).write_bytes(b"")

    def watch(event, arguments):
        if event != "open":
            copy()
        elif arguments[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(arguments[0], int):
            copy()
            path = Path(os.path.realpath(os.fsdecode(arguments[0])))
            is_cut = arguments[2] & os.O_TRUNC and path.suffix != ".lock"
            if is_cut and folder in path.parents and path.parent.is_dir() and not path.is_dir():
                copy(emptied=path)

    copy()
    _watchers.append(watch)
    try:
        action()
    finally:
        _watchers.pop()
    seen.clear()
    copy()
    return states
