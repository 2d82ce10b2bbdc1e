"""Hands a pickled weight's bytes to a process that is being spawned.

torch would put each tensor in shared memory, which takes a descriptor for each and RAM for all,
and it expects the tensor to outlive the pickling. These go through one unnamed file instead,
or on Windows, whose child reads the pickle while it is written, in the pickle itself.
"""

from __future__ import annotations

import mmap
import os
import weakref
from multiprocessing import context, reduction
from typing import Any

import torch

from torch_tiers._base.paths import cache_folder
from torch_tiers._base.system import system
from torch_tiers._base.units import round_up
from torch_tiers.storage.buffers import bytes_of
from torch_tiers.storage.direct import BLOCK_BYTES
from torch_tiers.storage.scratch import unnamed_file


class _Parcel:
    """The file for one child. It is pickled once, and the child maps it when it is complete."""

    def __init__(self) -> None:
        self.file, self.nbytes = unnamed_file(cache_folder()), 0

    def __reduce__(self) -> Any:
        return _map, (reduction.DupFd(self.file.fileno()),)


class _Slice:
    def __init__(self, parcel: _Parcel, tensor: torch.Tensor) -> None:
        self._arguments = parcel, parcel.nbytes, tensor.shape, tensor.dtype
        span = round_up(tensor.nbytes, BLOCK_BYTES)
        parcel.file.truncate(parcel.nbytes + span)
        parcel.file.write(parcel.nbytes, _bytes(tensor))
        parcel.nbytes += span

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _tensor, self._arguments


class _Inline:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._arguments = bytearray(_bytes(tensor)), 0, tensor.shape, tensor.dtype

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _tensor, self._arguments


_parcels: weakref.WeakKeyDictionary[Any, _Parcel] = weakref.WeakKeyDictionary()


def picklable(tensor: torch.Tensor) -> Any:
    """What to pickle in place of a tensor that was made only to be pickled."""
    child = context.get_spawning_popen()
    if child is None or not tensor.is_cpu or not tensor.numel():
        return tensor
    if not system.passes_descriptors:
        return _Inline(tensor.detach())
    if child not in _parcels:
        _parcels[child] = _Parcel()
    return _Slice(_parcels[child], tensor.detach())


def _bytes(tensor: torch.Tensor) -> memoryview:
    return bytes_of(tensor.contiguous().view(-1).view(torch.uint8))


def _map(duplicate: Any) -> mmap.mmap:
    with os.fdopen(duplicate.detach(), "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _tensor(data: Any, offset: int, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype, count=shape.numel(), offset=offset).view(shape)
