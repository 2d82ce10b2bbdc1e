"""Where one handle's chunks are on disk."""

from __future__ import annotations

import itertools

import torch

from torch_tiers.memory import events
from torch_tiers.storage import READ_SLACK_BYTES, Allocate, Extent, Scratch, pages
from torch_tiers.storage.write_queue import WriteQueue
from torch_tiers.tiers.runtime.read_queue import Read, ReadQueue


class DiskCopy:
    """A chunk is in the read-only `source` until it is written, and in scratch space from then on.

    A chunk that is in neither has never been written, and reads as zeros.
    """

    def __init__(
        self, name: str, cuts: list[int], source: Extent | None, queue: ReadQueue, scratch: Scratch
    ) -> None:
        self.source = source
        self.rewritten: set[int] = set()
        """The chunks that are in scratch space."""
        self.name, self.cuts = name, cuts
        self._queue, self._scratch = queue, scratch
        self._claimed: Extent | None = None
        self.largest_bytes = max((b - a for a, b in itertools.pairwise(cuts)), default=0)

    @property
    def has_scratch(self) -> bool:
        return self._claimed is not None

    def extent(self, index: int) -> Extent | None:
        """All of the handle's range in the file that has this chunk."""
        return self._claimed if index in self.rewritten else self.source

    def load(self, index: int) -> torch.Tensor:
        """One chunk, in memory of its own that any other of the chunks could take over."""
        if self.extent(index) is None:
            return pages(self.cuts[index + 1] - self.cuts[index])
        return self.load_into(index, lambda _: pages(self.largest_bytes + READ_SLACK_BYTES))

    def load_into(self, index: int, allocate: Allocate) -> torch.Tensor:
        return self._load(index, self.cuts[index], self.cuts[index + 1], allocate)

    def load_whole(self) -> torch.Tensor:
        """All chunks in one piece, with one read if they are in one file."""
        count, nbytes = len(self.cuts) - 1, self.cuts[-1]
        if len(self.rewritten) in (0, count):
            return self._load(0, 0, nbytes, pages)
        whole = pages(nbytes)
        for index in range(count):
            whole[self.cuts[index] : self.cuts[index + 1]] = self.load(index)
        return whole

    def write(
        self, index: int, start: int, data: torch.Tensor, behind: WriteQueue | None = None
    ) -> None:
        """Writes bytes that lie within one chunk. The first write claims space for all."""
        if self._claimed is None:
            self._claimed = self._scratch.allocate(self.cuts[-1])
            self._claimed.expect_overwrites()
        low, high = self.cuts[index], self.cuts[index + 1]
        data = data.cpu()
        with events.span("write", self.name, bytes=data.numel()):
            if index not in self.rewritten and data.numel() < high - low and self.source:
                self._claimed.write(low, self.load(index))
            self._claimed.write(start, data, overwrites=index in self.rewritten, behind=behind)
        self.rewritten.add(index)

    def _load(self, index: int, start: int, stop: int, allocate: Allocate) -> torch.Tensor:
        if (extent := self.extent(index)) is not None:
            return self._queue.read(Read(self.name, extent, start, stop, allocate))
        zeros = allocate(stop - start)[: stop - start]
        return zeros if allocate is pages else zeros.zero_()
