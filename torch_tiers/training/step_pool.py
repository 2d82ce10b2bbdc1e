"""Keeps the memory of one training step for the next."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from torch_tiers._base.notes import read_notes
from torch_tiers.errors import TiersError
from torch_tiers.memory.allocator.cpu import CpuAllocator


class StepPool:
    """The caching allocator where it can be had, within the room that `model`'s budget leaves."""

    def __init__(self, model: nn.Module, wanted: bool) -> None:
        self._model = model
        self._allocator: CpuAllocator | None = None
        self._limit_bytes: int | None = None
        self._why_not = None if wanted else "pool=False"
        self._last_misses = 0

    @contextmanager
    def opened(self, device: torch.device) -> Iterator[None]:
        """Pools a step that computes on `device`, or remembers why it cannot."""
        if self._why_not is None and device.type != "cpu":
            self._why_not = f"torch's own allocator caches {device.type} memory"
        with ExitStack() as stack:
            if self._why_not is None:
                try:
                    allocator = stack.enter_context(self._current())
                except TiersError as error:
                    self._why_not = str(error)
                else:
                    stack.callback(self._count, allocator, allocator.misses)
            yield

    def describe(self) -> dict[str, Any]:
        """Entries for the report."""
        if self._why_not is not None or self._allocator is None:
            return {"pooled": False, "unpooled_reason": self._why_not}
        return {
            "pooled": True,
            "pool_peak_bytes": self._allocator.peak_bytes,
            "last_call_pool_misses": self._last_misses,
        }

    def _current(self) -> CpuAllocator:
        # Read at each step, since the model may be given a budget after the step is made.
        rooms = (read_notes(module).get("activation_bytes") for module in self._model.modules())
        limit_bytes = min((max(room, 0) for room in rooms if room is not None), default=None)
        if self._allocator is None or limit_bytes != self._limit_bytes:
            self._allocator = CpuAllocator(keep_cache=True, total_limit_bytes=limit_bytes)
            self._limit_bytes = limit_bytes
        return self._allocator

    def _count(self, allocator: CpuAllocator, misses_before: int) -> None:
        self._last_misses = allocator.misses - misses_before
