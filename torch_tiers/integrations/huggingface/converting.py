"""From one folder to another, a tile at a time, without loading the model."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch_tiers.folders import PathLike
from torch_tiers.integrations.huggingface import blueprint
from torch_tiers.integrations.huggingface.blueprint import Wishes, choose_layouts, original_values
from torch_tiers.integrations.huggingface.exporting import as_floats, write_folder
from torch_tiers.integrations.huggingface.loading import Opened
from torch_tiers.quant import parameters
from torch_tiers.quant.formats import find_format
from torch_tiers.quant.selection import Formats, Skip, label
from torch_tiers.tiers.budget import Options
from torch_tiers.tiers.files import Contents, Outgoing

_PLACES = "gpu", "ram", "disk", "device", "offload_folder"


def convert(
    source: PathLike,
    folder: PathLike,
    *,
    format: Formats | None = "auto",
    skip: Skip = (),
    adapter: PathLike | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Contents:
    """A float format gives a folder that plain transformers opens. `auto` suits the budget."""
    budget = Options(*(options.pop(name, None) for name in _PLACES)).budget(described=True)
    opened = Opened.open(source, Wishes(format, skip=skip), budget.device, None, options)
    dtype = find_format(format).dtype if isinstance(format, str) and format != "auto" else None
    format = opened.wishes.format
    if format == "auto":
        format = blueprint.draw(opened.outline(), opened.wishes, budget, opened.stored_dtype).format
    model = dataclasses.replace(opened, dtype=opened.stored_dtype).build()
    slots = parameters.slots(model)
    layouts, skipped = choose_layouts(model, slots, format, skip, opened.stored_dtype)
    layout_of = {name: layouts.get(slot.name) for slot in slots for name in slot.names}
    if adapter is not None:
        from torch_tiers.integrations.peft import merge_adapter

        merge_adapter(model, adapter)

    tensors, aliases = {}, {}
    first: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if first.setdefault(id(tensor), name) == name:
            tensors[name] = Outgoing(original_values(tensor), layout_of.get(name))
        else:
            aliases[name] = first[id(tensor)]
    note = opened.saved_note or {"format": format and label(format), "skipped": skipped}
    contents = Contents(tensors, aliases, {"source": opened.source.name, **note})
    is_packed = any(layout.format.packed for layout in layouts.values()) and dtype is None
    if not is_packed:
        model.config.dtype = dtype or opened.stored_dtype
        contents = as_floats(model, contents, model.config.dtype)
    write_folder(model, contents, folder, opened.source, is_packed, progress)
    return contents
