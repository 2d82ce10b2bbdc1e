"""`format="auto"`: the mix of q4 and int8 that loses least, for a budget or for a mean size."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from torch_tiers._base.units import MiB
from torch_tiers.integrations.huggingface.load.format_choice import (
    FormatChoice,
    as_stored,
    in_formats,
)
from torch_tiers.integrations.huggingface.load.load_plan import LoadPlan, plan_load
from torch_tiers.integrations.huggingface.load.options import LoadOptions
from torch_tiers.quality import format_mix
from torch_tiers.quant.selection import Formats, is_lookup_table
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.budget_split import split_budget
from torch_tiers.tiers.plan.placement import Tier

History = Callable[[], Iterable[Mapping[str, Any]]]
"""Gives the metadata of the model's earlier conversions, latest first."""

# Sizes from all q4 to all int8. Each that is ever chosen costs a file in the cache.
_STEPS = 32
_LEAST_WORTH_MIXING_BYTES = 4 * MiB
# Of free memory: what a first choice may use, and below what an earlier one is given up.
_FIRST_SHARE = 0.9
_OUTGROWN_SHARE = 0.7


def choose_formats(
    model: Any,
    options: LoadOptions,
    budget: Budget,
    stored_dtype: torch.dtype,
    losses: Mapping[str, float] | None = None,
    history: History = tuple,
) -> FormatChoice:
    """The formats that `options` name, or for `auto` the best of the mixes that it plans in trial.

    `losses` are those that calibration measured. `model` is on `meta`, or has lazy weights.
    """
    if options.format is None:
        return as_stored(model, options.skip, stored_dtype)
    if options.format != "auto":
        return in_formats(model, options.format, options.skip, stored_dtype)

    def trial(formats: Formats) -> LoadPlan:
        choice = in_formats(model, formats, options.skip, stored_dtype)
        return plan_load(model, choice, options, budget)

    wide = trial("int8")
    if options.bits is not None:
        return _for_bits(options.bits, trial, wide, losses)
    if _fits(wide, _OUTGROWN_SHARE if budget.ram_is_free else 1):
        chosen = "int8, which fits the budget"
        return dataclasses.replace(wide.choice, to_calibrate={}, chosen=chosen, step=_STEPS)
    return _for_budget(_Mixes(trial, {}, wide, losses), history)


class _Mixes:
    """All that lies between q4, with `tables` in the formats given, and int8."""

    def __init__(
        self,
        trial: Callable[[Formats], LoadPlan],
        tables: dict[str, str],
        wide: LoadPlan,
        losses: Mapping[str, float] | None,
    ) -> None:
        self._trial, self._tables, self.wide = trial, tables, wide
        self.narrow = trial({**tables, "*": "q4"} if tables else "q4")
        layouts = {
            n: x
            for n, x in self.narrow.choice.layouts.items()
            if x != wide.choice.layouts.get(n, x)
        }
        self._extra_bytes = {
            n: wide.choice.layouts[n].nbytes - x.nbytes for n, x in layouts.items()
        }
        self.span_bytes = sum(self._extra_bytes.values())
        self._how = "by measured sensitivity" if losses else "by their shapes and places"
        order = format_mix.ranked(self._extra_bytes, losses or format_mix.estimated_losses(layouts))
        # A head's errors reach the logits unsoftened.
        heads = {s.name for s in wide.choice.slots if s.name in tables and not is_lookup_table(s)}
        self._order = sorted(order, key=lambda name: name not in heads)

    def within(self, spare_bytes: int) -> tuple[LoadPlan, str]:
        """The best mix that takes `spare_bytes` more than q4, and what to call it."""
        names = format_mix.widened(self._order, self._extra_bytes, spare_bytes)
        if len(names) == len(self._order):
            return self.wide, "int8"
        plan, text = self.narrow, "q4" + ", tables too" * bool(self._tables)
        if names:
            plan = self._trial({**self._tables, **dict.fromkeys(names, "int8"), "*": "q4"})
            text = f"q4 with {len(names)} of {len(self._order)} weights in int8, picked {self._how}"
        return plan, text

    def choice(self, plan: LoadPlan, chosen: str, step: int | None = None) -> FormatChoice:
        """All mixes share one calibration, and int8 gains nothing from any."""
        narrow = {} if plan is self.wide else self.narrow.choice.layouts
        return dataclasses.replace(plan.choice, to_calibrate=narrow, chosen=chosen, step=step)


def _for_budget(mixes: _Mixes, history: History) -> FormatChoice:
    is_small = mixes.span_bytes < _LEAST_WORTH_MIXING_BYTES
    steps = range(0, _STEPS + 1, _STEPS if is_small else 1)
    made: dict[int, tuple[LoadPlan, str]] = {}

    def at(step: int) -> tuple[LoadPlan, str]:
        if step not in made:
            made[step] = mixes.within(mixes.span_bytes * step // _STEPS)
        return made[step]

    def highest(share: float) -> int:
        count = bisect.bisect(steps, False, key=lambda step: not _fits(at(step)[0], share))
        return steps[max(count - 1, 0)]

    step = highest(1)
    if mixes.wide.split.budget.ram_is_free and step:
        # Free memory moves, and the model should not move with it.
        band = range(highest(_OUTGROWN_SHARE), step + 1)
        kept = (s for s in map(_step_of, history()) if s in band and s in steps)
        step = next(kept, highest(_FIRST_SHARE))
    plan, text = at(step)
    if step == _STEPS:
        why = "which fits the budget" if _fits(plan, 1) else "as q4 would be no smaller"
    else:
        why = "since int8 does not fit the budget"
        why += " with room to spare" * _fits(mixes.wide, 1)
    return mixes.choice(plan, f"{text}, {why}", step)


def _for_bits(
    bits: float,
    trial: Callable[[Formats], LoadPlan],
    wide: LoadPlan,
    losses: Mapping[str, float] | None,
) -> FormatChoice:
    count = sum(slot.tensor.numel() for slot in wide.choice.slots)
    wanted_bytes = int(bits * count / 8)
    mixes = _Mixes(trial, {}, wide, losses)
    # The weights that are wide even in the narrowest mix.
    narrow, widest = mixes.narrow.choice.layouts, wide.choice.layouts
    tables = [name for name, x in narrow.items() if x.format.packed and x == widest.get(name)]
    # Asking for about the size of q4 is no reason to give up its tables.
    if tables and wanted_bytes < 0.99 * _weight_bytes(mixes.narrow):
        mixes = _Mixes(trial, dict.fromkeys(tables, "q4"), wide, losses)
    plan, text = mixes.within(wanted_bytes - _weight_bytes(mixes.narrow))
    size = f"{8 * _weight_bytes(plan) / count:.2f} bits a weight"
    return mixes.choice(plan, f"{text}, for bits={bits:g} ({size})")


def _step_of(metadata: Mapping[str, Any]) -> int:
    step = {"q4": 0, "int8": _STEPS}.get(str(metadata.get("format")), metadata.get("step"))
    return step if type(step) is int else -1


def _weight_bytes(plan: LoadPlan) -> int:
    needs = plan.split.needs
    return needs.small_bytes + sum(item.nbytes for item in needs.items)


def _fits(plan: LoadPlan, share: float) -> bool:
    """Whether all weights stay on the device that computes, given that share of the RAM."""
    budget = plan.split.budget
    budget = dataclasses.replace(budget, ram_bytes=int(budget.ram_bytes * share))
    split = split_budget(plan.split.needs, budget)
    away_bytes = split.totals[Tier.DISK] + split.totals[Tier.RAM] * bool(budget.gpu_bytes)
    return split.problem() is None and not away_bytes
