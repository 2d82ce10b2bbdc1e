"""`torch-tiers convert`."""

from __future__ import annotations

import argparse
import json
import os

from torch_tiers._base.paths import as_path, names_gguf
from torch_tiers._base.units import format_size
from torch_tiers.cli import options
from torch_tiers.errors import StorageError


def run(arguments: argparse.Namespace) -> None:
    folder = as_path(arguments.folder)
    kind, model = ("name", folder) if names_gguf(folder) else ("folder", folder / "config.json")
    if os.access(model, os.F_OK) and not arguments.overwrite:
        raise StorageError(
            f"{folder} already holds a model. Choose another {kind}, or pass --overwrite."
        )
    options.start_transformers(arguments)
    from torch_tiers.integrations.huggingface.convert import convert

    contents = convert(
        arguments.model,
        folder,
        adapter=arguments.adapter,
        progress=options.progress_of(arguments),
        **options.model_options(arguments),
    )
    format, nbytes = contents.metadata["format"], contents.data_bytes
    if arguments.json:
        print(
            json.dumps({"folder": str(folder), "format": format, "weight_bytes": nbytes}, indent=2)
        )
    else:
        layouts = filter(None, (entry.layout for entry in contents.tensors.values()))
        kept = "packed" if any(layout.format.packed for layout in layouts) else "float"
        print(f"Wrote {format_size(nbytes)} of {format or kept} weights to {folder}")
