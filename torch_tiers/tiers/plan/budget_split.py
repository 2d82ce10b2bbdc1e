"""A pure function from what a model needs, and its budget, to what goes where."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from torch_tiers._base.units import KiB, MiB, round_up
from torch_tiers.errors import BudgetError
from torch_tiers.memory.pool import size_class
from torch_tiers.storage import READ_SLACK_BYTES
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.placement import Item, Tier, TierBytes, tier_totals
from torch_tiers.tiers.plan.policies import KeepOnGpu

# Reads of 4 MiB reach a disk's full rate. Below 256 KiB the cost of each read shows.
_LARGEST_SLOT_BYTES = 4 * MiB
# A bus moves 4 MiB in about the time that Python takes to queue the copy.
_LARGEST_GPU_SLOT_BYTES = 32 * MiB
_SMALLEST_SLOT_BYTES = 256 * KiB
# One slot is being used, one has just been, and the rest are read ahead.
_BUSY_SLOTS = 2
_MOST_SLOTS = 8
_MOST_GPU_SLOTS = 16
_LARGEST_MARGIN_BYTES = 512 * MiB
MEASURED = "measured"


@dataclass(frozen=True)
class MemoryNeeds:
    """A model's sizes. All but the overhead are on the device that computes."""

    items: tuple[Item, ...]
    small_bytes: int = 0
    """Parameters that are too small to move."""
    buffer_bytes: int = 0
    kv_bytes: int = 0
    activation_bytes: int | None = None
    """None where it is not known, and a share of the budget is kept instead."""
    workspace_bytes: int = 0
    """For unpacking."""
    gpu_workspace_bytes: int = 0
    """What a GPU's kernels need besides, since they unpack a run of rows before they multiply."""
    overhead_bytes: int = 0
    """RAM for Python objects, threads, and the code that is paged in on first use."""
    stored_bytes: int = 0
    """The file that the weights are read from, if one is written."""
    is_saved: bool = False
    """Whether they are read from a file that exists already."""
    occasion: str = ""
    """What the activations were sized for, such as `context=512`."""
    remedy: str = ""
    """How to need less, such as `lower context`."""
    basis: str = MEASURED
    """How the activations were found."""


@dataclass(frozen=True)
class BudgetSplit:
    """How one budget is divided. `slots` staging buffers are kept on each tier that streams."""

    needs: MemoryNeeds
    budget: Budget
    slot_bytes: int
    slots: int
    weight_limits: TierBytes
    """The bytes that weights may take on each tier."""
    least_ram_bytes: int
    least_gpu_bytes: int

    @property
    def depth(self) -> int:
        """How many chunks are fetched ahead."""
        return self.slots - _BUSY_SLOTS

    @property
    def read_depth(self) -> int:
        """How many are read ahead from disk. On a GPU, the other buffers are being copied from."""
        return self.slots // 2 if self.budget.gpu_bytes else self.depth

    @property
    def staging_bytes(self) -> int:
        return self.slots * self.slot_bytes

    @property
    def is_tight(self) -> bool:
        """Whether RAM has no room for the heap to hold as much again as the activations, idle."""
        spare_bytes = self.budget.ram_bytes - self.least_ram_bytes
        return not self.budget.gpu_bytes and 0 <= spare_bytes < (self.needs.activation_bytes or 0)

    def cuts(self, item: Item) -> list[int]:
        return self.budget.policy._cuts(item, self.slot_bytes - READ_SLACK_BYTES)

    @cached_property
    def tiers(self) -> list[list[Tier]]:
        """The tier of each chunk of each item."""
        items = self.needs.items
        return self.budget.policy._place(items, list(map(self.cuts, items)), self.weight_limits, {})

    @cached_property
    def totals(self) -> dict[Tier, int]:
        """The bytes of weights that each tier serves, small parameters included."""
        totals = tier_totals(list(map(self.cuts, self.needs.items)), self.tiers)
        totals[Tier.GPU if self.budget.gpu_bytes else Tier.RAM] += self.needs.small_bytes
        return totals

    @property
    def file_bytes(self) -> int:
        """The disk space that is needed: the stored file, else scratch for what is streamed."""
        if self.needs.stored_bytes or self.needs.is_saved:
            return self.needs.stored_bytes
        pairs = zip(self.needs.items, self.tiers, strict=True)
        return sum(round_up(item.nbytes, 4 * KiB) for item, tiers in pairs if Tier.DISK in tiers)

    def problem(self) -> BudgetError | None:
        """Why the budget will not do, if it will not."""
        budget, occasion = self.budget, self.needs.occasion
        at = f" at {occasion}" if occasion else ""
        at += f" ({self.needs.basis})" if self.needs.basis != MEASURED else ""
        lower = f" or {self.needs.remedy}" if self.needs.remedy else ""
        if budget.gpu_bytes < self.least_gpu_bytes:
            return _too_small(budget, "gpu", self.least_gpu_bytes, at, lower)
        if budget.ram_bytes < self.least_ram_bytes:
            return _too_small(budget, "ram", self.least_ram_bytes, at, lower)
        if budget.disk_bytes is not None and budget.disk_bytes < self.file_bytes:
            return _too_small(budget, "disk", self.file_bytes, "", " or ram")
        return None

    def check(self) -> None:
        if (error := self.problem()) is not None:
            raise error


def split_budget(needs: MemoryNeeds, budget: Budget) -> BudgetSplit:
    """Sets aside what must be resident, then staging and a margin, and gives weights the rest."""
    weight_bytes = sum(item.nbytes for item in needs.items)
    working_bytes = needs.small_bytes + needs.buffer_bytes + needs.kv_bytes
    working_bytes += (needs.activation_bytes or 0) + needs.workspace_bytes
    on_gpu = budget.gpu_bytes > 0
    working_bytes += needs.gpu_workspace_bytes * on_gpu
    fixed = TierBytes(working_bytes * on_gpu, needs.overhead_bytes + working_bytes * (not on_gpu))
    budgets = TierBytes(budget.gpu_bytes, budget.ram_bytes)
    in_use = range(0 if on_gpu else 1, 2)

    least_slot_bytes = _slot_bytes(needs, _SMALLEST_SLOT_BYTES)
    least_staging_bytes = min((_BUSY_SLOTS + 1) * least_slot_bytes, weight_bytes)
    spare_bytes = min(budgets[tier] - fixed[tier] for tier in in_use)
    wanted_bytes = min(min(budgets[tier] for tier in in_use) // 16, max(spare_bytes // 2, 0))
    most_slots = _MOST_GPU_SLOTS if on_gpu else _MOST_SLOTS
    largest_bytes = _LARGEST_GPU_SLOT_BYTES if on_gpu else _LARGEST_SLOT_BYTES
    power_of_two = 1 << max((wanted_bytes // _MOST_SLOTS).bit_length() - 1, 0)
    slot_bytes = _slot_bytes(needs, min(power_of_two, largest_bytes))
    slots = min(max(wanted_bytes // slot_bytes, _BUSY_SLOTS + 1), most_slots)

    keeps_all = isinstance(budget.policy, KeepOnGpu)
    limits, least = [0, 0], [0, 0]
    for tier in in_use:
        computes = tier == in_use[0]
        free_bytes = budgets[tier] - fixed[tier]
        least[tier] = fixed[tier] + (
            weight_bytes if keeps_all and computes else least_staging_bytes
        )
        is_guess = computes and needs.activation_bytes is None
        limit_bytes = free_bytes - _margin_bytes(budgets[tier], is_guess)
        if not computes or limit_bytes < weight_bytes:
            limit_bytes -= slots * slot_bytes
        # Where even staging does not fit, the weights are fewer bytes than it and fit as they are.
        is_cramped = free_bytes < slots * slot_bytes or (keeps_all and computes)
        limits[tier] = max(free_bytes if is_cramped else limit_bytes, 0)
    chosen = budget.policy._limits(TierBytes(*limits), budgets)
    return BudgetSplit(needs, budget, slot_bytes, slots, chosen, least[Tier.RAM], least[Tier.GPU])


def _margin_bytes(budget_bytes: int, is_guess: bool) -> int:
    """What is kept free where there is memory to spare. It stands in for unknown activations."""
    if is_guess:
        return min(budget_bytes * 3 // 16, _LARGEST_MARGIN_BYTES)
    # A math library's own buffers come to a few MiB, whatever the budget.
    least_bytes = min(budget_bytes // 8, 8 * MiB)
    return min(max(budget_bytes * 3 // 64, least_bytes), _LARGEST_MARGIN_BYTES)


def _slot_bytes(needs: MemoryNeeds, wanted_bytes: int) -> int:
    """A buffer size that takes any granule, and is no larger than the largest item needs."""
    granule_bytes = max((item.granule_bytes for item in needs.items), default=1)
    largest_bytes = max((item.nbytes for item in needs.items), default=1)
    chunk_bytes = min(max(wanted_bytes, _SMALLEST_SLOT_BYTES) - READ_SLACK_BYTES, largest_bytes)
    return size_class(max(chunk_bytes, granule_bytes) + READ_SLACK_BYTES)


def _too_small(budget: Budget, tier: str, needed_bytes: int, at: str, other: str) -> BudgetError:
    needed_bytes = round_up(needed_bytes, MiB)
    return BudgetError(
        f"{budget.spelled[tier]} is too small for this model{at}: it needs at least "
        f"{needed_bytes // MiB} MiB. Raise {tier}{other}.",
        needed_bytes,
    )
