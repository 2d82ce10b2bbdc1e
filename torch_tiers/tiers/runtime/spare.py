"""Memory that no pass needs, lent to weights that would be unpacked again at each use."""

from __future__ import annotations

import weakref

import torch

from torch_tiers.quant.blob import Blob
from torch_tiers.storage import pages


class Spare:
    """The copies are the first to go when memory is short. The group's lock guards this state."""

    def __init__(self) -> None:
        self._sizes: weakref.WeakKeyDictionary[Blob, int] = weakref.WeakKeyDictionary()
        self._limit_bytes = self._most_need_bytes = self._largest_input = 0
        self.nbytes = 0

    def learn(self, input_size: int, need_bytes: int) -> None:
        """A pass over so many elements has taken `need_bytes` beside the weights."""
        self._largest_input = max(self._largest_input, input_size)
        self._most_need_bytes = max(self._most_need_bytes, need_bytes)

    def begin_pass(self, input_size: int, beside_weights_bytes: int) -> None:
        """Lends half of what the passes so far have left, and nothing during a larger one."""
        is_known = input_size <= self._largest_input
        self._limit_bytes = max(beside_weights_bytes - self._most_need_bytes, 0) // 2 * is_known
        self.nbytes = sum(self._sizes.values())  # Some weights may have died.
        if self.nbytes > 3 * self._limit_bytes // 2:
            self.take_back()

    def keep(self, blob: Blob, values: torch.Tensor) -> None:
        self.drop(blob)
        if self.nbytes + values.nbytes <= self._limit_bytes:
            with torch.inference_mode(False):
                own = pages(values.nbytes).view(values.dtype).view(values.shape)
            blob.unpacked, self._sizes[blob] = own.copy_(values), values.nbytes
            self.nbytes += values.nbytes

    def drop(self, blob: Blob) -> None:
        blob.unpacked = None
        self.nbytes -= self._sizes.pop(blob, 0)

    def take_back(self) -> int:
        """Frees all copies and lends nothing until the next pass. Returns their bytes."""
        nbytes = sum(self._sizes.values())
        for blob in list(self._sizes):
            self.drop(blob)
        self.nbytes = self._limit_bytes = 0
        return nbytes
