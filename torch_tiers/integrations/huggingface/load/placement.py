"""From a model with unread weights to one whose weights are on the tiers."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from torch_tiers._base.progress import progress_bar
from torch_tiers.checkpoints.lazy_tensor import LazyTensor, values_for
from torch_tiers.integrations.huggingface.load.format_choice import FormatChoice
from torch_tiers.integrations.huggingface.load.load_plan import LoadPlan
from torch_tiers.memory.caches import empty_cache
from torch_tiers.memory.heap import trim_heap
from torch_tiers.tiers.module.install import SlotValues, install
from torch_tiers.tiers.plan.budget_split import BudgetSplit
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.tiers.runtime.store import Store

Place = Callable[[Any, LoadPlan, Meter, bool | None], Store]


def place(
    model: Any,
    plan: LoadPlan,
    converted: Mapping[str, torch.Tensor],
    meter: Meter,
    progress: bool | None,
    title: str = "Converting",
) -> Store:
    """Weights that are not among the `converted` ones are converted on the way."""
    return place_split(model, plan.choice, plan.split, converted, meter, progress, title)


def place_split(
    model: Any,
    choice: FormatChoice,
    split: BudgetSplit,
    converted: Mapping[str, torch.Tensor],
    meter: Meter,
    progress: bool | None,
    title: str = "Converting",
) -> Store:
    """As `place`, for a module of any library."""
    incoming = []
    for slot in choice.slots:
        if (layout := choice.layouts.get(slot.name)) is not None:
            values = converted.get(slot.name)
            values = values_for(slot.tensor, layout, slot.name) if values is None else values
            incoming.append(SlotValues(slot, values, layout, slot.tensor.dtype))
        else:
            incoming.append(SlotValues(slot, _read(slot.tensor)))
    _read_buffers(model, split.budget.device)
    total = sum(layout.nbytes for layout in choice.layouts.values())
    with progress_bar(title, total, progress) as advance:
        return install(model, incoming, split, meter=meter, advance=advance)


@contextmanager
def temporary_placement() -> Iterator[Place]:
    """Yields `place` for a model that is dropped within the block, and then frees its memory."""
    stores: weakref.WeakSet[Store] = weakref.WeakSet()

    def place_for_now(model: Any, plan: LoadPlan, meter: Meter, progress: bool | None) -> Store:
        trim_heap()
        stores.add(store := place(model, plan, {}, meter, progress, "Loading"))
        return store

    yield place_for_now
    if stores:
        gc.collect()
    empty_cache()
    trim_heap()


def _read(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return tensor.read().clone() if isinstance(tensor, LazyTensor) else tensor


def _read_buffers(model: Any, device: torch.device) -> None:
    buffers = dict(model.named_buffers(remove_duplicate=False))
    read = {id(buffer): _read(buffer).to(device) for buffer in buffers.values()}
    for name, buffer in buffers.items():
        holder, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(holder), attribute, read[id(buffer)])
