"""Which blocks give up their activations and are recomputed in backward."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from torch_tiers import hardware
from torch_tiers._base.units import Size
from torch_tiers.errors import TiersError
from torch_tiers.memory.allocator.cpu import CpuAllocator
from torch_tiers.memory.pool import parse_limit
from torch_tiers.training.recompute.activation_offload import Offloader


class Strategy:
    """Base of the checkpoint strategies. A new one overrides either method.

    For example:

        class SecondHalfKeeps(Strategy):
            def recomputes(self, index, count, saved_bytes):
                return index < count // 2
    """

    def recomputes(self, index: int, count: int, saved_bytes: int) -> bool:
        """Whether block `index` of `count` drops the `saved_bytes` that it has just saved."""
        return False

    def budget_bytes(self, held_bytes: int, device: torch.device) -> int | None:
        """The most that activations may take, now that they take `held_bytes`; None for no bound.

        Blocks that `recomputes` spared are dropped, earliest first, to stay within it.
        """
        return None

    def _begin_pass(self) -> None:
        """The first block is about to run, and what is trained may have changed."""

    def _offloader(self) -> Offloader | None:
        """Where blocks send their activations to stay within that bound, in place of a drop."""
        return None


@dataclass(frozen=True)
class NoCheckpoint(Strategy):
    """Every block keeps its activations."""


@dataclass(frozen=True)
class RecomputeAll(Strategy):
    """Every block keeps only its inputs."""

    def recomputes(self, index: int, count: int, saved_bytes: int) -> bool:
        return True


@dataclass(frozen=True)
class EveryN(Strategy):
    """One block in `n` keeps its activations, and the others are recomputed."""

    n: int

    def __post_init__(self) -> None:
        if type(self.n) is not int or self.n < 1:
            raise TiersError(f"EveryN({self.n!r}) needs a whole number of blocks, 1 or more.")

    def recomputes(self, index: int, count: int, saved_bytes: int) -> bool:
        # Counted from the end: backward needs the last block at once, so dropping it gains least.
        return (count - 1 - index) % self.n != 0


@dataclass(frozen=True)
class LargeLayersOnly(Strategy):
    """Blocks that save `min_size` or more are recomputed. Each call is measured as it runs."""

    min_size: Size = "16MiB"

    def __post_init__(self) -> None:
        if self.min_size is None:
            raise TiersError('LargeLayersOnly needs a size, such as "16MiB", not None.')
        parse_limit(self.min_size, "min_size")

    def recomputes(self, index: int, count: int, saved_bytes: int) -> bool:
        return saved_bytes >= (parse_limit(self.min_size, "min_size") or 0)


@dataclass(frozen=True)
class Adaptive(Strategy):
    """Recomputes the fewest blocks that keep activations within `budget`.

    It predicts nothing: the earliest blocks are dropped as the forward pass reaches the budget, so
    a first step or a longer batch is as safe as any other. Without a budget, activations may take
    half of the memory that is free or already theirs.
    """

    budget: Size | None = None

    def __post_init__(self) -> None:
        parse_limit(self.budget, "budget")

    def budget_bytes(self, held_bytes: int, device: torch.device) -> int | None:
        if self.budget is not None:
            return parse_limit(self.budget, "budget")
        # The other half is for gradients, optimizer state and the rest of the machine.
        return (held_bytes + _spare_bytes(device)) // 2


def check_strategy(strategy: object) -> None:
    """Raises unless `strategy` is one."""
    if not isinstance(strategy, Strategy):
        raise TiersError(
            f"{strategy!r} is not a checkpoint strategy. Pass NoCheckpoint(), EveryN(n), "
            "RecomputeAll(), LargeLayersOnly(min_size) or Adaptive(budget)."
        )


def _spare_bytes(device: torch.device) -> int:
    """Free memory, with the allocator's cache, which is where the last step's activations went."""
    if device.type in ("cuda", "xpu"):
        backend = torch.get_device_module(device)
        cached_bytes = backend.memory_reserved(device) - backend.memory_allocated(device)
        return backend.mem_get_info(device)[0] + cached_bytes
    return hardware.read_memory().available_bytes + CpuAllocator().cached_bytes
