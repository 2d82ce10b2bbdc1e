"""The base as an adapter saw it in training: rounded, a few panels at a time as they are read.

An adapter learns to offset the rounding of its base. Added to the unrounded weights, it gives
another and worse model than the one that was trained.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from torch_tiers.checkpoints.lazy_tensor import LazyTensor, original_values, values_for
from torch_tiers.errors import TiersWarning
from torch_tiers.integrations.peft.adapter import Adapter
from torch_tiers.integrations.peft.base_tag import MIXED
from torch_tiers.quant import parameters
from torch_tiers.quant.blob import ReadOnlyBlob
from torch_tiers.quant.codecs import Loss
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.selection import select
from torch_tiers.quant.tensor import rows_of, whole_weight, wrap
from torch_tiers.quant.weight import Record, Weight

# A coarser format keeps an adapter only if it rounds the sum of unrounded values, as dither does.
_FINE_BITS = 8


class _RoundedBlob(ReadOnlyBlob):
    def __init__(self, values: torch.Tensor, layout: Layout) -> None:
        super().__init__(layout.nbytes, layout.panel_bytes)
        self._rows, self._layout = rows_of(values, layout), layout

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self._layout.encode(self._rows(*self._layout.row_range(start, stop - start)), Loss())


def trained_base(
    model: Any, adapter: Adapter, layouts: Mapping[str, Layout | None]
) -> dict[str, torch.Tensor]:
    """By name, the rounded weights, where `layouts` are fine enough to show that rounding."""
    if adapter.base_format is None:
        return {}
    slots = parameters.slots(model)
    rounded: dict[str, torch.Tensor] = {}
    fine = [slot for slot in slots if _is_finer(layouts.get(slot.name), 0)]
    if adapter.base_format == MIXED:
        if not any(map(_is_packed, (slot.tensor for slot in slots))) and len(fine) == len(slots):
            warnings.warn(
                f"The adapter in {adapter.folder} was trained over mixed or calibrated formats, "
                "and over these unrounded weights its answers will differ. To get the model that "
                "was trained, convert the base with the options of the training, and merge the "
                "adapter into that folder.",
                TiersWarning,
                stacklevel=4,
            )
        return {}
    trained = select(model, slots, adapter.base_format).layouts
    for slot in fine:
        layout = trained.get(slot.name)
        if layout is None or not _is_finer(layouts.get(slot.name), layout.format.bits):
            continue
        values = values_for(slot.tensor, layout, slot.name)
        if (weight := whole_weight(values)) is None or weight.layout != layout:
            record = Record(slot.name, values.numel() * values.element_size())
            weight = Weight(layout, _RoundedBlob(values, layout), record, fixed=True)
        tensor = LazyTensor.of(wrap(weight, torch.float32)).to(slot.tensor.dtype)
        rounded |= dict.fromkeys(slot.names, tensor)
    return rounded


def _is_finer(layout: Layout | None, bits: int) -> bool:
    return layout is None or layout.format.bits >= max(_FINE_BITS, bits + 1)


def _is_packed(tensor: torch.Tensor) -> bool:
    """Whether the checkpoint has it quantized, as the training then most likely had."""
    weight = whole_weight(original_values(tensor))
    is_coded = isinstance(tensor, LazyTensor) and tensor.coding is not None
    return is_coded or (weight is not None and weight.layout.format.packed)
