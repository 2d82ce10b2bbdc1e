"""Aten ops that write to a weight. Each takes effect or raises; none is dropped."""

from __future__ import annotations

from typing import Any

import torch

from torch_tiers._torch_private import Op, on_data_assignment
from torch_tiers.errors import FormatError
from torch_tiers.quant.blob import Use
from torch_tiers.quant.geometry import covering_rows
from torch_tiers.quant.tensor import (
    WeightTensor,
    implements,
    is_whole,
    rows_of,
    unpacked,
    view_in,
    weight_of,
)

aten = torch.ops.aten


def writes_to_weight(written: list[tuple[int, str]], args: Any, kwargs: Any) -> bool:
    return bool(_targets(written, args, kwargs))


def write_through(op: Op, written: list[tuple[int, str]], args: Any, kwargs: Any) -> Any:
    """Runs `op` on unpacked rows, and stores them again."""
    drafts = {id(target): _Draft(op, target) for target in _targets(written, args, kwargs)}

    def plain(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [plain(item) for item in value]
        if id(value) in drafts:
            return drafts[id(value)].view
        return unpacked(value, Use.COPY) if isinstance(value, WeightTensor) else value

    result = op(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})
    for draft in drafts.values():
        draft.store()
    targets = {id(draft.view): draft.target for draft in drafts.values()}
    drafts.clear()  # `plain` refers to itself, and would keep their rows until a collection.
    if isinstance(result, tuple):
        return tuple(targets.get(id(item), item) for item in result)
    return targets.get(id(result), result)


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


class _Draft:
    """The panels under a view, unpacked to be edited."""

    def __init__(self, op: Op, target: WeightTensor) -> None:
        weight = weight_of(target)
        if weight is None:
            raise FormatError(f"{op} writes to a stored weight, which a compiled graph cannot do.")
        if torch.Tag.inplace_view in op.tags:
            raise FormatError(
                f"{op} would reshape {weight.record.name} in place. Use the op without the "
                "underscore, or call materialize first."
            )
        layout = weight.layout
        self.target = target
        self.start, self.stop = layout.whole_panels(*covering_rows(target._geometry, layout))
        rows = weight.unpack(self.start, self.stop, target._dtype, Use.COPY)
        logical = rows.t().contiguous() if layout.transposed else rows
        self.rows = logical.t() if layout.transposed else logical
        self.view = view_in(logical, self.start, target)

    def store(self) -> None:
        if self.view.shape != self.target.shape:
            raise FormatError(f"{self.target._weight.record.name} cannot be resized by out=.")
        if self.start < self.stop:
            self.target._weight.write(self.start, self.stop, self._rows, self.rows.dtype, edit=True)

    def _rows(self, start: int, stop: int) -> torch.Tensor:
        return self.rows[start - self.start : stop - self.start]


def _targets(written: list[tuple[int, str]], args: Any, kwargs: Any) -> list[WeightTensor]:
    found: list[Any] = []
    for index, name in written:
        value = args[index] if index < len(args) else kwargs.get(name)
        found += value if isinstance(value, (list, tuple)) else [value]
    return [value for value in found if isinstance(value, WeightTensor)]


def _refuse_plain_target(target: torch.Tensor, source: torch.Tensor) -> None:
    """torch would give the plain tensor our null address, and crash at its next use."""
    if isinstance(source, WeightTensor) and type(target) in (torch.Tensor, torch.nn.Parameter):
        raise FormatError(
            "A plain tensor's data cannot be a stored weight. Assign weight.dequantize() instead."
        )


_guard = on_data_assignment(_refuse_plain_target)
