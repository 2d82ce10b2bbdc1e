"""A model's parameter as tensors of a GGUF file, a tile at a time."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGMLQuantizationType, LlamaFileType

from torch_tiers.checkpoints.gguf.header import tensor_bytes
from torch_tiers.checkpoints.gguf.reader import FLOAT_TYPES
from torch_tiers.checkpoints.gguf.writer import Declared, Write
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.integrations.huggingface.gguf.links import Assembled, Link
from torch_tiers.quant.blob import Use
from torch_tiers.quant.codecs import FLOAT_FORMATS, FORMATS, Codec, Loss
from torch_tiers.quant.codecs.halves import HalvesCodec
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import plain_values, rows_of, whole_weight

_TYPE_OF_DTYPE = {dtype: type for type, dtype in FLOAT_TYPES.items()}


def can_hold(link: Link, layout: Layout) -> bool:
    """Whether ggml has this packed layout's type, and every row is whole blocks of it."""
    if isinstance(layout.format, HalvesCodec):
        is_plain = replace(link, transposed=False, otherwise=None) == Link(link.names)
        return is_plain and len(link.names) == 2 and layout.transposed == link.transposed
    if layout.format.ggml_type is None or not link.is_packable:
        return False
    cols = link.file_cols(layout.shape)
    run = cols if link.cols is None else link.cols.run(cols)
    block, _ = GGML_QUANT_SIZES[GGMLQuantizationType[layout.format.ggml_type]]
    return (layout.cols, layout.transposed) == (cols, link.transposed) and run % block == 0


@dataclass(frozen=True)
class Outgoing:
    """A parameter, and the layout whose rows are those of the file."""

    name: str
    link: Link
    tensor: torch.Tensor
    layout: Layout
    is_widened: bool
    """Whether its packed format has no place in the file, so that it takes a wider one."""

    @classmethod
    def all_of(
        cls, name: str, link: Link, tensor: torch.Tensor, layout: Layout | None
    ) -> list[Outgoing]:
        """Pieces cannot keep a parameter's codes, so they take Q8_0, which adds little error."""
        if not isinstance(link, Assembled):
            return [cls.of(name, link, tensor, layout)]
        own = cls.of(name, Link(link.names[:1]), tensor, layout).layout.format
        format, found = FORMATS["int8"] if own.packed else own, []
        pieces = link.cut(tensor if isinstance(tensor, LazyTensor) else LazyTensor.of(tensor))
        for stored, piece in zip(link.names, pieces, strict=True):
            part = Link((stored,), is_packable=link.is_packable)
            wanted = Layout(format, tuple(piece.shape), piece.shape[-1], False)
            found.append(
                replace(cls.of(f"{name} as {stored}", part, piece, wanted), is_widened=False)
            )
        return found

    @classmethod
    def of(cls, name: str, link: Link, tensor: torch.Tensor, layout: Layout | None) -> Outgoing:
        """Without a `layout`, the tensor is written as it is stored."""
        shape, weight = tuple(tensor.shape), whole_weight(tensor)
        cols = link.file_cols(shape)
        layout = layout or (weight.layout if weight else None)

        def stored_as(format: Codec) -> Layout:
            return Layout(format, shape, cols, link.transposed)

        floats = stored_as(FLOAT_FORMATS[torch.float32])
        if not link.is_packable:
            return cls(name, link, tensor, floats, False)
        if layout is None or not layout.format.packed:
            dtype = layout.format.dtype if layout else tensor.dtype
            own = stored_as(FLOAT_FORMATS[dtype]) if dtype in _TYPE_OF_DTYPE else floats
            return cls(name, link, tensor, own, False)
        if weight is None or weight.layout != layout or link.to_file is not None:
            layout = layout.for_new_values
        options = (x for x in (layout, stored_as(FORMATS["int8"])) if can_hold(link, x))
        chosen = next(options, floats)
        kind = _OutgoingHalves if isinstance(chosen.format, HalvesCodec) else cls
        return kind(name, link, tensor, chosen, chosen is not layout)

    @property
    def type(self) -> GGMLQuantizationType:
        format = self.layout.format
        if self.link.is_integer:
            return GGMLQuantizationType.I32
        if format.dtype is not None:
            return _TYPE_OF_DTYPE[format.dtype]
        return GGMLQuantizationType[str(format.ggml_type)]

    @property
    def declared(self) -> Declared:
        shapes = self.link.file_shapes(self.layout.shape)
        return {name: (shape, self.type) for name, shape in shapes.items()}

    @property
    def nbytes(self) -> int:
        return tensor_bytes((self.layout.rows, self.layout.cols), self.type)

    def write(self, write: Write) -> Iterator[int]:
        """Yields the bytes of each tile once they are written."""
        link, layout, start = self.link, self.layout, 0
        # A table may have too many rows to hold a place for each.
        places = None if link.keeps_order else link.file_rows(layout.shape)
        for data in self._panels():
            count = min(data.numel() // layout.panel_bytes * layout.panel_rows, layout.rows - start)
            blocks = self._as_blocks(data.cpu(), count)
            if places is None:
                write(link.names[0], start * blocks.shape[1], blocks.flatten())
            else:
                self._scatter(write, blocks, places[0][start : start + count], places[1])
            start += count
            yield blocks.numel()

    def _scatter(
        self, write: Write, blocks: torch.Tensor, places: torch.Tensor, firsts: list[int]
    ) -> None:
        """Writes each run of rows that stay neighbours in the file."""
        rows, order = places.sort()
        blocks = blocks[order]
        is_jump = (rows.diff() != 1) | torch.isin(rows[1:], rows.new_tensor(firsts))
        for first, stop in itertools.pairwise([0, *(is_jump.nonzero()[:, 0] + 1), len(rows)]):
            part = bisect.bisect(firsts, int(rows[first])) - 1
            at = (int(rows[first]) - firsts[part]) * blocks.shape[1]
            write(self.link.names[part], at, blocks[first:stop].flatten())

    def _panels(self) -> Iterator[torch.Tensor]:
        layout, weight, tensor = self.layout, whole_weight(self.tensor), self.tensor
        if weight is not None and weight.layout == layout and self.link.to_file is None:
            tile_bytes = layout.byte_range(0, layout.tile_rows)[1]
            for _, _, data in weight.pieces(0, layout.rows, Use.COPY):
                yield from data.split(tile_bytes)
            return
        if self.link.to_file is not None:
            tensor = self.link.to_file(plain_values(tensor).float())
        yield from layout.encode_tiles(rows_of(tensor, layout), Loss(), self.name)

    def _as_blocks(self, panels: torch.Tensor, rows: int) -> torch.Tensor:
        """uint8 [rows, bytes of a row], with the columns in the file's order."""
        format, swap = self.layout.format, self.link.cols
        if format.packed:
            panels = format.to_ggml(panels, rows, self.layout.cols)
        if self.link.is_integer:
            panels = panels.view(torch.float32).int().view(torch.uint8)
        return panels.view(rows, -1) if swap is None else swap.inverse(panels.view(rows, -1))


class _OutgoingHalves(Outgoing):
    """A stack whose halves are two tensors of the file, each of its own type."""

    @property
    def format(self) -> HalvesCodec:
        assert isinstance(self.layout.format, HalvesCodec)
        return self.layout.format

    @property
    def type(self) -> GGMLQuantizationType:
        return self.declared[self.link.names[0]][1]

    @property
    def declared(self) -> Declared:
        shapes = self.link.file_shapes(self.layout.shape).items()
        types = (GGMLQuantizationType[str(part.ggml_type)] for part in self.format.parts)
        return {name: (shape, type) for (name, shape), type in zip(shapes, types, strict=True)}

    @property
    def nbytes(self) -> int:
        return sum(tensor_bytes(*each) for each in self.declared.values())

    def write(self, write: Write) -> Iterator[int]:
        format, cols = self.format, self.layout.cols
        halves = (half for data in self._panels() for half in format.halves(data.cpu(), cols))
        for index, (part, data, _) in enumerate(halves):
            blocks = part.to_ggml(data, format.half_rows, cols).flatten()
            write(self.link.names[index % 2], index // 2 * len(blocks), blocks)
            yield len(blocks)


def fillers(shapes: Mapping[str, tuple[int, ...] | None]) -> Declared:
    """Tensors that llama.cpp asks for and never uses. What is not written of a file is zeros."""
    types = GGMLQuantizationType
    return {
        name: (shape, types.F16 if len(shape) > 1 else types.F32)
        for name, shape in shapes.items()
        if shape is not None
    }


def type_keys(weights: list[Outgoing]) -> dict[str, int]:
    """The file's type is llama.cpp's name for one that is mostly of one type. It is a label."""
    counts: Counter[str] = Counter()
    for weight in weights:
        counts[weight.type.name] += weight.tensor.numel()
    ((usual, _),) = counts.most_common(1)
    names = (f"MOSTLY_{usual}{ending}" for ending in ("", "_M", "_MOE"))
    known = LlamaFileType.__members__
    label = next((known[name] for name in names if name in known), LlamaFileType.ALL_F32)
    return {"general.quantization_version": GGML_QUANT_VERSION, "general.file_type": int(label)}
