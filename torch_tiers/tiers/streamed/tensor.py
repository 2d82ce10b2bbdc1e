"""`StreamedTensor`: a tensor on disk that is read a chunk of rows at a time."""

from __future__ import annotations

import itertools
import math
import operator
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from torch_tiers._base.paths import PathLike, as_path, cache_folder
from torch_tiers._base.units import MiB, Size, format_size
from torch_tiers.errors import BudgetError, FormatError, option
from torch_tiers.memory.pool import parse_limit
from torch_tiers.storage import Extent, Scratch
from torch_tiers.tiers.runtime.read_queue import Lane, Read, ReadQueue
from torch_tiers.tiers.streamed.rows import Rows, find_in_file

_CHUNK_BYTES = 4 * MiB
_CHUNKS_AHEAD = 2
_MASKS = (torch.bool, torch.uint8)

Key = tuple[Any, ...]


class StreamedTensor:
    """A read-only tensor that may be larger than RAM, cut along its first dimension.

    `limit` bounds what it holds: the chunks that are loaded and those that are read ahead. What
    indexing and iteration return are plain tensors, and the caller's.

        chunks = (torch.randn(1000, 64) for _ in range(9))
        rows = tt.StreamedTensor.from_chunks(chunks, format="int8")
        total = sum(chunk.sum() for chunk in rows.chunks())
        some = rows[[5, 8999], :8]
    """

    def __init__(
        self, rows: Rows, extents: Sequence[Extent], length: int, limit: Size | None
    ) -> None:
        """Use `from_file`, `from_chunks` or `from_tensor`."""
        self._rows, self._extents, self._length = rows, extents, length
        self._limit, self._limit_bytes = limit, parse_limit(limit, "limit")
        self._loaded: dict[int, torch.Tensor] = {}
        self._lock = threading.Lock()  # Guards `_loaded`.
        self._check_room(rows.nbytes(min(rows.chunk_rows, length)), "one chunk")

    @classmethod
    def from_file(
        cls,
        path: PathLike,
        name: str | None = None,
        *,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        offset: int = 0,
        chunk_rows: int | None = None,
        limit: Size | None = "256MiB",
    ) -> StreamedTensor:
        """The tensor `name` of a safetensors file, ours included, or a `.npy` file.

        With `shape` and `dtype`, the file is raw values from `offset` on. Nothing is copied.
        """
        extent, rows, length = find_in_file(as_path(path), name, shape, dtype, offset)
        return cls(rows.chunked(chunk_rows, _chunk_bytes(limit)), [extent], length, limit)

    @classmethod
    def from_chunks(
        cls,
        chunks: Iterable[torch.Tensor],
        *,
        format: str | None = None,
        chunk_rows: int | None = None,
        limit: Size | None = "256MiB",
        offload_folder: PathLike | None = None,
    ) -> StreamedTensor:
        """The concatenation of `chunks`, written to scratch space that lasts as long as it does.

        The chunks may differ in length. With a `format` the values are rounded to it.
        """
        pieces = iter(chunks)
        if (first := next(pieces, None)) is None:
            raise FormatError("There are no chunks, so there is no shape. Give at least one.")
        rows = Rows.like(first, format).chunked(chunk_rows, _chunk_bytes(limit))
        cls(rows, [], min(len(first), rows.chunk_rows), limit)  # Refuses a small limit at once.
        scratch = Scratch(cache_folder() if offload_folder is None else offload_folder)
        extents, length = [], 0
        for values in rows.regroup(itertools.chain([first], pieces)):
            data = rows.encode(values)
            extents.append(scratch.allocate(data.numel()))
            extents[-1].write(0, data)
            length += len(values)
        return cls(rows, extents, length, limit)

    @classmethod
    def from_tensor(
        cls,
        tensor: torch.Tensor,
        *,
        format: str | None = None,
        chunk_rows: int | None = None,
        limit: Size | None = "256MiB",
        offload_folder: PathLike | None = None,
    ) -> StreamedTensor:
        """A copy of `tensor` on disk."""
        return cls.from_chunks(
            [tensor],
            format=format,
            chunk_rows=chunk_rows,
            limit=limit,
            offload_folder=offload_folder,
        )

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._length, *self._rows.shape))

    @property
    def dtype(self) -> torch.dtype:
        return self._rows.dtype

    @property
    def format(self) -> str | None:
        """The format of the stored values, or None where they are as given."""
        return None if self._rows.layout is None else self._rows.layout.format.name

    @property
    def nbytes(self) -> int:
        """The bytes on disk."""
        return sum(extent.nbytes for extent in self._extents)

    @property
    def chunk_rows(self) -> int:
        return self._rows.chunk_rows

    @property
    def num_chunks(self) -> int:
        return math.ceil(self._length / self.chunk_rows)

    @property
    def loaded(self) -> tuple[int, ...]:
        """The numbers of the chunks that are in memory."""
        return tuple(sorted(self._loaded))

    @property
    def loaded_bytes(self) -> int:
        return sum(data.numel() for data in list(self._loaded.values()))

    def load(self, index: int) -> torch.Tensor:
        """Keeps a chunk in memory, as stored, until `unload`, and returns its values.

        Raises `BudgetError` if it does not fit the limit beside the chunks already loaded.
        """
        index = self._chunk_number(index)
        with self._lock:
            if index not in self._loaded:
                nbytes = self._rows.nbytes(self._count(index))
                self._check_room(self.loaded_bytes + nbytes, f"chunk {index} and those loaded")
                self._loaded[index] = self._read(index).run()
        return self._values(index, 0, self._count(index))

    def unload(self, index: int | None = None) -> None:
        """Lets go of a chunk, or of all."""
        with self._lock:
            for number in list(self._loaded) if index is None else [self._chunk_number(index)]:
                self._loaded.pop(number, None)

    def chunks(self) -> Iterator[torch.Tensor]:
        """Each chunk in turn, while the next are read as far as the limit allows."""
        queue, lane, nbytes = ReadQueue(), Lane(_CHUNKS_AHEAD), self._rows.nbytes(self.chunk_rows)
        for index in range(self.num_chunks):
            if index in self._loaded:
                yield self._values(index, 0, self._count(index))
                continue
            room_bytes = (
                math.inf if self._limit_bytes is None else self._limit_bytes - self.loaded_bytes
            )
            ahead = int(min(room_bytes / max(nbytes, 1) - 1, _CHUNKS_AHEAD))
            upcoming = range(index + 1, min(index + 1 + ahead, self.num_chunks))
            reads = [self._read(i) for i in upcoming if i not in self._loaded]
            data = queue.take(lane, self._read(index), reads)
            yield self._rows.decode(data, self._count(index))

    def __iter__(self) -> Iterator[torch.Tensor]:
        """Each row in turn, as for a tensor."""
        return (row for chunk in self.chunks() for row in chunk)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: Any) -> torch.Tensor:
        """Indexes as a tensor does. Only the rows that the first index names are read."""
        before, first, rest = _around_rows(key, len(self.shape))
        if isinstance(first, slice):
            span = range(self._length)[first]
            if span.step < 0:
                raise ValueError("step must be greater than zero")
            indices = torch.arange(len(span)) * span.step + span.start
            if all(part is None or type(part) in (int, slice) for part in (*before, *rest)):
                return self._gather(indices, rest)[before]
            return self._gather(indices)[(*before, slice(None), *rest)]
        picked = torch.as_tensor(first, device="cpu")
        picked = picked if picked.numel() else picked.long()
        if picked.dtype in _MASKS and picked.shape == (self._length,):
            picked = picked.nonzero()[:, 0]
        if picked.is_floating_point() or picked.dtype in _MASKS:
            raise IndexError(
                "Rows are picked by integers, a slice, or a mask of the first dimension."
            )
        picked = picked.long()
        if picked.numel() and not -self._length <= picked.min() <= picked.max() < self._length:
            raise IndexError(f"An index is out of range for {self._length} rows.")
        unique, places = (picked % max(self._length, 1)).unique(return_inverse=True)
        return self._gather(unique)[(*before, places, *rest)]

    def __repr__(self) -> str:
        return (
            f"StreamedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, format={self.format})"
        )

    def _gather(self, indices: torch.Tensor, within: Key = ()) -> torch.Tensor:
        """The rows at rising indices, each cut to the integers and slices `within`."""
        inner = (slice(None), *within)
        like = torch.empty((0, *self._rows.shape), dtype=self.dtype)[inner]
        out = like.new_empty((len(indices), *like.shape[1:]))
        numbers, counts = (indices // self.chunk_rows).unique_consecutive(return_counts=True)
        done = 0
        for index, count in zip(numbers.tolist(), counts.tolist(), strict=True):
            own = indices[done : done + count] - index * self.chunk_rows
            start, stop = int(own[0]), int(own[-1]) + 1
            out[done : done + count] = self._values(index, start, stop)[inner][own - start]
            done += count
        return out

    def _values(self, index: int, start: int, stop: int) -> torch.Tensor:
        """Rows of a chunk, in memory of their own."""
        low, high = self._rows.whole_steps(start, stop, self._count(index))
        if (data := self._loaded.get(index)) is None:
            data = self._read(index, low, high).run()
        else:
            data = data[self._rows.nbytes(low) : self._rows.nbytes(high)].clone()
        return self._rows.decode(data, high - low)[start - low : stop - low]

    def _read(self, index: int, start: int = 0, stop: int | None = None) -> Read:
        """Of a chunk's rows, which are all of them by default."""
        is_one_file = len(self._extents) == 1
        first = index * self.chunk_rows if is_one_file else 0
        stop = self._count(index) if stop is None else stop
        span = self._rows.nbytes(first + start), self._rows.nbytes(first + stop)
        return Read("chunk", self._extents[0 if is_one_file else index], *span, key=index)

    def _count(self, index: int) -> int:
        return min(self.chunk_rows, self._length - index * self.chunk_rows)

    def _chunk_number(self, index: int) -> int:
        if not -self.num_chunks <= operator.index(index) < self.num_chunks:
            raise IndexError(f"There is no chunk {index}: this tensor has {self.num_chunks}.")
        return operator.index(index) % self.num_chunks

    def _check_room(self, nbytes: int, what: str) -> None:
        if self._limit_bytes is not None and nbytes > self._limit_bytes:
            raise BudgetError(
                f"{option('limit', self._limit)} is too small for {what}: that takes "
                f"{format_size(nbytes)}. Raise limit, lower chunk_rows, or unload a chunk.",
                nbytes,
            )


def _around_rows(key: Any, ndim: int) -> tuple[Key, Any, Key]:
    """The part of a key that indexes the rows, between those before and after it."""
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipsis = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[ellipsis : ellipsis + 1] = [slice(None)] * (ndim - sum(map(_dims_taken, parts)))
    at = next(i for i, part in enumerate(parts) if _dims_taken(part))
    return tuple(parts[:at]), parts[at], tuple(parts[at + 1 :])


def _dims_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    if type(part) in (int, slice):
        return 1
    index = torch.as_tensor(part)
    return index.ndim if index.dtype in _MASKS else 1


def _chunk_bytes(limit: Size | None) -> int:
    limit_bytes = parse_limit(limit, "limit")
    return _CHUNK_BYTES if limit_bytes is None else min(_CHUNK_BYTES, limit_bytes // 8)
