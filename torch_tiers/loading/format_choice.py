"""The format in which each weight of a model is to be stored."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torch_tiers.checkpoints.coding import Coding, describe
from torch_tiers.checkpoints.lazy_tensor import LazyTensor, original_values, values_for
from torch_tiers.quant import parameters
from torch_tiers.quant.codecs import FLOAT_FORMATS
from torch_tiers.quant.layout import Layout
from torch_tiers.quant.parameters import Slot
from torch_tiers.quant.selection import Formats, Skip, label, select, skipped_names
from torch_tiers.quant.tensor import whole_weight
from torch_tiers.tiers.module.weights_file import FileContents, TensorToWrite, is_worth_moving


@dataclass(frozen=True)
class FormatChoice:
    """`layouts` holds every weight that goes on the tiers, by name."""

    format: str | None
    """What a report calls the formats. None if no weight was ever converted by us."""
    slots: list[Slot]
    layouts: dict[str, Layout]
    skipped: dict[str, str]
    """Why each of these weights is not converted."""
    to_calibrate: dict[str, Layout]
    """The layouts that a calibration would round to, where it is worth while."""
    chosen: str | None = None
    """What `auto` chose, and why."""
    is_auto: bool = False
    """Whether it was chosen in this load, and not when the checkpoint was made."""
    step: int | None = None
    """Which of its sizes `auto` took for a budget."""
    calibration: dict[str, Any] | None = None
    converted: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """By name, the weights that a file holds in their layouts already."""
    incoming: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """By name, what a slot is to hold in place of its own tensor, before any conversion."""

    def original(self, slot: Slot) -> torch.Tensor:
        return self.incoming.get(slot.name, slot.tensor)

    def with_converted(self, more: Mapping[str, torch.Tensor]) -> FormatChoice:
        return replace(self, converted={**self.converted, **more})

    @property
    def note(self) -> dict[str, Any]:
        """What a report tells of the conversion."""
        optional = {"chosen": self.chosen, "calibration": self.calibration}
        present = {topic: note for topic, note in optional.items() if note}
        return {"format": self.format, "skipped": self.skipped} | present

    def file_contents(self, source_name: str | None, without: Container[str] = ()) -> FileContents:
        """The file of converted weights, but for those that another file holds."""
        tensors = {
            slot.name: TensorToWrite(values_for(self.original(slot), layout, slot.name), layout)
            for slot in self.slots
            if (layout := self.layouts.get(slot.name)) and slot.name not in without
        }
        metadata = {"format": self.format, "skipped": self.skipped, "mix_step": self.step}
        return FileContents(tensors, {}, {"source": source_name, **metadata})


def in_formats(model: Any, formats: Formats, skip: Skip, stored_dtype: torch.dtype) -> FormatChoice:
    """Converts to the formats that are named. `model` is on `meta`, or has lazy weights."""
    slots = parameters.slots(model)
    selection = select(model, slots, formats, skip)
    layouts, skipped = dict(selection.layouts), dict(selection.skipped)
    _add_unconverted(slots, layouts, skipped, stored_dtype, keeps_packed=False)
    return FormatChoice(label(formats), slots, layouts, skipped, to_calibrate=layouts)


def as_stored(
    model: Any, skip: Skip, stored_dtype: torch.dtype, *, is_reference: bool = False
) -> FormatChoice:
    """Each weight keeps its format. One whose format we lack takes one that adds little error.

    A model that `is_reference` for others has such weights as floats instead.
    """
    slots = parameters.slots(model)
    skipped_names(slots, skip)  # Refuses a name that matches nothing.
    layouts: dict[str, Layout] = {}
    _add_unconverted(slots, layouts, {}, stored_dtype, keeps_packed=True)
    coded = {s.name: coding for s in slots if s.name in layouts and (coding := _coding(s))}
    for name, coding in coded.items():
        if is_reference and not coding.is_kept_by(layouts[name]):
            layouts[name] = Layout.of(layouts[name].shape, FLOAT_FORMATS[stored_dtype])
    chosen = describe((x, layouts[n]) for n, x in coded.items() if layouts[n].format.packed)
    return FormatChoice(None, slots, layouts, {}, to_calibrate=layouts, chosen=chosen)


def _coding(slot: Slot) -> Coding | None:
    return slot.tensor.coding if isinstance(slot.tensor, LazyTensor) else None


def _add_unconverted(
    slots: list[Slot],
    layouts: dict[str, Layout],
    skipped: dict[str, str],
    stored_dtype: torch.dtype,
    *,
    keeps_packed: bool,
) -> None:
    """Gives the other large weights their stored layout, and takes out those that start fresh."""
    for slot in slots:
        values, coding = original_values(slot.tensor), _coding(slot)
        own = coding.layout(tuple(values.shape)) if coding else None
        if not (slot.tensor.is_meta or isinstance(slot.tensor, LazyTensor)):
            if layouts.pop(slot.name, None):
                skipped[slot.name] = "new, and so left to be trained"
        elif (asked := layouts.get(slot.name)) is not None:
            if own is not None and own.transposed:
                # The checkpoint knows which way the model multiplies by this weight.
                layouts[slot.name] = Layout.of(own.shape, asked.format, transposed=True)
        elif own is not None and keeps_packed:
            layouts[slot.name] = own
        elif (weight := whole_weight(values)) is not None and (keeps_packed or not weight.fixed):
            layouts[slot.name] = weight.layout
        elif is_worth_moving(values):
            dtype = stored_dtype if values.is_meta else values.dtype
            layouts[slot.name] = Layout.of(values.shape, FLOAT_FORMATS[dtype])
