"""`torch-tiers run`: one answer, or a chat."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

import torch

from torch_tiers import api, hardware
from torch_tiers.cli import options
from torch_tiers.cli.conversation import Answer, Conversation, check_fit
from torch_tiers.errors import BudgetError, TiersError
from torch_tiers.texts import decode_text, read_text
from torch_tiers.tiers.budget import Options
from torch_tiers.tiers.reporting import report
from torch_tiers.units import MiB, format_size

_CHAT_CONTEXT = 1024


def add_parser(commands: options.Commands) -> argparse.ArgumentParser:
    large, small = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
    parser = options.add_command(
        commands,
        "run",
        "answer a prompt, or chat when there is none",
        f'{large} --format q4 --ram 512MiB --prompt "Why is the sky blue?"',
        f"{large} --ram 1GiB",
        f"{large} --ram 512MiB --context 256 --draft {small}",
    )
    options.add_model(parser)
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("-p", "--prompt", help="the text to answer or go on from")
    prompts.add_argument("--prompt-file", metavar="FILE", help="the same from a file")
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--max-new-tokens", type=options.positive, default=256, metavar="N", help="default: 256")
    add(
        "--context",
        type=options.positive,
        help=f"tokens (default: the prompt and its answer, or {_CHAT_CONTEXT} in a chat)",
    )
    add("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token")
    add("--seed", type=int, default=0, help="for sampling (default: 0)")
    add("--draft", metavar="MODEL", help="a small model that drafts tokens, within the same budget")
    add("--no-optimize", action="store_true", help="run transformers' own code for every block")
    return parser


def run(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.temperature < float("inf"):
        raise TiersError(f"--temperature {arguments.temperature} is not a number of 0 or more.")
    prompt = arguments.prompt if arguments.prompt_file is None else read_text(arguments.prompt_file)
    if prompt is not None and not prompt.strip():
        raise TiersError("The prompt is empty. Give some text, or leave it out to chat.")
    wishes = options.model_options(arguments)
    names = "gpu", "ram", "disk", "device"
    budget = Options(*(wishes.get(name) for name in names)).budget()
    talk = Conversation(options.load_tokenizer(arguments.model, arguments), arguments.system)
    context = arguments.context or _CHAT_CONTEXT
    if prompt is not None:
        tokens = len(talk.encode(prompt))
        context = arguments.context or tokens + arguments.max_new_tokens
        check_fit(tokens, context)
    wishes |= {"context": context, "optimize": not arguments.no_optimize}

    # Planning also imports the model's code, which is no part of the budget.
    plan = api.plan(arguments.model, **wishes)
    before_bytes = hardware.restart_peak()
    draft = None
    if arguments.draft is not None:
        draft, taken_bytes = _load_draft(arguments, wishes, budget.ram_bytes - plan.least_ram_bytes)
        wishes["ram"] = budget.ram_bytes - taken_bytes
    model = api.from_pretrained(arguments.model, progress=options.progress_of(arguments), **wishes)
    if not model.can_generate():
        raise TiersError(f"{arguments.model} is a {type(model).__name__}, which writes no text.")
    cache = report(model).notes.get("cache", {})
    if cache.get("written") and not arguments.quiet:
        print(f"Wrote {cache['path']}. Remove it with: torch-tiers cache clear", file=sys.stderr)

    torch.manual_seed(arguments.seed)
    for text in _turns() if prompt is None else [prompt]:
        answer = talk.answer(
            model,
            text,
            context=context,
            max_new_tokens=arguments.max_new_tokens,
            temperature=arguments.temperature,
            draft=draft,
            echo=not arguments.json,
        )
        _summarise(
            answer, hardware.peak_resident_bytes() - before_bytes, budget.ram_bytes, arguments
        )


def _load_draft(
    arguments: argparse.Namespace, wishes: dict[str, Any], spare_bytes: int
) -> tuple[Any, int]:
    """The draft model, wholly resident, and the RAM that it takes from the budget."""
    shared = ["context", "optimize", "offload_folder", "dtype"]
    own = {key: value for key, value in wishes.items() if key in shared}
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


def _turns() -> Iterator[str]:
    """What the user types, a line a turn, until the input ends."""
    if not sys.stdin.isatty():
        data = sys.stdin.buffer.read()
        yield from filter(str.strip, decode_text(data, "The input").split("\n"))
        return
    print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        try:
            if text := input("> ").strip():
                yield text
        except EOFError:
            print()
            return


def _summarise(
    answer: Answer, peak_bytes: int, budget_bytes: int, arguments: argparse.Namespace
) -> None:
    if arguments.json:
        print(
            json.dumps({**vars(answer), "peak_bytes": peak_bytes, "ram_budget_bytes": budget_bytes})
        )
    elif not arguments.quiet:
        print(
            f"\n{answer.tokens} tokens, {answer.tokens_per_s:.1f} tokens/s; peak memory "
            f"{format_size(peak_bytes)} of {format_size(budget_bytes)}; "
            f"{format_size(answer.bytes_read_per_token)} read a token"
        )
