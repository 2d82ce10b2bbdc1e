"""Placement policies: pure functions from sizes and limits to the tier of every chunk."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch_tiers._base.units import KiB
from torch_tiers.errors import BudgetError, TiersError
from torch_tiers.quant.codecs.base import FEW_TOKENS
from torch_tiers.tiers.plan.placement import Item, Kind, Tier, TierBytes, Unit
from torch_tiers.tiers.plan.rates import Rates

_GOLDEN = 0.6180339887498949
# A weight of up to this many chunks is placed whole, so that one call multiplies it.
_WHOLE_CHUNKS = 4
_SMALL_BYTES = 64 * KiB

Heat = Mapping[int, Sequence[float]]
"""By the index of an item, the heat of each of its chunks."""


class Policy:
    """Fills the GPU, then RAM, then the disk.

    To add a policy, write a frozen dataclass that overrides any of the six steps below, and
    export it. `_place` runs the steps. It is called again whenever a limit changes, so the
    steps read nothing but their arguments and the policy's fields.
    """

    _needs_gpu: ClassVar[bool] = False
    _follows_use: ClassVar[bool] = False
    """Whether slices of stacks are placed anew as their heat changes."""

    def _limits(self, limits: TierBytes, budgets: TierBytes) -> TierBytes:
        """What weights may take on each tier, given the most that the budgets leave them."""
        return limits

    def _cuts(self, item: Item, chunk_bytes: int) -> list[int]:
        """The offsets at which an item's chunks begin, and its end."""
        return item.cuts(chunk_bytes)

    def _units(self, index: int, item: Item, cuts: list[int], heat: Heat) -> Iterator[Unit]:
        """The runs of an item's chunks that are placed together. By default, all are one."""
        yield Unit(index, range(len(cuts) - 1), item.nbytes, item.kind)

    def _ranked(self, units: list[Unit]) -> list[Unit]:
        """The order in which units get a place. By default the module's, with state last."""
        return sorted(units, key=lambda unit: unit.kind is Kind.STATE)

    def _highest(self, unit: Unit) -> Tier:
        """The fastest tier that a unit may take."""
        return Tier.GPU

    def _cpu_tokens(self, item: Item, rates: Rates) -> int:
        """For up to so many tokens, the CPU multiplies what the GPU does not hold of an item."""
        return 0

    def _place(
        self, items: Sequence[Item], cuts: Sequence[list[int]], limits: TierBytes, heat: Heat
    ) -> list[list[Tier]]:
        units = [u for i, item in enumerate(items) for u in self._units(i, item, cuts[i], heat)]
        tiers = [[Tier.DISK] * (len(offsets) - 1) for offsets in cuts]
        left = list(limits)
        for unit in self._ranked(units):
            for tier in (Tier.GPU, Tier.RAM)[self._highest(unit) :]:
                if unit.nbytes <= left[tier]:
                    left[tier] -= unit.nbytes
                    tiers[unit.item][unit.chunks.start : unit.chunks.stop] = [tier] * len(
                        unit.chunks
                    )
                    break
        return tiers


@dataclass(frozen=True)
class Smart(Policy):
    """Keeps resident what saves the most reads. This is the default.

    Weights that every pass reads are spread evenly over the depth, so that reads overlap compute.
    Experts are kept by how often and how lately they were used, and embeddings come last.
    Beside a GPU, the CPU multiplies the experts in RAM if that should be faster than sending them.
    """

    _follows_use: ClassVar[bool] = True

    def _units(self, index: int, item: Item, cuts: list[int], heat: Heat) -> Iterator[Unit]:
        def worth(warmth: float) -> float:
            """In a looped block, a resident chunk saves a read each time round."""
            return warmth * item.uses + (item.uses - 1)

        count = len(cuts) - 1
        if count <= _WHOLE_CHUNKS and item.kind is not Kind.ROUTED:
            yield Unit(index, range(count), item.nbytes, item.kind, worth(0.0))
            return
        for i, warmth in enumerate(heat.get(index) or [0.0] * count):
            yield Unit(index, range(i, i + 1), cuts[i + 1] - cuts[i], item.kind, worth(warmth))

    def _ranked(self, units: list[Unit]) -> list[Unit]:
        # Any first part of this order is evenly spread, so a lower limit only takes units away.
        def rank(i: int) -> tuple[Kind, float, bool, float]:
            unit = units[i]
            # An expert's matrices in two stacks stay together, since one device multiplies both.
            turn = unit.chunks.start if unit.kind is Kind.ROUTED else i
            return unit.kind, -unit.heat, unit.nbytes > _SMALL_BYTES, turn * _GOLDEN % 1

        return [units[i] for i in sorted(range(len(units)), key=rank)]

    def _cpu_tokens(self, item: Item, rates: Rates) -> int:
        # Experts cannot be sent ahead, since the router has only just picked them.
        if item.kind is not Kind.ROUTED or not item.has_product:
            return 0
        return rates.tokens_faster_on_cpu(item.slice_bytes or item.nbytes)


@dataclass(frozen=True)
class KeepOnGpu(Policy):
    """Keeps every weight on the GPU. A model that does not fit there is a `BudgetError`."""

    _needs_gpu: ClassVar[bool] = True


@dataclass(frozen=True)
class OffloadToRam(Policy):
    """Takes the weights in order, and spills each that would fill the GPU past `fraction`."""

    fraction: float = 0.8
    _needs_gpu: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _check_fraction("fraction", self.fraction)

    def _limits(self, limits: TierBytes, budgets: TierBytes) -> TierBytes:
        return TierBytes(
            min(limits.gpu_bytes, int(self.fraction * budgets.gpu_bytes)), limits.ram_bytes
        )


@dataclass(frozen=True)
class OffloadToDisk(Policy):
    """Takes the weights in order, and spills each that would fill RAM past `fraction`."""

    fraction: float = 0.8

    def __post_init__(self) -> None:
        _check_fraction("fraction", self.fraction)

    def _limits(self, limits: TierBytes, budgets: TierBytes) -> TierBytes:
        return TierBytes(
            limits.gpu_bytes, min(limits.ram_bytes, int(self.fraction * budgets.ram_bytes))
        )


@dataclass(frozen=True)
class Hybrid(Policy):
    """Keeps `gpu_fraction` of each weight's rows on the GPU, and the rest in RAM.

    For a few tokens each side multiplies its own rows. For more, the rest is streamed to the GPU.
    """

    gpu_fraction: float = 0.5
    _needs_gpu: ClassVar[bool] = True

    def __post_init__(self) -> None:
        _check_fraction("gpu_fraction", self.gpu_fraction)

    def _split(self, item: Item) -> int:
        granules = round(self.gpu_fraction * item.nbytes / item.granule_bytes)
        return min(granules * item.granule_bytes, item.nbytes)

    def _cuts(self, item: Item, chunk_bytes: int) -> list[int]:
        return item.cuts(chunk_bytes, self._split(item))

    def _units(self, index: int, item: Item, cuts: list[int], heat: Heat) -> Iterator[Unit]:
        split = self._split(item)
        middle = cuts.index(split)
        yield Unit(index, range(middle), split, item.kind, heat=1.0)
        yield Unit(index, range(middle, len(cuts) - 1), item.nbytes - split, item.kind)

    def _highest(self, unit: Unit) -> Tier:
        return Tier.GPU if unit.heat else Tier.RAM

    def _cpu_tokens(self, item: Item, rates: Rates) -> int:
        return FEW_TOKENS


def check_policy(policy: object, has_gpu: bool) -> Policy:
    """The policy that a caller named, or the default."""
    if policy is None:
        return Smart()
    if not isinstance(policy, Policy):
        raise TiersError(
            f"policy={policy!r} is not a policy. Pass Smart(), KeepOnGpu(), OffloadToRam(0.8), "
            "OffloadToDisk(0.8) or Hybrid(0.5)."
        )
    if policy._needs_gpu and not has_gpu:
        raise BudgetError(f"{policy} needs a GPU, and none is in use. Use Smart or OffloadToDisk.")
    return policy


def _check_fraction(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise BudgetError(f"{name}={value!r} is not a number from 0 to 1.")
