"""The base as an adapter saw it in training: rounded, a few panels at a time as it is read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from torch_tiers.checkpoints.lazy_tensor import LazyTensor, original_values, values_for
from torch_tiers.integrations.peft.rounding import Rounding
from torch_tiers.quant import parameters
from torch_tiers.quant.blob import ReadOnlyBlob
from torch_tiers.quant.codecs import Codec, Loss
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
    model: Any, rounding: Rounding | None, layouts: Mapping[str, Layout | None]
) -> dict[str, torch.Tensor]:
    """By name, the rounded weights, where `layouts` are fine enough to show that rounding."""
    if rounding is None:
        return {}
    rounding.check_values(model)
    slots = parameters.slots(model)
    fine = [slot for slot in slots if _is_finer(layouts.get(slot.name), 0)]
    matrices = [slot for slot in slots if layouts.get(slot.name)]
    if all(_is_finer(layouts[slot.name], 0) for slot in matrices):
        rounding.check(any(packed_format(slot.tensor) for slot in slots))
    if (format := rounding.format) is None:
        return {}
    if not isinstance(format, str):
        format = {name: format[name] for slot in slots for name in slot.names if name in format}
    trained = select(model, slots, format).layouts
    stored = rounding.weights(trained)
    rounded: dict[str, torch.Tensor] = {}
    for slot in fine:
        if (layout := trained.get(slot.name)) is None:
            continue
        if slot.name in stored:
            values = stored[slot.name]
        elif packed_format(slot.tensor) != layout.format:
            values = _rounded(values_for(slot.tensor, layout, slot.name), layout, slot.name)
        else:
            continue
        if slot.name in stored or _is_finer(layouts.get(slot.name), layout.format.bits):
            rounded |= dict.fromkeys(
                slot.names, LazyTensor.of(values.float()).to(slot.tensor.dtype)
            )
    return rounded


def packed_format(tensor: torch.Tensor) -> Codec | None:
    """The format that holds a parameter, if its checkpoint has it quantized."""
    if isinstance(tensor, LazyTensor) and tensor.coding is not None:
        return tensor.coding.format
    weight = whole_weight(original_values(tensor))
    return weight.layout.format if weight is not None and weight.layout.format.packed else None


def _rounded(values: torch.Tensor, layout: Layout, name: str) -> torch.Tensor:
    if (weight := whole_weight(values)) is None or weight.layout != layout:
        record = Record(name, values.numel() * values.element_size())
        weight = Weight(layout, _RoundedBlob(values, layout), record, fixed=True)
    return wrap(weight, torch.float32)


def _is_finer(layout: Layout | None, bits: int) -> bool:
    return layout is None or layout.format.bits >= max(_FINE_BITS, bits + 1)
