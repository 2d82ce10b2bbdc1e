"""`training_step`: makes a whole training step out of a function that returns a loss."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torch_tiers import hardware
from torch_tiers._base.notes import notes
from torch_tiers.errors import TiersError
from torch_tiers.hardware.nested import move
from torch_tiers.training.optim.adamw import AdamW
from torch_tiers.training.optim.in_backward import updating
from torch_tiers.training.recompute.checkpoint import checkpoint as checkpoint_module
from torch_tiers.training.recompute.strategies import Strategy, check_strategy
from torch_tiers.training.step_pool import StepPool
from torch_tiers.training.update import Update

_HALVES = (torch.bfloat16, torch.float16)


def training_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    accumulate: int = 1,
    max_grad_norm: float | None = None,
    scheduler: Any = None,
    checkpoint: Strategy | None = None,
    autocast: bool | torch.dtype = True,
    pool: bool = True,
    update_in_backward: bool = False,
) -> Callable[[Callable[..., Any]], TrainingStep]:
    """Decorates a function that returns a loss, so that calling it trains `model`.

    A call moves its arguments to the model's device, runs forward and backward, and returns the
    detached loss. Every `accumulate` calls, their mean gradient is clipped to `max_grad_norm`, and
    the optimizer and `scheduler` step. `autocast` is a half dtype, False, or True for the one that
    the device has natively, if any; float16 comes with loss scaling. `pool` reuses the memory of
    tensors from step to step. torch's optimizers, but for LBFGS and SparseAdam, keep the gradients
    and the state of offloaded weights on the tiers.

    With `update_in_backward`, `tt.AdamW` updates each offloaded weight as its gradient arrives, and
    never stores that. This rules out clipping, accumulation, float16 and several ranks, and a step
    that fails midway is partly applied.

        @tt.training_step(model, optimizer, accumulate=4, max_grad_norm=1.0)
        def step(batch):
            return model(**batch).loss

        for batch in loader:
            loss = step(batch)
    """
    if not isinstance(model, nn.Module):
        raise TiersError(f"training_step takes an nn.Module first, not a {type(model).__name__}.")
    if not all(hasattr(optimizer, name) for name in ("step", "zero_grad", "param_groups")):
        raise TiersError(f"training_step takes an optimizer, not a {type(optimizer).__name__}.")
    if type(accumulate) is not int or accumulate < 1:
        raise TiersError(f"accumulate={accumulate!r} must be a whole number of calls, 1 or more.")
    if max_grad_norm is not None and not (
        isinstance(max_grad_norm, int | float) and 0 < max_grad_norm <= math.inf
    ):
        raise TiersError(f"max_grad_norm={max_grad_norm!r} must be above 0, or None not to clip.")
    if not isinstance(autocast, bool) and autocast not in _HALVES:
        raise TiersError(f"autocast={autocast!r} must be True, False, bfloat16 or float16.")
    if scheduler is not None and (not hasattr(scheduler, "step") or _required(scheduler.step)):
        raise TiersError(
            f"A {type(scheduler).__name__} has no step() that goes without arguments. "
            "Leave scheduler out, and step it yourself."
        )
    if autocast is torch.float16 and _required(optimizer.step):
        raise TiersError(
            f"{type(optimizer).__name__} evaluates the loss itself, which rules out the loss "
            "scaling of float16. Pass autocast=False or torch.bfloat16."
        )
    if checkpoint is not None:
        check_strategy(checkpoint)
    if update_in_backward:
        _check_update_in_backward(model, optimizer, accumulate, max_grad_norm, autocast)

    def decorate(function: Callable[..., Any]) -> TrainingStep:
        if checkpoint is not None:
            checkpoint_module(model, checkpoint)
        update = Update(optimizer, scheduler, max_grad_norm)
        return TrainingStep(function, model, update, accumulate, autocast, pool, update_in_backward)

    return decorate


class TrainingStep:
    """What `training_step` makes of a function."""

    def __init__(
        self,
        function: Callable[..., Any],
        model: nn.Module,
        update: Update,
        accumulate: int,
        autocast: bool | torch.dtype,
        pool: bool,
        update_in_backward: bool,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._model, self._update = function, model, update
        self._accumulate, self._autocast = accumulate, autocast
        self._in_backward = update_in_backward
        self._ddp = next(
            (m for m in model.modules() if isinstance(m, DistributedDataParallel)), None
        )
        self._pool = StepPool(model, pool)
        self._dtypes: dict[torch.device, torch.dtype | None] = {}
        # An optimizer such as LBFGS runs the batches itself, as often as it likes.
        self._needs_closure = _required(update.optimizer.step)
        self._batches: list[Callable[[], torch.Tensor]] = []
        self._pending = 0
        self._note: dict[str, Any] = {"calls": 0, "steps": 0, "skipped_steps": 0, "seconds": 0.0}

    def __call__(self, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Trains on one batch. If it raises, the gradients gathered so far are discarded."""
        started = time.perf_counter()
        device = _device_of(self._model)
        is_last = self._pending + 1 == self._accumulate
        try:
            with self._pool.opened(device), torch.enable_grad():
                batch = functools.partial(self._forward, device, *move((args, kwargs), device))
                loss = self._gather(batch, is_last)
                if is_last:
                    self._apply()
        except BaseException:
            self._discard()
            raise
        self._note["calls"] += 1
        self._write_note(device, started)
        return loss

    def flush(self) -> None:
        """Steps on the mean of the calls since the last update, as at the end of an epoch."""
        if not self._pending:
            return
        started, device = time.perf_counter(), _device_of(self._model)
        try:
            with self._pool.opened(device):
                if self._ddp is not None:
                    _average_over_ranks(self._ddp)
                self._apply()
        except BaseException:
            self._discard()
            raise
        self._write_note(device, started)

    def state_dict(self) -> dict[str, Any]:
        """The state of float16's loss scale, to be saved between two updates."""
        return self._update.loss_scale.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resumes from `state_dict()`."""
        self._update.loss_scale.load_state_dict(state)

    def _gather(self, batch: Callable[[], torch.Tensor], is_last: bool) -> torch.Tensor:
        optimizer = self._update.optimizer
        if self._in_backward:
            # These may have changed since the step was made.
            dtype = self._dtype_on(_device_of(self._model))
            _check_update_in_backward(self._model, optimizer, self._accumulate, None, dtype)
            optimizer._spills.updates_in_backward = True
        if not self._pending:
            self._update.begin()
        self._pending += 1
        if self._needs_closure:
            self._batches.append(batch)
            with torch.no_grad():
                return batch()
        # DDP decides in forward whether backward synchronises.
        with nullcontext() if is_last or self._ddp is None else self._ddp.no_sync():
            loss = batch()
            if not loss.requires_grad:
                raise TiersError(
                    "The loss depends on no trainable weight. Return it without detach() or "
                    "no_grad(), and check that some weights have requires_grad."
                )
            with updating(optimizer, loss) if self._in_backward else nullcontext():
                (loss * (self._update.loss_scale.factor / self._accumulate)).backward()
        return loss.detach()

    def _forward(
        self, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> torch.Tensor:
        with self._precision(device):
            result = self._function(*args, **kwargs)
        fields = result if isinstance(result, Mapping) else {}
        loss = fields.get("loss", getattr(result, "loss", result))
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise TiersError(
                f"A training step must return its loss as a tensor of one number, not {found}."
            )
        # A float16 loss would overflow as soon as it is scaled.
        return loss.float() if loss.dtype is torch.float16 else loss

    def _dtype_on(self, device: torch.device) -> torch.dtype | None:
        if device not in self._dtypes:
            dtype = _half_dtype(self._model, device, self._autocast)
            is_unsafe = dtype is torch.float16 and self._needs_closure
            self._dtypes[device] = None if is_unsafe else dtype
        return self._dtypes[device]

    def _precision(self, device: torch.device) -> AbstractContextManager[Any]:
        dtype = self._dtype_on(device)
        self._update.loss_scale.enabled = dtype is torch.float16
        # The cache would hold a cast copy of every trainable weight until the forward pass ends.
        return torch.autocast(device.type, dtype, cache_enabled=False) if dtype else nullcontext()

    def _apply(self) -> None:
        if self._needs_closure:
            stepped = self._update.apply_closure(self._batches)
        else:
            stepped = self._update.apply(self._pending / self._accumulate)
        self._note["steps" if stepped else "skipped_steps"] += 1
        self._discard()

    def _discard(self) -> None:
        self._pending = 0
        self._batches.clear()
        self._update.optimizer.zero_grad()

    def _write_note(self, device: torch.device, started: float) -> None:
        if device.type == "cpu":
            peak_bytes = hardware.peak_resident_bytes()
        else:
            torch.accelerator.synchronize(device)
            peak_bytes = torch.accelerator.max_memory_allocated(device)
        seconds, dtype = time.perf_counter() - started, self._dtypes.get(device)
        self._note.update(
            seconds=self._note["seconds"] + seconds,
            last_call_seconds=seconds,
            peak_bytes=peak_bytes,
            autocast=dtype and str(dtype).removeprefix("torch."),
            state_follows_weights=self._update.keeps_state_on_tiers,
            **self._pool.describe(),
        )
        notes(self._model)["training_step"] = self._note


def _check_update_in_backward(
    model: nn.Module, optimizer: Any, accumulate: int, max_grad_norm: float | None, dtype: object
) -> None:
    ranks = torch.distributed
    if not isinstance(optimizer, AdamW):
        kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        problem = f"needs tt.AdamW, not {kind}. Use that"
    elif accumulate > 1:
        problem = f"keeps no gradient for accumulate={accumulate} to add to. Use a larger batch"
    elif max_grad_norm is not None or optimizer.max_grad_norm is not None:
        problem = "cannot clip, which needs all gradients before any update. Drop max_grad_norm"
    elif dtype is torch.float16:
        problem = "cannot undo a step in which float16 overflows. Use bfloat16 or float32"
    elif ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
        problem = "would update before the ranks have averaged their gradients. Use one process"
    elif any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        problem = "leaves no gradient for DistributedDataParallel. Train the module inside it"
    else:
        return
    raise TiersError(f"update_in_backward {problem}, or pass update_in_backward=False.")


def _required(method: Callable[..., Any]) -> bool:
    """Whether the bound `method` has an argument that must be given."""
    # A scheduler replaces its optimizer's `step` by a function whose signature shows `self`.
    return any(
        each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD and name != "self"
        for name, each in inspect.signature(method).parameters.items()
    )


def _device_of(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


def _half_dtype(
    model: nn.Module, device: torch.device, wanted: bool | torch.dtype
) -> torch.dtype | None:
    if not isinstance(wanted, bool):
        return wanted
    dtypes = {weight.dtype for weight in model.parameters()}
    if not wanted or torch.float64 in dtypes or not torch.amp.is_autocast_available(device.type):
        return None
    # A model that is in half precision already is not cast to the other half type.
    if own := [dtype for dtype in _HALVES if dtype in dtypes]:
        return own[0]
    native = dataclasses.replace(hardware.detect(), device=torch.device(device.type)).autocast()
    with native:
        is_on = torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if is_on else None


def _average_over_ranks(model: DistributedDataParallel) -> None:
    """Does what `no_sync` put off, for a group of calls that ends early."""
    group = model.process_group
    for weight in model.parameters():
        if not weight.requires_grad:
            continue
        # Every rank must join every reduction, also one that did not use this weight.
        users = torch.tensor(float(weight.grad is not None), device=weight.device)
        torch.distributed.all_reduce(users, group=group)
        if users:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            torch.distributed.all_reduce(weight.grad, group=group)
            weight.grad /= torch.distributed.get_world_size(group)
