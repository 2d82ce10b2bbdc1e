"""A weight: a layout and the blob that holds its bytes. Tensors are views of one."""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torch_tiers.errors import FormatError, StorageError
from torch_tiers.kernels import gpu
from torch_tiers.quant.blob import Blob, MemoryBlob, Use
from torch_tiers.quant.codecs import FLOAT_FORMATS, STORED_FORMATS, Loss
from torch_tiers.quant.layout import Layout, Rows
from torch_tiers.quant.rounding import Drift, Family, Span, round_write
from torch_tiers.storage.spawning import picklable

NewBlob = Callable[[int, int], Blob]
"""Makes an unwritten blob from its size and its granule."""

_serials = itertools.count()
_by_serial: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()


@dataclass
class Record:
    """What a report tells of a weight."""

    name: str
    source_bytes: int
    """Its size before it was first converted."""
    error: float = 0.0
    """Relative L2 error against the values that it was made from."""
    trainable: bool = False
    """Whether it asked for gradients before a format froze it."""
    slow_ops: Counter[str] = field(default_factory=Counter)
    """Calls that unpacked it, by op."""

    def rounded(self, loss: Loss) -> Record:
        # Errors of successive roundings are independent, so they add in squares.
        return replace(self, error=math.hypot(self.error, loss.relative), slow_ops=Counter())


class Weight:
    """The values behind a `WeightTensor` and all of its views.

    A `fixed` weight keeps its format and rounds what is written to it. Any other is a float
    tensor kept elsewhere, and takes on a wider format when a write needs one.
    """

    def __init__(self, layout: Layout, blob: Blob, record: Record, *, fixed: bool) -> None:
        self.layout = layout
        self.blob = blob
        self.record = record
        self.fixed = fixed
        self.family = Family()
        self._drift: Drift | None = None
        blob.owners.add(self)
        serial = next(_serials)
        _by_serial[serial] = self
        with torch.inference_mode(False):
            self.key = torch.tensor([serial], device="cpu")
            """Stands for this weight in a compiled graph, which takes only tensors."""

    @classmethod
    def encode(
        cls, rows: Rows, layout: Layout, new_blob: NewBlob, record: Record, *, fixed: bool
    ) -> Weight:
        blob, loss, offset = new_blob(layout.nbytes, layout.panel_bytes), Loss(), 0
        for data in layout.encode_tiles(rows, loss, record.name):
            blob.write(offset, data)
            offset += data.numel()
        return cls(layout, blob, record.rounded(loss), fixed=fixed)

    @staticmethod
    def find(key: torch.Tensor) -> Weight:
        return _by_serial[int(key)]

    def copy(self) -> Weight:
        """An independent weight, which costs nothing until one of the two is written."""
        record = replace(self.record, slow_ops=Counter())
        twin = Weight(self.layout, self.blob, record, fixed=self.fixed)
        twin.family, twin._drift = self.family, self._drift
        return twin

    def refilled(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        rows: Callable[[Layout], Rows],
        *,
        fixed: bool,
    ) -> Weight:
        """A weight in this place with other values. It is in this format too if it is `fixed`."""
        format = self.layout.format if fixed else FLOAT_FORMATS[dtype]
        layout = Layout.of(shape, format, self.layout.transposed and len(shape) in (2, 3))
        record = Record(self.record.name, math.prod(shape) * dtype.itemsize)
        weight = Weight.encode(rows(layout), layout, self.blob.like, record, fixed=fixed)
        weight.family = self.family
        return weight

    def move(self, blob: Blob) -> None:
        """Takes `blob`, which holds the same values, in place of the present one."""
        self.blob.owners.discard(self)
        blob.owners.add(self)
        self.blob = blob

    def pieces(self, start: int, stop: int, use: Use) -> Iterator[tuple[int, int, torch.Tensor]]:
        """The panels that hold rows `start:stop`, as first row, end row and bytes."""
        layout = self.layout
        for offset, data in self.blob.pieces(*layout.byte_range(start, stop), use):
            yield *layout.row_range(offset, data.numel()), data

    def tiles(
        self, start: int, stop: int, dtype: torch.dtype, use: Use, tile_rows: int | None = None
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Rows `start:stop` unpacked, each tile with its first row. One buffer serves them all.

        The tiles do not depend on how the bytes arrive, so neither does a sum over them.
        """
        layout = self.layout
        first, last = layout.whole_panels(start, stop)
        tile_rows = min(tile_rows or self._tile_rows(dtype, use), last - first)
        buffer = self._empty((tile_rows, layout.cols), dtype)
        for row, end, data in self.pieces(start, stop, use):
            base_byte = layout.byte_range(row, end)[0]
            while row < end:
                upto = min(end, first + tile_rows)
                low, high = layout.byte_range(row, upto)
                part = data[low - base_byte : high - base_byte]
                layout.decode(part, buffer[row - first : upto - first])
                row = upto
                if row in (first + tile_rows, last):
                    wanted = max(first, start)
                    yield wanted, buffer[wanted - first : min(row, stop) - first]
                    first = row

    def floats(
        self, start: int, stop: int, dtype: torch.dtype, use: Use
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """As `tiles`, for reading only: values already stored as `dtype` are not copied."""
        if self.layout.format.dtype != dtype:
            return self.tiles(start, stop, dtype, use)
        pieces = self.pieces(start, stop, use)
        return ((row, self.layout.as_floats(data)) for row, _, data in pieces)

    def unpack(
        self, start: int, stop: int, dtype: torch.dtype, use: Use = Use.COMPUTE
    ) -> torch.Tensor:
        """Rows `start:stop` in a buffer of their own."""
        if start == stop:
            return self._empty((0, self.layout.cols), dtype)
        self.blob.make_room((stop - start) * self.layout.cols * dtype.itemsize)
        ((_, rows),) = self.tiles(start, stop, dtype, use, tile_rows=self.layout.rows)
        return rows

    def write(
        self, start: int, stop: int, rows: Rows, dtype: torch.dtype, *, edit: bool = False
    ) -> None:
        """Replaces rows `start:stop`, which are whole panels, by values of `dtype`.

        An `edit` keeps the blocks that still serve best. Other new values are rounded afresh.
        """
        stored_dtype = self.layout.format.dtype
        if (
            not self.fixed
            and stored_dtype
            and torch.promote_types(stored_dtype, dtype) != stored_dtype
        ):
            self._widen(dtype)
        layout = self.layout
        spans = [(a, min(a + layout.tile_rows, stop)) for a in range(start, stop, layout.tile_rows)]
        if self.fixed:
            self._write_rounded(spans, rows, edit)
        else:
            self._store(spans, (layout.encode(rows(*span), Loss()) for span in spans))

    def take(self, other: Weight) -> None:
        """Copies the bytes of a weight that has the same layout."""
        if other.blob is not self.blob:
            other.blob.copy_to(self._own_blob())
        self.record.error, self._drift = other.record.error, other._drift

    def _own_blob(self) -> Blob:
        if len(self.blob.owners) > 1:
            self.move(self.blob.copy_to(self.blob.like(self.blob.nbytes, self.blob.granule_bytes)))
        return self.blob

    def _write_rounded(self, spans: list[Span], rows: Rows, edit: bool) -> None:
        """Every tile is encoded before any is written, since a value may be refused."""
        layout, record = self.layout, self.record
        drift = self._drift or Drift.none(layout.rows, self.blob.source, record.error)
        try:
            rounded = round_write(layout, self.blob, drift, spans, rows, edit)
        except FormatError as error:
            raise FormatError(f"{record.name} cannot take this write: {error}") from None
        if rounded is not None:
            if rounded.harm is not None and self.family.speaks_through(record.name):
                rounded.harm.warn(record.name, layout.format.name)
            self._store(spans, rounded.tiles)
            self._drift, record.error = rounded.drift, rounded.error

    def _store(self, spans: list[Span], tiles: Iterable[torch.Tensor]) -> None:
        blob = self._own_blob()
        for span, data in zip(spans, tiles, strict=True):
            blob.write(self.layout.byte_range(*span)[0], data)

    def _widen(self, dtype: torch.dtype) -> None:
        layout = replace(self.layout, format=FLOAT_FORMATS[dtype])
        blob = self.blob.like(layout.nbytes, layout.panel_bytes)
        for row, tile in self.tiles(0, layout.rows, dtype, Use.COPY):
            blob.write(row * layout.panel_bytes, tile.view(-1).view(torch.uint8))
        self.layout = layout
        self.move(blob)

    def describe(self) -> dict[str, Any]:
        return describe(self.layout, self.record, self.fixed)

    def __reduce__(self) -> Any:
        data = self.blob.resident
        if data is None:
            copy = MemoryBlob.empty(self.blob.nbytes, self.blob.granule_bytes, self.blob.device)
            data = self.blob.copy_to(copy).resident
        assert data is not None
        return _unpickle, (self.record.name, self.describe(), picklable(data))

    def _tile_rows(self, dtype: torch.dtype, use: Use) -> int:
        """A CPU multiplies a tile from its cache. A GPU wants few launches."""
        layout, device = self.layout, self.blob.device
        if device.type == "cpu" or use is Use.COPY:
            return layout.tile_rows
        return gpu.tile_rows(layout.format.name, layout.cols, dtype, device)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self.blob.device.type == "cpu":
            return self.blob.pool.empty(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self.blob.device)


def describe(layout: Layout, record: Record, fixed: bool) -> dict[str, Any]:
    """All of a weight but its bytes, as plain data that `restore` takes. Stored files hold it."""
    return {
        "format": layout.format.name,
        "shape": list(layout.shape),
        "cols": layout.cols,
        "transposed": layout.transposed,
        "fixed": fixed,
        "source_bytes": record.source_bytes,
        "error": record.error,
    }


def restore(name: str, description: Any, nbytes: int) -> tuple[Layout, Record, bool]:
    """The layout, record and fixedness in a description that came from a file."""
    try:
        shape, cols = tuple(description["shape"]), description["cols"]
        format, transposed = (
            STORED_FORMATS[description["format"]],
            description["transposed"] is True,
        )
        record = Record(name, int(description["source_bytes"]), float(description["error"]))
        fixed = description["fixed"] is True
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise StorageError(f"The description of {name} is damaged ({error!r}).") from error
    sized = all(type(n) is int and 0 < n < 2**31 for n in (*shape, cols)) and len(shape) <= 16
    layout = Layout(format, shape, cols, transposed)
    if not (
        sized
        and math.prod(shape) % cols == 0
        and (not transposed or (format.packed and len(shape) in (2, 3) and cols == shape[-2]))
        and (fixed or not format.packed)
        and layout.nbytes == nbytes
    ):
        raise StorageError(f"The description of {name} does not match its {nbytes} bytes.")
    return layout, record, fixed


def _unpickle(name: str, description: Any, data: torch.Tensor) -> Weight:
    layout, record, fixed = restore(name, description, data.nbytes)
    blob = MemoryBlob(data.contiguous().view(-1).view(torch.uint8), layout.panel_bytes)
    return Weight(layout, blob, record, fixed=fixed)


torch.serialization.add_safe_globals([_unpickle])
