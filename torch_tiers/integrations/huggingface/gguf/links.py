"""How a model's parameter is made from the tensors of a GGUF file, and the reverse."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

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
class Link:
    """One parameter. Its steps are listed from the file to the model."""

    names: tuple[str, ...]
    """The file's tensors, whose rows follow one another in the parameter."""
    is_interleaved: bool = False
    """Whether their rows take turns instead."""
    rows: Swap | None = None
    cols: Swap | None = None
    transposed: bool = False
    unit_dim: int | None = None
    """A dimension of size 1 that only the parameter has."""
    to_model: Callable[[Tensor], Tensor] | None = None
    to_file: Callable[[Tensor], Tensor] | None = None
    """These two act on each value of a vector."""
    is_matrix: bool = True
    """The rows of a vector, or of a stack of vectors, are its single values."""
    is_packable: bool = True
    """llama.cpp wants all others in float32."""

    def in_block(self, index: int) -> Link:
        return replace(self, names=tuple(f"blk.{index}.{name}" for name in self.names))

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

    def file_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """That of each of the file's tensors, for a parameter of this shape."""
        sizes = [size for dim, size in enumerate(shape) if dim != self.unit_dim]
        if self.transposed:
            sizes[-2:] = sizes[-1], sizes[-2]
        sizes[-2 if self.is_matrix else -1] //= len(self.names)
        return tuple(sizes)

    def file_rows(self, shape: Sequence[int]) -> Tensor:
        """Where each row of the parameter goes, counting through the file's tensors in turn."""
        each = self.file_shape(shape)[: -1 if self.is_matrix else None]
        numbers = torch.arange(len(self.names) * math.prod(each), dtype=torch.int32, device="cpu")
        return self._joined(numbers.view(-1, *each).unbind(), -1).flatten()

    def _part(self, checkpoint: GgufCheckpoint, name: str) -> Tensor:
        if self.cols is None:
            tensor: Any = checkpoint.tensor(name)
            # llama.cpp's converter keeps the dimension of size 1, and its quantizer drops it.
            return tensor if self.unit_dim is None else tensor.squeeze(self.unit_dim)
        run = self.cols.run(checkpoint.tensors[name].shape[-1])
        return checkpoint.tensor(name, run, self.cols)

    def _joined(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        if self.is_interleaved:
            tensor = torch.stack(list(parts), dim).flatten(dim - 1, dim)
        else:
            tensor = torch.cat(list(parts), dim) if len(parts) > 1 else parts[0]
        return tensor if self.rows is None else self.rows(tensor, dim)


def _mapped(vector: Tensor, change: Callable[[Tensor], Tensor]) -> LazyTensor:
    assert isinstance(vector, LazyTensor)
    return LazyTensor.from_rows(
        vector.shape, torch.float32, lambda start, stop: change(vector.rows(start, stop).float())
    )
