"""Writing a stored file, piece by piece, so that it appears whole or not at all."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from torch_tiers._base.mappings import mapping
from torch_tiers._base.paths import PathLike, as_path
from torch_tiers._base.system import system
from torch_tiers._base.units import round_up
from torch_tiers.errors import StorageError
from torch_tiers.storage.buffers import bytes_of
from torch_tiers.storage.checksums import RunningSums
from torch_tiers.storage.direct import BLOCK_BYTES, BOUNCE_BYTES, DirectFile
from torch_tiers.storage.failures import failing_to, quoted
from torch_tiers.storage.free_space import prepare_folder
from torch_tiers.storage.header import Invalid, Placed, parse_json
from torch_tiers.storage.layout import PADDING_PREFIX, Declared, lay_out
from torch_tiers.storage.temporary import temporary


class StoredWriter:
    """Writes the declared tensors in order, through a buffer of 1 MiB. For one thread at a time.

    `metadata_bytes` is at least `len(json.dumps(metadata))` of what `commit` will get. Entering
    checks for disk space; leaving without a commit leaves nothing. With `aligned=False` there are
    no padding tensors, for files that other programs will load.

        with StoredWriter(path, {"bias": (torch.float32, (64,))}, metadata_bytes=100) as writer:
            writer.write(bias.view(torch.uint8))
            writer.commit({"source": "mine"})
    """

    def __init__(
        self,
        path: PathLike,
        tensors: Declared,
        metadata_bytes: int,
        *,
        aligned: bool = True,
        mode: int = 0o666,
    ) -> None:
        self.path = as_path(path)
        self._metadata_bytes, self._mode = metadata_bytes, mode
        self._layout = lay_out(tensors, metadata_bytes, aligned)
        # False outside the `with` block, after the commit, and after a write that failed half way.
        self._ready = False

    def __enter__(self) -> StoredWriter:
        layout = self._layout
        with failing_to("write", self.path):
            if self.path.is_dir():
                raise StorageError(f"{self.path} is a folder. Choose another name for the file.")
        prepare_folder(self.path.parent, layout.header_bytes + layout.data_bytes)
        self._pending = deque(item for item in layout.tensors.items() if _has_bytes(*item))
        self._sums = RunningSums(layout.segment_bytes)
        self._buffer = memoryview(mapping(BOUNCE_BYTES))
        self._position = 0
        with ExitStack() as stack:
            self._temporary = stack.enter_context(temporary(self.path.parent))
            self._file = DirectFile.create(self._temporary, self.path, self._mode)
            stack.callback(self._file.close)
            self._file.reserve(0, layout.header_bytes + layout.data_bytes)
            self._ready = True
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ready = False
        self._cleanup.close()
        del self._buffer

    def write(self, data: torch.Tensor) -> None:
        """Appends a uint8 CPU tensor: the next piece, of any size, of the current tensor."""
        self._check_ready()
        view = bytes_of(data)
        if not view:
            return
        if not self._pending:
            raise ValueError(f"{len(view):,} bytes follow the last tensor of {self.path}.")
        name, at = self._pending[0]
        left_bytes = at.stop - max(at.start, self._position)
        if len(view) > left_bytes:
            raise ValueError(f"{quoted(name)} has {left_bytes:,} bytes to go, not {len(view):,}.")
        self._ready = False
        self._pad_to(at.start)
        self._append(view)
        if self._position == at.stop:
            self._pending.popleft()
        self._ready = True

    def commit(self, metadata: Mapping[str, Any], version: int = 1) -> None:
        """Completes the header, makes the file durable, and moves it to its name."""
        self._check_ready()
        if self._pending:
            raise ValueError(f"{quoted(self._pending[0][0])} has not been written in full.")
        content = json.dumps(dict(metadata), separators=(",", ":"))
        try:
            parse_json(content.encode())
        except Invalid as reason:
            raise ValueError(f"This metadata could not be read back: {reason}.") from None
        layout = self._layout
        self._ready = False
        self._pad_to(layout.data_bytes)
        self._flush(self._position % BOUNCE_BYTES)
        header = layout.header(self._sums.sums, content, version)
        if header is None:
            raise StorageError(
                f"The metadata of {self.path} has {len(content):,} bytes, and room was kept for "
                f"{self._metadata_bytes:,}. Raise metadata_bytes."
            )
        self._file.write(0, memoryview(header))
        self._file.truncate(layout.header_bytes + layout.data_bytes)
        self._file.sync()
        self._file.close()
        with failing_to("write", self.path):
            system.replace(self._temporary, self.path)
            system.sync_folder(self.path.parent)

    def _check_ready(self) -> None:
        if not self._ready:
            raise ValueError(f"The writer of {self.path} is not open, or has failed or committed.")

    def _pad_to(self, position: int) -> None:
        self._append(memoryview(bytes(max(position - self._position, 0))))

    def _append(self, data: memoryview) -> None:
        while data:
            filled = self._position % BOUNCE_BYTES
            piece, data = data[: BOUNCE_BYTES - filled], data[BOUNCE_BYTES - filled :]
            self._buffer[filled : filled + len(piece)] = piece
            self._position += len(piece)
            if filled + len(piece) == BOUNCE_BYTES:
                self._flush(BOUNCE_BYTES)

    def _flush(self, nbytes: int) -> None:
        # Summing the copy keeps sum and data alike even if the caller's tensor changes meanwhile.
        self._sums.add(self._buffer[:nbytes])
        offset = self._layout.header_bytes + self._position - nbytes
        self._file.write_blocks(offset, self._buffer[: round_up(nbytes, BLOCK_BYTES)])


def _has_bytes(name: str, at: Placed) -> bool:
    return at.stop > at.start and not name.startswith(PADDING_PREFIX)
