"""Writing several files into a folder, all or nothing."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.system import system
from torch_tiers.storage.failures import NO_ROOM, failing_to, failure
from torch_tiers.storage.free_space import nearest_folder
from torch_tiers.storage.locks import locked
from torch_tiers.storage.replacement import NEW, files_in, is_folder, replace_files
from torch_tiers.storage.temporary import is_temporary, lock_path, sweep, temporary

_REPLACING_TOKEN = "0" * 16


@contextmanager
def staged_folder(
    target: PathLike, last: str | Sequence[str], stale: Iterable[str] = ()
) -> Iterator[Path]:
    """Yields an empty folder, whose files move into `target` if the block succeeds.

    They replace the files of the same names and whatever matches a glob in `stale`. Others stay.
    `last` are globs for the files without which a loader refuses, at any depth: they arrive last,
    in that order. An error or Ctrl-C leaves the target as it was. A kill leaves the old files, the
    new ones, or a part of either that lacks `last` and that `sweep(target)` completes.

        with staged_folder("model", ("*.safetensors", "config.json"), stale=["*.bin"]) as folder:
            (folder / "config.json").write_text("{}")
    """
    target = Path(os.path.realpath(as_path(target)))
    with failing_to("write to", target):
        # Inside an existing target, since that may be a mount point or have a read-only parent.
        home = nearest_folder(target)
    for folder in {home, target.parent}:
        sweep(folder)
    with temporary(home) as work:
        new = work / NEW
        with failing_to("write to", target):
            new.mkdir(parents=True)
        try:
            yield new
        except OSError as error:
            if error.errno in NO_ROOM:
                raise failure("write to", target, error) from error
            raise
        with failing_to("write to", target):
            _sync(new)
            if not _rename_if_missing(new, target):
                with locked(lock_path(target, _REPLACING_TOKEN)):
                    sweep(target)  # Another saver may have been killed meanwhile.
                    last = [last] if isinstance(last, str) else last
                    replace_files(work, target, last, _matching(target, stale))


def _sync(folder: Path) -> None:
    for path in (folder, *folder.rglob("*")):
        if is_folder(path):
            system.sync_folder(path)
        elif not path.is_symlink():
            system.sync_file(path)


def _rename_if_missing(new: Path, target: Path) -> bool:
    if target.exists():
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        new.rename(target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):  # Another process was first.
            return False
        raise
    system.sync_folder(target.parent)
    return True


def _matching(target: Path, patterns: Iterable[str]) -> Iterator[Path]:
    for path in (path for pattern in patterns for path in target.glob(pattern)):
        name = path.relative_to(target)
        for file in [name / inner for inner in files_in(path)] if is_folder(path) else [name]:
            if not any(map(is_temporary, file.parts)):
                yield file
