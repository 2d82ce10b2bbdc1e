"""Every command and its flags. This imports no torch, so help and mistakes are answered at once."""

from __future__ import annotations

import argparse
import math
import secrets
from collections.abc import Callable
from typing import Any, NoReturn

from torch_tiers import __version__
from torch_tiers._base.efforts import EFFORTS
from torch_tiers.errors import printable

_DRAFT_HELP = "a small model that drafts tokens, within the same budget"
MOST_DEFAULT_CONTEXT = 32_768
_CONTEXT_HELP = (
    "tokens of a prompt and its answer together "
    f"(default: the model's limit up to {MOST_DEFAULT_CONTEXT}, or what the budget holds)"
)
API_KEY_VARIABLE = "TORCH_TIERS_API_KEY"
# The registries need torch. A test keeps these two in step with them.
FORMATS = (
    *("fp32", "fp16", "bf16", "int8", "q4", "q4_min", "q2_k", "q3_k", "q4_k", "q5_k", "iq4_xs"),
    *("q5", "q5_min", "iq4_nl", "mxfp4", "q6_k", "nf4"),
)
KV_FORMATS = "fp16", "int8", "q4"
_EXAMPLES = """examples:
  torch-tiers plan HuggingFaceTB/SmolLM2-1.7B-Instruct --format q4 --ram 512MiB --context 512
  torch-tiers run HuggingFaceTB/SmolLM2-1.7B-Instruct --format q4 --ram 512MiB --prompt "Hello"

Run torch-tiers COMMAND --help for a command's options."""


Commands = Any
"""What `ArgumentParser.add_subparsers` returns."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)} (see {self.prog} --help)\n")


def make_parser() -> argparse.ArgumentParser:
    """What it parses names the `module` of this package whose `run` is the command."""
    parser = _Parser(
        prog="torch-tiers",
        description="Run PyTorch models in less memory than they need.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    by_module = {
        **{"detect": _add_detect, "plan": _add_plan, "generate": _add_generate},
        **{"serve": _add_serve, "convert": _add_convert, "evaluate": _add_evaluate},
        "cache": _add_cache,
    }
    for module, add in by_module.items():
        own = add(commands)
        own.set_defaults(module=module, refuse=own.error)
    return parser


def _add_detect(commands: Commands) -> argparse.ArgumentParser:
    parser = _add_command(
        commands, "detect", "describe this machine and its container", "", "--measure --json"
    )
    add = parser.add_argument
    add(
        "--measure", action="store_true", help="time RAM and disk reads, and remember them for plan"
    )
    add("--offload-folder", metavar="FOLDER", help="the disk to time (default: the cache's)")
    _add_json(parser)
    return parser


def _add_plan(commands: Commands) -> argparse.ArgumentParser:
    parser = _add_command(
        commands,
        "plan",
        "say whether a model fits and what would go where, from its config alone",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct --format q4 --ram 512MiB --context 512",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct --format q4 --ram 1GiB --context 256 --training",
        "./my-model --gpu 24GiB --ram 32GiB --json",
    )
    _add_model(parser)
    add = parser.add_argument
    add(
        "--context",
        type=_positive,
        default=1024,
        help="tokens of prompt and answer together (default: 1024)",
    )
    add("--batch", type=_positive, default=1, help="sequences at once (default: 1)")
    add("--training", action="store_true", help="plan for training")
    add("--draft", metavar="MODEL", help=_DRAFT_HELP)
    return parser


def _add_generate(commands: Commands) -> argparse.ArgumentParser:
    large, small = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
    parser = _add_command(
        commands,
        "run",
        "answer a prompt, or chat when there is none",
        f'{large} --format q4 --ram 512MiB --prompt "Why is the sky blue?"',
        f"{large} --ram 1GiB",
        "./smol-q4 --prompt-file question.txt --quiet > answer.txt",
        f"{large} --ram 512MiB --context 256 --draft {small}",
    )
    _add_model(parser)
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("-p", "--prompt", help="the text to answer or go on from")
    prompts.add_argument(
        "--prompt-file", metavar="FILE", help="the same from a file; - for standard input"
    )
    add = parser.add_argument
    add(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="a picture for the first message; may be given more than once",
    )
    add("--json-schema", metavar="FILE", help="answer only with JSON that this schema admits")
    add(
        "--max-new-tokens",
        type=_positive,
        metavar="N",
        help="the most in an answer (default: until the model ends it)",
    )
    add("--context", type=_positive, help=_CONTEXT_HELP)
    _add_generation(parser)
    return parser


def _add_serve(commands: Commands) -> argparse.ArgumentParser:
    parser = _add_command(
        commands,
        "serve",
        "answer clients of OpenAI and Anthropic over HTTP",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct --format q4 --ram 1GiB --kv-format int8",
        "./smol-q4 --name smol --port 8080 --batch 4 --context 4096",
    )
    _add_model(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=_port, default=8000, help="0 takes any that is free (default: 8000)")
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"what clients must send; may be repeated (default: ${API_KEY_VARIABLE})",
    )
    add(
        "--cors",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages from there call, such as https://chat.example.org; may be repeated",
    )
    add("--embedding", metavar="MODEL", help="a model for /v1/embeddings, within the same budget")
    add("--reranker", metavar="MODEL", help="a model for /v1/rerank, within the same budget")
    add("--name", help="what clients call the model (default: MODEL)")
    add("--batch", type=_positive, default=8, help="requests in one pass (default: 8)")
    add("--queue", type=_count, default=64, help="further requests that may wait (default: 64)")
    add("--context", type=_positive, help=_CONTEXT_HELP)
    add(
        "--max-new-tokens",
        type=_positive,
        metavar="N",
        help="for a request without max_tokens (default: until the context is full)",
    )
    _add_generation(parser)
    return parser


def _add_generation(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add(
        "--reasoning-effort",
        choices=EFFORTS,
        help="how long a model that thinks does so (default: as its chat template has it)",
    )
    guesses = parser.add_mutually_exclusive_group().add_argument
    guesses("--draft", metavar="MODEL", help=_DRAFT_HELP)
    guesses("--no-speculate", action="store_true", help="decode one token a pass, with no guesses")
    add("--adapter", metavar="FOLDER", help="a LoRA or DoRA adapter to run with, unmerged")
    add("--prompt-cache", metavar="FOLDER", help="keeps computed prompts there, for later runs")
    add("--prompt-cache-size", metavar="SIZE", help="the most in that folder (default: 8GiB)")
    add("--no-optimize", action="store_true", help="run transformers' own code for every block")

    summary = "Settings that are left out come from the model's generation config."
    add = parser.add_argument_group("sampling", summary).add_argument
    share = _number(0, 1)
    add(
        "--temperature",
        type=_number(0, math.inf),
        help="0 takes the likeliest token, as does a model whose config has no do_sample",
    )
    add("--top-k", type=_count, metavar="N", help="sample from the N likeliest tokens; 0 is all")
    add("--top-p", type=share, metavar="P", help="from the likeliest whose chances add up to P")
    add("--min-p", type=share, metavar="P", help="from those at least P times as likely as the top")
    add(
        "--repetition-penalty",
        type=_number(0.01, 100),
        metavar="X",
        help="above 1, such as 1.1, makes earlier tokens less likely",
    )
    add(
        "--seed",
        type=_seed,
        default=0,
        help="a number, or random for another answer at each run (default: 0)",
    )


def _add_convert(commands: Commands) -> argparse.ArgumentParser:
    parser = _add_command(
        commands,
        "convert",
        "write a model to a folder, packed or as floats, or to a GGUF file",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct ./smol-q4 --format q4",
        "./smol-q4 ./smol-bf16 --format bf16",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct ./tuned --adapter ./my-lora --format bf16",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct smol.gguf --bits 4.8 --calibration",
    )
    _add_model(parser)
    parser.add_argument("folder", metavar="FOLDER", help="where to write it, or FILE.gguf")
    parser.add_argument("--adapter", metavar="FOLDER", help="a LoRA or DoRA adapter to merge in")
    parser.add_argument("--overwrite", action="store_true", help="replace a model in FOLDER")
    return parser


def _add_evaluate(commands: Commands) -> argparse.ArgumentParser:
    parser = _add_command(
        commands,
        "eval",
        "measure what a format costs: KL divergence, top-1 agreement and perplexity",
        "HuggingFaceTB/SmolLM2-135M-Instruct --format q4 --text test.txt",
        "HuggingFaceTB/SmolLM2-135M-Instruct --bits 6 --text test.txt --calibration",
        "./smol-q4 --text test.txt --ram 512MiB --json",
    )
    _add_model(parser)
    add = parser.add_argument
    add("--text", required=True, metavar="FILE", help="the text to predict; - for standard input")
    add("--tokens", type=_tokens, default=8192, help="how many to use, or all (default: 8192)")
    add("--context", type=_positive, default=256, help="tokens at a time (default: 256)")
    add("--original", metavar="MODEL", help="for a packed folder (default: the one it came from)")
    return parser


def _add_cache(commands: Commands) -> argparse.ArgumentParser:
    parser = _add_command(
        commands, "cache", "list or clear the converted models", "", "clear SmolLM2-135M", "clear"
    )
    add = parser.add_argument
    add("action", nargs="?", choices=("list", "clear"), default="list", help="default: list")
    add("name", nargs="?", metavar="NAME", help="clear only the models with this in their name")
    add("--offload-folder", metavar="FOLDER", help="in place of the cache folder")
    _add_json(parser)
    return parser


def _add_command(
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


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _add_model(parser: argparse.ArgumentParser) -> None:
    """The model, its format and its budget."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name, a folder, a GGUF file or org/repo:Q4_K_M")
    add("-q", "--quiet", action="store_true", help="no progress bars or notes")
    _add_json(parser)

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


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _port(text: str) -> int:
    if (port := _count(text)) >= 2**16:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return port


def _number(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (math.isfinite(value := float(text)) and least <= value <= most):
            span = f"from {least} to {most}" if math.isfinite(most) else f"of {least} or more"
            raise argparse.ArgumentTypeError(f"{text!r} is not a number {span}")
        return value

    return number


def _seed(text: str) -> int:
    try:
        seed = secrets.randbits(63) if text == "random" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor random") from None
    if not -(2**63) <= seed < 2**64:
        raise argparse.ArgumentTypeError(f"{text} does not fit in 64 bits")
    return seed


def _tokens(text: str) -> int | None:
    return None if text == "all" else _positive(text)
