"""From a checkpoint to a folder or a GGUF file, a tile at a time, without loading the model."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch_tiers._base.paths import PathLike, names_gguf
from torch_tiers.checkpoints.lazy_tensor import values_for
from torch_tiers.errors import TiersError
from torch_tiers.integrations.huggingface import loader
from torch_tiers.integrations.huggingface.export import as_floats, write_folder
from torch_tiers.integrations.huggingface.load.options import LoadOptions
from torch_tiers.integrations.huggingface.load.request import LoadRequest
from torch_tiers.quant import parameters
from torch_tiers.quant.codecs import find_format
from torch_tiers.quant.selection import skipped_names
from torch_tiers.tiers.module.weights_file import FileContents, TensorToWrite


def convert(
    source: PathLike, folder: PathLike, *, adapter: PathLike | None = None, **keywords: Any
) -> FileContents:
    """Takes the keywords of `from_pretrained`. `auto` suits the budget.

    A float format gives a folder that plain transformers opens. A `folder` that ends in
    `.gguf` gives that file instead.
    """
    options = LoadOptions.of(**keywords)
    budget, format = options.limits.resolve(described=True), options.format
    if adapter is not None and options.calibration is not None:
        raise TiersError(
            "calibration would not see the adapter. Merge it into a float format first, and "
            "calibrate the folder that this writes."
        )
    request = LoadRequest.open(source, options, budget)
    dtype = find_format(format).dtype if isinstance(format, str) and format != "auto" else None
    model = dataclasses.replace(request, dtype=request.stored_dtype).build()
    file = None
    if names_gguf(folder):
        from torch_tiers.integrations.huggingface.gguf_export import GgufExport

        file = GgufExport.of(model, folder, request.source)
        options = dataclasses.replace(options, allows=file.allows)
        request = dataclasses.replace(request, options=options)
    # What fits is decided by the dtype in which the model will run.
    is_fitted = format == "auto" and not request.keeps_quantized
    running = request.build() if is_fitted or options.calibration is not None else model
    choice, calibrated = loader.choose_and_calibrate(request, running)
    layouts = choice.layouts
    slots = parameters.slots(model)
    layout_of = {name: layouts.get(slot.name) for slot in slots for name in slot.names}
    if adapter is not None:
        from torch_tiers.integrations.peft.merge import merge_adapter

        layout_of = merge_adapter(model, adapter, layout_of)
    else:
        request.source.warn_of_adapter()

    tensors, aliases = {}, {}
    first: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if first.setdefault(id(tensor), name) == name:
            layout = layout_of.get(name)
            values = calibrated.get(name, values_for(tensor, layout, name))
            tensors[name] = TensorToWrite(values, layout)
        else:
            aliases[name] = first[id(tensor)]
    contents = FileContents(tensors, aliases, {"source": request.source.name, **choice.note})
    if file is not None:
        return file.write(contents, options.progress)
    is_packed = any(layout.format.packed for layout in layouts.values()) and dtype is None
    if not is_packed:
        kept = skipped_names(slots, options.skip)
        cast = (name for slot in slots if slot.name not in kept for name in slot.names)
        contents = as_floats(model, contents, dict.fromkeys(cast, dtype) if dtype else {})
    dtype = dtype or request.stored_dtype
    write_folder(model, contents, folder, request.source, dtype, is_packed, options.progress)
    return contents
