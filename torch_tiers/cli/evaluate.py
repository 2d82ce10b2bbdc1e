"""`torch-tiers eval`."""

from __future__ import annotations

import argparse

from torch_tiers import api
from torch_tiers.cli import options
from torch_tiers.errors import TiersError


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
