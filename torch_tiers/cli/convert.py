"""`torch-tiers convert`."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from torch_tiers._base.paths import as_path, names_gguf
from torch_tiers._base.units import format_size
from torch_tiers.cli import options
from torch_tiers.errors import StorageError
from torch_tiers.storage import sweep


def run(arguments: argparse.Namespace) -> None:
    folder = as_path(arguments.folder)
    options.start_transformers(arguments)
    from torch_tiers.integrations.huggingface.convert import convert

    if not arguments.overwrite:
        _check_free(folder)
    contents = convert(
        arguments.model,
        folder,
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


def _check_free(target: Path) -> None:
    from torch_tiers.integrations.huggingface.side_files import model_files

    if names_gguf(target):
        kind, held = "name", "a model" if os.access(target, os.F_OK) else None
    else:
        sweep(target)
        names = sorted(model_files(target))
        kind, held = "folder", "a model" if "config.json" in names else ", ".join(names)
    if held:
        raise StorageError(
            f"{target} already holds {held}. Choose another {kind}, or pass --overwrite."
        )
