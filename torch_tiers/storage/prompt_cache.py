"""The `prompt_cache` setting, and the checks that keep its folder private."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_tiers._base.paths import as_path
from torch_tiers._base.system import system
from torch_tiers._base.units import GiB, MiB, Size, parse_size
from torch_tiers.errors import StorageError, TiersError, option
from torch_tiers.storage.failures import failing_to
from torch_tiers.storage.free_space import nearest_folder

KEY = "_tiers_prompt_cache"
"""Under which a model has its setting."""


@dataclass(frozen=True)
class PromptCache:
    """A copy keeps the folder. A pickle is just `True`, since anyone may open it later."""

    folder: Path | None = None
    most_bytes: int = 8 * GiB

    @classmethod
    def of(cls, value: Any, size: Size | None = None) -> PromptCache | None:
        """From `prompt_cache` and `prompt_cache_size`. It creates nothing."""
        if isinstance(value, (str, os.PathLike)) and os.fspath(value):
            most_bytes = cls.most_bytes if size is None else parse_size(size, "prompt_cache_size")
            if most_bytes < MiB:
                raise TiersError(
                    f"{option('prompt_cache_size', size)} is too small. Give 1MiB or more."
                )
            check_private(folder := as_path(value))
            return cls(folder, most_bytes)
        if not isinstance(value, (cls, bool, type(None))):
            raise TiersError(f"prompt_cache={value!r} names no folder. Name one, or leave it out.")
        if size is not None:
            raise TiersError(
                f"{option('prompt_cache_size=')} caps a folder. Name one with "
                f"{option('prompt_cache=')} too."
            )
        return cls() if value is True else value or None

    def __deepcopy__(self, memo: dict[int, Any]) -> PromptCache:
        return self

    def __reduce__(self) -> Any:
        return bool, (True,)


def check_private(folder: Path) -> None:
    """Whoever can write to the folder decides what the model has read. It need not exist yet."""
    with failing_to("use", folder):
        status = (existing := nearest_folder(folder)).stat()
    if existing == folder:
        if system.is_foreign(status):
            raise StorageError(f"The prompt cache {folder} is another user's. Choose your own.")
        if system.is_shared(status):
            raise StorageError(
                f"Other users can write to the prompt cache {folder}. Run chmod 700 on it, or "
                "choose another folder."
            )
    if not os.access(existing, os.W_OK | os.X_OK):
        raise StorageError(
            f"Cannot write to {existing}. Choose another folder for the prompt cache."
        )
