"""From gathered gradients to new weights: loss scale, clipping, optimizer and scheduler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tiers.training.optim.adamw import AdamW
from torch_tiers.training.optim.stock import TieredOptimizer, updates_each_weight_alone

# The values that `torch.amp.GradScaler` uses.
_FIRST_SCALE = 2.0**16
_GROWTH_INTERVAL = 2000


class LossScale:
    """Keeps float16 gradients from underflowing: halved on overflow, doubled after a calm run.

    `torch.amp.GradScaler` would not do, since it looks for gradients in `.grad` only.
    """

    def __init__(self) -> None:
        self.enabled = False
        self._scale = _FIRST_SCALE
        self._calm_steps = 0

    @property
    def factor(self) -> float:
        return self._scale if self.enabled else 1.0

    def adjust(self, was_finite: bool) -> None:
        if not self.enabled:
            return
        self._calm_steps = self._calm_steps + 1 if was_finite else 0
        if not was_finite:
            self._scale /= 2
        elif self._calm_steps == _GROWTH_INTERVAL:
            self._scale, self._calm_steps = self._scale * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "calm_steps": self._calm_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scale, self._calm_steps = float(state["scale"]), int(state["calm_steps"])


class Update:
    """Steps an optimizer and its scheduler.

    An optimizer with `max_grad_norm` and `unscale_(factor)` keeps its own gradients. It divides
    them by `factor`, clips them, and sets `step_was_skipped` if they are not finite.
    """

    def __init__(self, optimizer: Any, scheduler: Any, max_grad_norm: float | None) -> None:
        self.optimizer, self._scheduler = optimizer, scheduler
        self.loss_scale = LossScale()
        self._max_grad_norm = max_grad_norm
        self._keeps_gradients = all(hasattr(optimizer, n) for n in ("max_grad_norm", "unscale_"))
        if self._keeps_gradients and max_grad_norm is not None:
            optimizer.max_grad_norm = max_grad_norm
        self._tiered = TieredOptimizer(optimizer) if updates_each_weight_alone(optimizer) else None

    def begin(self) -> None:
        """Comes before the first backward pass of an update."""
        self.optimizer.zero_grad()
        if self._tiered is not None:
            self._tiered.place()  # The model may have been offloaded since, or the groups changed.

    @property
    def keeps_state_on_tiers(self) -> bool:
        return self._tiered is not None or isinstance(self.optimizer, AdamW)

    def apply(self, share: float) -> bool:
        """Steps on gradients that are `share` of their mean. False if the step was skipped."""
        factor = self.loss_scale.factor * share
        if self._keeps_gradients:
            if factor != 1:
                self.optimizer.unscale_(factor)
            self.optimizer.step()
            stepped = not getattr(self.optimizer, "step_was_skipped", False)
        elif stepped := self._prepare(factor):
            (self._tiered or self.optimizer).step()
        self.loss_scale.adjust(stepped)
        if stepped and self._scheduler is not None:
            self._scheduler.step()
        return stepped

    def apply_closure(self, batches: Sequence[Callable[[], torch.Tensor]]) -> bool:
        """Steps an optimizer that evaluates the mean loss of `batches` itself."""

        def closure() -> torch.Tensor:
            self.optimizer.zero_grad()
            losses = []
            for batch in batches:
                loss = batch() / len(batches)
                loss.backward()
                losses.append(loss.detach())
            self._prepare(1.0)
            return torch.stack(losses).sum()

        self.optimizer.step(closure)
        if self._scheduler is not None:
            self._scheduler.step()
        return True

    @torch.no_grad()
    def _prepare(self, factor: float) -> bool:
        """Unscales and clips. False if that shows the gradients not to be finite."""
        groups = self.optimizer.param_groups
        weights = [w for group in groups for w in group["params"] if w.grad is not None]
        if factor != 1:
            for weight in weights:
                weight.grad.div_(factor)
        if self._max_grad_norm is None and not self.loss_scale.enabled:
            return True
        norm = torch.nn.utils.get_total_norm([_norm(weight.grad) for weight in weights])
        if not torch.isfinite(norm):
            return False
        if self._max_grad_norm is not None and norm > self._max_grad_norm:
            shrink = self._max_grad_norm / (norm + 1e-6)
            for weight in weights:
                weight.grad.mul_(shrink.to(weight.grad.device))
        return True


def _norm(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    # The norm of finite float16 values need not be a finite float16.
    wider = torch.float32 if values.dtype is torch.float16 else None
    return torch.linalg.vector_norm(values, dtype=wider)
