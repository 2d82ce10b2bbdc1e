"""How a model's parameter is made from the tensors of a GGUF file, and the reverse."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_tiers.checkpoints.gguf.reader import GgufCheckpoint
from torch_tiers.checkpoints.lazy_tensor import LazyTensor


@dataclass(frozen=True)
class Swap:
    """From `start` on, a dimension is seen as four `sizes`, whose middle two trade places."""

    sizes: tuple[int, int, int, int]
    start: int = 0

    def __call__(self, tensor: Tensor, dim: int = -1) -> Tensor:
        kept, moved = tensor.split([self.start, tensor.shape[dim] - self.start], dim)
        moved = moved.unflatten(dim, self.sizes).transpose(dim - 2, dim - 1).flatten(dim - 3, dim)
        return torch.cat([kept, moved], dim) if self.start else moved

    @property
    def inverse(self) -> Swap:
        outer, first, second, inner = self.sizes
        return replace(self, sizes=(outer, second, first, inner))

    def run(self, size: int) -> int:
        """How many neighbours stay together in a dimension of this size."""
        return size // -math.prod(self.sizes) if self.sizes[-1] < 0 else self.sizes[-1]


@dataclass(frozen=True)
class Deal:
    """A dimension has runs of these `sizes`. Each of the `groups` in turn gets its share of all."""

    sizes: tuple[int, ...]
    groups: int

    def __call__(self, tensor: Tensor, dim: int = -1) -> Tensor:
        runs = [
            run.unflatten(dim, (self.groups, -1)) for run in tensor.split(list(self.sizes), dim)
        ]
        return torch.cat(runs, dim).flatten(dim - 1, dim)


@dataclass(frozen=True)
class Link:
    """One parameter. Its steps are listed from the file to the model."""

    names: tuple[str, ...]
    """The file's tensors, whose rows follow one another in the parameter."""
    is_interleaved: bool = False
    """Whether their rows take turns instead."""
    shares: tuple[int, ...] | None = None
    """The rows of each, where they differ."""
    rows: Swap | Deal | None = None
    cols: Swap | None = None
    transposed: bool = False
    unit_dim: int | None = None
    """A dimension of size 1 that only the parameter has."""
    to_model: Callable[[Tensor], Tensor] | None = None
    to_file: Callable[[Tensor], Tensor] | None = None
    """These two keep the shape. The first sees a few of the file's rows at a time."""
    is_matrix: bool = True
    """The rows of a vector, or of a stack of vectors, are its single values."""
    is_packable: bool = True
    """llama.cpp wants all others in float32."""
    stored_shape: tuple[int, ...] | None = None
    """That of a file's tensor which folds a vector, or which has more rows than the parameter."""
    index: int | None = None
    """The parameter's place in a file's stack of that shape."""
    kept_rows: int | None = None
    """How many of the file's rows the parameter has, if it does not take them all."""
    is_integer: bool = False
    otherwise: Link | None = None
    """How other files have the same parameter."""

    def in_block(self, index: int) -> Link:
        names = tuple(f"blk.{index}.{name}" for name in self.names)
        return replace(
            self, names=names, otherwise=self.otherwise and self.otherwise.in_block(index)
        )

    def read(self, checkpoint: GgufCheckpoint) -> LazyTensor:
        """The parameter, not read yet. Raises `RuntimeError` or `IndexError` for wrong shapes."""
        parts = [self._part(checkpoint, name) for name in self.names]
        tensor = self._joined(parts, -2 if self.is_matrix else -1)
        if self.to_model is not None:
            tensor = _mapped(tensor, self.to_model)
        tensor = tensor.transpose(-1, -2) if self.transposed else tensor
        tensor = tensor if self.unit_dim is None else tensor.unsqueeze(self.unit_dim)
        assert isinstance(tensor, LazyTensor)
        return tensor

    def file_shapes(self, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """Those of the file's tensors, for a parameter of this shape."""
        if self.stored_shape is not None:
            return dict.fromkeys(self.names, self.stored_shape)
        return dict(zip(self.names, self._part_shapes(shape), strict=True))

    def file_cols(self, shape: Sequence[int]) -> int:
        return self._part_shapes(shape)[0][-1] if self.is_matrix else 1

    def file_rows(self, shape: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Where each row of the parameter goes, counting through the file's tensors in turn, and
        the count at which each of those starts."""
        parts, starts = [], [0]
        for each in self._part_shapes(shape):
            rows = each[: -1 if self.is_matrix else None]
            starts.append(starts[-1] + math.prod(rows))
            parts.append(torch.arange(*starts[-2:], dtype=torch.int32, device="cpu").view(rows))
        return self._joined(parts, -1).flatten() + (self.index or 0) * starts[-1], starts[:-1]

    @property
    def keeps_order(self) -> bool:
        """Whether the parameter's rows are those of one tensor, from its start."""
        return len(self.names) == 1 and self.rows is None and not self.index

    def _part_shapes(self, shape: Sequence[int]) -> list[tuple[int, ...]]:
        sizes = [size for dim, size in enumerate(shape) if dim != self.unit_dim]
        if self.transposed:
            sizes[-2:] = sizes[-1], sizes[-2]
        dim, count = len(sizes) - 1 - self.is_matrix, len(self.names)
        shares = self.shares or [sizes[dim] // count] * count
        return [(*sizes[:dim], rows, *sizes[dim + 1 :]) for rows in shares]

    def _part(self, checkpoint: GgufCheckpoint, name: str) -> Tensor:
        if self.cols is not None:
            run = self.cols.run(checkpoint.tensors[name].shape[-1])
            return checkpoint.tensor(name, run, self.cols)
        tensor: Tensor = checkpoint.tensor(name)
        if self.kept_rows is not None:
            return tensor[: self.kept_rows]
        if self.index is not None:
            return tensor.view(self.stored_shape or ())[self.index]
        if self.stored_shape is not None and not self.is_matrix:
            return tensor.flatten()
        # llama.cpp's converter keeps the dimension of size 1, and its quantizer drops it.
        return tensor if self.unit_dim is None else tensor.squeeze(self.unit_dim)

    def _joined(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        if self.is_interleaved:
            tensor = torch.stack(list(parts), dim).flatten(dim - 1, dim)
        else:
            tensor = torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]
        return tensor if self.rows is None else self.rows(tensor, dim)


@dataclass(frozen=True)
class Assembled(Link, abc.ABC):
    """A parameter that is written as pieces, one for each name, and not by its own rows."""

    @abc.abstractmethod
    def join(self, pieces: Sequence[Tensor]) -> Tensor: ...

    @abc.abstractmethod
    def cut(self, tensor: Tensor) -> Sequence[Tensor]: ...

    def read(self, checkpoint: GgufCheckpoint) -> LazyTensor:
        tensor = self.join([checkpoint.tensor(name) for name in self.names])
        assert isinstance(tensor, LazyTensor)
        return tensor

    def file_shapes(self, shape: Sequence[int]) -> dict[str, tuple[int, ...]]:
        pieces = self.cut(torch.empty(shape, device="meta"))
        return {name: tuple(x.shape) for name, x in zip(self.names, pieces, strict=True)}


class KeysAndValues(Assembled):
    """Latent attention's matrix from the latent to each head's key and then its value.

    A file has a stack for each, with `shares` rows a head. That of the keys is transposed, since
    llama.cpp multiplies the queries by it.
    """

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        return torch.cat([pieces[0].mT, pieces[1]], -2).flatten(0, -2)

    def cut(self, tensor: Tensor) -> Sequence[Tensor]:
        shares = list(self.shares or ())
        keys, values = tensor.unflatten(0, (-1, sum(shares))).split(shares, 1)
        return keys.mT, values


class Stacked(Assembled):
    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(pieces))

    def cut(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.unbind()


class Convolutions(Assembled):
    """Several with a kernel for each channel, as one. A file may add a dimension of size 1."""

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        return torch.cat([piece.reshape(-1, 1, piece.shape[-1]) for piece in pieces])

    def cut(self, tensor: Tensor) -> Sequence[Tensor]:
        return tensor.chunk(len(self.names))


def _mapped(vector: Tensor, change: Callable[[Tensor], Tensor]) -> LazyTensor:
    assert isinstance(vector, LazyTensor)
    return LazyTensor.from_rows(
        vector.shape, torch.float32, lambda start, stop: change(vector.rows(start, stop).float())
    )
