"""Writing several files into a folder, all or nothing."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from torch_tiers._base.paths import PathLike, as_path
from torch_tiers.errors import StorageError
from torch_tiers.storage.failures import NO_ROOM, failing_to, failure
from torch_tiers.storage.free_space import nearest_folder
from torch_tiers.storage.locks import locked
from torch_tiers.storage.temporary import lock_path, sweep, sync_folder, temporary

_MERGE_TOKEN = "0" * 16
_NO_LINKS = frozenset({errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK})


@contextmanager
def staged_folder(target: PathLike, last: str) -> Iterator[Path]:
    """Yields an empty folder, whose files move into `target` if the block succeeds.

    A new target appears by one rename. In one that exists, files of the same names are replaced,
    the one named `last` last, and others stay. An error or Ctrl-C leaves the target as it was.

        with staged_folder("my-model", last="config.json") as folder:
            (folder / "config.json").write_text("{}")
    """
    target = Path(os.path.realpath(as_path(target)))
    with failing_to("write to", target):
        # Inside an existing target, since that may be a mount point or have a read-only parent.
        home = nearest_folder(target)
    for folder in {home, target.parent}:
        sweep(folder)
    with temporary(home) as work:
        new = work / "new"
        with failing_to("write to", target):
            new.mkdir(parents=True)
        try:
            yield new
        except OSError as error:
            if error.errno in NO_ROOM:
                raise failure("write to", target, error) from error
            raise
        with failing_to("write to", target):
            names = sorted(path.relative_to(new) for path in new.rglob("*"))
            _sync(new, names)
            if not _rename_if_missing(new, target):
                names.sort(key=lambda name: name == Path(last))
                with locked(lock_path(target, _MERGE_TOKEN)):
                    _merge(new, names, target, work)


def _sync(folder: Path, names: list[Path]) -> None:
    for path in (folder, *(folder / name for name in names)):
        if _is_folder(path):
            sync_folder(path)
        elif not path.is_symlink():
            with path.open("rb+" if os.name == "nt" else "rb") as file:
                os.fsync(file.fileno())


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
    sync_folder(target.parent)
    return True


def _merge(new: Path, names: list[Path], target: Path, work: Path) -> None:
    for name in names:
        if (target / name).exists() and (target / name).is_dir() != _is_folder(new / name):
            raise StorageError(
                f"Cannot replace {target / name}: one is a file and the other a folder. "
                "Remove it, or save elsewhere."
            )
    # Each step's undoing is noted before the step, so that Ctrl-C can come at any point.
    with ExitStack() as undo:
        for index, name in enumerate(names):
            path = target / name
            if not _is_folder(new / name):
                undo.callback(_restorer(path, backup=work / str(index)))
                (new / name).replace(path)
            elif not path.exists():
                undo.callback(_remove_empty, path)
                path.mkdir()
        for folder in {target / name.parent for name in names}:
            sync_folder(folder)
        undo.pop_all()


def _restorer(path: Path, backup: Path) -> Callable[[], object]:
    if not os.path.lexists(path):
        return partial(path.unlink, missing_ok=True)
    try:
        # A second name, not a move: the file is there at every moment, even for `kill -9`.
        os.link(path, backup, follow_symlinks=os.link not in os.supports_follow_symlinks)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        return lambda: None  # Without hard links, the file ends up old or new, and whole.
    return partial(backup.replace, path)


def _remove_empty(folder: Path) -> None:
    if folder.is_dir():
        folder.rmdir()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
