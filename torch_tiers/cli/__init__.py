"""The `torch-tiers` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module

from torch_tiers._base import command as this_command
from torch_tiers.cli.messages import complain
from torch_tiers.cli.parser import make_parser
from torch_tiers.cli.terminal import text_only_stdout
from torch_tiers.errors import TiersError, TiersWarning


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. A fault of the input is one line on stderr."""
    arguments = _parse(argv)
    has_batch = "batch" in arguments
    # A model may write any character, and a pipe's encoding may not be Unicode.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")
    with warnings.catch_warnings(), text_only_stdout(), this_command.running():
        show = warnings.showwarning
        warnings.showwarning = lambda message, category, *rest: (
            complain("warning", message, has_batch=has_batch)
            if category is TiersWarning
            else show(message, category, *rest)
        )
        try:
            with this_command.importing():
                from torch_tiers import hardware  # It imports torch.

                command = import_module(f"{__name__}.{arguments.module}")
            # `detect` reports the machine as it is, and tunes only to measure it.
            with nullcontext() if arguments.module == "detect" else hardware.detect().tune():
                try:
                    command.run(arguments)
                finally:
                    # Here, where a closed pipe is caught, and ahead of any line on stderr.
                    print(end="", flush=True)
            return 0
        except TiersError as error:
            complain("error", error, has_batch=has_batch)
            return 1
        except KeyboardInterrupt:
            print(file=sys.stderr)
            return 130
        except BrokenPipeError:
            # Python flushes stdout at exit, which would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Blames what is left over on the command, whose help lists the flags."""
    arguments, rest = make_parser().parse_known_args(argv)
    if rest:
        is_prompt = arguments.module == "generate" and not rest[0].startswith("-")
        hint = '. Give a prompt as --prompt "TEXT", in quotes' if is_prompt else ""
        arguments.refuse(f"unrecognized arguments: {' '.join(rest)}{hint}")
    return arguments
