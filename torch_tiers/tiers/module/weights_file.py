"""Tensors to a stored file and back. docs/file-format.md describes the metadata."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torch_tiers._base.progress import Advance
from torch_tiers._base.units import KiB, MiB
from torch_tiers.errors import StorageError
from torch_tiers.quant.blob import MemoryBlob, ReadOnlyBlob, Use
from torch_tiers.quant.codecs import FLOAT_FORMATS, Loss
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import plain_values, rows_of, whole_weight, wrap
from torch_tiers.quant.weight import Record, Weight, describe, restore
from torch_tiers.storage import Entry, Extent, StoredFile, StoredWriter, stored_bytes

WEIGHTS_NAME = "tiers.safetensors"
STORED_NOTES = {"chosen": str, "calibration": dict}
"""The notes on a conversion that a file keeps if there are any, and the type of each."""
OPTIONAL = "optional"
"""In the metadata, the starts of the names of tensors that a module need have no place for."""

_PIECE_BYTES = 2 * MiB
_DESCRIPTION_BYTES = 256
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_FORMATS}
_SMALLEST_MATRIX_BYTES = 4 * KiB
_SMALLEST_VECTOR_BYTES = MiB
_PACKED_IN_VERSION_1 = ("int8", "q4", "q4_min", "nf4", "fp4")


class FileBlob(ReadOnlyBlob):
    """Bytes in a stored file, until a store takes them over."""

    def __init__(self, source: Extent, granule_bytes: int) -> None:
        super().__init__(source.nbytes, granule_bytes)
        self._source = source

    @property
    def source(self) -> Extent:
        return self._source

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._source.read(start, stop)


@dataclass(frozen=True)
class TensorToWrite:
    """A tensor of any class to be stored. With a `layout`, it is converted on the way."""

    tensor: torch.Tensor
    layout: Layout | None = None
    dtype: torch.dtype | None = None
    """The dtype that it is to have when it is loaded, if not its own."""

    @property
    def version(self) -> int:
        """The first version of the file that can describe it."""
        layout = self._stored_layout()
        if layout is None or not layout.format.packed:
            return 1
        is_transposed_stack = layout.transposed and len(layout.shape) > 2
        is_first = layout.format.name in _PACKED_IN_VERSION_1 and not is_transposed_stack
        return 1 if is_first else layout.format.file_version

    def declared(self) -> tuple[torch.dtype, tuple[int, ...]]:
        if (layout := self._stored_layout()) is None:
            return self.tensor.dtype, tuple(self.tensor.shape)
        if layout.format.dtype is None:
            return torch.uint8, (layout.nbytes,)
        return layout.format.dtype, layout.shape

    @property
    def nbytes(self) -> int:
        dtype, shape = self.declared()
        return math.prod(shape) * dtype.itemsize

    def _stored_layout(self) -> Layout | None:
        weight = whole_weight(self.tensor)
        return self.layout or (weight.layout if weight else None)


@dataclass(frozen=True)
class FileContents:
    """What goes in a file. `aliases` gives the name under which each tied name is stored."""

    tensors: Mapping[str, TensorToWrite]
    aliases: Mapping[str, str] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def data_bytes(self) -> int:
        return sum(outgoing.nbytes for outgoing in self.tensors.values())

    @property
    def version(self) -> int:
        return max((outgoing.version for outgoing in self.tensors.values()), default=1)

    def file_bytes(self) -> int:
        return stored_bytes(self._declared(), self._metadata_bytes())

    def write(self, path: Path, advance: Advance | None = None, *, aligned: bool = True) -> None:
        """Writes the file whole or not at all, holding one tile of one tensor at a time."""
        weights: dict[str, Any] = {}
        with StoredWriter(
            path, self._declared(), self._metadata_bytes(), aligned=aligned
        ) as writer:
            for name, outgoing in self.tensors.items():
                for data in _pieces(name, outgoing, weights):
                    writer.write(data.cpu())
                    if advance is not None:
                        advance(data.numel())
            metadata = {**self.metadata, "aliases": dict(self.aliases), "weights": weights}
            writer.commit(metadata, self.version)

    def _declared(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        return {name: outgoing.declared() for name, outgoing in self.tensors.items()}

    def _metadata_bytes(self) -> int:
        known = json.dumps([dict(self.metadata), dict(self.aliases), list(self.tensors)])
        return len(known) + _DESCRIPTION_BYTES * (len(self.tensors) + 1)


def is_worth_moving(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor is large enough to be kept on the tiers."""
    if tensor.dtype not in FLOAT_FORMATS or tensor.layout != torch.strided:
        return False
    least_bytes = _SMALLEST_MATRIX_BYTES if tensor.ndim > 1 else _SMALLEST_VECTOR_BYTES
    return tensor.numel() * tensor.element_size() >= least_bytes


def read_file(file: StoredFile) -> dict[str, torch.Tensor]:
    """Every tensor by every name; tied names share one. Large float tensors are not read yet."""
    weights, aliases = file.metadata.get("weights"), file.metadata.get("aliases")
    try:
        if not isinstance(weights, dict) or not isinstance(aliases, dict):
            raise StorageError("It does not describe a module's weights.")
        tensors = {name: _tensor(name, e, weights.get(name)) for name, e in file.tensors.items()}
        for alias, name in aliases.items():
            if not isinstance(name, str) or name not in file.tensors or alias in tensors:
                raise StorageError(f"The tie of {alias} is damaged.")
            tensors[alias] = tensors[name]
    except StorageError as error:
        if str(file.path) in str(error):
            raise
        raise StorageError(f"{file.path} cannot be used. {error}") from None
    return tensors


def read_note(file: StoredFile) -> dict[str, Any]:
    """What a report tells of the conversion that made the file."""
    format, skipped = file.metadata.get("format"), file.metadata.get("skipped")
    reasons = skipped.items() if isinstance(skipped, dict) else ()
    told = {topic: file.metadata.get(topic) for topic in STORED_NOTES}
    return {
        **{topic: note for topic, note in told.items() if isinstance(note, STORED_NOTES[topic])},
        "format": format if isinstance(format, str) else None,
        "skipped": {name: str(reason) for name, reason in reasons},
    }


def _tensor(name: str, entry: Entry, description: Any) -> torch.Tensor:
    extent = entry.extent
    if description is not None:
        layout, record, fixed = restore(name, description, extent.nbytes)
        dtype = _DTYPES.get(str(description.get("dtype")))
        if dtype is None:
            raise StorageError(f"The description of {name} has no float dtype.")
    elif is_worth_moving(torch.empty(entry.shape, dtype=entry.dtype, device="meta")):
        layout, dtype = Layout.of(entry.shape, FLOAT_FORMATS[entry.dtype]), entry.dtype
        record, fixed = Record(name, extent.nbytes), False
    else:
        with torch.inference_mode(False):
            tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
            FileBlob(extent, 1).copy_to(MemoryBlob(tensor.view(-1).view(torch.uint8), 1))
        return tensor
    return wrap(Weight(layout, FileBlob(extent, layout.panel_bytes), record, fixed=fixed), dtype)


def _pieces(name: str, outgoing: TensorToWrite, weights: dict[str, Any]) -> Iterable[torch.Tensor]:
    """A tensor's bytes. A weight's description is put in `weights` after the last of them."""
    tensor, layout, weight = outgoing.tensor, outgoing.layout, whole_weight(outgoing.tensor)
    if weight is not None and layout in (None, weight.layout):
        yield from (data for _, data in weight.blob.pieces(0, weight.blob.nbytes, Use.COPY))
        description = weight.describe()
    elif layout is not None:
        loss = Loss()
        yield from layout.encode_tiles(rows_of(tensor, layout), loss, name)
        record = weight.record if weight else Record(name, tensor.numel() * tensor.element_size())
        description = describe(layout, record.rounded(loss), fixed=layout.format.packed)
    else:
        flat = tensor.detach().reshape(-1)
        for part in flat.split(_PIECE_BYTES // tensor.element_size()) if flat.numel() else ():
            # `contiguous` would keep the stride of a single element, and a lazy conjugation.
            yield plain_values(part).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return
    dtype = str(outgoing.dtype or tensor.dtype).removeprefix("torch.")
    weights[name] = {**description, "dtype": dtype}
