"""Where the package keeps its files."""

from __future__ import annotations

import os
from pathlib import Path

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """An absolute path with `~` expanded, so that a later `chdir` changes nothing."""
    return Path(path).expanduser().absolute()


def names_gguf(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(".gguf")


def cache_folder() -> Path:
    """`TORCH_TIERS_CACHE`, else `torch_tiers` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("TORCH_TIERS_CACHE"):
        return as_path(chosen)
    return as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "torch_tiers"
