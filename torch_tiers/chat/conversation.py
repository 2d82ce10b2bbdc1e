"""Turns of text through a model's chat template, timed."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jinja2 import TemplateError

from torch_tiers.chat.replies import hidden_tokens
from torch_tiers.chat.reply import End, Reply, stop_strings
from torch_tiers.chat.text import AnswerText
from torch_tiers.engine.engine import longest_context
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


class PromptTooLong(TiersError):
    """A message leaves no room for an answer, even with no turn before it."""


class Conversation:
    """Keeps the earlier turns, where the tokenizer has a chat template, for as long as they fit."""

    def __init__(self, tokenizer: Any, system: str | None) -> None:
        self._tokenizer = tokenizer
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []

    def clear(self) -> None:
        self._turns.clear()

    def encode(self, text: str, turns: Iterable[dict[str, str]] = ()) -> list[int]:
        messages = [*self._opening, *turns, {"role": "user", "content": text}]
        # Python keeps the bytes of an argument that it cannot decode as surrogates.
        if any(re.search(r"[\ud800-\udfff]", m["content"]) for m in messages):
            raise TiersError("The text has bytes that are not UTF-8. Set the terminal to UTF-8.")
        if not self._tokenizer.chat_template:
            whole = "\n".join(m["content"] for m in messages)
            return self._tokenizer(whole, verbose=False)["input_ids"]
        options = {"add_generation_prompt": True, "tokenizer_kwargs": {"verbose": False}}
        try:
            return self._tokenizer.apply_chat_template(messages, **options)["input_ids"]
        except TemplateError as error:
            remedy = " Try it without --system." if self._opening else ""
            raise TiersError(
                f"The model's chat template does not take this message ({error}).{remedy}"
            ) from error

    def answer(
        self,
        scheduler: Scheduler,
        text: str,
        *,
        context: int,
        max_new_tokens: int,
        sampling: Sampling,
        show: Callable[[str], Any],
        interrupts: Callable[[Callable[[], None]], AbstractContextManager[object]],
    ) -> Answer:
        """`interrupts` is given what stops the answer. A refused text changes nothing."""
        limit = longest_context(model := scheduler.engine.model)
        context = min(context, limit or context)
        check_fit(len(self.encode(text)), context, can_grow=context != limit)
        room, dropped_turns = min(max_new_tokens, context // 2), 0
        while len(ids := self.encode(text, self._turns)) + room > context and self._turns:
            del self._turns[:2]
            dropped_turns += 1
        most = min(max_new_tokens, context - len(ids))
        engine = scheduler.engine
        text_of = AnswerText(
            self._tokenizer, hidden_tokens(self._tokenizer, None), stop_strings(model)
        )
        pieces, ends, marks = list[str](), list[End](), [_Mark.now(model, 0)]

        def take(event: str | End) -> None:
            if isinstance(event, End):
                return ends.append(event)
            if len(marks) == 1:
                marks.append(_Mark.now(model, len(writer.tokens)))
            pieces.append(event)
            return show(event)

        writer = Reply(engine, text_of, most, take)
        sequence = Sequence(ids, len(ids) + most, engine.sampler(ids, sampling), writer)
        with torch.inference_mode(), scheduler.working(), interrupts(sequence.cancel):
            if model.config.is_encoder_decoder:
                _answer_by_generate(model, sequence, writer, sampling)
            else:
                scheduler.waiting.append(sequence)
            passes = len(writer.tokens)  # An encoder-decoder has taken one for each.
            while not ends:
                before = len(writer.tokens)
                scheduler.advance()
                passes += len(writer.tokens) > before
        if (end := ends[0]).error is not None:
            raise end.error
        marks.append(_Mark.now(model, len(writer.tokens)))
        cut: Stop = "max_new_tokens" if most == max_new_tokens else "context"
        stops: dict[str, Stop] = {"stop": "model", "length": cut, "cancelled": "interrupt"}
        reply = "".join(pieces)
        if self._tokenizer.chat_template:
            self._turns += [
                {"role": "user", "content": text},
                {"role": "assistant", "content": reply},
            ]
        # An answer of one pass has no decoding to time apart from its prompt.
        first = marks[-2] if marks[-2].tokens < marks[-1].tokens else marks[0]
        rates = marks[-1].rates_since(first)
        count, stop = len(writer.tokens), stops[end.reason]
        per_pass = count / max(passes, 1)
        return Answer(reply, count, *rates, stop, dropped_turns, sequence.reused, per_pass)


def _answer_by_generate(model: Any, sequence: Sequence, writer: Reply, sampling: Sampling) -> None:
    """The engine runs only decoders."""

    def is_last(ids: torch.Tensor, *_: object, **__: object) -> bool:
        return writer.add(int(ids[0, -1])) or sequence.is_cancelled

    most = sequence.most_tokens - sequence.prompt_tokens
    settings = {"max_new_tokens": most, "max_length": None, "num_beams": 1, "stop_strings": None}
    settings |= sampling.generate_options()
    model.generate(sequence.history().to(model.device), stopping_criteria=[is_last], **settings)
    writer.end(None)


def check_fit(tokens: int, context: int, *, can_grow: bool = True) -> None:
    if tokens >= context:
        raise PromptTooLong(
            f"The prompt has {tokens} tokens, and the context holds {context}. "
            + (
                "Raise --context, or shorten the prompt."
                if can_grow
                else "The model takes no more, so shorten the prompt."
            )
        )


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
