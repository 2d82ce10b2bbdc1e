"""In a dry run, offloads every saved activation without writing any."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future

import torch

from torch_tiers.storage import Scratch
from torch_tiers.training.recompute.activation_offload import Offloader
from torch_tiers.training.recompute.strategies import Strategy


class DryOffload(Strategy):
    """As `PlannedOffload` under the least budget."""

    def __init__(self) -> None:
        self._own = _DryOffloader(Scratch("."))  # In which nothing is allocated.

    def sent_bytes(self) -> int:
        return self._own.sent_bytes

    def budget_bytes(self, held_bytes: int, device: torch.device) -> int:
        return 0

    def _offloader(self) -> Offloader:
        return self._own


class _DryOffloader(Offloader):
    def _store(self, data: torch.Tensor) -> Callable[[], Future[torch.Tensor]]:
        # Real tensors are small in a dry run, and code may branch on their values.
        nbytes, real = data.numel(), None if data.is_meta else data

        def read() -> Future[torch.Tensor]:
            # Floats, since a dry run would give a small tensor of integers memory.
            blank = torch.empty(-(-nbytes // 4), dtype=torch.float32, device="meta").view(
                torch.uint8
            )
            arrival: Future[torch.Tensor] = Future()
            arrival.set_result(blank if real is None else real)
            return arrival

        return read
