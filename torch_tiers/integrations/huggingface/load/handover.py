"""Converting and placing weights as transformers' own loader hands them over, one by one."""

from __future__ import annotations

import ctypes
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_tiers.integrations.huggingface.load.format_choice import (
    FormatChoice,
)
from torch_tiers.integrations.huggingface.load.load_plan import LoadPlan
from torch_tiers.memory.heap import trim_heap
from torch_tiers.quant import parameters
from torch_tiers.quant.quantize import convert
from torch_tiers.quant.tensor import weight_of, wrap
from torch_tiers.quant.weight import Weight
from torch_tiers.storage import check_folder
from torch_tiers.tiers.module.install import attach_store
from torch_tiers.tiers.module.needs import item_of
from torch_tiers.tiers.plan.placement import Tier
from torch_tiers.tiers.runtime.meter import Meter
from torch_tiers.tiers.runtime.store import Store

_MADV_PAGEOUT = 21


class Handover:
    """Carries out a plan for a model that transformers is loading from `files`."""

    def __init__(
        self,
        plan: LoadPlan,
        calibrated: Mapping[str, torch.Tensor],
        meter: Meter,
        files: Sequence[str],
    ) -> None:
        self.plan, self._choice, split = plan, plan.choice, plan.split
        self._calibrated, self._meter = calibrated, meter
        split.check()
        if split.filled.totals[Tier.DISK]:
            check_folder(split.budget.folder, split.file_bytes)
        self.store = Store(split)
        moving = [slot for slot in self._choice.slots if slot.name in self._choice.layouts]
        self.stored_as = {name: slot.name for slot in moving for name in slot.names}
        self._waiting = {
            slot.name: self.store.add(slot.name, item_of(slot, self._choice.layouts[slot.name]), i)
            for i, slot in enumerate(moving)
        }
        self._used = dict(self._waiting)
        self.store.settle()
        self._files = {str(Path(file).resolve()) for file in files}
        self._others = set(self._mappings())

    def take(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The parameter that stands for `tensor`, converted and on its tier."""
        first = self.stored_as[name]
        layout = self._choice.layouts[first]
        if tuple(tensor.shape) != layout.shape:
            return tensor
        # A checkpoint may hold both names of a tie, and transformers then compares the two.
        handle = self._waiting.pop(first, None)
        new_blob = self._used[first].like if handle is None else lambda *_: handle
        if (weight := weight_of(self._calibrated.get(first))) is not None:
            blob = weight.blob.copy_to(new_blob(layout.nbytes, layout.panel_bytes))
            weight = Weight(layout, blob, dataclasses.replace(weight.record), fixed=True)
        else:
            weight = convert(tensor, layout, name, fixed=layout.format.packed, new_blob=new_blob)
        self._drop_mapped_pages()
        return torch.nn.Parameter(wrap(weight, tensor.dtype), requires_grad=not weight.fixed)

    def finish(self, model: Any) -> FormatChoice:
        """Puts the store in charge of the model. Returns the formats as they turned out."""
        self._waiting.clear()
        self._used.clear()
        skipped, small = dict(self._choice.skipped), []
        for slot in parameters.slots(model):
            if (weight := weight_of(slot.tensor)) is None:
                # A copy, or the whole checkpoint would stay mapped.
                small.append((slot, slot.tensor.detach().to(self.store.device, copy=True)))
                if slot.name in self.stored_as:
                    skipped[slot.name] = "new, and so left to be trained"
            elif weight.fixed:
                weight.record.trainable = True
        parameters.replace(small)
        for buffer in model.buffers():
            buffer.data = buffer.data.clone()
        self.store.settle()
        attach_store(model, self.store, self._meter)
        return dataclasses.replace(self._choice, skipped=skipped)

    def _mappings(self) -> list[str]:
        if sys.platform != "linux":
            return []
        lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
        fields = (line.split(maxsplit=5) for line in lines)
        return [found[0] for found in fields if found[-1] in self._files]

    def _drop_mapped_pages(self) -> None:
        """The loader maps the checkpoint, and every page that it has read would stay resident."""
        for addresses in set(self._mappings()) - self._others:
            start, stop = (int(address, 16) for address in addresses.split("-"))
            # A kernel that refuses this advice reclaims the pages itself when memory is short.
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(stop - start), _MADV_PAGEOUT
            )
        trim_heap()
