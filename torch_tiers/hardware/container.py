"""Whether this process runs in a container, and in whose."""

from __future__ import annotations

import os
import re
from pathlib import Path

from torch_tiers.hardware.filesystem import read_mounts
from torch_tiers.hardware.sysfiles import LIVE_ROOT, exists, read_text

# A file that the runtime leaves, and its trace in a cgroup or mount path. Kubernetes comes
# first, since it may run its pods through either of the others.
_SIGNS = {
    "kubernetes": ("run/secrets/kubernetes.io", r"kubepods|/kubelet/pods/"),
    "podman": ("run/.containerenv", r"/libpod-(?!conmon)|/overlay-containers/"),
    "docker": (".dockerenv", r"/docker[/-][0-9a-f]|/docker/containers/"),
}
# A host's mounts name the runtime too, but only a container has these files mounted from it.
_INJECTED = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf")


def find_container(root: Path) -> str | None:
    """`"kubernetes"`, `"podman"`, `"docker"` or None."""
    if root == LIVE_ROOT and os.environ.get("KUBERNETES_SERVICE_HOST"):
        return "kubernetes"
    if exists(root / "var/run/secrets/kubernetes.io"):
        return "kubernetes"
    origins = [mount.root for mount in read_mounts(root) if mount.point in _INJECTED]
    paths = "\n".join([read_text(root / "proc/self/cgroup"), *origins])
    for name, (marker, trace) in _SIGNS.items():
        if exists(root / marker) or re.search(trace, paths):
            return name
    return None
