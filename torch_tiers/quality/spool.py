"""Tensors that wait for a later stage: in RAM while there is room, and on disk after that."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch

from torch_tiers import hardware
from torch_tiers._base.units import GiB, KiB, MiB, round_up
from torch_tiers.quant.layout import Layout
from torch_tiers.storage import Extent, Scratch
from torch_tiers.storage.buffers import pages
from torch_tiers.tiers.module.weights_file import FileBlob

_PAGE_BYTES = 4 * KiB
# More would save few passes, and take much of a shared machine.
_MOST_DISK_BYTES = 32 * GiB
_SLAB_BYTES = 32 * MiB


@dataclass(frozen=True)
class Kept:
    """A matrix in a spool. Its memory or disk space goes back when it dies."""

    data: torch.Tensor | Extent
    rows: int
    cols: int
    dtype: torch.dtype

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Rows `start:stop` on the CPU, for reading only."""
        row_bytes = self.cols * self.dtype.itemsize
        low, high = start * row_bytes, min(stop, self.rows) * row_bytes
        data = self.data.read(low, high) if isinstance(self.data, Extent) else self.data[low:high]
        return data.view(self.dtype).view(-1, self.cols)


class Spool:
    """Takes `ram_bytes` in memory and the rest in a nameless file. Callers keep to `capacity`."""

    def __init__(self, ram_bytes: int, folder: Path, disk_bytes: int | None = None) -> None:
        free_bytes = hardware.describe_folder(folder).free_bytes
        limits = _MOST_DISK_BYTES, disk_bytes, None if free_bytes is None else free_bytes // 2
        self._ram_bytes = max(ram_bytes, 0)
        self._scratch = Scratch(folder, disk_bytes)
        self._slab = pages(0)
        total_bytes = self._ram_bytes + max(min(n for n in limits if n is not None), 0)
        # The rest is for the ends of slabs, and for what is dropped before its slab is.
        self.capacity = total_bytes * 3 // 4

    @staticmethod
    def size(rows: int, cols: int, dtype: torch.dtype) -> int:
        """What such a matrix takes of the capacity."""
        return round_up(rows * cols * dtype.itemsize, _PAGE_BYTES)

    def keep(self, matrix: torch.Tensor, dtype: torch.dtype) -> Kept:
        (rows, cols), nbytes = matrix.shape, matrix.numel() * dtype.itemsize
        span = self.size(rows, cols, dtype)
        # Slabs are mapped, since long-lived tensors in the heap would pin the pages around them.
        if len(self._slab) < span <= self._ram_bytes:
            self._slab = pages(min(max(8 * span, _SLAB_BYTES), self._ram_bytes))
            self._ram_bytes -= len(self._slab)
        if span <= len(self._slab):
            data, self._slab = self._slab[:nbytes], self._slab[span:]
            data.view(dtype).view(rows, cols).copy_(matrix)
            return Kept(data, rows, cols, dtype)
        extent = self._scratch.allocate(nbytes)
        extent.write(0, matrix.to("cpu", dtype).contiguous().view(-1).view(torch.uint8))
        return Kept(extent, rows, cols, dtype)


class ScratchBlob(FileBlob):
    """A weight's bytes in scratch space, until they are written to a file."""

    def __init__(self, scratch: Scratch, layout: Layout) -> None:
        super().__init__(scratch.allocate(layout.nbytes), layout.panel_bytes)

    def write(self, start: int, data: torch.Tensor) -> None:
        self.source.write(start, data)
