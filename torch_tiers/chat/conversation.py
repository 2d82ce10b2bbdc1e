"""Turns of text through a model's chat template, timed."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from threading import Event
from typing import Any, Literal

import torch
from jinja2 import TemplateError

from torch_tiers._base.transformers_private import cache_argument
from torch_tiers.errors import TiersError
from torch_tiers.serving.batch import arrange
from torch_tiers.serving.kept_cache import KeptCache
from torch_tiers.serving.sampling import Sampling
from torch_tiers.tiers.module.report import report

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


class PromptTooLong(TiersError):
    """A message leaves no room for an answer, even with no turn before it."""


class Conversation:
    """Keeps the earlier turns, where the tokenizer has a chat template, for as long as they fit."""

    def __init__(self, tokenizer: Any, system: str | None) -> None:
        self._tokenizer = tokenizer
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        self._kept: KeptCache | None = None

    def clear(self) -> None:
        self._turns.clear()

    def encode(self, text: str, turns: Sequence[dict[str, str]] = ()) -> list[int]:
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
        model: Any,
        text: str,
        *,
        context: int,
        max_new_tokens: int,
        sampling: Sampling,
        draft: Any,
        echo: bool,
        stop: Event,
    ) -> Answer:
        """Setting `stop` ends the answer after its next token. A refused text changes nothing."""
        limit = longest_context(model)
        context = min(context, limit or context)
        check_fit(len(self.encode(text)), context, can_grow=context != limit)
        room, dropped_turns = min(max_new_tokens, context // 2), 0
        while len(ids := self.encode(text, self._turns)) + room > context and self._turns:
            del self._turns[:2]
            dropped_turns += 1
        most = min(max_new_tokens, context - len(ids))
        inputs = torch.tensor([ids], device=model.device)
        settings = sampling.generate_options()
        if model.generation_config.pad_token_id is None:
            settings["pad_token_id"] = self._tokenizer.eos_token_id
        ends = model.generation_config.eos_token_id or []
        stream = _Stream(model, self._tokenizer, ends, echo)
        cached_tokens = 0
        with torch.inference_mode():
            if self._kept is not None:
                arrangement = arrange([ids], self._kept.contents, context)
                cached_tokens = arrangement.kept_columns
                if (cache := self._kept.take(arrangement)) is not None:
                    settings |= {cache_argument(): cache, "cache_implementation": None}
            output = model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=most,
                max_length=None,
                assistant_model=draft,
                streamer=stream,
                stopping_criteria=[lambda *_, **__: stop.is_set()],
                return_dict_in_generate=True,
                **settings,
            )
        written = stream.ids()
        # transformers drafts only from an empty cache.
        if draft is None:
            cache = output.get(cache_argument())
            self._kept = self._kept or KeptCache(model, cache)
            self._kept.keep(cache, [[*ids, *written]])
        stopped_by: Stop = "model"
        if written[-1] not in ends:
            if len(written) >= most:
                stopped_by = "max_new_tokens" if most == max_new_tokens else "context"
            elif stop.is_set():
                stopped_by = "interrupt"
        shown = [token for token in written if token not in ends]
        reply = self._tokenizer.decode(shown, skip_special_tokens=True)
        if self._tokenizer.chat_template:
            self._turns += [
                {"role": "user", "content": text},
                {"role": "assistant", "content": reply},
            ]
        rates = stream.rates()
        return Answer(reply, len(written), *rates, stopped_by, dropped_turns, cached_tokens)


def longest_context(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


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


class _Stream:
    """A streamer for `generate`, which hands it the prompt and then each step's tokens."""

    def __init__(self, model: Any, tokenizer: Any, ends: Sequence[int], echo: bool) -> None:
        from transformers import TextStreamer

        self._model, self._ends = model, ends
        self._printer = TextStreamer(tokenizer, skip_special_tokens=True) if echo else None
        self._steps: list[list[int]] = []
        self._marks: list[tuple[float, int]] = []

    def put(self, value: torch.Tensor) -> None:
        self._steps.append(value.flatten().tolist())
        if len(self._steps) <= 2:
            self._mark()
        if len(self._steps) > 1 and self._printer is not None:
            # An end token need not be one of the special tokens, which the printer skips.
            self._printer.put(torch.tensor([t for t in self._steps[-1] if t not in self._ends]))

    def end(self) -> None:
        self._mark()
        if self._printer is not None:
            self._printer.end()

    def ids(self) -> list[int]:
        return [token for step in self._steps[1:] for token in step]

    def rates(self) -> tuple[float, int]:
        """Tokens a second, and bytes read a token."""
        # An answer of one step has no decoding to time apart from its prompt.
        first = 1 if len(self._steps) > 2 else 0
        count = max(sum(map(len, self._steps[first + 1 :])), 1)
        (start_s, start_bytes), (stop_s, stop_bytes) = self._marks[first], self._marks[-1]
        return count / (stop_s - start_s), (stop_bytes - start_bytes) // count

    def _mark(self) -> None:
        self._marks.append((time.perf_counter(), report(self._model).bytes_read))
