"""Updates each offloaded weight as backward finishes its gradient, which is then never stored."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torch_tiers._base.torch_private import Op, without_subclass_functions
from torch_tiers.errors import TiersError
from torch_tiers.quant.tensor import WeightTensor
from torch_tiers.training.optim.adamw import AdamW
from torch_tiers.training.optim.gradients import total_norm
from torch_tiers.training.optim.streamed_update import Updates


class _Updated(WeightTensor):
    """A weight from its update to the end of backward. Whoever reads it wants its old values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_functions():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Op, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = next((a._weight.record.name for a in args if isinstance(a, cls)), "A weight")
        raise TiersError(
            f"{name} is read again after its update in backward. That happens to a weight that is "
            "shared with a reentrant checkpoint, or used detached in a recomputed block. Pass "
            "update_in_backward=False, and resume from the last checkpoint."
        )


@contextmanager
def updating(optimizer: AdamW, loss: torch.Tensor) -> Iterator[None]:
    """Goes around `loss.backward()`. The optimizer's next `step` does the other parameters."""
    groups = {id(parameter): group for group, parameter in optimizer._members()}
    updates = Updates()
    updated: list[torch.Tensor] = []
    is_sound = True  # Whether every update that has begun can be finished.

    @torch.no_grad()
    def update(parameter: torch.Tensor) -> None:
        nonlocal is_sound
        assert parameter.grad is not None
        optimizer._spent_norm = math.hypot(optimizer._spent_norm, total_norm([parameter.grad]))
        if math.isfinite(optimizer._spent_norm):
            job = optimizer._weight_update(groups[id(parameter)], parameter, 1.0)
            torch.autograd.graph.increment_version(parameter)
            is_sound = False
            updates.start(job)
            is_sound = True
            updated.append(parameter)
            parameter.__class__ = _Updated
        parameter.grad = None

    optimizer._spent_norm = 0.0 if loss.isfinite() else math.nan
    with optimizer._spills.diverted(update):
        try:
            yield
        finally:
            for parameter in updated:
                parameter.__class__ = WeightTensor
            if is_sound:
                with torch.no_grad():
                    updates.finish()
                optimizer._count_step(updated)
    optimizer._spent_count = len(updated)
