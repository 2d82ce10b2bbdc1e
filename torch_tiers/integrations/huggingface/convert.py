"""From a checkpoint to a folder or a GGUF file, a tile at a time, without loading the model."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch_tiers._base.paths import PathLike, names_gguf
from torch_tiers.checkpoints.lazy_tensor import values_for
from torch_tiers.errors import FormatError, TiersWarning
from torch_tiers.integrations.huggingface import mtp
from torch_tiers.integrations.huggingface.export import as_floats, write_folder
from torch_tiers.integrations.huggingface.loader import LoadRequest
from torch_tiers.integrations.peft.adapter import Adapter
from torch_tiers.loading.cache_entries import keeping_results
from torch_tiers.loading.options import LoadOptions
from torch_tiers.quality.modules import too_small
from torch_tiers.quant import parameters
from torch_tiers.quant.codecs import FLOAT_FORMATS, find_format
from torch_tiers.quant.selection import skipped_names
from torch_tiers.storage import check_folder
from torch_tiers.storage.temporary import temporary
from torch_tiers.tiers.module.weights_file import FileContents, TensorToWrite

if TYPE_CHECKING:
    from torch_tiers.integrations.huggingface.gguf_export import GgufExport


def convert(source: PathLike, folder: PathLike, **keywords: Any) -> FileContents:
    """Takes the keywords of `from_pretrained`, and an `adapter` to merge. `auto` suits the budget.

    A float format gives a folder that plain transformers opens. A `folder` that ends in
    `.gguf` gives that file instead. Nothing stays of a model that was in the folder.
    """
    options = LoadOptions.of(**keywords)
    request = LoadRequest.open(source, options, options.limits.resolve(described=True))
    file = _gguf_file(request, folder) if names_gguf(folder) else None
    if request.traits.adapter is not None:
        needed_bytes, budget = Adapter.open(request.traits.adapter).start_bytes(), request.budget
        if budget.ram_bytes < needed_bytes:
            raise too_small(budget.spelled["ram"], "ram", needed_bytes, "merge this adapter into")
    if request.traits.adapter is None or options.calibration is None:
        return _convert(request, folder, file, _origin(request))
    with _merged(request, source) as merged:
        return _convert(merged, folder, file, _origin(request))


def _origin(request: LoadRequest) -> dict[str, str]:
    """By these, `evaluate` finds the original."""
    adapter = request.traits.adapter
    return {"source": request.source.name} | ({"adapter": str(adapter)} if adapter else {})


def _gguf_file(request: LoadRequest, path: PathLike) -> GgufExport:
    """Refuses what cannot be written, before any download."""
    from torch_tiers.integrations.huggingface.gguf_export import GgufExport

    model, budget = request.outline(), request.budget
    file = GgufExport.of(model, path, request.traits)
    if budget.ram_bytes < file.vocabulary_bytes:
        work = "write the tokenizer of"
        raise too_small(budget.spelled["ram"], "ram", file.vocabulary_bytes, work)
    if request.options.calibration is not None:
        file.check_vocabulary(model)
    return file


@contextlib.contextmanager
def _merged(request: LoadRequest, source: PathLike) -> Iterator[LoadRequest]:
    """The tuned model as floats, for a calibration to run. All that it stores is then removed."""
    options, budget, dtype = request.options, request.budget, request.stored_dtype
    nbytes = dtype.itemsize * sum(x.numel() for x in request.outline().parameters())
    if budget.disk_bytes is not None and budget.disk_bytes <= nbytes:
        raise too_small(budget.spelled["disk"], "disk", nbytes + 1, "merge an adapter into")
    check_folder(budget.folder, nbytes)
    with temporary(budget.folder) as scratch:
        format = FLOAT_FORMATS[dtype].name
        floats = dataclasses.replace(options, format=format, bits=None, calibration=None)
        _convert(LoadRequest.open(source, floats, budget), scratch / "merged", None, {})
        left_bytes = budget.disk_bytes and budget.disk_bytes - nbytes
        budget = dataclasses.replace(budget, folder=scratch, disk_bytes=left_bytes)
        trust = {"trust_remote_code": options.hf_options.get("trust_remote_code")}
        options = dataclasses.replace(options, hf_options=trust, adapter=None)
        yield LoadRequest.open(scratch / "merged", options, budget)


def _convert(
    request: LoadRequest, folder: PathLike, file: GgufExport | None, origin: dict[str, str]
) -> FileContents:
    traits = request.traits
    options = dataclasses.replace(request.options, allows=file.allows if file else None)
    request, format = dataclasses.replace(request, options=options), options.format
    dtype = find_format(format).dtype if isinstance(format, str) and format != "auto" else None
    model = dataclasses.replace(request, dtype=request.stored_dtype).build()
    # What fits is decided by the dtype in which the model will run.
    is_fitted = format == "auto" and not request.keeps_quantized
    running = request.build() if is_fitted or options.calibration is not None else model
    with keeping_results(request) as save_results:
        choice = request.calibrate_on_data(running, request.choose_formats(running))
        if request.options.calibration is not None:
            save_results()
    layouts = choice.layouts
    slots = parameters.slots(model)
    layout_of = {name: layouts.get(slot.name) for slot in slots for name in slot.names}
    note = choice.note
    if traits.adapter is not None:
        from torch_tiers.integrations.peft.merge import merge_adapter

        asked, layout_of = layout_of, merge_adapter(model, traits.adapter, layout_of)
        if any(x and x.format != getattr(layout_of[n], "format", None) for n, x in asked.items()):
            note = note | {"format": "mixed"}

    tensors, aliases = {}, {}
    first: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if first.setdefault(id(tensor), name) == name:
            layout = layout_of.get(name)
            values = choice.converted.get(name, values_for(tensor, layout, name))
            tensors[name] = TensorToWrite(values, layout)
        else:
            aliases[name] = first[id(tensor)]
    try:
        tensors |= mtp.converted_tensors(request.source, model, choice, request.keeps_quantized)
    except FormatError as reason:
        message = f"The head for multi-token prediction is left out, since {reason}."
        warnings.warn(message, TiersWarning, stacklevel=4)
    contents = FileContents(tensors, aliases, {**origin, **note})
    if file is not None:
        return file.write(model, contents, options.progress)
    is_packed = any(layout and layout.format.packed for layout in layout_of.values()) and not dtype
    if not is_packed:
        kept = skipped_names(slots, options.skip)
        cast = (name for slot in slots if slot.name not in kept for name in slot.names)
        contents = as_floats(model, contents, dict.fromkeys(cast, dtype) if dtype else {})
    dtype = dtype or request.stored_dtype
    progress = options.progress
    write_folder(model, contents, folder, traits, dtype, is_packed, progress, replaces_model=True)
    return contents
