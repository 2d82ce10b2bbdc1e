"""Asks the policy where every chunk belongs, and takes it there. One mover serves all tiers."""

from __future__ import annotations

import dataclasses
import math
from collections import deque
from collections.abc import Sequence

from torch_tiers.memory.heap import trim_heap
from torch_tiers.storage import Scratch
from torch_tiers.tiers.plan.budget_split import BudgetSplit, split_budget
from torch_tiers.tiers.plan.placement import Kind, Tier, TierBytes, tier_totals
from torch_tiers.tiers.plan.policies import Heat
from torch_tiers.tiers.runtime.chunk_table import COOLING
from torch_tiers.tiers.runtime.handle import Handle, HandleGroup

# A move between passes stalls them, so an expert keeps its tier against one that is this much
# hotter. On Granite's routing that halves the moves, for at most 2% more misses.
_HEAT_OF_A_TIER = 3

Target = tuple[Handle, Sequence[Tier]]
"""A handle, and the tier that each of its chunks is to be on."""


class Mover:
    """Nothing else changes the tier of a chunk. The group's lock guards this state."""

    def __init__(self, split: BudgetSplit, group: HandleGroup, scratch: Scratch) -> None:
        self.split, self.group = split, group
        group.follows_use = split.budget.policy._follows_use
        self.weight_limits = split.weight_limits
        """What weights may take at present, which is less than planned under pressure."""
        self.planned_limits = split.weight_limits
        """What the plan leaves them beside the cache and the prompt of the moment."""
        self.favoured: frozenset[int] | None = None
        """The positions of the weights that get their places first, where models take turns."""
        self._scratch = scratch

    def settle(
        self, limit_bytes: int | None = None, tier: Tier = Tier.RAM, *, fill: bool = True
    ) -> None:
        """Places every chunk anew, with at most `limit_bytes` on `tier` if that is given.

        Without `fill`, what is on disk stays there.
        """
        with self.group.lock:
            if limit_bytes is not None:
                self.weight_limits = self.weight_limits.replacing(tier, max(limit_bytes, 0))
            self.group.queue.native_buffers = []  # What was streamed may now be resident.
            handles = self.group.in_order()
            try:
                self._rearrange(self._targets(handles), fill)
            finally:
                self.group.note_structure(handles)

    def place_new(self, handle: Handle) -> None:
        """Gives an unwritten handle what the others have left. On the CPU that is all or none."""
        limits, ledger = self.weight_limits, self.group.ledger
        left = TierBytes(*(limits[tier] - ledger[tier] for tier in (Tier.GPU, Tier.RAM)))
        if self.group.near is Tier.GPU:
            (tiers,) = self.split.budget.policy._place([handle.item], [handle.cuts], left, {})
        else:
            tiers = [Tier.RAM if handle.nbytes <= left.ram_bytes else Tier.DISK] * len(handle.tiers)
        self._rearrange([(handle, tiers)], fill=True)

    def replan(self, split: BudgetSplit) -> None:
        """Takes on other limits for the same items. Chunks and staging keep their sizes."""
        split.check()
        with self.group.lock:
            slot_bytes, slots = self.split.slot_bytes, self.split.slots
            self.split = dataclasses.replace(split, slot_bytes=slot_bytes, slots=slots)
            self.weight_limits = self.planned_limits = split.weight_limits
            self.settle()

    def follow_sizes(self) -> None:
        """Splits the budget again for the weights as they now are. No limit rises by it."""
        with self.group.lock:
            self.group.has_new_sizes, old = False, self.split
            items = tuple(h.item for h in self.group.in_order() if h.item.kind is not Kind.STATE)
            split = split_budget(dataclasses.replace(old.needs, items=items), old.budget)
            self.split = dataclasses.replace(split, slot_bytes=old.slot_bytes, slots=old.slots)
            self.weight_limits = TierBytes(*map(min, self.weight_limits, split.weight_limits))
            self.planned_limits = split.weight_limits
            self.settle()

    def follow_use(self, passes: int) -> None:
        """Does for `passes` of the ordinary path what a native call does at each token.

        The hottest experts take the places of the coldest, and all cool.
        """
        if self.group.has_misses and self.group.follows_use:
            self.group.has_misses = False
            self.settle()
            for handle in self.group.in_order():
                handle.table.change_heat(left=COOLING**passes)

    def _targets(self, handles: list[Handle]) -> list[Target]:
        """Weights that are not favoured stay in memory where there is room, and are not read."""
        if self.favoured is None:
            return self._placed(handles, self.weight_limits)
        first = self._placed(
            [h for h in handles if h.position in self.favoured], self.weight_limits
        )
        taken = tier_totals([h.cuts for h, _ in first], [list(tiers) for _, tiers in first])
        left = TierBytes(*(self.weight_limits[tier] - taken[tier] for tier in (Tier.GPU, Tier.RAM)))
        others = self._placed([h for h in handles if h.position not in self.favoured], left)
        return first + [(handle, _without_reads(handle, tiers)) for handle, tiers in others]

    def _placed(self, handles: list[Handle], limits: TierBytes) -> list[Target]:
        items, cuts = [h.item for h in handles], [h.cuts for h in handles]
        wanted = self.split.budget.policy._place(items, cuts, limits, self._heat(handles))
        return list(zip(handles, wanted, strict=True))

    def _heat(self, handles: list[Handle]) -> Heat:
        """Where the cap on the disk leaves no space for some stacks, those keep their places."""
        lacking_bytes = (handle.nbytes for handle in handles if handle.lacks_scratch)
        is_capped = not self._scratch.has_room(lacking_bytes)
        return {
            i: [math.inf] * len(h.tiers) if is_capped and h.lacks_scratch else _standing(h)
            for i, h in enumerate(handles)
            if h.item.kind is Kind.ROUTED
        }

    def _rearrange(self, targets: Sequence[Target], fill: bool) -> None:
        """Chunks leave a tier before others come, so that each tier stays near its limit."""
        ledger, copy_queue = self.group.ledger, self.group.copy_queue
        targets = [
            (handle, tiers if fill else _without_reads(handle, tiers))
            for handle, tiers in targets
            if handle.tiers != tiers or handle.is_borrowed
        ]
        if copy_queue is not None and any(Tier.RAM in handle.tiers for handle, _ in targets):
            copy_queue.trim()  # A queued copy would keep its source in RAM.
        ram_bytes = ledger[Tier.RAM]
        for handle, tiers in targets:
            self._lower(handle, tiers, Tier.RAM, spare_bytes=ram_bytes - ledger[Tier.RAM])
        self._exchange(targets)
        # Beside a GPU, chunks in RAM are mappings of their own, and not the heap's.
        if self.group.near is Tier.RAM and ledger[Tier.RAM] < ram_bytes:
            trim_heap()
        for tier in (Tier.GPU, Tier.RAM) if fill else ():
            for handle, tiers in targets:
                self._lift(handle, tiers, tier, (Tier.RAM, Tier.DISK))
        if copy_queue is not None:
            copy_queue.end_moves(has_disk=ledger[Tier.DISK] > 0)

    def _exchange(self, targets: Sequence[Target]) -> None:
        """Trades chunks between the GPU and RAM by turns, since both may be full."""
        wholes = [(h, tiers) for h, tiers in targets if h.resident is not None and h.tiers != tiers]
        loose = [(h, tiers) for h, tiers in targets if h.resident is None]
        for handle, tiers in loose:
            handle.move(_going(handle, tiers, Tier.GPU, Tier.DISK), Tier.DISK)
        falling = deque([*wholes, *(each for each in loose if _going(*each, Tier.GPU, Tier.RAM))])
        rising = deque(each for each in loose if _going(*each, Tier.RAM, Tier.GPU))
        while rising or falling:
            free_bytes = self.weight_limits.gpu_bytes - self.group.ledger[Tier.GPU]
            if not falling or (rising and _rising_bytes(*rising[0]) <= free_bytes):
                self._lift(*rising.popleft(), Tier.GPU, (Tier.RAM,))
            else:
                self._lower(*falling.popleft(), Tier.GPU, spare_bytes=0)

    def _lower(self, handle: Handle, tiers: Sequence[Tier], source: Tier, spare_bytes: int) -> None:
        """Takes from `source` the chunks that belong on a lower tier."""
        if handle.resident is None:
            for target in (Tier.DISK, Tier.RAM):
                if target > source:
                    handle.move(_going(handle, tiers, source, target), target)
        elif source is self.group.near and handle.tiers != tiers:
            handle.break_up(tiers, spare_bytes)

    def _lift(
        self, handle: Handle, tiers: Sequence[Tier], target: Tier, sources: Sequence[Tier]
    ) -> None:
        """Brings the chunks that belong on `target` from `sources`, in one piece if all do."""
        sources = [source for source in sources if source > target]
        is_whole = target is self.group.near and all(tier is target for tier in tiers)
        if is_whole and (handle.is_borrowed or all(now in sources for now in handle.tiers)):
            handle.hold_whole()
        for source in sources:
            handle.move(_going(handle, tiers, source, target), target)


def _going(handle: Handle, tiers: Sequence[Tier], source: Tier, target: Tier) -> list[int]:
    """The chunks that are on `source` and belong on `target`."""
    pairs = enumerate(zip(handle.tiers, tiers, strict=True))
    return [index for index, (now, wanted) in pairs if now is source and wanted is target]


def _rising_bytes(handle: Handle, tiers: Sequence[Tier]) -> int:
    return handle.chunk_bytes(_going(handle, tiers, Tier.RAM, Tier.GPU))


def _without_reads(handle: Handle, tiers: Sequence[Tier]) -> list[Tier]:
    return [now if now is Tier.DISK else new for now, new in zip(handle.tiers, tiers, strict=True)]


def _standing(handle: Handle) -> list[float]:
    pairs = zip(handle.table.heat, handle.tiers, strict=True)
    return [heat + _HEAT_OF_A_TIER * (Tier.DISK - tier) for heat, tier in pairs]
