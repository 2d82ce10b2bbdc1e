"""Has an optimizer that updates each weight by itself keep its gradients and state on the tiers.

The optimizer's own code computes every update, on plain tensors: a run of rows at a time where each
value is updated by itself, and otherwise one whole weight at a time.
"""

from __future__ import annotations

import copy
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_tiers.quant.codecs import FLOAT_FORMATS
from torch_tiers.quant.tensor import plain_values, rows_of
from torch_tiers.quant.weight import Weight
from torch_tiers.tiers.runtime.store import store_of
from torch_tiers.training.optim.gradients import Spills
from torch_tiers.training.optim.state import (
    State,
    as_weight,
    finish_writes,
    float_weight,
    make_writable,
    new_state,
    put,
    row_spans,
    stored_copy,
)
from torch_tiers.training.optim.streamed_update import (
    Piece,
    Span,
    Updates,
    rows_in,
    stored_gradient,
)

_Dict = dict[str, Any]
_ELEMENTWISE = "SGD Adam AdamW Adamax NAdam RAdam RMSprop Rprop ASGD Adagrad Adadelta"
_WHOLE_COPIES = {
    **{f"torch.{name}": 0 for name in _ELEMENTWISE.split()},
    "torch.Adafactor": 3,
    "torch.Muon": 6,
    "transformers.Adafactor": 5,
}
"""How many tensors as large as a weight its update holds. With 0, it takes any run of values."""


def _name(optimizer: object) -> str:
    """A subclass has another name, since it may look at several weights at once."""
    return f"{type(optimizer).__module__.partition('.')[0]}.{type(optimizer).__name__}"


def updates_each_weight_alone(optimizer: object) -> bool:
    return _name(optimizer) in _WHOLE_COPIES


class TieredOptimizer:
    """Goes with a stock optimizer, which stays the owner of its groups and its state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, self._copies = optimizer, _WHOLE_COPIES[_name(optimizer)]
        self._spills = Spills(self._copies)
        own = weakref.proxy(self)
        hook = optimizer.register_load_state_dict_post_hook(lambda _: own.place())
        weakref.finalize(self, hook.remove)
        self.place()

    def place(self) -> None:
        """Moves to the tiers what state is in memory, and has gradients follow as they are made."""
        self._spills.watch(p for group in self._optimizer.param_groups for p in group["params"])
        for _, parameter, weight in self._offloaded():
            state = self._optimizer.state.get(parameter, {})
            for name, values in state.items():
                if _is_like(values, parameter) and not _is_beside(values, weight):
                    state[name] = stored_copy(values, weight, FLOAT_FORMATS[values.dtype], name)

    def step(self) -> None:
        """The optimizer's `step`, whose hooks run once. Space is claimed before any change."""
        with self._optimizer.register_step_pre_hook(lambda *_: self._update_offloaded()):
            self._optimizer.step()

    def _offloaded(self) -> Iterator[tuple[_Dict, Tensor, Weight]]:
        for group in self._optimizer.param_groups:
            for parameter in () if group.get("differentiable") else group["params"]:
                if (weight := float_weight(parameter)) and store_of(weight.blob):
                    yield group, parameter, weight

    @torch.no_grad()
    def _update_offloaded(self) -> None:
        """Uses up their gradients, so the optimizer goes on to update only the other parameters."""
        jobs = [
            _StockUpdate(self._optimizer, group, parameter, weight, parameter.grad)
            for group, parameter, weight in self._offloaded()
            if parameter.grad is not None and parameter.grad.layout is torch.strided
        ]
        if self._copies:
            finish_writes(job.weight for job in jobs)
            for job in jobs:
                job.run_whole()
        else:
            updates = Updates()
            updates.run(jobs)
            updates.finish()
        for job in jobs:
            job.conclude()


@dataclass
class _StockUpdate:
    """One weight's update. Making it claims the disk space, and changes nothing else."""

    optimizer: torch.optim.Optimizer
    group: _Dict
    parameter: Tensor
    weight: Weight
    gradient: Tensor
    _small: _Dict = field(default_factory=dict)
    """The entries of the new state that stay in memory, such as a count of steps."""

    def __post_init__(self) -> None:
        self._before: _Dict = self.optimizer.state.get(self.parameter, {})
        self._old = {k: v for k, v in self._before.items() if _is_beside(v, self.weight)}
        self._stored = (
            self._old if any(map(torch.is_tensor, self._before.values())) else self._new()
        )
        make_writable(self.weight, self.parameter.dtype)
        for tensor in self._stored.values():
            make_writable(stored := as_weight(tensor), tensor.dtype, is_new=not self._old)
            if isinstance(stored, State):
                stored.norm = None

    def spans(self) -> list[Span]:
        cols = self.weight.layout.cols
        return [(start * cols, stop * cols) for start, stop in row_spans(self.weight)]

    def reads(self, span: Span) -> Iterator[tuple[Weight, int, int]]:
        sources = self.weight, stored_gradient(self.gradient), *map(as_weight, self._old.values())
        return ((source, *rows_in(source, span)) for source in filter(None, sources))

    def edited(self, span: Span, piece: Piece) -> Piece:
        if (stored := stored_gradient(self.gradient)) is not None:
            gradient = piece[stored]
        else:
            gradient = rows_of(self.gradient, self.weight.layout)(*rows_in(self.weight, span))
        old = {name: piece[as_weight(each)].to(each.dtype) for name, each in self._old.items()}
        return self._updated(piece[self.weight].to(self.parameter.dtype), gradient, old)

    def run_whole(self) -> None:
        old = {name: plain_values(each) for name, each in self._old.items()}
        values, gradient = plain_values(self.parameter), plain_values(self.gradient)
        for weight, new in self._updated(values, gradient, old).items():
            put(weight, 0, new)

    def conclude(self) -> None:
        if state := self._small | self._stored:
            self.optimizer.state[self.parameter].update(state)
        torch.autograd.graph.increment_version(self.parameter)
        self.parameter.grad = None

    def _updated(self, values: Tensor, gradient: Tensor, old: _Dict) -> Piece:
        # Each run of rows starts from the same count of steps.
        state = copy.deepcopy({k: v for k, v in self._before.items() if k not in old}) | old
        state = self._stepped(values, gradient, state)
        new = {as_weight(tensor): state.pop(name) for name, tensor in self._stored.items()}
        self._small = state
        new[self.weight] = values
        return {weight: rows.to(weight.layout.format.dtype) for weight, rows in new.items()}

    def _new(self) -> _Dict:
        """Unwritten tensors for what a first step on a tiny weight shows the state to hold."""
        like = self.parameter
        tiny = torch.ones([2] * like.ndim, dtype=like.dtype, device=like.device)
        state = self._stepped(tiny, tiny.clone(), {})
        return {
            name: new_state(self.weight, FLOAT_FORMATS[values.dtype], name)
            for name, values in state.items()
            if _is_like(values, tiny)
        }

    def _stepped(self, values: Tensor, gradient: Tensor, state: _Dict) -> _Dict:
        """Updates `values` in place by an optimizer that has no other, and returns their state."""
        parameter = values.detach()
        parameter.grad = gradient.contiguous().view_as(values)
        cls: Any = type(self.optimizer)
        alone = object.__new__(cls)
        vars(alone).update(vars(self.optimizer))
        alone.param_groups = [self.group | {"params": [parameter]}]
        alone.state = defaultdict(dict, {parameter: state})
        cls.step.__wrapped__(alone)  # torch wraps each optimizer's `step` to run its hooks.
        return alone.state[parameter]


def _is_like(value: object, parameter: Tensor) -> bool:
    is_float = isinstance(value, Tensor) and value.dtype in FLOAT_FORMATS
    return is_float and value.layout is torch.strided and value.shape == parameter.shape  # type: ignore[attr-defined]


def _is_beside(value: object, weight: Weight) -> bool:
    stored = float_weight(value) if isinstance(value, Tensor) else None
    return stored is not None and stored.blob.pool is weight.blob.pool
