"""The steps of every load: open, choose formats, measure, plan, convert, place.

`from_pretrained` takes them all, and `plan` stops before anything is converted. `offload`, `load`
and a `TiersConfig` have their module already, and begin at `fill`.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_tiers._base.notes import notes
from torch_tiers._base.progress import progress_bar
from torch_tiers.checkpoints.lazy_tensor import LazyTensor
from torch_tiers.engine.drafting import HEAD_NOTE
from torch_tiers.errors import FormatError, Wording
from torch_tiers.loading import cache_entries
from torch_tiers.loading.format_choice import FormatChoice
from torch_tiers.loading.load_plan import PROCESS_OVERHEAD_BYTES, LoadPlan
from torch_tiers.loading.options import LoadOptions
from torch_tiers.loading.placement import place
from torch_tiers.loading.source import LoadSource
from torch_tiers.memory.caches import empty_cache
from torch_tiers.memory.heap import trim_heap
from torch_tiers.tiers.plan.budget import Budget
from torch_tiers.tiers.plan.forecast import Plan
from torch_tiers.tiers.runtime.meter import Meter

Opener = Callable[[LoadOptions, Budget], LoadSource]


def load(open_source: Opener, options: LoadOptions) -> Any:
    """The model with its weights on the tiers, loaded within the budget."""
    budget = options.limits.resolve()
    meter = Meter(budget.ram_bytes)
    return load_opened(open_source(options, budget), meter)


def load_opened(source: LoadSource, meter: Meter | None = None) -> Any:
    """The budget holds since `meter` was made, or else from now on."""
    meter = meter or Meter(source.budget.ram_bytes)
    if source.has_outline and (source.needs_download or source.options.calibration is not None):
        check_budget(source)
    with meter.paused():
        source.download()
    fill(source, model := source.build(), meter)
    return source.result(model)


def fill(source: LoadSource, model: Any, meter: Meter | None) -> None:
    """Puts a built model's weights on the tiers. The budget holds since `meter` was made."""
    with cache_entries.keeping_results(source) as save_results:
        _fill(source, model, meter)
        save_results()


def _fill(source: LoadSource, model: Any, meter: Meter | None) -> None:
    plan = source.plan(model, source.calibrate(model, source.choose_formats(model)))
    if plan.split.problem() is not None and source.has_outline:
        check_budget(source)
        plan = plan.as_promised()
    plan.split.check()
    headed = source.add_head(model, plan, is_outline=False)
    # The draft goes first, while the room of the model's weights is free for converting it.
    with source.with_draft(model, meter):
        _put_on_tiers(source, model, _with_converted_head(source, model, headed) or plan, meter)


def _with_converted_head(source: LoadSource, model: Any, plan: LoadPlan) -> LoadPlan | None:
    """None if that fails. It has its own entry, so the model's serves loads without drafts."""
    if (head := plan.head) is None or not plan.split.needs.stored_bytes:
        return plan
    try:
        own = head.choice.with_converted(_convert(source, head.choice).tensors)
    except FormatError as reason:
        notes(model)[HEAD_NOTE] = f"not used: {reason}"
        return None
    return dataclasses.replace(plan, head=dataclasses.replace(head, choice=own))


def _put_on_tiers(source: LoadSource, model: Any, plan: LoadPlan, meter: Meter | None) -> None:
    choice, progress = plan.choice, source.options.progress
    if choice.chosen and choice.is_auto and progress is not False:
        print(f"torch_tiers: format auto chose {choice.chosen}.", file=sys.stderr)
    if cached := _convert(source, choice) if plan.split.needs.stored_bytes else None:
        plan = dataclasses.replace(plan, choice=choice.with_converted(cached.tensors))
    is_converted = cached is not None or plan.split.needs.is_saved
    store = place(model, plan, meter, False if is_converted else progress, "Converting")
    if cached is not None:
        notes(model)["cache"] = {"path": str(cached.path), "written": cached.is_new}
    source.finish(model, store, plan)


def preview(source: LoadSource) -> Plan:
    """What a load would do, without a download of weights."""
    with cache_entries.keeping_results(source) as save_results:
        plan, problem = source.foresee(model := source.outline())
        shown = source.forecast(model, source.add_head(model, plan, is_outline=True))
        if shown.fits and not problem:
            save_results()
    return dataclasses.replace(shown, fits=False, problem=Wording(problem)) if problem else shown


def check_budget(source: LoadSource) -> LoadPlan:
    """Plans from the outline, so that a hopeless budget is refused before any download."""
    with cache_entries.keeping_results(source):
        plan, problem = source.foresee(source.outline())
    if problem := problem or plan.split.problem():
        raise problem
    return plan


def _free_idle_memory() -> None:
    empty_cache()
    trim_heap()


def _convert(source: LoadSource, choice: FormatChoice) -> cache_entries.Cached:
    """The weights that are rounded plainly, a tile at a time, unless an earlier load has."""
    contents = choice.file_contents(source.name, source.uncached(choice) | choice.converted.keys())

    def write(path: Path) -> None:
        title = f"Converting to {choice.format or 'tiers'}"
        with progress_bar(title, contents.data_bytes, source.options.progress) as advance:

            def after_tile(nbytes: int) -> None:
                advance(nbytes)
                if source.budget.ram_bytes < PROCESS_OVERHEAD_BYTES:
                    _free_idle_memory()  # That of a few tiles would fill such a budget.

            contents.write(path, after_tile)
        _free_idle_memory()  # Or the weights would be placed on top of it.

    layouts = {name: layout for name, layout in choice.layouts.items() if name in contents.tensors}
    # Two calibrated mixes may leave the same weights over, and each is remembered by its own entry.
    step = {"step": choice.step} if choice.converted else {}
    # A weight that the checkpoint lacks is made by the model's code, from any of its settings.
    is_read = all(isinstance(x.tensor, LazyTensor) for x in choice.slots if x.name in layouts)
    entry = cache_entries.entry_for(source, layouts, weights_only=is_read, **step)
    return cache_entries.fetch(entry, contents.file_bytes(), write)
