"""One answer that is being written, as thoughts, text and calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch_tiers.chat.events import Call, End, Event, Part
from torch_tiers.chat.prompt import Prompt
from torch_tiers.chat.text import AnswerText
from torch_tiers.engine.engine import Engine


class Reply:
    """A sequence's listener. It calls `send` with each part of the answer, and then with an `End`.

    The answer ends at any of `stops` or the model's own stop strings, and after `most_calls`.
    """

    def __init__(
        self,
        engine: Engine,
        prompt: Prompt,
        most_tokens: int,
        send: Callable[[Event], object],
        stops: Sequence[str] = (),
        most_calls: int | None = None,
    ) -> None:
        self.engine, self._send = engine, send
        self._end_tokens = engine.end_tokens | prompt.end_tokens
        after = prompt.tokens if prompt.is_continued else ()
        stops = [*stops, *stop_strings(engine.model)]
        self._text = AnswerText(prompt.tokenizer, prompt.hidden, stops, after)
        self._parser = prompt.parser()
        self._most_tokens, self._most_calls = most_tokens, most_calls
        self._calls, self._has_stopped = 0, False
        self.tokens: list[int] = []

    def add(self, token: int) -> bool:
        self.tokens.append(token)
        if token not in self._end_tokens and (piece := self._text.add(token)):
            self._give(self._parser.feed(piece))
        self._has_stopped |= token in self._end_tokens or self._text.has_stopped
        return self._has_stopped

    def end(self, error: BaseException | None) -> None:
        if error is None:
            try:
                self._give(self._parser.feed(self._text.finish(), is_over=True))
            except Exception as failure:  # Its client would otherwise wait for ever.
                error = failure
        # Its owner keeps this reply. Such a cycle would keep a request until Python collects it.
        send, self._send = self._send, lambda _: None
        if error is not None:
            send(End("failed", error))
        elif self._has_stopped:
            send(End("tool_calls" if self._calls else "stop", stop=self._text.stop))
        else:
            send(End("length" if len(self.tokens) >= self._most_tokens else "cancelled"))

    def _give(self, parts: list[Part]) -> None:
        for part in parts:
            if self._calls != self._most_calls:
                self._calls += isinstance(part, Call)
                self._send(part)
        self._has_stopped |= self._calls == self._most_calls


def stop_strings(model: Any) -> Sequence[str]:
    """Those of the model's generation config."""
    found = model.generation_config.stop_strings or ()
    return [found] if isinstance(found, str) else found
