"""From a model with unread weights to one whose weights are on the tiers."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torch_tiers._base.progress import progress_bar
from torch_tiers.checkpoints.lazy_tensor import LazyTensor, values_for
from torch_tiers.loading.format_choice import FormatChoice
from torch_tiers.loading.load_plan import LoadPlan
from torch_tiers.memory.caches import empty_cache
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quant.parameters import Slot
from torch_tiers.tiers.module.install import SlotValues, install, map_buffers
from torch_tiers.tiers.module.turns import take_turns
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.tiers.runtime.store import Store

Place = Callable[[Any, LoadPlan, Meter, bool | None], Store]


def place(
    model: Any, plan: LoadPlan, meter: Meter | None, progress: bool | None, title: str
) -> Store:
    """Weights that are not converted yet are converted on the way."""
    choice = plan.all_weights
    map_buffers(model, _read)
    if plan.head is not None:
        map_buffers(plan.head.module, _read)
    incoming = (_values(slot, choice) for slot in choice.slots)
    total = sum(layout.nbytes for layout in choice.layouts.values())
    with progress_bar(title, total, progress) as advance:
        store = install(model, incoming, plan.split, meter=meter, advance=advance)
    if (turns := plan.footprint.turns) is not None:
        take_turns(dict(model.named_children()), store, turns)
    return store


def _values(slot: Slot, choice: FormatChoice) -> SlotValues:
    own, layout = choice.original(slot), choice.layouts.get(slot.name)
    if (values := choice.converted.get(slot.name)) is None:
        values = _read(own) if layout is None else values_for(own, layout, slot.name)
    # A weight from a file has the dtype that it is to compute in, whatever the cache has.
    is_from_file = isinstance(own, LazyTensor) or slot.name in choice.incoming
    return SlotValues(slot, values, layout, own.dtype if is_from_file else None)


@contextmanager
def temporary_placement() -> Iterator[Place]:
    """Yields `place` for a model that is dropped within the block, and then frees its memory."""
    stores: weakref.WeakSet[Store] = weakref.WeakSet()

    def place_for_now(model: Any, plan: LoadPlan, meter: Meter, progress: bool | None) -> Store:
        trim_heap()
        stores.add(store := place(model, plan, meter, progress, "Loading"))
        return store

    yield place_for_now
    if stores:
        gc.collect()
    empty_cache()
    trim_heap()


def _read(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return tensor.read().clone() if isinstance(tensor, LazyTensor) else tensor
