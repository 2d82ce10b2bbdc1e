"""How the values of a lazy tensor are found: a small tree over stored bytes.

An expression can produce any box of its elements, one `range` a dimension, by asking its children
for boxes. So a slice of a transposed stack of experts costs that slice and a piece of scratch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from torch_tiers._base.units import MiB
from torch_tiers.storage import Extent, pages

PIECE_BYTES = 2 * MiB

Shape = tuple[int, ...]
Box = tuple[range, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def sizes(box: Box) -> Shape:
    return tuple(map(len, box))


@functools.lru_cache(256)
def shared(shape: Shape) -> Shape:
    """One tuple for all equal ones. A checkpoint may have 100,000 tensors in a few shapes."""
    return shape


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return shared(tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))))


def with_range(box: Box, dim: int, indices: range) -> Box:
    return (*box[:dim], indices, *box[dim + 1 :])


def pieces(box: Box, limit: int) -> Iterator[Box]:
    """Cuts `box`, in row-major order, into boxes of at most `limit` elements."""
    if math.prod(sizes(box)) <= limit:
        yield box
        return
    dim = next(dim for dim, indices in enumerate(box) if len(indices) > 1)
    step = max(1, limit // math.prod(sizes(box[dim + 1 :])))
    for start in range(0, len(box[dim]), step):
        yield from pieces(with_range(box, dim, box[dim][start : start + step]), limit)


def _cut(box: Box, out: torch.Tensor, dim: int, step: int) -> Iterator[tuple[Box, torch.Tensor]]:
    for start in range(0, len(box[dim]), step):
        part = box[dim][start : start + step]
        yield with_range(box, dim, part), out.narrow(dim, start, len(part))


def _empty(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Scratch that goes back to the operating system when it dies."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return pages(nbytes).view(dtype).view(shape)


@dataclass(frozen=True, slots=True)
class Expression:
    """`dtype` is that of the stored values. No box given to `fill` or `direct` is empty."""

    shape: Shape
    dtype: torch.dtype

    def fill(self, box: Box, out: torch.Tensor) -> None:
        """Writes the box into `out`, which has its sizes, and any strides and dtype."""
        raise NotImplementedError

    def direct(self, box: Box) -> torch.Tensor | None:
        """The box as a contiguous tensor, where that takes no copy."""
        return None

    def read(self, box: Box, dtype: torch.dtype) -> torch.Tensor:
        """The box as a contiguous tensor of `dtype`."""
        if not all(box):
            return _empty(sizes(box), dtype)
        if dtype == self.dtype and (found := self.direct(box)) is not None:
            return found
        out = _empty(sizes(box), dtype)
        self.fill(box, out)
        return out


@dataclass(frozen=True, slots=True)
class Stored(Expression):
    """A strided tensor in a file. `strides` and `offset` count elements."""

    extent: Extent
    strides: Shape
    offset: int = 0

    def fill(self, box: Box, out: torch.Tensor) -> None:
        steps, count = self._layout(box)
        limit = PIECE_BYTES // self.dtype.itemsize
        if count <= limit:
            out.copy_(self._span(box, count).as_strided(sizes(box), steps))
            return
        dim = max((dim for dim in range(len(box)) if len(box[dim]) > 1), key=steps.__getitem__)
        step = min(max(1, limit // steps[dim]), len(box[dim]) - 1)
        for part, target in _cut(box, out, dim, step):
            self.fill(part, target)

    def direct(self, box: Box) -> torch.Tensor | None:
        steps, count = self._layout(box)
        layout = zip(box, steps, contiguous_strides(sizes(box)), strict=True)
        if all(len(indices) == 1 or step == wanted for indices, step, wanted in layout):
            return self._span(box, count).view(sizes(box))
        return None

    def _layout(self, box: Box) -> tuple[Shape, int]:
        """The box's strides in the file, and the elements from its first to its last."""
        steps = tuple(r.step * stride for r, stride in zip(box, self.strides, strict=True))
        return steps, 1 + sum((len(r) - 1) * step for r, step in zip(box, steps, strict=True))

    def _span(self, box: Box, count: int) -> torch.Tensor:
        itemsize = self.dtype.itemsize
        first = self.offset + sum(r.start * s for r, s in zip(box, self.strides, strict=True))
        return self.extent.read(first * itemsize, (first + count) * itemsize).view(self.dtype)


@dataclass(frozen=True, eq=False, slots=True)
class Computed(Expression):
    """A tensor whose rows come from a function."""

    rows: Callable[[int, int], torch.Tensor]
    payload: object = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Computed) or self.shape != other.shape:
            return False
        return self is other or (self.payload is not None and self.payload is other.payload)

    def fill(self, box: Box, out: torch.Tensor) -> None:
        if not box:
            out.copy_(self.rows(0, 1).reshape(()))
            return
        stride_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize * box[0].step
        within = [slice(r.start, r.stop, r.step) for r in box[1:]]
        for (indices, *_), target in _cut(box, out, 0, max(1, PIECE_BYTES // stride_bytes)):
            rows = self.rows(indices[0], indices[-1] + 1).reshape(-1, *self.shape[1:])
            target.copy_(rows[(slice(None, None, indices.step), *within)])


@dataclass(frozen=True, slots=True)
class Sliced(Expression):
    source: Expression
    kept: Box

    def fill(self, box: Box, out: torch.Tensor) -> None:
        self.source.fill(self._inner(box), out)

    def direct(self, box: Box) -> torch.Tensor | None:
        return self.source.direct(self._inner(box))

    def _inner(self, box: Box) -> Box:
        return tuple(k[r.start : r.stop : r.step] for k, r in zip(self.kept, box, strict=True))


@dataclass(frozen=True, slots=True)
class Permuted(Expression):
    source: Expression
    dims: Shape

    def fill(self, box: Box, out: torch.Tensor) -> None:
        inverse = [self.dims.index(dim) for dim in range(len(box))]
        self.source.fill(tuple(box[dim] for dim in inverse), out.permute(inverse))


@dataclass(frozen=True, slots=True)
class Expanded(Expression):
    """Repeats the dimensions of size 1 in a source of the same rank."""

    source: Expression

    def fill(self, box: Box, out: torch.Tensor) -> None:
        for dim, size in enumerate(self.source.shape):
            if size == 1 and box[dim] != range(1):
                first = out.narrow(dim, 0, 1)
                self.fill(with_range(box, dim, range(1)), first)
                for index in range(1, len(box[dim])):
                    out.narrow(dim, index, 1).copy_(first)
                return
        self.source.fill(box, out)


@dataclass(frozen=True, slots=True)
class Joined(Expression):
    parts: tuple[Expression, ...]
    dim: int

    def fill(self, box: Box, out: torch.Tensor) -> None:
        done = 0
        for part, inner in self._overlaps(box):
            part.fill(inner, out.narrow(self.dim, done, len(inner[self.dim])))
            done += len(inner[self.dim])

    def direct(self, box: Box) -> torch.Tensor | None:
        (part, inner), *others = self._overlaps(box)
        return None if others or part.dtype != self.dtype else part.direct(inner)

    def _overlaps(self, box: Box) -> Iterator[tuple[Expression, Box]]:
        left = box[self.dim]
        for part in self.parts:
            size = part.shape[self.dim]
            if inside := range(left.start, min(left.stop, size), left.step):
                yield part, with_range(box, self.dim, inside)
            left = range(left.start + len(inside) * left.step - size, left.stop - size, left.step)


@dataclass(frozen=True, slots=True)
class Reshaped(Expression):
    """The source's elements, in row-major order, under another shape."""

    source: Expression

    def fill(self, box: Box, out: torch.Tensor) -> None:
        cover, strides, offset = self._cover(box)
        count = math.prod(sizes(cover))
        same_sizes = [n for n in sizes(cover) if n > 1] == [n for n in out.shape if n > 1]
        if count == out.numel() and (same_sizes or out.is_contiguous()):
            self.source.fill(cover, out.view(sizes(cover)))
        elif count * self.dtype.itemsize <= PIECE_BYTES:
            values = self.source.read(cover, self.dtype)
            out.copy_(values.as_strided(out.shape, strides, values.storage_offset() + offset))
        else:
            dim = next(dim for dim, indices in enumerate(box) if len(indices) > 1)
            for part, target in _cut(box, out, dim, (len(box[dim]) + 1) // 2):
                self.fill(part, target)

    def direct(self, box: Box) -> torch.Tensor | None:
        cover, _, _ = self._cover(box)
        exact = math.prod(sizes(cover)) == math.prod(sizes(box))
        found = self.source.direct(cover) if exact else None
        return None if found is None else found.view(sizes(box))

    def _cover(self, box: Box) -> tuple[Box, list[int], int]:
        """A box of the source that holds `box`, and the strides and offset of `box` within it."""
        cover = list(whole(self.source.shape))
        strides, offset, scale = [0] * len(box), 0, 1
        for ours, theirs in _matching_dims(self.shape, self.source.shape):
            first, last, unit = 0, 0, 1
            for dim in ours:
                first, last = first + box[dim][0] * unit, last + box[dim][-1] * unit
                strides[dim] = box[dim].step * unit * scale
                unit *= self.shape[dim]
            # The shortest run of this group that is a box: fixed indices, a range, whole rest.
            for dim in reversed(theirs):
                unit //= self.source.shape[dim]
                cover[dim] = range(first // unit, last // unit + 1)
                first, last = first % unit, last % unit
                if len(cover[dim]) > 1:
                    break
            offset += first * scale
            scale *= math.prod(len(cover[dim]) for dim in theirs)
        return tuple(cover), strides, offset


def _matching_dims(left: Shape, right: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The least groups of dimensions with equal products, last first, without those of size 1."""
    remaining = [[dim for dim, size in enumerate(shape) if size > 1] for shape in (left, right)]
    while remaining[0]:
        ours, theirs = [remaining[0].pop()], [remaining[1].pop()]
        while gap := math.prod(left[d] for d in ours) - math.prod(right[d] for d in theirs):
            if gap < 0:
                ours.append(remaining[0].pop())
            else:
                theirs.append(remaining[1].pop())
        yield ours, theirs


def sliced(source: Expression, dim: int, indices: range) -> Expression:
    kept = with_range(whole(source.shape), dim, indices)
    if kept == whole(source.shape):
        return source
    return Sliced(sizes(kept), source.dtype, source, kept)


def permuted(source: Expression, dims: Sequence[int]) -> Expression:
    if isinstance(source, Permuted):
        dims = [source.dims[dim] for dim in dims]
        source = source.source
    if list(dims) == sorted(dims):
        return source
    return Permuted(tuple(source.shape[dim] for dim in dims), source.dtype, source, tuple(dims))


def reshaped(source: Expression, shape: Sequence[int]) -> Expression:
    if isinstance(source, Reshaped):
        source = source.source
    wanted = shared(tuple(shape))
    return source if source.shape == wanted else Reshaped(wanted, source.dtype, source)
