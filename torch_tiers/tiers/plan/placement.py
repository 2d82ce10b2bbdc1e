"""The terms of placement: tiers, the items that go on them, and the chunks they are cut into."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch_tiers._base.units import format_size


class Tier(enum.IntEnum):
    GPU = 0
    RAM = 1
    DISK = 2

    def __str__(self) -> str:
        return self.name.lower()


class Kind(enum.IntEnum):
    """How an item is used. An earlier kind saves more reads for each byte that is resident."""

    DENSE = 0
    """Read whole in every pass."""
    STATE = 1
    """A gradient or an optimizer's moment."""
    ROUTED = 2
    """A stack, of which a pass reads the slices that the data picks."""
    TABLE = 3
    """An embedding, of which a pass reads a few rows."""


@dataclass(frozen=True)
class Item:
    """A run of bytes to be placed, which may be cut at any multiple of `granule_bytes`."""

    nbytes: int
    granule_bytes: int
    kind: Kind = Kind.DENSE
    slice_bytes: int = 0
    """The size of a stack's slices. No chunk spans two of them."""
    has_product: bool = True
    """Whether its format is multiplied as it is stored."""
    unpacked_granule_bytes: int = 0
    """If its chunks are unpacked whole, what a granule then takes. They are cut to suit that."""
    uses: int = 1
    """How often a pass comes to it, which is more than once in a block that is looped over."""

    @property
    def slices(self) -> int:
        """How many slices a stack has, and 0 for any other item."""
        return self.nbytes // self.slice_bytes if self.slice_bytes else 0

    def cuts(self, chunk_bytes: int, *also: int) -> list[int]:
        """The offsets at which chunks of about equal size begin, and the end."""
        step = self.slice_bytes or max(self.nbytes, 1)
        edges = sorted({*range(0, self.nbytes, step), *also, self.nbytes})
        most_granules = max(chunk_bytes // max(self.granule_bytes, self.unpacked_granule_bytes), 1)
        cuts = []
        for start, stop in itertools.pairwise(edges):
            granules = -((start - stop) // self.granule_bytes)
            count = -(-granules // most_granules)
            cuts += [start + granules * i // count * self.granule_bytes for i in range(count)]
        return [*cuts, self.nbytes]


class TierBytes(NamedTuple):
    """A size for each of the two tiers in memory. A `Tier` indexes it."""

    gpu_bytes: int
    ram_bytes: int

    def replacing(self, tier: Tier, nbytes: int) -> TierBytes:
        return self._replace(**{f"{tier}_bytes": nbytes})


class Unit(NamedTuple):
    """Neighbouring chunks of one item, which are placed together."""

    item: int
    chunks: range
    nbytes: int
    kind: Kind
    heat: float = 0.0
    """How often and how lately it was used, where use depends on the data."""


def spell_tiers(sizes: Iterable[int]) -> str:
    """Such as `1.0 GiB in RAM, 3.0 GiB on disk`, from the bytes on each tier."""
    pairs = zip(sizes, ("on the GPU", "in RAM", "on disk"), strict=True)
    return ", ".join(f"{format_size(nbytes)} {place}" for nbytes, place in pairs if nbytes)


def tier_totals(cuts: list[list[int]], tiers: list[list[Tier]]) -> dict[Tier, int]:
    """The bytes on each tier, given the cuts of some items and the tier of each chunk."""
    totals = dict.fromkeys(Tier, 0)
    for offsets, places in zip(cuts, tiers, strict=True):
        for index, tier in enumerate(places):
            totals[tier] += offsets[index + 1] - offsets[index]
    return totals
