"""`torch-tiers run`: one answer, or a chat."""

from __future__ import annotations

import argparse
import functools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch

from torch_tiers._base.units import format_size
from torch_tiers.cli import loading, options
from torch_tiers.cli.messages import complain
from torch_tiers.cli.parser import CHAT_CONTEXT
from torch_tiers.cli.scores import is_classifier, print_scores
from torch_tiers.cli.terminal import END_OF_INPUT, deferred_interrupt, typed_lines
from torch_tiers.engine.sampling import Sampling
from torch_tiers.errors import TiersError

if TYPE_CHECKING:  # It imports transformers, which is set up first.
    from torch_tiers.chat.conversation import Answer, Conversation

_HELP = f"""\
/clear  Forget the earlier turns. A --system message stays.
/bye    End the chat, as {END_OF_INPUT} does.
/help   Show this.
Ctrl-C stops an answer."""
_CUTS = {
    "model": "",
    "max_new_tokens": " (cut off by --max-new-tokens)",
    "context": " (cut off by the context)",
    "interrupt": " (stopped)",
}


def run(arguments: argparse.Namespace) -> None:
    sampling = _sampling_of(arguments)
    prompt = arguments.prompt
    if arguments.prompt_file is not None:
        prompt = options.read_input(arguments.prompt_file)
    if prompt is not None and not prompt.strip():
        raise TiersError("The prompt is empty. Give some text, or leave it out to chat.")
    is_typed = prompt is None and sys.stdin.isatty()
    texts: Iterable[str] = [prompt] if prompt is not None else [] if is_typed else _piped_lines()
    keywords = options.model_options(arguments)
    ram_bytes = loading.ram_budget_bytes(keywords)
    traits = options.traits_of(arguments)
    from torch_tiers.chat.conversation import Conversation, PromptTooLong, check_fit

    talk = Conversation(tokenizer := traits.tokenizer(), arguments.system)
    context = arguments.context or CHAT_CONTEXT
    if prompt is not None:
        tokens = len(talk.encode(prompt))
        context = arguments.context or tokens + arguments.max_new_tokens
        check_fit(tokens, context)
    loaded = loading.load(arguments, traits, keywords | {"context": context})

    torch.manual_seed(arguments.seed)
    scheduler = None
    for text in _typed_messages(talk) if is_typed else texts:
        if is_classifier(loaded.model):
            print_scores(loaded.model, tokenizer, text, context, as_json=arguments.json)
            continue
        try:
            answer = talk.answer(
                scheduler := scheduler or loaded.scheduler(batch=1),
                text,
                context=context,
                max_new_tokens=arguments.max_new_tokens,
                sampling=sampling,
                show=len if arguments.json else functools.partial(print, end="", flush=True),
                interrupts=(lambda stop: deferred_interrupt(then=stop))
                if is_typed
                else nullcontext,
            )
        except PromptTooLong as error:
            if not is_typed:
                raise
            complain("error", error)
            continue
        _summarise(answer, loaded.peak_bytes(), ram_bytes, arguments)


def _sampling_of(arguments: argparse.Namespace) -> Sampling:
    sampling = Sampling().updated(arguments)
    given = [name for name in ("top_k", "top_p", "min_p") if getattr(sampling, name) is not None]
    if given and not sampling.is_random:
        flag = f"--{given[0].replace('_', '-')}"
        complain("warning", f"{flag} does nothing at --temperature 0. Try --temperature 0.7.")
    return sampling


def _typed_messages(talk: Conversation) -> Iterator[str]:
    """What the user types for the model. The chat's own commands are carried out here."""
    print("Type a message, or /help.", file=sys.stderr)
    for text in typed_lines():
        if text == "/bye":
            return
        if text == "/clear":
            talk.clear()
            print("The earlier turns are forgotten.", file=sys.stderr)
        elif text in ("/help", "/?"):
            print(_HELP, file=sys.stderr)
        elif re.fullmatch(r"/[a-z]+", text):
            complain("error", f"{text} is no command. See /help, or send it as /{text}.")
        else:
            yield text[1:] if re.fullmatch(r"//[a-z]+", text) else text


def _piped_lines() -> list[str]:
    lines = [line for line in options.read_input("-").split("\n") if line.strip()]
    if not lines:
        raise TiersError("The input is empty. Give --prompt, pipe in lines, or chat in a terminal.")
    return lines


def _summarise(
    answer: Answer, peak_bytes: int, budget_bytes: int, arguments: argparse.Namespace
) -> None:
    if not arguments.json:
        print()
    if arguments.json:
        sizes = {"peak_bytes": peak_bytes, "ram_budget_bytes": budget_bytes}
        print(json.dumps(vars(answer) | sizes), flush=True)
    elif not arguments.quiet:
        print(
            f"\n{answer.tokens} {'token' if answer.tokens == 1 else 'tokens'}"
            f"{_CUTS[answer.stopped_by]}, {answer.tokens_per_s:.1f} tokens/s, "
            f"{answer.tokens_per_pass:.1f} a pass; peak memory "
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
