"""The rows of a streamed tensor as bytes, and where such bytes are in a file."""

from __future__ import annotations

import dataclasses
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch
from numpy.lib import format as npy

from torch_tiers._base.units import KiB, round_up
from torch_tiers.errors import FormatError, StorageError
from torch_tiers.quant.codecs import FLOAT_FORMATS, Loss, find_format
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import plain_values
from torch_tiers.quant.weight import restore
from torch_tiers.storage import DiskFile, Extent, StoredFile, read_safetensors
from torch_tiers.storage.layout import VERSION_KEY

_MOST_NPY_HEADER_BYTES = 65 * KiB
_NPY_FAULTS = ValueError, LookupError, TypeError, SyntaxError, TokenError, RuntimeError, MemoryError


@dataclass(frozen=True)
class Rows:
    """Rows of one `shape`. With a `layout`, that of a single row, they are stored in its format."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout | None = None
    chunk_rows: int = 1

    @classmethod
    def like(cls, chunk: torch.Tensor, format: str | None) -> Rows:
        if not isinstance(chunk, torch.Tensor) or chunk.ndim == 0:
            raise FormatError("A chunk is a tensor with at least one dimension.")
        shape = tuple(chunk.shape[1:])
        if format is None:
            return cls(shape, chunk.dtype)
        chosen, cols = find_format(format), math.prod(shape)
        if chunk.dtype not in FLOAT_FORMATS or not cols:
            raise FormatError(f"Only floats can be stored as {format}, not {chunk.dtype} {shape}.")
        return cls(shape, chunk.dtype, Layout(chosen, (1, cols), cols))

    @property
    def step(self) -> int:
        """The bytes can be cut at multiples of this many rows."""
        if self.layout is None:
            return 1
        return self.layout.panel_rows // math.gcd(self.layout.panel_rows, self.layout.rows)

    def chunked(self, chunk_rows: int | None, chunk_bytes: int) -> Rows:
        """With chunks of `chunk_rows`, rounded up to a step, or else of about `chunk_bytes`."""
        if chunk_rows is None:
            plain_bytes = self.step * math.prod(self.shape) * self.dtype.itemsize
            chunk_rows = max(chunk_bytes // max(plain_bytes, 1), 1) * self.step
        elif type(chunk_rows) is not int or chunk_rows < 1:
            raise FormatError(f"chunk_rows={chunk_rows!r} is not a whole number of 1 or more.")
        return dataclasses.replace(self, chunk_rows=round_up(chunk_rows, self.step))

    def nbytes(self, count: int) -> int:
        if self.layout is None:
            return count * math.prod(self.shape) * self.dtype.itemsize
        return self.layout.byte_range(0, count * self.layout.rows)[1]

    def whole_steps(self, start: int, stop: int, length: int) -> tuple[int, int]:
        return start - start % self.step, min(round_up(stop, self.step), length)

    def regroup(self, pieces: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        """The same rows in whole chunks, and a last one that may be shorter. One buffer serves."""
        buffer, filled = None, 0
        for number, piece in enumerate(pieces):
            if Rows.like(piece, None) != Rows(self.shape, self.dtype):
                raise FormatError(
                    f"Chunk {number} has {piece.dtype} rows of shape {tuple(piece.shape[1:])}, "
                    f"and the first has {self.dtype} rows of shape {self.shape}."
                )
            if buffer is None:
                buffer = torch.empty((self.chunk_rows, *self.shape), dtype=self.dtype, device="cpu")
            while count := min(len(piece), self.chunk_rows - filled):
                buffer[filled : filled + count] = plain_values(piece[:count])
                piece, filled = piece[count:], (filled + count) % self.chunk_rows
                if not filled:
                    yield buffer
        if buffer is not None and filled:
            yield buffer[:filled]

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        if self.layout is None:
            return values.view(-1).view(torch.uint8)
        try:
            return self.layout.encode(values.view(-1, self.layout.cols), Loss())
        except FormatError as error:
            raise FormatError(f"A chunk cannot be stored: {error}") from None

    def decode(self, data: torch.Tensor, count: int) -> torch.Tensor:
        if self.layout is None and data.numel():
            return data.view(self.dtype).view(count, *self.shape)
        out = torch.empty((count, *self.shape), dtype=self.dtype, device="cpu")
        if self.layout is not None:
            self.layout.decode(data, out.view(-1, self.layout.cols))
        return out


def find_in_file(
    path: Path,
    name: str | None,
    shape: Sequence[int] | None,
    dtype: torch.dtype | None,
    offset: int,
) -> tuple[Extent, Rows, int]:
    """The bytes of a tensor, what its rows are, and how many."""
    file = DiskFile(path, may_change=True)  # Its owner may be appending rows.
    if shape is None and dtype is None:
        head_bytes = min(file.size, _MOST_NPY_HEADER_BYTES)
        head = file.extent(0, head_bytes).read(0, head_bytes).numpy().tobytes()
        if not head.startswith(npy.MAGIC_PREFIX):
            return _in_safetensors(path, name)
        shape, dtype, offset = _npy_header(path, io.BytesIO(head))
    if not shape or dtype is None or min(shape) < 0:
        raise FormatError(f"{path} needs both a shape, with at least one dimension, and a dtype.")
    rows = Rows(tuple(shape[1:]), dtype)
    return file.extent(offset, rows.nbytes(shape[0])), rows, shape[0]


def _in_safetensors(path: Path, name: str | None) -> tuple[Extent, Rows, int]:
    entries, metadata = read_safetensors(path)
    weights = None
    if VERSION_KEY in metadata:
        stored = StoredFile(path)
        entries, weights = stored.tensors, stored.metadata.get("weights")
    name = next(iter(entries)) if name is None and len(entries) == 1 else name
    if name is None or name not in entries:
        raise StorageError(
            f"Name one of the tensors in {path}, such as {', '.join(list(entries)[:3])}."
        )
    entry = entries[name]
    if not isinstance(weights, dict) or name not in weights or entry.dtype != torch.uint8:
        if not entry.shape:
            raise FormatError(f"{name} is a single number, and has no rows to stream.")
        return entry.extent, Rows(tuple(entry.shape[1:]), entry.dtype), entry.shape[0]
    layout = restore(name, weights[name], entry.extent.nbytes)[0]
    row = Layout(layout.format, layout.shape[1:], layout.cols)
    if layout.transposed or math.prod(row.shape) % row.cols:
        raise FormatError(
            f"{name} is not packed row by row, so it cannot be streamed. Use tt.load."
        )
    return entry.extent, Rows(row.shape, torch.float32, row), layout.shape[0]


def _npy_header(path: Path, head: io.BytesIO) -> tuple[tuple[int, ...], torch.dtype, int]:
    try:
        is_short = npy.read_magic(head) == (1, 0)
        read = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(head, max_header_size=_MOST_NPY_HEADER_BYTES)
        if is_fortran or dtype.kind not in "buif":
            raise ValueError("it is in Fortran order, or holds no real numbers")
        return shape, torch.from_numpy(np.empty(0, dtype)).dtype, head.tell()
    except _NPY_FAULTS as error:
        raise StorageError(f"{path} is not a plain numeric array ({error!r}).") from error
