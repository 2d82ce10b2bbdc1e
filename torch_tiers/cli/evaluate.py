"""`torch-tiers eval`."""

from __future__ import annotations

import argparse

from torch_tiers import api
from torch_tiers.cli import options
from torch_tiers.errors import TiersError


def add_parser(commands: options.Commands) -> argparse.ArgumentParser:
    parser = options.add_command(
        commands,
        "eval",
        "measure what a format costs: KL divergence, top-1 agreement and perplexity",
        "HuggingFaceTB/SmolLM2-135M-Instruct --format q4 --text test.txt",
        "HuggingFaceTB/SmolLM2-135M-Instruct --bits 6 --text test.txt --calibration",
        "./smol-q4 --text test.txt --ram 512MiB --json",
    )
    options.add_model(parser)
    add = parser.add_argument
    add("--text", required=True, metavar="FILE", help="the text to predict; - for standard input")
    add("--tokens", type=_tokens, default=8192, help="how many to use, or all (default: 8192)")
    add("--context", type=options.positive, default=256, help="tokens at a time (default: 256)")
    add("--original", metavar="MODEL", help="for a packed folder (default: the one it came from)")
    return parser


def run(arguments: argparse.Namespace) -> None:
    if not (text := options.read_input(arguments.text)).strip():
        raise TiersError(f"{'The input' if arguments.text == '-' else arguments.text} is empty.")
    options.start_transformers(arguments)
    quality = api.evaluate(
        arguments.model,
        text,
        tokens=arguments.tokens,
        context=arguments.context,
        original=arguments.original,
        progress=options.progress_of(arguments),
        **options.model_options(arguments),
    )
    options.show(quality, arguments)


def _tokens(text: str) -> int | None:
    return None if text == "all" else options.positive(text)
