"""Gradients and moments that live on the tiers, beside their weight and under its budget."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from torch_tiers._base.torch_private import Op, without_subclass_functions
from torch_tiers.quant.blob import Blob, MemoryBlob, Use
from torch_tiers.quant.codecs import FLOAT_FORMATS, Codec, Loss
from torch_tiers.quant.geometry import Geometry
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.tensor import WeightTensor, rows_of, whole_weight, wrap
from torch_tiers.quant.weight import Record, Weight
from torch_tiers.storage.direct import BLOCK_BYTES
from torch_tiers.tiers.plan.placement import Item, Kind, Tier
from torch_tiers.tiers.runtime.handle import Handle
from torch_tiers.tiers.runtime.store import prefetch

aten = torch.ops.aten


class State(Weight):
    """Floats that remember their norm, so that clipping need not read them again."""

    norm: float | None = None

    def write(self, *args: Any, **kwargs: Any) -> None:
        self.norm = None
        super().write(*args, **kwargs)


class StateTensor(WeightTensor):
    """A gradient or a moment. Accumulating, scaling and norms take it a piece at a time."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Op, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with without_subclass_functions():
            if func in _HANDLERS and isinstance(state := float_weight(args[0]), State):
                result = _HANDLERS[func](func, state, *args, **(kwargs or {}))
                if result is not NotImplemented:
                    return result
        return super().__torch_dispatch__(func, types, args, kwargs)


def float_weight(tensor: torch.Tensor) -> Weight | None:
    """The weight behind a tensor that is stored whole, as floats that may change."""
    weight = whole_weight(tensor)
    return None if weight is None or weight.fixed else weight


def as_weight(tensor: torch.Tensor) -> Weight:
    """The weight behind a tensor of ours, or one over the memory of a plain contiguous tensor."""
    if (weight := whole_weight(tensor)) is not None:
        return weight
    layout = Layout.of(tensor.shape, FLOAT_FORMATS[tensor.dtype])
    blob = MemoryBlob(tensor.detach().view(-1).view(torch.uint8), layout.panel_bytes)
    return Weight(layout, blob, Record("a parameter", layout.nbytes), fixed=False)


def new_state(weight: Weight, format: Codec, role: str, spare: Blob | None = None) -> WeightTensor:
    """An unwritten tensor of the weight's shape, in `spare` if nothing else has that now."""
    layout = Layout.of(weight.layout.shape, format)
    dtype = format.dtype or torch.float32
    name, home = f"{role} of {weight.record.name}", weight.blob
    is_free = spare is not None and not spare.owners and spare.pool is home.pool
    if spare is not None and is_free and spare.nbytes == layout.nbytes:
        blob = spare
    elif isinstance(home, Handle):
        item = Item(layout.nbytes, layout.panel_bytes, Kind.STATE)
        item = dataclasses.replace(item, unpacked_granule_bytes=layout.cols * dtype.itemsize)
        blob = home.store.allocate(name, item, home.position)
    else:
        blob = home.like(layout.nbytes, layout.panel_bytes)
    record = Record(name, math.prod(layout.shape) * dtype.itemsize)
    if format.packed:
        return wrap(Weight(layout, blob, record, fixed=True), dtype)
    state = State(layout, blob, record, fixed=False)
    return StateTensor(state.key, layout, Geometry.whole(layout.shape), dtype, blob.device)


def stored_copy(
    values: torch.Tensor,
    weight: Weight,
    format: Codec,
    role: str,
    spare: Blob | None = None,
    *,
    is_behind: bool = False,
) -> WeightTensor:
    """`values`, which may be of any class, put beside `weight` a piece at a time."""
    tensor = new_state(weight, format, role, spare)
    state, rows, source = tensor._weight, rows_of(values, tensor._layout), whole_weight(values)
    pieces = ((a, rows(a, b).to(state.blob.device, tensor.dtype)) for a, b in row_spans(state))
    if not format.packed:
        _fill(state, pieces)
        if not is_behind:
            finish_writes([state])
    elif source is not None and source.layout == state.layout:
        state.take(source)
    else:
        for row, floats in pieces:
            put(state, row, format.encode(floats, Loss()))
    return tensor


def row_spans(weight: Weight) -> list[tuple[int, int]]:
    """Runs of rows that are worth one read each: the chunks, where there are any."""
    layout, blob = weight.layout, weight.blob
    if isinstance(blob, Handle):
        cuts = [offset // layout.panel_bytes for offset in blob.cuts]
    else:
        cuts = [*range(0, layout.rows, layout.tile_rows), layout.rows]
    return list(itertools.pairwise(cuts))


def announce(ranges: Sequence[tuple[Weight, int, int]]) -> None:
    """Starts to read these runs of rows, which this thread will fetch in this order."""
    prefetch(((w.blob, *w.layout.byte_range(start, stop)) for w, start, stop in ranges), Use.COPY)


def fetch(weight: Weight, start: int, stop: int) -> torch.Tensor:
    """Rows as they are stored, and not always a copy: whoever edits them must `put` them."""
    return _joined(weight, [data for _, _, data in weight.pieces(start, stop, Use.COPY)])


def fetch_soon(weight: Weight, start: int, stop: int) -> Callable[[], torch.Tensor]:
    """Starts a `fetch` on the CPU, beside the weights that are read ahead. The result ends it."""
    blob, span = weight.blob, weight.layout.byte_range(start, stop)
    if not isinstance(blob, Handle) or blob.resident is not None:
        return lambda: fetch(weight, start, stop)
    parts = blob.read_soon(*span)
    return lambda: _joined(weight, [x.result() if isinstance(x, Future) else x for x in parts])


def _joined(weight: Weight, parts: list[torch.Tensor]) -> torch.Tensor:
    """Floats as rows, and a packed format as bytes."""
    data = parts[0] if len(parts) == 1 else torch.cat(parts)
    return data if weight.layout.format.packed else weight.layout.as_floats(data)


def put(weight: Weight, start: int, rows: torch.Tensor) -> None:
    """Stores rows such as `fetch` gives, in a weight that `make_writable` has seen."""
    offset = start * weight.layout.panel_bytes
    weight.blob.write(offset, rows.contiguous().view(-1).view(torch.uint8))
    weight.version += 1


def put_behind(weight: Weight, start: int, rows: torch.Tensor, *, copies: bool = False) -> None:
    """As `put`, without waiting for the disk. Unless it `copies` them, `rows` must not change."""
    blob, offset = weight.blob, start * weight.layout.panel_bytes
    data = rows.contiguous().view(-1).view(torch.uint8)
    if not isinstance(blob, Handle) or not data.is_cpu or blob.resident is not None:
        put(weight, start, rows)
        return
    if copies:
        # The disk takes memory that lies in its pages as the bytes will in their blocks.
        skew, nbytes = offset % BLOCK_BYTES, data.numel()
        data = blob.pool.empty(skew + nbytes, torch.uint8)[skew:].copy_(data)
    blob.write_behind(offset, data)
    weight.version += 1


def finish_writes(weights: Iterable[Weight]) -> None:
    """Waits until the disk has all that was put behind under the budgets of these weights."""
    for weight in weights:
        if isinstance(weight.blob, Handle):
            weight.blob.finish_writes()


def make_writable(weight: Weight, dtype: torch.dtype, *, is_new: bool = False) -> None:
    """Gives it a blob of its own that is wide enough for `dtype`, and its space on the disk."""
    blob, stored_dtype = weight.blob, weight.layout.format.dtype
    is_wide = stored_dtype is None or torch.promote_types(stored_dtype, dtype) == stored_dtype
    if is_wide and len(blob.owners) == 1 and blob.source is None and not is_new:
        return
    # Writing any one row does all three, provided that it is a row on the disk.
    row = 0
    if isinstance(blob, Handle) and Tier.DISK in blob.tiers:
        row = blob.cuts[blob.tiers.index(Tier.DISK)] // weight.layout.panel_bytes
    values = fetch(weight, row, row + 1).clone()
    if stored_dtype is None:
        weight._own_blob()
        put(weight, row, values)
    else:
        weight.write(row, row + 1, lambda start, stop: values, dtype)


def norm_of(values: torch.Tensor) -> torch.Tensor:
    """The L2 norm. That of finite half floats need not be a finite half float."""
    return torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))


def stored_norm(state: State) -> float:
    if state.norm is None:
        state.norm = math.hypot(*(float(norm_of(rows)) for _, rows in _pieces(state)))
    return state.norm


def _pieces(state: Weight) -> Iterator[tuple[int, torch.Tensor]]:
    for row, _, data in state.pieces(0, state.layout.rows, Use.COPY):
        yield row, state.layout.as_floats(data)


def _fill(state: Weight, pieces: Iterator[tuple[int, torch.Tensor]]) -> None:
    assert isinstance(state, State)
    state.norm, norms = None, []
    for row, rows in pieces:
        norms.append(float(norm_of(rows)))
        put_behind(state, row, rows, copies=True)
    state.norm = math.hypot(*norms)


def _edit(op: Op, state: State, tensor: StateTensor, *args: Any, **kwargs: Any) -> Any:
    """An elementwise op in place, whose other operands are numbers or of the same shape."""
    operands = [each for each in args if isinstance(each, torch.Tensor) and each.ndim]
    if state.layout.format.dtype != tensor.dtype or any(
        each.shape != tensor.shape or each.layout != torch.strided for each in operands
    ):
        return NotImplemented
    # `clip_grad_norm_` multiplies also where it has nothing to clip.
    if op.overloadpacket is aten.mul_ and not operands and args[0] == 1:
        return tensor
    readers = {id(each): rows_of(each, state.layout) for each in operands}

    def edited(row: int, rows: torch.Tensor) -> tuple[int, torch.Tensor]:
        parts = (readers[id(a)](row, row + len(rows)) if id(a) in readers else a for a in args)
        return row, op(rows, *parts, **kwargs)

    make_writable(state, tensor.dtype)
    _fill(state, (edited(*piece) for piece in _pieces(state)))
    return tensor


def _vector_norm(
    op: Op,
    state: State,
    tensor: StateTensor,
    order: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    if dim is not None or keepdim or order <= 0:
        return NotImplemented
    dtype = dtype or tensor.dtype
    if order == 2:
        return torch.tensor(stored_norm(state), dtype=dtype, device=tensor.device)
    wide = torch.promote_types(dtype, torch.float32)
    norms = [op(rows, order, dtype=wide) for _, rows in _pieces(state)]
    return op(torch.stack(norms), order).to(dtype)


_HANDLERS: dict[Op, Callable[..., Any]] = {
    aten.linalg_vector_norm.default: _vector_norm,
    **dict.fromkeys(
        (aten.zero_.default, aten.clamp_.default, aten.clamp_min_.default, aten.clamp_max_.default),
        _edit,
    ),
    **{
        overload: _edit
        for packet in (aten.add_, aten.sub_, aten.mul_, aten.div_)
        for overload in (packet.Tensor, packet.Scalar)
    },
}
