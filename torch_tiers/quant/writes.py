"""Aten ops that write to a weight. Each takes effect or raises; none is dropped."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torch_tiers._base.torch_private import Op, written_arguments
from torch_tiers.errors import FormatError
from torch_tiers.quant.blob import Use
from torch_tiers.quant.geometry import covering_rows
from torch_tiers.quant.tensor import (
    WeightTensor,
    call_converted,
    implements,
    is_whole,
    rows_of,
    unpacked,
    view_in,
    weight_of,
)
from torch_tiers.quant.weight import Weight

aten = torch.ops.aten
_written = functools.cache(written_arguments)


def written_weights(op: Op, args: Any, kwargs: Any) -> list[WeightTensor]:
    """The tensors of ours that a call writes to."""
    found: list[Any] = []
    for index, name in _written(op):
        value = args[index] if index < len(args) else kwargs.get(name)
        found += value if isinstance(value, (list, tuple)) else [value]
    return [value for value in found if isinstance(value, WeightTensor)]


def write_through(op: Op, targets: list[WeightTensor], args: Any, kwargs: Any) -> Any:
    """Runs `op` on unpacked rows, and stores them again."""
    # Views of one weight share a draft, or the last to be stored would undo the others.
    by_weight: dict[Weight, list[WeightTensor]] = {}
    for target in targets:
        by_weight.setdefault(_writable(op, target), []).append(target)
    drafts = {weight: _Draft(weight, views) for weight, views in by_weight.items()}
    views = {id(target): drafts[target._weight].view(target) for target in targets}

    def plain(value: Any) -> Any:
        return views[id(value)] if id(value) in views else unpacked(value, Use.COPY)

    result = call_converted(op, plain, args, kwargs)
    for target in targets:
        if views[id(target)].shape != target.shape:
            raise FormatError(f"{target._weight.record.name} cannot be resized by out=.")
    for draft in drafts.values():
        draft.store()
    # The foreach ops of optimizers count a write in their kernels, which saw only the drafts.
    torch.autograd.graph.increment_version(targets)
    originals = {id(views[id(target)]): target for target in targets}
    if isinstance(result, tuple):
        return tuple(originals.get(id(item), item) for item in result)
    return originals.get(id(result), result)


@implements(aten.copy_.default)
def _copy_(op: Op, target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
    """A whole weight is copied a tile at a time, and byte for byte where the layouts agree."""
    weight, other = weight_of(target), weight_of(source)
    if weight is None or source.shape != target.shape:
        return NotImplemented
    assert isinstance(target, WeightTensor)
    if not is_whole(target):
        return NotImplemented
    if other is weight and source.stride() == target.stride() and source.dtype == target.dtype:
        return target
    if other and other.layout == weight.layout and is_whole(source) and weight.fixed:  # type: ignore[arg-type]
        weight.take(other)
        return target
    rows = rows_of(source.clone() if other is weight else source, weight.layout)

    def converted(start: int, stop: int) -> torch.Tensor:
        return rows(start, stop).to(target.device, target.dtype)

    weight.write(0, weight.layout.rows, converted, target.dtype)
    return target


def _writable(op: Op, target: WeightTensor) -> Weight:
    if (weight := weight_of(target)) is None:
        raise FormatError(f"{op} writes to a stored weight, which a compiled graph cannot do.")
    if torch.Tag.inplace_view in op.tags:
        raise FormatError(
            f"{op} would reshape {weight.record.name} in place. Use the op without the "
            "underscore, or call materialize first."
        )
    return weight


class _Draft:
    """The panels under some views of a weight, unpacked to be edited."""

    def __init__(self, weight: Weight, views: list[WeightTensor]) -> None:
        self._weight, layout = weight, weight.layout
        starts, stops = zip(*(covering_rows(view._geometry, layout) for view in views), strict=True)
        # A panel of a transposed stack may hold rows of two matrices.
        is_uneven = layout.transposed and layout.shape[-1] % layout.panel_rows
        span = (0, layout.rows) if is_uneven else (min(starts), max(stops))
        self._start, self._stop = layout.whole_panels(*span)
        rows = weight.unpack(self._start, self._stop, views[0]._dtype, Use.COPY)
        self._values = layout.in_tensor_order(rows)

    def view(self, target: WeightTensor) -> torch.Tensor:
        return view_in(self._values, self._start, target)

    def store(self) -> None:
        if self._start < self._stop:
            self._weight.write(self._start, self._stop, self._rows, self._values.dtype, edit=True)

    def _rows(self, start: int, stop: int) -> torch.Tensor:
        if (layout := self._weight.layout).transposed:
            views = layout.transposed_rows(self._values, start - self._start, stop - self._start)
            return torch.cat(views)
        return self._values[start - self._start : stop - self._start]
