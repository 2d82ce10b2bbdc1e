"""`format="auto"`: the mix of formats that loses least, for a budget or for a mean size."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from torch_tiers._base.units import MiB
from torch_tiers.loading.format_choice import FormatChoice, as_stored, in_formats
from torch_tiers.loading.load_plan import LoadPlan
from torch_tiers.loading.options import LEAST_BITS, LoadOptions
from torch_tiers.quality import format_mix, sensitivity
from torch_tiers.quality.format_mix import noise
from torch_tiers.quant.codecs import FLOAT_FORMATS, FORMATS
from torch_tiers.quant.layout import Layout
from torch_tiers.tiers.module.needs import needs_of
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.budget_split import MemoryNeeds, split_budget
from torch_tiers.tiers.plan.placement import Tier

History = Callable[[], Iterable[Mapping[str, Any]]]
"""Gives the metadata of the model's earlier conversions, latest first."""

# Below this a model loses so much that nobody should get it without asking.
_LEAST_UNASKED_CODE_BITS = 4
# Sizes from the least to all int8. Each that is ever chosen costs a file in the cache.
_STEPS = 32
_LEAST_WORTH_MIXING_BYTES = 4 * MiB
# Of free memory: what a first choice may use, and below what an earlier one is given up.
_FIRST_SHARE = 0.9
_OUTGROWN_SHARE = 0.7
# Of all sequences together. Weights give way to a cache that grows larger.
_ORDINARY_CACHE_TOKENS = 2048


def choose_formats(
    model: Any,
    options: LoadOptions,
    budget: Budget,
    plan: Callable[[FormatChoice], LoadPlan],
    stored_dtype: torch.dtype,
    measured: Mapping[str, float] | None = None,
    history: History = tuple,
) -> FormatChoice:
    """The formats that `options` name, or for `auto` the best of the mixes that it plans in trial.

    `measured` are calibration's sensitivities. `model` is on `meta`, or has lazy weights.
    """
    if options.format is None:
        return as_stored(model, options.skip, stored_dtype)
    named = "int8" if options.format == "auto" else options.format
    choice = _allowed(in_formats(model, named, options.skip, stored_dtype), options, stored_dtype)
    if options.format != "auto":
        return choice
    choice = dataclasses.replace(choice, is_auto=True)

    def fits(choice: FormatChoice, share: float) -> bool:
        """Whether all weights stay on the device that computes, given that share of the RAM."""
        split = plan(choice).split
        less = dataclasses.replace(budget, ram_bytes=int(budget.ram_bytes * share))
        split = split_budget(_with_ordinary_cache(split.needs, options), less).filled
        near = Tier.GPU if budget.gpu_bytes else Tier.RAM
        # Placing every chunk is most of a plan's time, and here its outcome is plain.
        if sum(item.nbytes for item in split.needs.items) > split.weight_limits[near]:
            return False
        away_bytes = split.totals[Tier.DISK] + split.totals[Tier.RAM] * bool(budget.gpu_bytes)
        return split.problem() is None and not away_bytes

    mixes = functools.partial(_Mixes, model, choice, options, measured)
    if options.bits is not None:
        return mixes().for_bits(options.bits)
    if fits(choice, _OUTGROWN_SHARE if budget.ram_is_free else 1):
        chosen = "int8, which fits the budget"
        return dataclasses.replace(choice, to_calibrate={}, chosen=chosen, step=_STEPS)
    choice = _for_budget(mixes(_LEAST_UNASKED_CODE_BITS), fits, budget.ram_is_free, history)
    if not fits(choice, 1):
        advice = _advice(mixes(), fits, _FIRST_SHARE if budget.ram_is_free else 1)
        return dataclasses.replace(choice, chosen=f"{choice.chosen}; {advice}")
    return choice


def _with_ordinary_cache(needs: MemoryNeeds, options: LoadOptions) -> MemoryNeeds:
    """Every token would pay for the bits that are given up, and few caches are ever full."""
    tokens, cache = options.batch * options.context, needs.cache
    paged_bytes = cache.paged_bytes * min(tokens, _ORDINARY_CACHE_TOKENS) // tokens
    return dataclasses.replace(
        needs,
        kv_bytes=needs.kv_bytes - cache.paged_bytes + paged_bytes,
        cache=dataclasses.replace(cache, paged_bytes=paged_bytes),
    )


def _candidates(name: str, layout: Layout, options: LoadOptions) -> list[Layout]:
    known = (codec for codec in FORMATS.values() if codec.noise is not None)
    layouts = (dataclasses.replace(layout, format=codec) for codec in known)
    return [x for x in layouts if options.allows is None or options.allows(name, x)]


def _allowed(choice: FormatChoice, options: LoadOptions, dtype: torch.dtype) -> FormatChoice:
    """A packed layout that is not allowed gives way to the smallest that is no noisier."""
    if options.allows is None:
        return choice
    layouts, skipped = dict(choice.layouts), dict(choice.skipped)
    for name, layout in choice.layouts.items():
        if not layout.format.packed or options.allows(name, layout):
            continue
        if others := [x for x in _candidates(name, layout, options) if noise(x) <= noise(layout)]:
            layouts[name] = min(others, key=lambda x: (x.nbytes, noise(x)))
        else:
            layouts[name] = Layout.of(layout.shape, FLOAT_FORMATS[dtype])
            skipped[name] = "the file to be written cannot hold it packed"
    return dataclasses.replace(choice, layouts=layouts, skipped=skipped, to_calibrate=layouts)


class _Mixes:
    """All that lies between `wide` and the smallest formats with codes of `least_code_bits`."""

    def __init__(
        self,
        model: Any,
        wide: FormatChoice,
        options: LoadOptions,
        measured: Mapping[str, float] | None,
        least_code_bits: int = 0,
    ) -> None:
        self._wide = wide
        free = {n: x for n, x in wide.layouts.items() if x.format.packed and n not in wide.skipped}
        self._ladders = {}
        for name, layout in free.items():
            rungs = format_mix.ladder(_candidates(name, layout, options))
            self._ladders[name] = [x for x in rungs if x.format.bits >= least_code_bits] or [layout]
        slots = [slot for slot in wide.slots if slot.name in free]
        self._sensitivities = sensitivity.completed(measured or {}, model, slots)
        self._how = "by measured sensitivity" if measured else "by their roles and places"
        needs = needs_of(model, wide.slots, wide.layouts)
        self.most_bytes = needs.small_bytes + sum(item.nbytes for item in needs.items)
        self._fixed_bytes = self.most_bytes - sum(layout.nbytes for layout in free.values())
        self.least_bytes = self._fixed_bytes + sum(x[0].nbytes for x in self._ladders.values())
        self._count = sum(slot.tensor.numel() for slot in wide.slots)

    def within(self, nbytes: int) -> FormatChoice:
        """The best mix in which the whole model takes `nbytes`, or else the smallest."""
        mix = format_mix.allocate(self._ladders, self._sensitivities, nbytes - self._fixed_bytes)
        counts = Counter(x.format.name for x in sorted(mix.values(), key=noise, reverse=True))
        bits = 8 * (self._fixed_bytes + sum(x.nbytes for x in mix.values())) / self._count
        text = format = next(iter(counts), "int8")
        if len(counts) > 1:
            listed = ", ".join(f"{count} in {name}" for name, count in counts.items())
            format, text = "mixed", f"a mix of weights picked {self._how} ({listed})"
        layouts = self._wide.layouts | mix
        return dataclasses.replace(
            self._wide,
            format=format,
            layouts=layouts,
            # All in int8 gain nothing from calibration.
            to_calibrate={} if layouts == self._wide.layouts else mix,
            chosen=f"{text} at {bits:.2f} bits a weight",
        )

    def for_bits(self, bits: float) -> FormatChoice:
        nbytes = int(bits * self._count / 8)
        choice = self.within(nbytes)
        least = ", as it can be no smaller" * (nbytes < 0.99 * self.least_bytes)
        return dataclasses.replace(choice, chosen=f"{choice.chosen}, for bits={bits:g}{least}")


_Fits = Callable[[FormatChoice, float], bool]


def _for_budget(mixes: _Mixes, fits: _Fits, ram_is_free: bool, history: History) -> FormatChoice:
    span_bytes = mixes.most_bytes - mixes.least_bytes
    steps = range(0, _STEPS + 1, _STEPS if span_bytes < _LEAST_WORTH_MIXING_BYTES else 1)

    @functools.cache
    def at(step: int) -> FormatChoice:
        return mixes.within(mixes.least_bytes + span_bytes * step // _STEPS)

    def highest(share: float) -> int:
        count = bisect.bisect(steps, False, key=lambda step: not fits(at(step), share))
        return steps[max(count - 1, 0)]

    step = highest(1)
    if ram_is_free and step:
        # Free memory moves, and the model should not move with it.
        band = range(highest(_OUTGROWN_SHARE), step + 1)
        kept = (s for s in map(_step_of, history()) if s in band and s in steps)
        step = next(kept, highest(_FIRST_SHARE))
    if step == _STEPS:
        why = "which fits the budget"
    elif not fits(at(step), 1):
        why = "the least that it takes unasked"
    else:
        why = "since int8 does not fit the budget" + " with room to spare" * fits(at(_STEPS), 1)
    return dataclasses.replace(at(step), chosen=f"{at(step).chosen}, {why}", step=step)


def _advice(mixes: _Mixes, fits: _Fits, share: float) -> str:
    """For a model that is streamed even in 4 bits."""
    sizes = [n / 20 for n in range(round(20 * LEAST_BITS), 20 * (_LEAST_UNASKED_CODE_BITS + 1))]
    count = bisect.bisect(sizes, False, key=lambda bits: not fits(mixes.for_bits(bits), share))
    if not count:
        return "some weights are streamed, as they would be with any bits"
    return f"some weights are streamed; ask for {sizes[count - 1]:g} bits to fit, at a higher loss"


def _step_of(metadata: Mapping[str, Any]) -> int:
    step = _STEPS if metadata.get("format") == "int8" else metadata.get("mix_step")
    return step if type(step) is int else -1
