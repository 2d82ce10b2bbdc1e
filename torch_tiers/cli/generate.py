"""`torch-tiers run`: one answer, or a chat."""

from __future__ import annotations

import argparse
import functools
import json
import secrets
import shlex
import sys
from collections.abc import Callable
from contextlib import nullcontext
from threading import Event
from typing import Any

import torch

from torch_tiers import api, hardware
from torch_tiers._base.units import MiB, format_size
from torch_tiers.cli import options
from torch_tiers.cli.conversation import Answer, Conversation, PromptTooLong, check_fit
from torch_tiers.cli.messages import complain
from torch_tiers.cli.terminal import deferred_interrupt, typed_lines
from torch_tiers.errors import BudgetError, TiersError, printable
from torch_tiers.tiers.machine import BudgetOptions
from torch_tiers.tiers.module.report import report

_CHAT_CONTEXT = 1024
_CUTS = {
    "model": "",
    "max_new_tokens": " (cut off by --max-new-tokens)",
    "context": " (cut off by the context)",
    "interrupt": " (stopped)",
}


def add_parser(commands: options.Commands) -> argparse.ArgumentParser:
    large, small = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
    parser = options.add_command(
        commands,
        "run",
        "answer a prompt, or chat when there is none",
        f'{large} --format q4 --ram 512MiB --prompt "Why is the sky blue?"',
        f"{large} --ram 1GiB",
        "./smol-q4 --prompt-file question.txt --quiet > answer.txt",
        f"{large} --ram 512MiB --context 256 --draft {small}",
    )
    options.add_model(parser)
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("-p", "--prompt", help="the text to answer or go on from")
    prompts.add_argument(
        "--prompt-file", metavar="FILE", help="the same from a file; - for standard input"
    )
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add(
        "--max-new-tokens",
        type=options.positive,
        default=256,
        metavar="N",
        help="the most in an answer (default: 256)",
    )
    add(
        "--context",
        type=options.positive,
        help=f"tokens (default: the prompt and its answer, or {_CHAT_CONTEXT} in a chat)",
    )
    add("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    add(
        "--seed",
        type=_seed,
        default=0,
        help="for sampling: a number, or random for another answer at each run (default: 0)",
    )
    add("--draft", metavar="MODEL", help="a small model that drafts tokens, within the same budget")
    add("--adapter", metavar="FOLDER", help="a LoRA or DoRA adapter to run with, unmerged")
    add("--no-optimize", action="store_true", help="run transformers' own code for every block")
    return parser


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    prompt = arguments.prompt
    if arguments.prompt_file is not None:
        prompt = options.read_input(arguments.prompt_file)
    if prompt is not None and not prompt.strip():
        raise TiersError("The prompt is empty. Give some text, or leave it out to chat.")
    is_typed = prompt is None and sys.stdin.isatty()
    texts = typed_lines() if is_typed else _piped_lines() if prompt is None else [prompt]
    keywords = options.model_options(arguments)
    names = "gpu", "ram", "disk", "device"
    budget = BudgetOptions(*(keywords.get(name) for name in names)).resolve()
    talk = Conversation(options.load_tokenizer(arguments.model, arguments), arguments.system)
    context = arguments.context or _CHAT_CONTEXT
    if prompt is not None:
        tokens = len(talk.encode(prompt))
        context = arguments.context or tokens + arguments.max_new_tokens
        check_fit(tokens, context)
    keywords |= {"context": context, "optimize": not arguments.no_optimize}

    # Planning also imports the model's code, which is no part of the budget. Nor is peft's.
    add_adapter = _adapter_of(arguments)
    plan = api.plan(arguments.model, **keywords)
    before_bytes = hardware.restart_peak()
    model, draft = _load(arguments, keywords, budget.ram_bytes, plan.least_ram_bytes)
    add_adapter(model)

    torch.manual_seed(arguments.seed)
    for text in texts:
        try:
            with deferred_interrupt() if is_typed else nullcontext(Event()) as stop:
                answer = talk.answer(
                    model,
                    text,
                    context=context,
                    max_new_tokens=arguments.max_new_tokens,
                    temperature=arguments.temperature,
                    draft=draft,
                    echo=not arguments.json,
                    stop=stop,
                )
        except PromptTooLong as error:
            if not is_typed:
                raise
            complain("error", error)
            continue
        _summarise(
            answer, hardware.peak_resident_bytes() - before_bytes, budget.ram_bytes, arguments
        )


def _adapter_of(arguments: argparse.Namespace) -> Callable[[Any], None]:
    """Checks the folder at once, and gives the function that puts it on the model."""
    if arguments.adapter is None:
        return lambda _: None
    from torch_tiers.integrations.peft.adapter import Adapter
    from torch_tiers.integrations.peft.attach import attach

    adapter = Adapter.open(arguments.adapter)
    return functools.partial(attach, folder=adapter.folder, layers=list(adapter.updates))


def _seed(text: str) -> int:
    try:
        return secrets.randbits(63) if text == "random" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor random") from None


def _check(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.temperature < float("inf"):
        raise TiersError(f"--temperature {arguments.temperature} is not a number of 0 or more.")
    if not -(2**63) <= arguments.seed < 2**64:
        raise TiersError(f"--seed {arguments.seed} does not fit in 64 bits.")


def _piped_lines() -> list[str]:
    lines = [line for line in options.read_input("-").split("\n") if line.strip()]
    if not lines:
        raise TiersError("The input is empty. Give --prompt, pipe in lines, or chat in a terminal.")
    return lines


def _load(
    arguments: argparse.Namespace, keywords: dict[str, Any], ram_bytes: int, least_bytes: int
) -> tuple[Any, Any]:
    """The model and its draft, if it has one."""
    draft = None
    if arguments.draft is not None:
        draft, taken_bytes = _load_draft(arguments, keywords, ram_bytes - least_bytes)
        keywords = keywords | {"ram": ram_bytes - taken_bytes}
    model = api.from_pretrained(
        arguments.model, progress=options.progress_of(arguments), **keywords
    )
    if not model.can_generate():
        raise TiersError(f"{arguments.model} is a {type(model).__name__}, which writes no text.")
    cache = report(model).notes.get("cache", {})
    if cache.get("written") and not arguments.quiet:
        clear = "torch-tiers cache clear"
        if arguments.offload_folder:
            clear += f" --offload-folder {shlex.quote(arguments.offload_folder)}"
        print(printable(f"Wrote {cache['path']}. Remove it with: {clear}"), file=sys.stderr)
    return model, draft


def _load_draft(
    arguments: argparse.Namespace, keywords: dict[str, Any], spare_bytes: int
) -> tuple[Any, int]:
    """The draft model, wholly resident, and the RAM that it takes from the budget."""
    shared = ["context", "optimize", "offload_folder", "dtype"]
    own = {key: value for key, value in keywords.items() if key in shared}
    own.update(format="q4", gpu=0)
    plan = api.plan(arguments.draft, **own)
    # Drafting needs the logits of one token at a time, and the threads and code are shared.
    taken_bytes = plan.weight_bytes + plan.kv_cache_bytes + 8 * MiB
    if taken_bytes > spare_bytes:
        raise BudgetError(
            f"The draft model needs {format_size(taken_bytes)}, and the budget has "
            f"{format_size(max(spare_bytes, 0))} to spare. Raise --ram or lower --context."
        )
    sizes = [
        len(options.load_tokenizer(name, arguments)) for name in (arguments.model, arguments.draft)
    ]
    if sizes[0] != sizes[1]:
        raise TiersError(
            f"{arguments.draft} has another vocabulary. Pick a draft of the same family."
        )
    return api.from_pretrained(
        arguments.draft, progress=options.progress_of(arguments), **own
    ), taken_bytes


def _summarise(
    answer: Answer, peak_bytes: int, budget_bytes: int, arguments: argparse.Namespace
) -> None:
    if arguments.json:
        sizes = {"peak_bytes": peak_bytes, "ram_budget_bytes": budget_bytes}
        print(json.dumps(vars(answer) | sizes), flush=True)
    elif not arguments.quiet:
        print(
            f"\n{answer.tokens} {'token' if answer.tokens == 1 else 'tokens'}"
            f"{_CUTS[answer.stopped_by]}, {answer.tokens_per_s:.1f} tokens/s; peak memory "
            f"{format_size(peak_bytes)} of {format_size(budget_bytes)}; "
            f"{format_size(answer.bytes_read_per_token)} read a token",
            flush=True,
        )
        if count := answer.dropped_turns:
            print(
                f"The context is full, so the chat forgot its oldest "
                f"{'turn' if count == 1 else f'{count} turns'}. A larger --context keeps more.",
                file=sys.stderr,
            )
