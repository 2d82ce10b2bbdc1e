"""The `torch-tiers` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NoReturn

from torch_tiers import __version__
from torch_tiers.cli import cache, convert, detect, evaluate, generate, plan
from torch_tiers.cli.messages import complain
from torch_tiers.cli.terminal import text_only_stdout
from torch_tiers.errors import TiersError, TiersWarning, printable
from torch_tiers.hardware import detect as detect_hardware

_COMMANDS = (detect, plan, generate, convert, evaluate, cache)
_EXAMPLES = """examples:
  torch-tiers plan HuggingFaceTB/SmolLM2-1.7B-Instruct --format q4 --ram 512MiB --context 512
  torch-tiers run HuggingFaceTB/SmolLM2-1.7B-Instruct --format q4 --ram 512MiB --prompt "Hello"

Run torch-tiers COMMAND --help for a command's options."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="torch-tiers",
        description="Run PyTorch models in less memory than they need.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        own = command.add_parser(commands)
        own.set_defaults(run=command.run, refuse=own.error)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. A fault of the input is one line on stderr."""
    arguments = _parse(argv)
    # A model may write any character, and a pipe's encoding may not be Unicode.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")
    with warnings.catch_warnings(), text_only_stdout():
        show = warnings.showwarning
        warnings.showwarning = lambda message, category, *rest: (
            complain("warning", message)
            if category is TiersWarning
            else show(message, category, *rest)
        )
        try:
            # `detect` reports the machine as it is, and tunes only to measure it.
            with nullcontext() if arguments.run is detect.run else detect_hardware().tune():
                try:
                    arguments.run(arguments)
                finally:
                    # Here, where a closed pipe is caught, and ahead of any line on stderr.
                    print(end="", flush=True)
            return 0
        except TiersError as error:
            complain("error", error)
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
        is_prompt = arguments.run is generate.run and not rest[0].startswith("-")
        hint = '. Give a prompt as --prompt "TEXT", in quotes' if is_prompt else ""
        arguments.refuse(f"unrecognized arguments: {' '.join(rest)}{hint}")
    return arguments
