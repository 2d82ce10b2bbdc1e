"""AdamW for weights on any tier."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from torch_tiers._base.paths import PathLike
from torch_tiers.errors import TiersError, TiersWarning
from torch_tiers.training.optim import optimizer_file
from torch_tiers.training.optim.gradients import Spills, total_norm
from torch_tiers.training.optim.moments import is_streamed, placed, ready_moments
from torch_tiers.training.optim.state import as_weight, float_weight, make_writable
from torch_tiers.training.optim.streamed_update import Updates, WeightUpdate

_Group = dict[str, Any]
_PLAIN = (torch.Tensor, nn.Parameter)


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` that keeps an offloaded weight's gradient and moments on its tiers.

    Updates have fp32 precision whatever the parameter's dtype. `max_grad_norm` clips the global
    norm. A step whose gradients are not finite changes nothing, and sets `step_was_skipped`.
    `state_format="int8"` keeps the moments of matrices in a byte each between steps.

    >>> layer = torch.nn.Linear(4, 1)
    >>> optimizer = AdamW(layer.parameters(), lr=1e-4, max_grad_norm=1.0)
    >>> layer(torch.ones(4)).backward()
    >>> optimizer.step()
    >>> round(optimizer.grad_norm**2)
    5
    """

    step_was_skipped = False
    grad_norm: float | None = None
    """The last step's global norm, before clipping."""
    # The norm of the gradients that backward has used up for this step, and how many it applied.
    _spent_norm, _spent_count = 0.0, 0

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        state_format: str | None = None,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise TiersError(f"max_grad_norm={max_grad_norm!r} must be above 0, or None.")
        self.max_grad_norm = max_grad_norm
        self._divisor = 1.0
        self._spills = Spills()
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        options = {"amsgrad": amsgrad, "maximize": maximize, "state_format": state_format}
        super().__init__(params, {**defaults, **options})

    def add_param_group(self, param_group: _Group) -> None:
        _check_settings({**self.defaults, **param_group})
        super().add_param_group(param_group)
        self._watch()

    def unscale_(self, factor: float) -> None:
        """Has the next step divide the gradients by `factor`. `.grad` is left as it is."""
        if not factor > 0:
            raise TiersError(f"Gradients can be divided by a factor above 0, not by {factor!r}.")
        self._divisor *= factor

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._forget_gradients()
        self._watch()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Disk space is claimed before any changes."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._watch()
        pairs = [(group, p) for group, p in self._members() if p.grad is not None]
        if any(p.grad.layout != torch.strided for _, p in pairs):
            raise TiersError("AdamW takes no sparse gradients. Make the layer with sparse=False.")
        norm = math.hypot(total_norm(p.grad for _, p in pairs), self._spent_norm)
        self.grad_norm = norm / self._divisor
        self.step_was_skipped = not math.isfinite(self.grad_norm)
        if not self.step_was_skipped:
            scale = 1 / self._divisor
            if self.max_grad_norm is not None:
                scale *= min(self.max_grad_norm / (self.grad_norm + 1e-6), 1.0)
            self._update(pairs, scale)
        elif self._spent_count:
            warnings.warn(
                f"A gradient was not finite, after backward had updated {self._spent_count} "
                "weights from finite ones. The others skip this step. With "
                "update_in_backward=False, such a step changes nothing.",
                TiersWarning,
                stacklevel=2,
            )
        self._forget_gradients()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As torch's, and takes no memory. `torch.save` gathers it whole, and `save` does not."""
        contents = super().state_dict()
        # A first step that failed leaves moments that were never written.
        contents["state"] = {key: s for key, s in contents["state"].items() if s.get("step", 0)}
        return contents

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes ours or `torch.optim.AdamW`'s, a piece at a time. A failure changes nothing."""
        states: dict[torch.Tensor, dict[str, Any]] = {}

        # torch would cast the moments to their parameter's dtype, so it sees only the groups.
        def take(_: object, contents: dict[str, Any]) -> dict[str, Any]:
            contents = {**contents, "param_groups": self._restored_groups(contents)}
            states.update(self._restored(contents))
            return {**contents, "state": {}}

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    def save(self, folder: PathLike) -> None:
        """Writes `state_dict()` to `optimizer.safetensors`, whole or not at all, within budget."""
        optimizer_file.write(self.state_dict(), folder, self._trained())

    def load(self, folder: PathLike) -> None:
        """Resumes from what `save` wrote, within the budget. Load the weights first.

        `StorageError` if they are not those that the state was saved with.
        """
        file = optimizer_file.open_file(folder)
        contents = optimizer_file.read(file)
        keys = (key for group in self._restored_groups(contents) for key in group["params"])
        members = zip(keys, self._members(), strict=True)
        optimizer_file.check_weights(
            file, [p for key, (_, p) in members if key in contents["state"]]
        )
        self.load_state_dict(contents)

    def __getstate__(self) -> dict[str, Any]:
        own = {"max_grad_norm": self.max_grad_norm, "_divisor": self._divisor}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for settings in (self.defaults, *self.param_groups):
            settings.setdefault("state_format", None)
        if "_spills" not in vars(self):
            self._spills = Spills()
        self._watch()

    def _members(self) -> Iterator[tuple[_Group, Any]]:
        return ((group, p) for group in self.param_groups for p in group["params"])

    def _trained(self) -> list[torch.Tensor]:
        return [p for _, p in self._members() if self.state.get(p, {}).get("step", 0)]

    def _watch(self) -> None:
        self._spills.watch(parameter for _, parameter in self._members())

    def _forget_gradients(self) -> None:
        self._divisor, self._spent_norm, self._spent_count = 1.0, 0.0, 0

    def _update(self, pairs: list[tuple[_Group, Any]], scale: float) -> None:
        jobs, plain = [], []
        for group, parameter in pairs:
            if is_streamed(group, parameter):
                jobs.append(self._weight_update(group, parameter, scale))
            else:
                state = self.state[parameter]
                tensors = parameter, parameter.grad, ready_moments(state, group, parameter)
                plain.append(functools.partial(_edit, group, state["step"], scale, *tensors))
        updates = Updates()
        updates.run(jobs)
        updates.finish()
        for update in plain:
            update()
        self._count_step(parameter for _, parameter in pairs)

    def _weight_update(self, group: _Group, parameter: Any, scale: float) -> WeightUpdate:
        """Claims the disk space for an update, which is left to the caller."""
        if (weight := float_weight(parameter)) is not None:
            make_writable(weight, parameter.dtype)
        state = self.state[parameter]
        moments = {k: as_weight(v) for k, v in ready_moments(state, group, parameter).items()}
        edit = functools.partial(_edit, group, state["step"], scale)
        return WeightUpdate(as_weight(parameter), parameter.grad, moments, int(state["step"]), edit)

    def _count_step(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            self.state[parameter]["step"] += 1
            torch.autograd.graph.increment_version(parameter)

    def _restored_groups(self, contents: dict[str, Any]) -> list[_Group]:
        """The saved settings. A group that was saved with float moments takes this one's format."""
        saved = [len(group["params"]) for group in contents["param_groups"]]
        if saved != (own := [len(group["params"]) for group in self.param_groups]):
            raise TiersError(
                f"The saved optimizer has groups of {saved} parameters, and this one of {own}. "
                "Make it with the same groups."
            )
        groups = []
        for group, present in zip(contents["param_groups"], self.param_groups, strict=True):
            state_format = group.get("state_format") or present["state_format"]
            _check_state_format(state_format)
            groups.append({**group, "state_format": state_format})
        return groups

    def _restored(self, contents: dict[str, Any]) -> dict[torch.Tensor, dict[str, Any]]:
        keys = ((group, key) for group in contents["param_groups"] for key in group["params"])
        states = {}
        for (group, key), (_, parameter) in zip(keys, self._members(), strict=True):
            if not (state := dict(contents["state"].get(key, {}))):
                continue
            if not {"step", "exp_avg", "exp_avg_sq"} <= state.keys():
                raise TiersError(f"The saved state has {sorted(state)}, so it is not AdamW's.")
            states[parameter] = {"step": torch.tensor(float(state.pop("step")), device="cpu")}
            for name, values in state.items():
                if values.shape != parameter.shape:
                    raise TiersError(
                        f"The saved {name} of parameter {key} has the shape {tuple(values.shape)}, "
                        f"not {tuple(parameter.shape)}. Pass the same parameters in the same order."
                    )
                is_own = values is self.state.get(parameter, {}).get(name)
                moment = values if is_own else placed(values, group, parameter, name)
                states[parameter][name] = moment
        return states


def _check_settings(group: _Group) -> None:
    for name in ("lr", "eps", "weight_decay"):
        if not 0 <= group[name] < math.inf:
            raise TiersError(f"{name}={group[name]!r} must be a finite number, 0 or more.")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise TiersError(f"betas={group['betas']!r} must be two numbers from 0 to below 1.")
    _check_state_format(group["state_format"])


def _check_state_format(state_format: object) -> None:
    if state_format not in (None, "int8"):
        raise TiersError(f'state_format={state_format!r} must be "int8", or None for floats.')


def _edit(
    group: _Group,
    count: torch.Tensor,
    scale: float,
    values: torch.Tensor,
    gradient: torch.Tensor,
    moments: Mapping[str, torch.Tensor],
) -> None:
    """One update, in place. Half-precision values plus their remainder are the fp32 ones."""
    mean, remainder = moments["exp_avg"], moments.get("remainder")
    exact = values if remainder is None else remainder.add_(values)
    gradient = gradient.to(mean.dtype) if scale == 1 else gradient.to(mean.dtype) * scale
    # The fused kernel walks raw memory.
    is_fused = values.device.type in ("cpu", "cuda") and all(
        type(each) in _PLAIN and each.is_contiguous() and each.is_floating_point()
        for each in (exact, gradient, *moments.values())
    )
    adamw(
        [exact],
        [gradient],
        [mean],
        [moments["exp_avg_sq"]],
        [moments["max_exp_avg_sq"]] if group["amsgrad"] else [],
        [count.to(values.device if is_fused else "cpu", copy=True)],
        foreach=False,
        fused=is_fused,
        amsgrad=group["amsgrad"],
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        lr=float(group["lr"]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=group["maximize"],
    )
    if remainder is not None:
        remainder.sub_(values.copy_(exact))
