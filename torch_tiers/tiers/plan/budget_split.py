"""A pure function from what a model needs, and its budget, to what goes where."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property

from torch_tiers._base.units import KiB, MiB, round_up
from torch_tiers.errors import BudgetError, option
from torch_tiers.memory.pool import size_class
from torch_tiers.storage import READ_SLACK_BYTES
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.placement import Item, Kind, Tier, TierBytes, tier_totals
from torch_tiers.tiers.plan.policies import KeepOnGpu

# Reads of 4 MiB reach a disk's full rate. Below 256 KiB the cost of each read shows.
_LARGEST_SLOT_BYTES = 4 * MiB
# A bus moves 4 MiB in about the time that Python takes to queue the copy.
_LARGEST_GPU_SLOT_BYTES = 32 * MiB
_SMALLEST_SLOT_BYTES = 256 * KiB
# One slot is being used, one has just been, and the rest are read ahead.
_BUSY_SLOTS = 2
_MOST_SLOTS = 8
# A long product hides its read anyway, and rounds its tokens again for each chunk.
_LONG_PRODUCT_SLOTS = 6
_MOST_GPU_SLOTS = 16
_LARGEST_MARGIN_BYTES = 512 * MiB
# The cache's claim on the weights' room grows in steps of this share of it.
_LOAN_STEPS = 128
PAGES_IN_FLIGHT = 6
"""Pages of a spilled cache that are in use or being read."""
MEASURED = "measured"


@dataclass(frozen=True)
class CacheNeeds:
    """The part of a KV cache that is pages. Its room holds weights until it is written."""

    paged_bytes: int = 0
    """At the end of the context."""
    least_bytes: int = 0
    """What stays in memory when all else has spilled."""
    format: str | None = None
    dtype: str | None = None
    """Of the activations, and so of a cache that has no format."""


@dataclass(frozen=True)
class MemoryNeeds:
    """A model's sizes. All but the overhead are on the device that computes."""

    items: tuple[Item, ...]
    small_bytes: int = 0
    """Parameters that are too small to move."""
    buffer_bytes: int = 0
    kv_bytes: int = 0
    cache: CacheNeeds = CacheNeeds()
    activation_bytes: int | None = None
    """None where it is not known, and a share of the budget is kept instead."""
    lent_activation_bytes: int = 0
    """The part of them that only a prompt needs, and that holds weights in between."""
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
    offloaded_bytes: int = 0
    """The activations that a training step sends to the disk."""
    spared_bytes: int = 0
    """The activations that a slower plan would do without, if the budget were smaller."""
    has_long_products: bool = False
    """Whether every product with a packed weight has many tokens, as in training."""


@dataclass(frozen=True)
class BudgetSplit:
    """How one budget is divided. `slots` staging buffers are kept on each tier that streams."""

    needs: MemoryNeeds
    budget: Budget
    slot_bytes: int
    slots: int
    weight_limits: TierBytes
    """The bytes that weights may take on each tier, while the cache is empty."""
    least_ram_bytes: int
    least_gpu_bytes: int
    shared: TierBytes
    """The room of weights, their staging, the cache's pages and a prompt's activations."""

    @property
    def near(self) -> Tier:
        return Tier.GPU if self.budget.gpu_bytes else Tier.RAM

    @property
    def is_streamed(self) -> bool:
        """Whether a token needs weights that the near tier lacks, even beside an empty cache."""
        return self._used_weight_bytes > self.weight_limits[self.near]

    def shares(self, prompt_bytes: int, cache_bytes: int) -> tuple[TierBytes, TierBytes]:
        """The limits of the weights and of the cache, beside a prompt's activations.

        A token reads all of the cache, and a page must be written before it can leave. So the
        cache comes first, and spills only where no weights are left to give way.
        """
        weight_bytes = self._weight_bytes
        weights, cache = [0, 0], [0, 0]
        for tier in (Tier.GPU, Tier.RAM)[self.near :]:
            free_bytes = self.shared[tier] - prompt_bytes * (tier is self.near)
            keeps_all = isinstance(self.budget.policy, KeepOnGpu) and tier is self.near
            keeps_all |= weight_bytes <= self.staging_bytes  # Streaming would take more.
            kept_bytes = weight_bytes if keeps_all else self.staging_bytes
            cache[tier] = max(free_bytes - kept_bytes, 0)
            held_bytes = min(cache_bytes, cache[tier])
            cache_bytes -= held_bytes
            free_bytes -= held_bytes
            if tier is not self.near or free_bytes < weight_bytes:
                free_bytes -= self.staging_bytes
            is_lent = (prompt_bytes or held_bytes) and not keeps_all
            limit_bytes = self.weight_limits[tier]
            weights[tier] = max(min(free_bytes, limit_bytes), 0) if is_lent else limit_bytes
        return TierBytes(*weights), TierBytes(*cache)

    def beside_weights(self, prompt_bytes: int, cache_bytes: int) -> TierBytes:
        """The cache's limits where only `cache_bytes` of it may push weights out of memory."""
        weights, cache = self.shares(prompt_bytes, cache_bytes)
        left_bytes = self._weight_bytes
        for tier in (Tier.GPU, Tier.RAM)[self.near :]:
            held_bytes = min(weights[tier], left_bytes)
            left_bytes -= held_bytes
            free_bytes = self.shared[tier] - prompt_bytes * (tier is self.near) - held_bytes
            free_bytes -= self.staging_bytes * (held_bytes < self._weight_bytes)
            cache = cache.replacing(tier, min(max(free_bytes, cache_bytes), cache[tier]))
            cache_bytes = max(cache_bytes - cache[tier], 0)
        return cache

    def claimed_bytes(self, cache_bytes: int) -> int:
        """What a cache takes from the weights: a little more than it has, and in few steps."""
        stepped_bytes = round_up(cache_bytes, max(self.shared[self.near] // _LOAN_STEPS, 1))
        return min(stepped_bytes, max(cache_bytes, self.needs.cache.paged_bytes))

    def prompt_room_bytes(self, cache_bytes: int) -> int:
        """What a prompt's chunks may add to a token's activations.

        A model that fits evicts nothing for them. One that is streamed reads its weights once a
        chunk, and gains more from long chunks than from the weights that they displace.
        """
        shared_bytes = self.shared[self.near]
        spare_bytes = shared_bytes - self._used_weight_bytes - cache_bytes
        return spare_bytes // 2 if spare_bytes >= 0 else shared_bytes // 3

    @cached_property
    def filled(self) -> BudgetSplit:
        """The same at the end of the context."""
        return self._beside_full_cache(0)

    def _beside_full_cache(self, prompt_bytes: int) -> BudgetSplit:
        limits, _ = self.shares(prompt_bytes, self.needs.cache.paged_bytes)
        if limits == self.weight_limits or limits[self.near] >= self._weight_bytes:
            return self  # Whose chunks need not be placed again.
        return dataclasses.replace(self, weight_limits=limits)

    def cache_totals(self, prompt_bytes: int = 0) -> dict[Tier, int]:
        """The bytes of the whole cache on each tier, at the end of the context."""
        cache, totals = self.needs.cache, dict.fromkeys(Tier, 0)
        _, limits = self.shares(prompt_bytes, cache.paged_bytes)
        limits = limits.replacing(self.near, max(limits[self.near], cache.least_bytes))
        for tier in (Tier.GPU, Tier.RAM):
            totals[tier] = min(cache.paged_bytes - sum(totals.values()), limits[tier])
        totals[Tier.DISK] = cache.paged_bytes - sum(totals.values())
        totals[self.near] += self.needs.kv_bytes - cache.paged_bytes
        return totals

    @cached_property
    def _weight_bytes(self) -> int:
        return sum(item.nbytes for item in self.needs.items)

    @cached_property
    def _used_weight_bytes(self) -> int:
        return sum(item.nbytes for item in self.needs.items if item.kind is not Kind.TABLE)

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
        """Whether RAM has no room for what the heap may hold idle between two trims."""
        spare_bytes = self.budget.ram_bytes - self.least_ram_bytes
        # With room for half the activations, GPT-2's training came within 4% of its budget.
        idle_bytes = (self.needs.activation_bytes or 0) * 3 // 4
        return not self.budget.gpu_bytes and 0 <= spare_bytes < idle_bytes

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
        """The disk space that is needed: the stored file, else scratch for what is streamed.

        A cache that spills adds to either, and so do offloaded activations.
        """
        needs = self.needs
        spilled_bytes = self.cache_totals(needs.lent_activation_bytes)[Tier.DISK]
        spilled_bytes += needs.offloaded_bytes
        if needs.stored_bytes or needs.is_saved:
            return needs.stored_bytes + spilled_bytes
        fullest = self._beside_full_cache(needs.lent_activation_bytes)
        pairs = zip(needs.items, fullest.tiers, strict=True)
        streamed = (round_up(item.nbytes, 4 * KiB) for item, tiers in pairs if Tier.DISK in tiers)
        return sum(streamed) + spilled_bytes

    def problem(self) -> BudgetError | None:
        """Why the budget will not do, if it will not."""
        budget, occasion = self.budget, self.needs.occasion
        at = f" at {occasion}" if occasion else ""
        at += f" ({self.needs.basis})" if self.needs.basis != MEASURED else ""
        lower = f" or {self.needs.remedy}" if self.needs.remedy else ""
        spills = self.needs.cache.paged_bytes or self.needs.offloaded_bytes
        less = f",{lower}" if lower and spills else ""
        if budget.gpu_bytes < self.least_gpu_bytes:
            return _too_small(budget, "gpu", self.least_gpu_bytes, at, lower)
        if budget.ram_bytes < self.least_ram_bytes:
            return _too_small(budget, "ram", self.least_ram_bytes, at, lower)
        if budget.disk_bytes is not None and budget.disk_bytes < self.file_bytes:
            return _too_small(budget, "disk", self.file_bytes, "", f" or {option('ram')}{less}")
        return None

    def check(self) -> None:
        if (error := self.problem()) is not None:
            raise error


def split_budget(needs: MemoryNeeds, budget: Budget) -> BudgetSplit:
    """Sets aside what must be resident, then staging and a margin, and gives weights the rest."""
    weight_bytes = sum(item.nbytes for item in needs.items)
    working_bytes = needs.small_bytes + needs.buffer_bytes + needs.workspace_bytes
    working_bytes += needs.kv_bytes - needs.cache.paged_bytes
    working_bytes += (needs.activation_bytes or 0) - needs.lent_activation_bytes
    recalled_bytes = needs.cache.least_bytes + needs.lent_activation_bytes
    on_gpu = budget.gpu_bytes > 0
    working_bytes += needs.gpu_workspace_bytes * on_gpu
    fixed = TierBytes(working_bytes * on_gpu, needs.overhead_bytes + working_bytes * (not on_gpu))
    budgets = TierBytes(budget.gpu_bytes, budget.ram_bytes)
    in_use = range(0 if on_gpu else 1, 2)

    least_slot_bytes = _slot_bytes(needs, _SMALLEST_SLOT_BYTES)
    least_staging_bytes = min((_BUSY_SLOTS + 1) * least_slot_bytes, weight_bytes)
    spare_bytes = min(budgets[t] - fixed[t] - recalled_bytes * (t == in_use[0]) for t in in_use)
    wanted_bytes = min(min(budgets[tier] for tier in in_use) // 16, max(spare_bytes // 2, 0))
    most_slots = _MOST_GPU_SLOTS if on_gpu else _MOST_SLOTS
    largest_bytes = _LARGEST_GPU_SLOT_BYTES if on_gpu else _LARGEST_SLOT_BYTES
    wanted_slots = _LONG_PRODUCT_SLOTS if needs.has_long_products and not on_gpu else _MOST_SLOTS
    power_of_two = 1 << max((wanted_bytes // wanted_slots).bit_length() - 1, 0)
    slot_bytes = _slot_bytes(needs, min(power_of_two, largest_bytes))
    slots = min(max(wanted_bytes // slot_bytes, _BUSY_SLOTS + 1), most_slots)

    keeps_all = isinstance(budget.policy, KeepOnGpu)
    limits, least, shared = [0, 0], [0, 0], [0, 0]
    for tier in in_use:
        computes = tier == in_use[0]
        free_bytes = budgets[tier] - fixed[tier]
        least[tier] = fixed[tier] + recalled_bytes * computes
        least[tier] += weight_bytes if keeps_all and computes else least_staging_bytes
        is_guess = computes and needs.activation_bytes is None
        limit_bytes = shared[tier] = free_bytes - _margin_bytes(budgets[tier], is_guess)
        if not computes or limit_bytes < weight_bytes:
            limit_bytes -= slots * slot_bytes
        # Where even staging does not fit, the weights are fewer bytes than it and fit as they are.
        is_cramped = free_bytes < slots * slot_bytes or (keeps_all and computes)
        limits[tier] = max(free_bytes if is_cramped else limit_bytes, 0)
    chosen = budget.policy._limits(TierBytes(*limits), budgets)
    sizes = least[Tier.RAM], least[Tier.GPU], TierBytes(*shared)
    return BudgetSplit(needs, budget, slot_bytes, slots, chosen, *sizes)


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
    if tier == "ram" and budget.other_ram_bytes:
        needed_bytes += budget.other_ram_bytes
        at, other = f" and its draft{at}", f"{other}, or drop the draft"
    needed_bytes = round_up(needed_bytes, MiB)
    return BudgetError(
        f"{budget.spelled[tier]} is too small for this model{at}: it needs at least "
        f"{needed_bytes // MiB} MiB. Raise {option(tier)}{other}.",
        needed_bytes,
    )
