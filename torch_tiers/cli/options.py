"""What the commands make of the flags that they share."""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import TYPE_CHECKING, Any

from torch_tiers import api
from torch_tiers._base import command
from torch_tiers._base.text import decode_text, read_text
from torch_tiers.storage.prompt_cache import PromptCache

if TYPE_CHECKING:
    from torch_tiers.integrations.huggingface.traits import Traits


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The model's flags as keywords of `from_pretrained` and `plan`."""
    names = "bits", "skip", "ram", "gpu", "disk", "device", "offload_folder", "dtype", "kv_format"
    options = {
        name: value for name in names if (value := getattr(arguments, name)) not in (None, [])
    }
    options["format"] = None if arguments.format.lower() == "none" else arguments.format
    if (calibration := arguments.calibration) is not None:
        options["calibration"] = calibration is True or [read_text(calibration)]
    for name in "adapter", "draft":
        if (value := getattr(arguments, name, None)) is not None:
            options[name] = value
    if getattr(arguments, "no_speculate", False):
        options["speculate"] = False
    if hasattr(arguments, "prompt_cache"):  # It is checked now, before any download.
        options["prompt_cache"] = PromptCache.of(
            arguments.prompt_cache, arguments.prompt_cache_size
        )
    return options | hub_options(arguments)


def hub_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = "revision", "trust_remote_code"
    return {name: value for name in names if (value := getattr(arguments, name))}


def progress_of(arguments: argparse.Namespace) -> bool | None:
    return False if arguments.quiet else None


@command.importing()
def start_transformers(arguments: argparse.Namespace) -> Any:
    """Imports transformers, with its bars off where ours are."""
    api.require_transformers("This command")
    if arguments.quiet or not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    import transformers

    return transformers


@command.importing()
def traits_of(arguments: argparse.Namespace) -> Traits:
    """Those of the model with its adapter."""
    start_transformers(arguments)
    from torch_tiers.integrations.huggingface.source.model_source import Source
    from torch_tiers.integrations.huggingface.traits import resolve_traits

    return resolve_traits(Source.open(arguments.model, **hub_options(arguments)), arguments.adapter)


def read_input(path: str) -> str:
    """The text of a file, or of standard input for `-`."""
    return decode_text(sys.stdin.buffer.read(), "The input") if path == "-" else read_text(path)


def show(result: Any, arguments: argparse.Namespace) -> None:
    """Prints what has `to_dict` and reads as a table."""
    print(json.dumps(result.to_dict(), indent=2) if arguments.json else result)
