"""`torch-tiers run`: one answer, or a chat."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch

from torch_tiers._base.paths import as_path
from torch_tiers._base.text import read_json
from torch_tiers._base.units import format_size
from torch_tiers.chat.events import Part, Text, Thought
from torch_tiers.chat.refusals import PromptTooLong
from torch_tiers.cli import loading, options
from torch_tiers.cli.messages import complain
from torch_tiers.cli.scores import is_classifier, print_scores
from torch_tiers.cli.terminal import END_OF_INPUT, deferred_interrupt, typed_lines
from torch_tiers.engine.sampling import Sampling
from torch_tiers.errors import TiersError, printable

if TYPE_CHECKING:  # They import transformers, which is set up first.
    from torch_tiers.chat.conversation import Answer, Conversation
    from torch_tiers.chat.prompt import Prompt
    from torch_tiers.chat.template import ChatTemplate
    from torch_tiers.integrations.huggingface.traits import Traits

_LEAST_ANSWER_TOKENS = 256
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
    prompt = arguments.prompt
    if arguments.prompt_file is not None:
        prompt = options.read_input(arguments.prompt_file)
    if prompt is not None and not prompt.strip():
        raise TiersError("The prompt is empty. Give some text, or leave it out to chat.")
    is_typed = prompt is None and sys.stdin.isatty()
    texts: Iterable[str] = [prompt] if prompt is not None else [] if is_typed else _piped_lines()
    keywords = options.model_options(arguments)
    loading.ram_budget_bytes(keywords)  # A bad size is refused before the imports.
    traits = options.traits_of(arguments)
    template = loading.chat_template(traits, needs_pictures=bool(arguments.image))
    talk, limit = _conversation(arguments, template, traits), loading.context_limit(arguments)
    context = _context(arguments, keywords, talk, prompt, limit)
    loaded = loading.load(arguments, traits, keywords | {"context": context})

    torch.manual_seed(arguments.seed)
    sampling = None if is_classifier(loaded.model) else _sampling(loaded, arguments)
    scheduler = None
    for text in _typed_messages(talk) if is_typed else texts:
        try:
            if sampling is None:
                tokenizer = template.tokenizer
                print_scores(loaded.model, tokenizer, text, context, as_json=arguments.json)
                continue
            answer = talk.answer(
                scheduler := scheduler or loaded.scheduler(batch=1),
                text,
                context=context,
                max_new_tokens=arguments.max_new_tokens,
                sampling=sampling,
                show=(printer := _Printer(arguments)).show,
                interrupts=(lambda stop: deferred_interrupt(then=stop))
                if is_typed
                else nullcontext,
            )
        except PromptTooLong as error:
            if not is_typed:
                raise _advised(error, limit) from None
            complain("error", _advised(error, limit))
            continue
        printer.end_thought()
        _summarise(answer, loaded.memory(), arguments)


def _conversation(
    arguments: argparse.Namespace, template: ChatTemplate, traits: Traits
) -> Conversation:
    from torch_tiers.chat.conversation import Conversation
    from torch_tiers.chat.pictures import read_picture

    return Conversation(
        template,
        arguments.system,
        reasoning_effort=arguments.reasoning_effort,
        pictures=tuple(map(read_picture, arguments.image)),
        grammar_of=_grammar_maker(arguments.json_schema, template, traits),
    )


def _grammar_maker(
    path: str | None, template: ChatTemplate, traits: Traits
) -> Callable[[Prompt], Any]:
    if path is None:
        return lambda _: None
    if importlib.util.find_spec("llguidance") is None:
        raise TiersError("--json-schema needs a package. Run: pip install llguidance")
    from torch_tiers.chat.constraints import Constraint, grammar_for
    from torch_tiers.engine.grammar.vocabulary import Vocabulary

    (constraint := Constraint(schema=read_json(as_path(path)))).check()
    vocabulary = Vocabulary(template.tokenizer, traits.end_tokens)
    return functools.partial(grammar_for, vocabulary, constraint=constraint)


def _context(
    arguments: argparse.Namespace,
    keywords: dict[str, Any],
    talk: Conversation,
    text: str | None,
    limit: int | None,
) -> int:
    """A prompt that is known already is checked, before any weight is read, and gets its room."""
    if text is None:
        return loading.context_of(arguments, keywords)
    longest = min(arguments.context or sys.maxsize, limit or sys.maxsize)
    try:
        prompt = talk.prompt(text, longest)
    except PromptTooLong as error:
        raise _advised(error, limit) from None
    talk.grammar_of(prompt)
    least = len(prompt.tokens) + (arguments.max_new_tokens or _LEAST_ANSWER_TOKENS)
    if arguments.max_new_tokens and not arguments.context:
        return min(least, longest)
    return loading.context_of(arguments, keywords, least)


def _advised(error: PromptTooLong, limit: int | None) -> PromptTooLong:
    if error.context == limit:
        return error.with_remedy("The model takes no more, so shorten the prompt.")
    return error.with_remedy("Raise --context, or shorten the prompt.")


def _sampling(loaded: loading.Loaded, arguments: argparse.Namespace) -> Sampling:
    sampling = loaded.sampling(arguments)
    given = [name for name in ("top_k", "top_p", "min_p") if getattr(sampling, name) is not None]
    if given and not sampling.is_random:
        flag = f"--{given[0].replace('_', '-')}"
        complain("warning", f"{flag} does nothing at --temperature 0. Try --temperature 0.7.")
    return sampling


class _Printer:
    """Thoughts go to stderr, so that a pipe gets the answer alone."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._shows_text = not arguments.json
        self._shows_thoughts = not (arguments.json or arguments.quiet)
        self._is_thinking = False

    def show(self, part: Part) -> None:
        if isinstance(part, Thought) and self._shows_thoughts:
            start, self._is_thinking = "" if self._is_thinking else "Thinking: ", True
            print(start + printable(part.text), end="", file=sys.stderr, flush=True)
        elif isinstance(part, Text) and self._shows_text:
            self.end_thought()
            print(part.text, end="", flush=True)

    def end_thought(self) -> None:
        if self._is_thinking:
            print("\n", file=sys.stderr, flush=True)
        self._is_thinking = False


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


def _summarise(answer: Answer, memory: loading.MemoryUse, arguments: argparse.Namespace) -> None:
    if not arguments.json:
        print()
    if arguments.json:
        print(json.dumps(vars(answer) | vars(memory)), flush=True)
    elif not arguments.quiet:
        print(
            f"\n{answer.tokens} {'token' if answer.tokens == 1 else 'tokens'}"
            f"{_CUTS[answer.stopped_by]}, {answer.tokens_per_s:.1f} tokens/s, "
            f"{answer.tokens_per_pass:.1f} a pass; {memory}; "
            f"{format_size(answer.bytes_read_per_token)} read a token",
            flush=True,
        )
        if count := answer.dropped_turns:
            print(
                f"The context is full, so the chat forgot its oldest "
                f"{'turn' if count == 1 else f'{count} turns'}. A larger --context keeps more.",
                file=sys.stderr,
            )
