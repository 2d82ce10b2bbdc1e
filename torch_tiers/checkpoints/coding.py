"""What a checkpoint's quantized weight is stored in, once a model has rearranged it.

Loading joins, splits, stacks and transposes a checkpoint's tensors. Where that leaves each row
whole, the same steps applied to the rows' bytes give the model's weight without any rounding.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from torch_tiers.checkpoints import expressions
from torch_tiers.checkpoints.expressions import Box, Expression, Shape
from torch_tiers.quant.blob import ReadOnlyBlob
from torch_tiers.quant.codecs import FORMATS, Codec, in_halves
from torch_tiers.quant.codecs.halves import HalvesCodec
from torch_tiers.quant.layout import LEAST_COLS, Layout
from torch_tiers.quant.tensor import wrap
from torch_tiers.quant.weight import Record, Weight


@dataclass(frozen=True)
class Coding:
    """How somebody else has quantized a tensor, and which of our formats takes it."""

    kind: str
    """What the checkpoint's makers call it, such as `FP8`."""
    format: Codec
    dim: int | None
    """The dimension that the quantized rows run along. None where that is not known."""
    blocks: Expression | None
    """The tensor with each row replaced by the bytes that `format.from_source` takes, if any."""
    is_along_inputs: bool = True
    """Whether products are known to run along `dim`."""

    def layout(self, shape: Shape) -> Layout | None:
        """None for a tensor that is too small or narrow to be packed."""
        is_transposed = len(shape) in (2, 3) and self.dim == len(shape) - 2
        layout = Layout.of(shape, self.format, is_transposed)
        if len(shape) < 2 or layout.cols < LEAST_COLS or not layout.rows:
            return None
        return layout if self.is_kept_by(layout) else layout.for_new_values

    def is_kept_by(self, layout: Layout) -> bool:
        """Whether `layout` holds the checkpoint's own codes."""
        dim = len(layout.shape) - 1 - layout.transposed
        is_same = layout.format == self.format and layout.cols == layout.shape[dim]
        return is_same and self.blocks is not None and self.dim == dim


@dataclass(frozen=True)
class Coded(Expression):
    """The decoded values of a quantized tensor, which remember where they came from."""

    source: Expression
    coding: Coding

    def fill(self, box: Box, out: torch.Tensor) -> None:
        self.source.fill(box, out)


def coding_of(expression: Expression) -> Coding | None:
    """None where no part of the tensor is quantized."""
    match expression:
        case Coded():
            return expression.coding
        case expressions.Joined():
            return _joined(expression)
        case (
            expressions.Sliced()
            | expressions.Permuted()
            | expressions.Reshaped()
            | expressions.Expanded()
        ):
            inner = coding_of(expression.source)
            if inner is None or inner.dim is None:
                return inner
            return _rearranged(expression, expression.source.shape, inner, inner.dim)
    return None


def _rearranged(step: Expression, before: Shape, inner: Coding, dim: int) -> Coding:
    new_dim: int | None = dim
    if isinstance(step, expressions.Permuted):
        new_dim = step.dims.index(dim)
        if new_dim != dim and not inner.is_along_inputs:
            return _decoded(inner.kind, None)
    elif isinstance(step, expressions.Reshaped):
        ends = (math.prod(before[:dim]), before[dim])
        same = (d for d, n in enumerate(step.shape) if (math.prod(step.shape[:d]), n) == ends)
        new_dim = next(same, None)
    if inner.blocks is None:
        return replace(inner, dim=new_dim)
    if new_dim is None or step.shape[new_dim] != before[dim] or _parts_halves(step, before, inner):
        return _decoded(inner.kind, new_dim)
    row_bytes = inner.blocks.shape[dim]
    changes: dict[str, object] = {"source": inner.blocks}
    if isinstance(step, expressions.Sliced):
        changes["kept"] = expressions.with_range(step.kept, dim, range(row_bytes))
    return replace(inner, dim=new_dim, blocks=_on_bytes(step, new_dim, row_bytes, changes))


def _parts_halves(step: Expression, before: Shape, inner: Coding) -> bool:
    """Whether a step moves rows out of a matrix whose format is by halves."""
    if not isinstance(inner.format, HalvesCodec):
        return False
    if isinstance(step, expressions.Permuted):
        return step.dims[0] != 0
    return not isinstance(step, expressions.Reshaped) or step.shape != before


def _in_halves(step: expressions.Joined, found: list[Coding], kind: str) -> Coding | None:
    """For two stacks in different formats, which are joined matrix by matrix."""
    blocks = tuple(x.blocks for x in found if x.blocks is not None and x.dim == 2)
    if (len(step.parts), len(blocks), len(step.shape), step.dim) != (2, 2, 3, 1):
        return None
    (count, rows, _), row_bytes = step.shape, sum(each.shape[2] for each in blocks)
    format = in_halves(found[0].format, found[1].format, rows // 2)
    if format is None or row_bytes % 2 or step.parts[0].shape != step.parts[1].shape:
        return None
    pairs = replace(
        step, shape=(count, rows // 2, row_bytes), dtype=torch.uint8, parts=blocks, dim=2
    )
    return Coding(kind, format, 2, expressions.reshaped(pairs, (count, rows, row_bytes // 2)))


def _joined(step: expressions.Joined) -> Coding | None:
    codings = [coding_of(part) for part in step.parts]
    found = [coding for coding in codings if coding is not None]
    if not found:
        return None
    first, kinds = found[0], " and ".join(sorted({coding.kind for coding in found}))
    dim = first.dim if len({coding.dim for coding in found}) == 1 else None
    blocks = tuple(coding.blocks for coding in found if coding.blocks is not None)
    is_uniform = len(found) == len(codings) and len({coding.format for coding in found}) == 1
    if is_uniform and not blocks:
        return replace(first, kind=kinds, dim=dim)
    if not is_uniform:
        return _in_halves(step, found, kinds) or _decoded(kinds, dim)
    is_halved = isinstance(first.format, HalvesCodec) and step.dim != 0
    if is_halved or len(blocks) < len(codings) or dim is None or dim == step.dim:
        return _decoded(kinds, dim)
    joined = _on_bytes(step, dim, blocks[0].shape[dim], {"parts": blocks})
    return replace(first, kind=kinds, blocks=joined)


def _decoded(kind: str, dim: int | None) -> Coding:
    """Rounding again to the format that held the codes would double their error."""
    return Coding(kind, FORMATS["int8"], dim, None)


def _on_bytes(step: Expression, dim: int, row_bytes: int, changes: dict[str, object]) -> Expression:
    shape = (*step.shape[:dim], row_bytes, *step.shape[dim + 1 :])
    return replace(step, shape=shape, dtype=torch.uint8, **changes)


class _Repacked(ReadOnlyBlob):
    """Our panels, made from the source's rows as they are asked for."""

    def __init__(self, blocks: Expression, layout: Layout) -> None:
        super().__init__(layout.nbytes, layout.panel_bytes)
        if layout.transposed:
            *stack, bytes_dim, rows_dim = range(len(blocks.shape))
            blocks = expressions.permuted(blocks, (*stack, rows_dim, bytes_dim))
        self._blocks = expressions.reshaped(blocks, (layout.rows, blocks.shape[-1]))
        self._layout = layout

    def read(self, start: int, stop: int) -> torch.Tensor:
        layout, codec = self._layout, self._layout.format
        first, last = layout.row_range(start, stop - start)
        parts = []
        for row in range(first, last, layout.tile_rows):
            box = range(row, min(row + layout.tile_rows, last)), range(self._blocks.shape[1])
            parts.append(codec.from_source(self._blocks.read(box, torch.uint8), layout.cols))
        return torch.cat(parts)


def repacked(coding: Coding, layout: Layout, name: str, dtype: torch.dtype) -> torch.Tensor:
    """A `QuantizedTensor` with the checkpoint's codes, in a layout that keeps them."""
    assert coding.blocks is not None
    record = Record(name, math.prod(coding.blocks.shape))
    return wrap(Weight(layout, _Repacked(coding.blocks, layout), record, fixed=True), dtype)


def describe(stored: Iterable[tuple[Coding, Layout]]) -> str | None:
    """What becomes of a checkpoint's quantized weights, for the plan."""
    counts = Counter((not c.is_kept_by(x), c.kind, x.format.name) for c, x in stored)
    parts = [
        f"{count} {kind} {'weight' if count == 1 else 'weights'} "
        + (f"decoded and rounded to {name}" if is_decoded else f"kept as {name}")
        for (is_decoded, kind, name), count in sorted(counts.items())
    ]
    why = ", as no format holds those exactly" * any(is_decoded for is_decoded, *_ in counts)
    return ", ".join(parts) + why if parts else None
