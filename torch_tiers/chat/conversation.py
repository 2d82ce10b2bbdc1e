"""Turns of text through a model's chat template, timed."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from torch_tiers.chat.events import End, Event, Part, Text, Thought
from torch_tiers.chat.history import Message
from torch_tiers.chat.pictures import work_bytes
from torch_tiers.chat.prompt import Prompt, text_prompt
from torch_tiers.chat.refusals import PromptTooLong, TemplateRefusal
from torch_tiers.chat.reply import Reply
from torch_tiers.chat.template import Chat, ChatTemplate
from torch_tiers.engine.sampling import Sampling
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Sequence
from torch_tiers.errors import TiersError
from torch_tiers.tiers.module import hooks

Stop = Literal["model", "max_new_tokens", "context", "interrupt"]


@dataclass(frozen=True)
class Answer:
    """The rates are those of decoding, after the pass over the prompt."""

    text: str
    reasoning_content: str
    tokens: int
    tokens_per_s: float
    bytes_read_per_token: int
    stopped_by: Stop
    dropped_turns: int
    """How many earlier turns were forgotten to make room for this one."""
    cached_tokens: int
    """Those of the prompt that an earlier turn had computed."""
    tokens_per_pass: float
    """Over the passes that gave a token, so without a long prompt's earlier chunks."""


class Conversation:
    """Keeps the earlier turns, where the model has a chat template, for as long as they fit.

    `pictures` go with its first message. `grammar_of` gives what constrains a prompt's answer.
    """

    def __init__(
        self,
        template: ChatTemplate,
        system: str | None,
        *,
        reasoning_effort: str | None = None,
        pictures: tuple[bytes, ...] = (),
        grammar_of: Callable[[Prompt], Any] = lambda _: None,
    ) -> None:
        self._template, self._pictures, self.grammar_of = template, pictures, grammar_of
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._settings = Chat([], reasoning_effort=reasoning_effort)
        self._turns: list[Message] = []

    def clear(self) -> None:
        self._turns.clear()

    def prompt(self, text: str, context: int, turns: list[Message] | None = None) -> Prompt:
        messages = [*self._opening, *(turns or ()), self._question(text)]
        chat = dataclasses.replace(self._settings, messages=messages)
        if not (self._template.exists or chat.pictures or chat.thinks):
            whole = "\n".join(message["content"] for message in messages)
            return text_prompt(self._template.tokenizer, whole, context)
        try:
            return self._template.prompt(chat, context)
        except TemplateRefusal as error:
            if not self._opening:
                raise
            raise TiersError(f"{error} Try it without --system.") from error

    def answer(
        self,
        scheduler: Scheduler,
        text: str,
        *,
        context: int,
        max_new_tokens: int | None,
        sampling: Sampling,
        show: Callable[[Part], Any],
        interrupts: Callable[[Callable[[], None]], AbstractContextManager[object]],
    ) -> Answer:
        """`interrupts` is given what stops the answer. A refused text changes nothing."""
        engine, model = scheduler.engine, scheduler.engine.model
        room = min(max_new_tokens or context // 4, context // 2)
        if files := [*self._pictures, *Chat(self._turns).pictures]:
            scheduler.room.make_room(work_bytes(files))
        prompt, dropped_turns = self._fitting_prompt(text, context, room)
        most = min(max_new_tokens or context, context - len(prompt.tokens))
        parts, ends, marks = list[Part](), list[End](), [_Mark.now(model, 0)]

        def take(event: Event) -> None:
            if isinstance(event, End):
                return ends.append(event)
            parts.append(event)
            return show(event)

        writer = Reply(engine, prompt, most, take)
        grammar = self.grammar_of(prompt)
        sequence = prompt.sequence(
            most, engine.sampler(prompt.tokens, sampling, grammar=grammar), writer
        )
        with torch.inference_mode(), scheduler.working(), interrupts(sequence.cancel):
            if not model.config.is_encoder_decoder:
                scheduler.waiting.append(sequence)
            elif grammar is None and prompt.prefill is None:
                _answer_by_generate(model, sequence, writer, sampling)
            else:
                raise TiersError("An encoder-decoder takes neither --json-schema nor --image.")
            passes = len(writer.tokens)  # An encoder-decoder has taken one for each.
            while not ends:
                before = len(writer.tokens)
                scheduler.advance()
                passes += len(writer.tokens) > before
                if writer.tokens and not before:
                    marks.append(_Mark.now(model, len(writer.tokens)))
        if (end := ends[0]).error is not None:
            raise end.error
        marks.append(_Mark.now(model, len(writer.tokens)))
        cut: Stop = "max_new_tokens" if most == max_new_tokens else "context"
        stops: dict[str, Stop] = {"length": cut, "cancelled": "interrupt"}
        reply, thought = (
            "".join(part.text for part in parts if isinstance(part, kind))
            for kind in (Text, Thought)
        )
        if self._template.exists:
            answer = {"role": "assistant", "content": reply, "reasoning_content": thought}
            self._turns += [self._question(text), answer]
            self._pictures = ()
        # An answer of one pass has no decoding to time apart from its prompt.
        first = marks[-2] if marks[-2].tokens < marks[-1].tokens else marks[0]
        rates = marks[-1].rates_since(first)
        count, stop = len(writer.tokens), stops.get(end.reason, "model")
        per_pass = count / max(passes, 1)
        return Answer(reply, thought, count, *rates, stop, dropped_turns, sequence.reused, per_pass)

    def _question(self, text: str) -> Message:
        return {"role": "user", "content": [*self._pictures, text] if self._pictures else text}

    def _fitting_prompt(self, text: str, context: int, room: int) -> tuple[Prompt, int]:
        """With the latest turns that leave `room` for the answer, and how many were dropped."""
        alone, dropped = self.prompt(text, context), 0
        while self._turns:
            try:
                return self.prompt(text, context - room + 1, self._turns), dropped
            except PromptTooLong:
                del self._turns[:2]
                dropped += 1
        return alone, dropped


def _answer_by_generate(model: Any, sequence: Sequence, writer: Reply, sampling: Sampling) -> None:
    """The engine runs only decoders."""

    def is_last(ids: torch.Tensor, *_: object, **__: object) -> bool:
        return writer.add(int(ids[0, -1])) or sequence.is_cancelled

    most = sequence.most_tokens - sequence.prompt_tokens
    settings = {"max_new_tokens": most, "max_length": None, "num_beams": 1, "stop_strings": None}
    settings |= sampling.generate_options()
    model.generate(sequence.history().to(model.device), stopping_criteria=[is_last], **settings)
    writer.end(None)


@dataclass(frozen=True)
class _Mark:
    tokens: int
    seconds: float
    bytes_read: int

    @classmethod
    def now(cls, model: Any, tokens: int) -> _Mark:
        store = hooks.store_of(model)
        return cls(tokens, time.perf_counter(), 0 if store is None else store.bytes_read)

    def rates_since(self, start: _Mark) -> tuple[float, int]:
        """Tokens a second, and bytes read a token."""
        count = self.tokens - start.tokens
        return count / (self.seconds - start.seconds), (self.bytes_read - start.bytes_read) // max(
            count, 1
        )
