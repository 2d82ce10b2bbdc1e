"""The `torch-tiers` command."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from torch_tiers import __version__
from torch_tiers.cli import cache, convert, detect, evaluate, generate, plan
from torch_tiers.errors import TiersError, TiersWarning
from torch_tiers.hardware import detect as detect_hardware

_COMMANDS = (detect, plan, generate, convert, evaluate, cache)
_EXAMPLES = """examples:
  torch-tiers plan HuggingFaceTB/SmolLM2-1.7B-Instruct --format q4 --ram 512MiB --context 512
  torch-tiers run HuggingFaceTB/SmolLM2-1.7B-Instruct --format q4 --ram 512MiB --prompt "Hello"

Run torch-tiers COMMAND --help for a command's options."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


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
        command.add_parser(commands).set_defaults(run=command.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. A fault of the input is one line on stderr."""
    arguments = make_parser().parse_args(argv)
    with warnings.catch_warnings():
        show = warnings.showwarning
        warnings.showwarning = lambda message, category, *rest: (
            _complain("warning", message)
            if category is TiersWarning
            else show(message, category, *rest)
        )
        try:
            # `detect` reports the machine as it is, and tunes only to measure it.
            if arguments.run is detect.run:
                return arguments.run(arguments) or 0
            with detect_hardware().tune():
                return arguments.run(arguments) or 0
        except TiersError as error:
            _complain("error", error)
            return 1
        except KeyboardInterrupt:
            print(file=sys.stderr)
            return 130
        except BrokenPipeError:
            # Python flushes stdout at exit, which would fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141


def _complain(kind: str, message: object) -> None:
    print(f"torch-tiers: {kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)
