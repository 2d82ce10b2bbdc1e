"""Bytes that have an address and live on disk."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import torch

from torch_tiers._base.system import system
from torch_tiers.storage.buffers import bytes_of
from torch_tiers.storage.failures import failing_to
from torch_tiers.storage.free_space import prepare_folder


def mapped_bytes(folder: Path, nbytes: int, pieces: Iterable[torch.Tensor]) -> torch.Tensor:
    """The uint8 `pieces`, joined in a nameless file in `folder` that lasts as long as the result.

    A page takes memory only once it is read, and the kernel may take it back at any time.
    """
    prepare_folder(folder, nbytes)
    with failing_to("write to", folder):
        return system.mapped(folder, nbytes, map(bytes_of, pieces))
