"""Turns an `Ask` into sequences for the engine, and gives their events to the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torch_tiers._base.units import KiB, MiB
from torch_tiers.chat import pictures
from torch_tiers.chat.constraints import grammar_for
from torch_tiers.chat.events import Call, End, Event, Text, Thought
from torch_tiers.chat.prompt import Prompt, text_prompt
from torch_tiers.chat.refusals import ChatError, PromptTooLong
from torch_tiers.chat.reply import Reply
from torch_tiers.chat.template import Chat
from torch_tiers.engine.engine import check_prompt
from torch_tiers.engine.grammar.matcher import Grammar
from torch_tiers.engine.grammar.schema import GrammarError
from torch_tiers.engine.logprobs import TokenLogprob
from torch_tiers.engine.sequence import Sequence
from torch_tiers.errors import TiersError
from torch_tiers.serving.fields import MOST_CHOICES
from torch_tiers.serving.refusal import Refusal
from torch_tiers.serving.service import Ask, Service, check_name

_log = logging.getLogger(__name__)
# Waking the HTTP thread takes a core from the model, so quick tokens are sent a few at a time.
_SEND_EVERY_S = 0.025
# Over all choices of a request.
MOST_PROMPT_TOKENS, MOST_PROMPT_LOGPROBS, MOST_ANSWER_LOGPROBS = 2**19, 2**17, 2**17
MOST_BIASES = 2**18
_LOGPROB_BYTES = 200
# What rendering and tokenizing take at a time, for a byte of the request and at most.
_WORK_BYTES_PER_BYTE, _MOST_WORK_BYTES = 16, 32 * MiB


class Piece(NamedTuple):
    choice: int
    event: Event
    logprobs: list[TokenLogprob]
    """Those of the tokens since the choice's last piece. The first has the prompt's, if asked."""


@dataclass
class Choice:
    """One answer to one prompt. The event loop fills its text in, as the pieces come."""

    prompt: Prompt
    sequence: Sequence = field(init=False)
    reply: Reply = field(init=False)
    scored: int = 0
    """Up to this place, logprobs have gone into pieces."""
    thought_tokens: int = 0
    thought: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    end: End = field(init=False)

    def take(self, piece: Piece) -> None:
        self.logprobs += piece.logprobs
        if isinstance(event := piece.event, Thought):
            self.thought += event.text
        elif isinstance(event, Text):
            self.text += event.text
        elif isinstance(event, Call):
            self.calls.append(event)
        else:
            self.end = event


class Usage(NamedTuple):
    prompt: int
    cached: int
    answer: int
    thought: int


class Answer:
    """It is made and read on the event loop. Whatever cannot be answered raises `Refusal`."""

    def __init__(self, service: Service, ask: Ask, owner: str) -> None:
        """Only the requests of one `owner` share prefixes."""
        check_name(ask.settings.model, service.name)
        if ask.all_choices > MOST_CHOICES:
            message = f"A request may have {MOST_CHOICES} choices, over all prompts. Split it."
            raise Refusal(400, message, param="n")
        if ask.all_choices * len(ask.logit_bias or ()) > MOST_BIASES:
            message = f"A request may have {MOST_BIASES} biases, over all choices. Split it."
            raise Refusal(400, message, param="logit_bias")
        with refusing(ask.given_field):
            ask.constraint.check()  # Now, since the model's thread may be in a long pass.
        self.service, self.ask, self._owner = service, ask, owner
        self.choices: list[Choice] = []
        self._pieces: asyncio.Queue[list[Piece]] = asyncio.Queue()
        self._loop, self._sent_s = asyncio.get_running_loop(), 0.0
        self._unsent: list[Piece] = []
        self._is_cancelled = False

    async def start(self, body_bytes: int) -> None:
        await self.service.worker.call(functools.partial(self._submit, body_bytes))

    def cancel(self) -> None:
        self._is_cancelled = True
        for choice in self.choices:
            choice.sequence.cancel()

    async def pieces(self) -> AsyncIterator[list[Piece]]:
        """Those that have come together, until each choice has had its `End`."""
        left = len(self.choices)
        while left:
            for piece in (pieces := await self._pieces.get()):
                self.choices[piece.choice].take(piece)
                if isinstance(piece.event, End):
                    _check_end(piece.event)
                    left -= 1
            yield pieces

    async def finish(self) -> None:
        async for _ in self.pieces():
            pass

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many answers it has."""
        firsts = [choice.sequence for choice in self.choices[:: self.ask.count]]
        written = sum(len(choice.reply.tokens) for choice in self.choices)
        return Usage(
            sum(each.prompt_tokens for each in firsts),
            sum(each.reused for each in firsts),
            0 if self.ask.max_tokens == 0 else written,
            sum(choice.thought_tokens for choice in self.choices),
        )

    def _submit(self, body_bytes: int) -> None:
        """Runs on the model's thread, as does all below."""
        service, ask = self.service, self.ask
        with refusing(ask.given_field):
            prompts = prompts_of(service, ask, body_bytes)
            self._check_sizes(prompts)
            grammar = self._grammar(prompts[0])
        choices = [Choice(prompt) for prompt in prompts for _ in range(ask.count)]
        for index, choice in enumerate(choices):
            self._give_sequence(index, choice, grammar)
        self.choices = choices
        if not self._is_cancelled:
            service.worker.scheduler.waiting += [choice.sequence for choice in choices]

    def _check_sizes(self, prompts: list[Prompt]) -> None:
        ask, scheduler = self.ask, self.service.worker.scheduler
        for prompt in prompts:
            check_prompt(scheduler.engine.model, prompt.tokens)
        count = scheduler.engine.logit_count
        if not all(0 <= token < count for token in ask.logit_bias or ()):
            message = f"The keys of logit_bias are tokens, and this model's are 0 to {count - 1}."
            raise Refusal(400, message, param="logit_bias")
        tokens = ask.count * sum(len(prompt.tokens) for prompt in prompts)
        if tokens > max(MOST_PROMPT_TOKENS, self.service.worker.context):
            raise TiersError(
                f"The prompts of all choices have {tokens} tokens, and the limit is "
                f"{MOST_PROMPT_TOKENS}. Split the request."
            )
        if not ask.scores_prompt:
            return
        if (logprobs := tokens * (1 + (ask.alternatives or 0))) > MOST_PROMPT_LOGPROBS:
            raise TiersError(
                f"echo would give {logprobs} logprobs, and the limit is {MOST_PROMPT_LOGPROBS}. "
                "Lower logprobs, or split the request."
            )
        longest, most = max(len(each.tokens) for each in prompts), scheduler.most_scored_rows
        if longest > most and (why := scheduler.runners.why_uncut()):
            raise TiersError(
                f"A prompt has {longest} tokens, and at most {most} can get logprobs, since this "
                f"model takes a prompt in one pass: {why}. Shorten it, or drop echo."
            )
        scheduler.room.make_room(logprobs * _LOGPROB_BYTES)

    def _grammar(self, prompt: Prompt) -> Grammar | None:
        ask, vocabulary = self.ask, self.service.vocabulary
        constraint = ask.constraint
        if constraint.thought_tokens >= self._most_tokens(prompt):
            constraint = dataclasses.replace(constraint, thought_tokens=0)
        if not (constraint.binds_answer or constraint.thought_tokens):
            return None
        if isinstance(ask.given, Chat) and ask.given.continue_final_message:
            raise GrammarError("A message that is continued cannot be constrained. Drop its start.")
        if isinstance(vocabulary, GrammarError):
            raise GrammarError(str(vocabulary))
        return grammar_for(vocabulary, prompt, constraint)

    def _most_tokens(self, prompt: Prompt) -> int:
        context, asked = self.service.worker.context, self.ask.max_tokens
        # A pass ends with a token even where none is wanted. `_send` drops it.
        asked = self.service.max_tokens or context if asked is None else max(asked, 1)
        if (alternatives := self.ask.alternatives) is not None:
            asked = min(asked, MOST_ANSWER_LOGPROBS // (self.ask.all_choices * (1 + alternatives)))
        return min(asked, context - len(prompt.tokens))

    def _give_sequence(self, index: int, choice: Choice, grammar: Grammar | None) -> None:
        service, ask, prompt = self.service, self.ask, choice.prompt
        engine, most = service.worker.scheduler.engine, self._most_tokens(prompt)
        seed = service.seeds.getrandbits(63) if ask.settings.seed is None else ask.settings.seed
        sampler = engine.sampler(
            prompt.tokens,
            service.sampling.updated(ask.settings),
            torch.Generator().manual_seed((seed + index % ask.count) % 2**64),
            grammar=grammar,
            logit_bias=ask.logit_bias,
        )
        send, most_calls = functools.partial(self._send, index), None
        if not ask.constraint.is_parallel:
            most_calls = 1
        choice.reply = Reply(engine, prompt, most, send, stops=ask.stops, most_calls=most_calls)
        choice.sequence = prompt.sequence(most, sampler, choice.reply, self._owner)
        if ask.alternatives is not None:
            choice.sequence.keep_logprobs(ask.alternatives, has_prompt=ask.scores_prompt)

    def _send(self, index: int, event: Event) -> None:
        choice = self.choices[index]
        if self.ask.max_tokens == 0:
            if not isinstance(event, End):
                return
            event = event if event.error else End("length")
        if isinstance(event, Thought):
            choice.thought_tokens = len(choice.reply.tokens)
        self._unsent.append(Piece(index, event, self._new_logprobs(choice)))
        is_due = self.ask.settings.stream and time.monotonic() >= self._sent_s + _SEND_EVERY_S
        if is_due or isinstance(event, End):
            self._loop.call_soon_threadsafe(self._pieces.put_nowait, self._unsent)
            self._unsent, self._sent_s = [], time.monotonic()

    def _new_logprobs(self, choice: Choice) -> list[TokenLogprob]:
        if (kept := (sequence := choice.sequence).logprobs) is None:
            return []
        end = sequence.prompt_tokens if self.ask.max_tokens == 0 else len(sequence.tokens)
        places, choice.scored = range(choice.scored, end), end
        return [kept.by_place[place] for place in places if place in kept.by_place]


def prompts_of(service: Service, ask: Ask, body_bytes: int) -> list[Prompt]:
    """It runs on the model's thread, where weights can give way to the work."""
    make_room_for(service, body_bytes)
    context, chat = service.worker.context, ask.given
    if not isinstance(chat, Chat):
        return [text_prompt(service.template.tokenizer, each, context) for each in chat]
    if service.system is not None and chat.messages[0]["role"] != "system":
        opening = {"role": "system", "content": service.system}
        chat = dataclasses.replace(chat, messages=[opening, *chat.messages])
    if chat.reasoning_effort is None and chat.enable_thinking is None:
        chat = dataclasses.replace(chat, reasoning_effort=service.reasoning_effort)
    if chat.pictures and service.template.takes_pictures:
        service.worker.scheduler.room.make_room(pictures.work_bytes(chat.pictures))
    return [service.template.prompt(chat, context)]


def make_room_for(service: Service, body_bytes: int) -> None:
    if body_bytes > 16 * KiB:  # A budget's margin holds the work on less.
        nbytes = min(body_bytes * _WORK_BYTES_PER_BYTE, _MOST_WORK_BYTES)
        service.worker.scheduler.room.make_room(nbytes)


@contextlib.contextmanager
def refusing(given_field: str) -> Iterator[None]:
    """What the library finds wrong with a request is the client's error."""
    try:
        yield
    except PromptTooLong as error:
        raise Refusal(400, str(error), param=given_field, code="context_length_exceeded") from None
    except ChatError as error:
        param = given_field if error.field == "messages" else error.field
        raise Refusal(400, str(error), param=param) from None
    except GrammarError as error:
        raise Refusal(400, str(error), code="invalid_schema") from None
    except TiersError as error:
        raise Refusal(400, str(error), param=given_field) from None


def _check_end(end: End) -> None:
    if isinstance(end.error, Refusal):
        raise Refusal(end.error.status, str(end.error))
    if isinstance(end.error, GrammarError):
        raise Refusal(400, str(end.error), code="invalid_schema")
    if end.error is not None:
        _log.error("A request failed.", exc_info=end.error)
        raise Refusal(500, "The model failed on this request. The server's log has the cause.")
