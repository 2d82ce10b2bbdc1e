"""Aten ops that write to a weight. Each takes effect or raises; none is dropped."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torch_tiers._base.torch_private import Op, is_parameter, written_arguments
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
from torch_tiers.quant.widening import assign

aten = torch.ops.aten
_written = functools.cache(written_arguments)


def written(op: Op, args: Any, kwargs: Any) -> list[Any]:
    """The tensors that a call writes to."""
    found: list[Any] = []
    for index, name in _written(op):
        value = args[index] if index < len(args) else kwargs.get(name)
        found += value if isinstance(value, (list, tuple)) else [value]
    return found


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
    for weight, draft in drafts.items():
        if any(view.numel() for view in by_weight[weight]):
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
    rows = functools.partial(rows_of, source.clone() if other is weight else source)
    # peft loads a trained module into a deep copy of the frozen one, which must not round it.
    assign(weight, rows, target.dtype, is_load=is_parameter(target) and not weight.is_deep_copy)
    return target


@implements(aten.set_.source_Tensor, aten.set_.source_Tensor_storage_offset)
def _set_(op: Op, target: torch.Tensor, source: torch.Tensor, *args: Any, **options: Any) -> Any:
    if isinstance(target, WeightTensor) or (weight := weight_of(source)) is None:
        return NotImplemented
    raise lost_write(weight.record.name, "a tensor that is set to it")


def lost_write(name: str, way: str) -> FormatError:
    return FormatError(
        f"{name} has no memory of its own, so a write through {way} would be lost. Write to the "
        "weight itself, read a copy from weight.dequantize(), or call materialize first."
    )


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
        self._dtype = views[0]._dtype
        self._values = self._unpack()

    def view(self, target: WeightTensor) -> torch.Tensor:
        return view_in(self._values, self._start, target)

    def store(self) -> None:
        weight, layout, dtype = self._weight, self._weight.layout, self._dtype
        if self._stop - self._start == layout.rows:
            assign(weight, functools.partial(rows_of, self._values.view(layout.shape)), dtype)
        elif weight.holds(dtype) or not torch.equal(self._values, self._unpack()):
            weight.widen(dtype)
            # Floats may be cut into other rows than packed values are.
            rows = self._values.view(-1, weight.layout.cols)
            first = self._start * layout.cols // weight.layout.cols
            weight.write(first, first + len(rows), lambda a, b: rows[a - first : b - first], dtype)

    def _unpack(self) -> torch.Tensor:
        rows = self._weight.unpack(self._start, self._stop, self._dtype, Use.COPY)
        return self._weight.layout.in_tensor_order(rows)
