"""The flags and the output that the commands share."""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import Any

from torch_tiers import api
from torch_tiers._base.text import decode_text, read_text
from torch_tiers.kernels.kv_layout import KV_FORMATS
from torch_tiers.quant.codecs import FORMATS

Commands = Any
"""What `ArgumentParser.add_subparsers` returns."""


def add_command(
    commands: Commands, name: str, summary: str, *examples: str
) -> argparse.ArgumentParser:
    lines = "".join(f"\n  torch-tiers {name} {example}".rstrip() for example in examples)
    return commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"examples:{lines}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_model(parser: argparse.ArgumentParser) -> None:
    """The model, its format and its budget."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a folder, a GGUF file or org/repo:Q4_K_M")
    add("-q", "--quiet", action="store_true", help="no progress bars or notes")
    add_json(parser)

    add = parser.add_argument_group("format").add_argument
    add("--format", default="auto", help=f"{', '.join(FORMATS)}, none or auto (the default)")
    add("--bits", type=float, help="with auto: the mean bits a weight, such as 5.5")
    add(
        "--calibration",
        nargs="?",
        const=True,
        metavar="FILE",
        help="calibrate on a text file, or on text that the model writes",
    )
    add("--skip", action="append", default=[], metavar="GLOB", help="weights to keep as floats")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="of the activations")
    add("--kv-format", choices=KV_FORMATS, help="of the KV cache (default: the activations' dtype)")

    add = parser.add_argument_group("budget").add_argument
    add("--ram", metavar="SIZE", help="such as 512MiB, 8GB or 50%% (default: what is free)")
    add("--gpu", metavar="SIZE", help="the same on the GPU; 0 keeps off it")
    add("--disk", metavar="SIZE", help="a cap on the files")
    add("--device", help="such as cpu or cuda:1")
    add("--offload-folder", metavar="FOLDER", help="for converted weights, in place of the cache")

    add = parser.add_argument_group("hub").add_argument
    add("--revision", help="a branch, tag or commit on the hub")
    add("--trust-remote-code", action="store_true", help="run the model's own Python code")


def model_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_model` as keywords of `from_pretrained` and `plan`."""
    names = "bits", "skip", "ram", "gpu", "disk", "device", "offload_folder", "dtype", "kv_format"
    options = {
        name: value for name in names if (value := getattr(arguments, name)) not in (None, [])
    }
    options["format"] = None if arguments.format.lower() == "none" else arguments.format
    if (calibration := arguments.calibration) is not None:
        options["calibration"] = calibration is True or [read_text(calibration)]
    return options | hub_options(arguments)


def hub_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = "revision", "trust_remote_code"
    return {name: value for name in names if (value := getattr(arguments, name))}


def progress_of(arguments: argparse.Namespace) -> bool | None:
    return False if arguments.quiet else None


def start_transformers(arguments: argparse.Namespace) -> Any:
    """Imports transformers, with its bars off where ours are."""
    api.require_transformers("This command")
    if arguments.quiet or not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    import transformers

    return transformers


def load_tokenizer(name: str, arguments: argparse.Namespace) -> Any:
    start_transformers(arguments)
    return api.load_tokenizer(name, **hub_options(arguments))


def read_input(path: str) -> str:
    """The text of a file, or of standard input for `-`."""
    return decode_text(sys.stdin.buffer.read(), "The input") if path == "-" else read_text(path)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def show(result: Any, arguments: argparse.Namespace) -> None:
    """Prints what has `to_dict` and reads as a table."""
    print(json.dumps(result.to_dict(), indent=2) if arguments.json else result)
