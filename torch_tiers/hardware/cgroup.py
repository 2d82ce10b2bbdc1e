"""Finds the control groups that bind this process, under cgroup v1, v2 or both."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from torch_tiers.hardware.filesystem import Mount, read_mounts
from torch_tiers.hardware.sysfiles import read_text, spell_path

_USUAL_POINT = "/sys/fs/cgroup"


@dataclass(frozen=True)
class Group:
    """One cgroup's folder, on the machine under `root`."""

    version: int
    folder: Path
    root: Path

    def source(self, name: str) -> str:
        """How a report names this group's file `name`."""
        return f"cgroup v{self.version} {spell_path(self.folder / name, self.root)}"


def find_groups(root: Path, controller: str) -> list[Group]:
    """The process's groups for `controller`, each followed by its visible ancestors.

    A controller serves one version at a time, so the other's folders simply lack its files.
    """
    mounts = [m for m in read_mounts(root) if m.file_system in ("cgroup", "cgroup2")]
    paths = _own_paths(root, controller)
    mounts = mounts or _usual_mounts(controller)
    serving = {
        1: [m for m in mounts if m.file_system == "cgroup" and controller in m.options.split(",")],
        2: [m for m in mounts if m.file_system == "cgroup2"],
    }
    groups = []
    for version, path in paths.items():
        # Of several mounts of one hierarchy, the widest shows the most ancestors.
        chains = (_ancestry(root, mount, path) for mount in reversed(serving[version]))
        groups += [Group(version, folder, root) for folder in max(chains, key=len, default=[])]
    return groups


def _own_paths(root: Path, controller: str) -> dict[int, str]:
    """Our path in each version's hierarchy, from lines of `ID:controllers:path`."""
    rows = [line.split(":", 2) for line in read_text(root / "proc/self/cgroup").split("\n")]
    rows = [row for row in rows if len(row) == 3]
    if not rows:
        return {1: "/", 2: "/"}
    return {
        1 if controllers else 2: path
        for _, controllers, path in rows
        if not controllers or controller in controllers.split(",")
    }


def _usual_mounts(controller: str) -> list[Mount]:
    """Where to look when `mountinfo` is unreadable, or hides the mounts as some sandboxes do."""
    return [
        Mount("", "/", f"{_USUAL_POINT}/{controller}", "cgroup", controller),
        Mount("", "/", _USUAL_POINT, "cgroup2", ""),
    ]


def _ancestry(root: Path, mount: Mount, path: str) -> list[Path]:
    """The folders from the group at `path` up to the mount point; none if it lies elsewhere."""
    top = root / mount.point.lstrip("/")
    own = PurePosixPath(path)
    if not own.is_relative_to(mount.root):
        # In a cgroup namespace with a mount made outside it, the names between the two are
        # hidden. The top is then the only folder known to hold us.
        return [top] if path == "/" or set(PurePosixPath(mount.root).parts[1:]) == {".."} else []
    below = own.relative_to(mount.root)
    if ".." in below.parts:
        return []
    return [top / part for part in (below, *below.parents)]
