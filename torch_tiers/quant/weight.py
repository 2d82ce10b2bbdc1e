"""A weight: a layout and the blob that holds its bytes. Tensors are views of one."""

from __future__ import annotations

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torch_tiers._base.units import round_up
from torch_tiers.errors import StorageError
from torch_tiers.kernels import gpu
from torch_tiers.quant import holds
from torch_tiers.quant.blob import Blob, MemoryBlob, Use
from torch_tiers.quant.codecs import FLOAT_FORMATS, STORED_FORMATS, Loss
from torch_tiers.quant.layout import Layout, Rows
from torch_tiers.storage import Extent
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
    """Whether it asked for gradients before a format froze it, and has not been frozen since."""
    slow_ops: Counter[str] = field(default_factory=Counter)
    """Calls that unpacked it, by op."""
    was_written: bool = False
    """Whether anything has written to it, in this format or an earlier one."""

    def rounded(self, loss: Loss) -> Record:
        # Errors of successive roundings are independent, so they add in squares.
        return replace(self, error=math.hypot(self.error, loss.relative), slow_ops=Counter())


@dataclass(frozen=True, eq=False)
class Origin:
    """What a widened weight was before its first write."""

    layout: Layout
    data: Blob | Extent
    """A file's bytes if one holds them, since those take nothing from a budget."""
    error: float
    distance: float = 0.0
    """The norm of what the present values differ by."""
    noise: torch.Tensor | float = 0.0
    """For each row, the norm of the error that the arithmetic of the writes may have added."""

    def __post_init__(self) -> None:
        if isinstance(self.data, Blob):
            self.data.owners.add(self)

    @classmethod
    def of(cls, weight: Weight) -> Origin:
        return cls(weight.layout, weight.blob.source or weight.blob, weight.record.error)


class Weight:
    """The values behind a `WeightTensor` and all of its views.

    A `fixed` weight is frozen, in a format that was asked for. Any other is a float tensor kept
    elsewhere. Either takes on a wider format when a write needs one.
    """

    def __init__(self, layout: Layout, blob: Blob, record: Record, *, fixed: bool) -> None:
        self.layout = layout
        self.blob = blob
        self.record = record
        self.fixed = fixed
        self.origin: Origin | None = None
        self.is_deep_copy = False
        self.version = 0
        """Rises with each write."""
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
        loss, layout = Loss(), layout.for_new_values
        blob = _filled(new_blob, layout, layout.encode_tiles(rows, loss, record.name))
        return cls(layout, blob, record.rounded(loss), fixed=fixed)

    @staticmethod
    def find(key: torch.Tensor) -> Weight:
        return _by_serial[int(key)]

    def copy(self) -> Weight:
        """An independent weight, which costs nothing until one of the two is written."""
        record = replace(self.record, slow_ops=Counter())
        twin = Weight(self.layout, self.blob, record, fixed=self.fixed)
        twin.origin, twin.is_deep_copy = self.origin, self.is_deep_copy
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
        weight.is_deep_copy = self.is_deep_copy
        return weight

    def move(self, blob: Blob) -> None:
        """Takes `blob`, which holds the same values, in place of the present one."""
        self.blob.owners.discard(self)
        blob.owners.add(self)
        self.blob = blob
        holds.release_all()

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

    def in_order(self, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """The bytes of the contiguous tensor that it stands for. Pieces are not to be kept."""
        layout = self.layout
        if layout.transposed:
            starts = range(0, layout.rows, height := layout.shape[-1])
            tiles = (self.unpack(row, row + height, dtype, Use.COPY).t() for row in starts)
        else:
            tiles = (tile for _, tile in self.tiles(0, layout.rows, dtype, Use.COPY))
        return (tile.reshape(-1).view(torch.uint8) for tile in tiles)

    @property
    def is_widened(self) -> bool:
        """Whether a write has taken it out of the format that was asked for."""
        return self.origin is not None and self.origin.layout != self.layout

    def holds(self, dtype: torch.dtype) -> bool:
        """Whether its format keeps any value of `dtype` as it is."""
        own = self.layout.format.dtype
        return own is not None and torch.promote_types(own, dtype) == own

    def write(self, start: int, stop: int, rows: Rows, dtype: torch.dtype) -> None:
        """Replaces rows `start:stop` of a float format by values of `dtype`."""
        assert not self.layout.format.packed
        self.widen(dtype)
        layout, blob = self.layout, self._own_blob()
        for row in range(start, stop, layout.tile_rows):
            values = rows(row, min(row + layout.tile_rows, stop))
            blob.write(row * layout.panel_bytes, layout.encode(values, Loss()))

    def overwrite(self, rows: Callable[[Layout], Rows], dtype: torch.dtype) -> None:
        """Replaces all values, and widens without reading the old ones."""
        if self.holds(dtype):
            self.write(0, self.layout.rows, rows(self.layout), dtype)
        else:
            layout = self._wide_layout(dtype)
            self._store(layout, layout.encode_tiles(rows(layout), Loss(), self.record.name))

    def widen(self, dtype: torch.dtype) -> None:
        """Keeps its values, in a float format that also holds those of `dtype`."""
        if not self.holds(dtype):
            layout = self._wide_layout(dtype)
            self.origin = self.origin or (Origin.of(self) if self.fixed else None)
            self._store(layout, self.in_order(layout.format.dtype or dtype))

    def narrow(self) -> None:
        """Takes back the bytes that it had before it widened."""
        if (origin := self.origin) is None or not self.is_widened:
            return
        layout = origin.layout
        starts = range(0, layout.rows, layout.tile_rows)
        spans = (layout.byte_range(a, min(a + layout.tile_rows, layout.rows)) for a in starts)
        self._store(layout, (origin.data.read(*span) for span in spans))
        is_in_file = isinstance(origin.data, Extent)
        self.origin = Origin(layout, origin.data, origin.error) if is_in_file else None

    def take(self, other: Weight) -> None:
        """Copies the bytes of a weight that has the same layout."""
        if other.blob is not self.blob:
            other.blob.copy_to(self._own_blob())
        self.record.error, self.origin = other.record.error, other.origin

    def become(self, other: Weight) -> None:
        """Shares the format and the bytes of a weight that has the same shape."""
        self.layout, self.record.error, self.origin = other.layout, other.record.error, other.origin
        self._note_write()
        self.move(other.blob)
        self.blob.settle_soon()

    def _note_write(self) -> None:
        self.record.was_written = True
        self.version += 1
        holds.release_all()

    def _own_blob(self) -> Blob:
        self._note_write()
        if len(self.blob.owners) > 1:
            self.move(self.blob.copy_to(self.blob.like(self.blob.nbytes, self.blob.granule_bytes)))
        return self.blob

    def _wide_layout(self, dtype: torch.dtype) -> Layout:
        if (own := self.layout.format.dtype) is None:
            return Layout.of(self.layout.shape, FLOAT_FORMATS[dtype])
        return replace(self.layout, format=FLOAT_FORMATS[torch.promote_types(own, dtype)])

    def _store(self, layout: Layout, pieces: Iterator[torch.Tensor]) -> None:
        """Moves to a new blob once that is full, so that a failure changes nothing."""
        blob = _filled(self.blob.like, layout, pieces)
        self.layout = layout
        self._note_write()
        self.move(blob)
        blob.settle_soon()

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
        rows = gpu.tile_rows(layout.format.name, layout.cols, dtype, device)
        return round_up(rows, layout.panel_rows)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self.blob.device.type == "cpu":
            return self.blob.pool.empty(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self.blob.device)


def _filled(new_blob: NewBlob, layout: Layout, pieces: Iterator[torch.Tensor]) -> Blob:
    blob, offset = new_blob(layout.nbytes, layout.panel_bytes), 0
    for data in pieces:
        blob.write(offset, data)
        offset += data.numel()
    return blob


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
