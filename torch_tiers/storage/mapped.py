"""Bytes that have an address and live on disk."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch

from torch_tiers.storage.buffers import bytes_of
from torch_tiers.storage.failures import failing_to
from torch_tiers.storage.free_space import prepare_folder


def mapped_bytes(folder: Path, nbytes: int, pieces: Iterable[torch.Tensor]) -> torch.Tensor:
    """The uint8 `pieces`, joined in a nameless file in `folder` that lasts as long as the result.

    A page takes memory only once it is read, and the kernel may take it back at any time.
    """
    prepare_folder(folder, nbytes)
    with (
        failing_to("write to", folder),
        tempfile.NamedTemporaryFile(prefix=".torch_tiers-", dir=folder) as file,
    ):
        file.writelines(map(bytes_of, pieces))
        file.flush()
        # Unlike `mmap`, this keeps no descriptor open, and a model has thousands of weights.
        return torch.from_file(file.name, True, nbytes, dtype=torch.uint8, device="cpu")
