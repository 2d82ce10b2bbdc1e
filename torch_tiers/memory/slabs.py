"""Chunks on a GPU share allocations of the sizes that torch's caching allocator rounds least."""

from __future__ import annotations

import functools

import torch

from torch_tiers._base.units import MiB, round_up
from torch_tiers.memory.device_base import Device

_TOLERATED_WASTE = 0.02
_LARGEST_SLAB_BYTES = 64 * MiB


def _waste(nbytes: int) -> float:
    """What the allocator reserves beyond many requests of one size, as a share of them."""
    block_bytes = round_up(nbytes, 512)
    if block_bytes <= MiB:
        segment_bytes = 2 * MiB
    elif block_bytes < 10 * MiB:
        segment_bytes = 20 * MiB
    else:
        segment_bytes = round_up(block_bytes, 2 * MiB)
    return segment_bytes / (segment_bytes // block_bytes * nbytes) - 1


@functools.cache
def _chunks_per_slab(chunk_bytes: int, most_bytes: int) -> int:
    """The fewest that waste little, since all of a slab is copied when one of them leaves."""
    counts = range(1, max(most_bytes // chunk_bytes, 1) + 1)
    return min(counts, key=lambda count: max(_waste(count * chunk_bytes), _TOLERATED_WASTE))


class Slabs:
    """The allocations of one weight's chunks. Its owner's lock guards this state, and `held`.

    A slab is always full, so a chunk that leaves frees its bytes. No slot is used twice, so a
    reader's view stays right. Chunks that do not fill a slab are loose, in an allocation each.
    Repacking takes up to `spare_bytes` more for a moment.
    """

    def __init__(self, device: Device, spare_bytes: int) -> None:
        self._device, self._most_bytes = device, min(spare_bytes, _LARGEST_SLAB_BYTES)
        self._slabs: list[list[int]] = []
        self._loose: dict[int, list[int]] = {}
        """By the size of a chunk."""

    def add(self, held: dict[int, torch.Tensor], index: int) -> None:
        """Takes on a chunk that has an allocation of its own."""
        nbytes = held[index].numel()
        if (count := _chunks_per_slab(nbytes, self._most_bytes)) == 1:
            return
        loose = self._loose.setdefault(nbytes, [])
        loose.append(index)
        if len(loose) < count:
            return
        try:
            slab = self._device.allocate(count * nbytes)
        except torch.OutOfMemoryError:
            return  # Loose chunks serve as well, and weights must be able to leave a full GPU.
        with torch.inference_mode(False):
            slots = {i: slab[n * nbytes : (n + 1) * nbytes] for n, i in enumerate(loose[:count])}
        self._move(held, slots)
        self._slabs.append(list(slots))
        del loose[:count]

    def repack(self, held: dict[int, torch.Tensor]) -> None:
        """Frees each slab that a chunk has left. After an error, some chunks may be in RAM."""

        def staying(indices: list[int]) -> list[int]:
            return [index for index in indices if index in held and not held[index].is_cpu]

        self._loose = {nbytes: staying(loose) for nbytes, loose in self._loose.items()}
        slabs = [(staying(slab), len(slab)) for slab in self._slabs]
        self._slabs = [rest for rest, count in slabs if len(rest) == count]
        for rest in (rest for rest, count in slabs if 0 < len(rest) < count):
            self._loosen(held, rest)
            for index in rest:
                self.add(held, index)

    def clear(self) -> None:
        """Says that the chunks have all been given other memory."""
        self._slabs, self._loose = [], {}

    def _loosen(self, held: dict[int, torch.Tensor], indices: list[int]) -> None:
        try:
            self._move(held, self._allocations(held, indices))
        except torch.OutOfMemoryError:
            held.update({index: held[index].cpu() for index in indices})
        else:
            return
        # The slab is free now, and the traceback has let go of what was allocated beside it.
        self._move(held, self._allocations(held, indices))

    def _allocations(
        self, held: dict[int, torch.Tensor], indices: list[int]
    ) -> dict[int, torch.Tensor]:
        return {index: self._device.allocate(held[index].numel()) for index in indices}

    def _move(self, held: dict[int, torch.Tensor], targets: dict[int, torch.Tensor]) -> None:
        for index, target in targets.items():
            target.copy_(held[index])
        self._device.record().synchronize()  # A reader may be on another stream.
        held.update(targets)
