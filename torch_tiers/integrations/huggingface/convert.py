"""From one folder to another, a tile at a time, without loading the model."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch_tiers._base.paths import PathLike
from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface.export import as_floats, write_folder
from torch_tiers.integrations.huggingface.load.load_plan import (
    Wishes,
    choose_layouts,
    original_values,
)
from torch_tiers.integrations.huggingface.loader import Opened
from torch_tiers.integrations.huggingface.source.corpus import Corpus
from torch_tiers.quant import parameters
from torch_tiers.quant.codecs import find_format
from torch_tiers.quant.selection import Formats, Skip, label, skipped_names
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.module.weights_file import FileContents, TensorToWrite

_PLACES = "gpu", "ram", "disk", "device", "offload_folder"


def convert(
    source: PathLike,
    folder: PathLike,
    *,
    format: Formats | None = "auto",
    skip: Skip = (),
    adapter: PathLike | None = None,
    calibration: Any = None,
    bits: float | None = None,
    progress: bool | None = None,
    **options: Any,
) -> FileContents:
    """A float format gives a folder that plain transformers opens. `auto` suits the budget."""
    budget = BudgetOptions(*(options.pop(name, None) for name in _PLACES)).resolve(described=True)
    if adapter is not None and calibration is not None:
        raise TiersError(
            "calibration would not see the adapter. Merge it into a float format first, and "
            "calibrate the folder that this writes."
        )
    wishes = Wishes(format, skip=skip, calibration=Corpus.of(calibration), bits=bits)
    opened = Opened.open(source, wishes, budget.device, None, options)
    dtype = find_format(format).dtype if isinstance(format, str) and format != "auto" else None
    model = dataclasses.replace(opened, dtype=opened.stored_dtype).build()
    if opened.wishes.format == "auto" or wishes.calibration is not None:
        # With the dtype in which it will run, since that decides what fits.
        drawn, calibrated = opened.calibrated(opened.build(), budget, progress)
        layouts, note = drawn.layouts, drawn.note
    else:
        format, calibrated = opened.wishes.format, {}
        layouts, skipped = choose_layouts(
            model, parameters.slots(model), format, skip, opened.stored_dtype
        )
        note = opened.saved_note or {"format": format and label(format), "skipped": skipped}
    slots = parameters.slots(model)
    layout_of = {name: layouts.get(slot.name) for slot in slots for name in slot.names}
    if adapter is not None:
        from torch_tiers.integrations.peft.merge import merge_adapter

        merge_adapter(model, adapter, layout_of)
    else:
        opened.source.warn_of_adapter()

    tensors, aliases = {}, {}
    first: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if first.setdefault(id(tensor), name) == name:
            tensors[name] = TensorToWrite(
                calibrated.get(name, original_values(tensor)), layout_of.get(name)
            )
        else:
            aliases[name] = first[id(tensor)]
    contents = FileContents(tensors, aliases, {"source": opened.source.name, **note})
    is_packed = any(layout.format.packed for layout in layouts.values()) and dtype is None
    if not is_packed:
        kept = skipped_names(slots, skip)
        cast = (name for slot in slots if slot.name not in kept for name in slot.names)
        contents = as_floats(model, contents, dict.fromkeys(cast, dtype) if dtype else {})
    dtype = dtype or opened.stored_dtype
    write_folder(model, contents, folder, opened.source, dtype, is_packed, progress)
    return contents
