"""Tokens into text, one at a time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any


class AnswerText:
    """Gives out only text that no later token can change, and none from a stop string on.

    `after` is the text's start where it goes on from a prompt, since a tokenizer may drop the space
    before a first word. Tokens in `hidden` give no text.
    """

    def __init__(
        self,
        tokenizer: Any,
        hidden: Collection[int],
        stops: Sequence[str] = (),
        after: Sequence[int] = (),
    ) -> None:
        self._tokenizer, self._hidden, self._stops = tokenizer, hidden, stops
        self._done, self._pending = list(after), list[int]()
        self._held = ""
        self.has_stopped = False

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._pending.append(token)
        text = self._pending_text()
        # A character may take several tokens.
        if not text or text.endswith("\ufffd"):
            return ""
        self._done, self._pending = self._pending, []
        return self._release(text)

    def finish(self) -> str:
        """What was still held back."""
        if self.has_stopped:
            return ""
        return self._release(self._pending_text()) + self._held

    def _pending_text(self) -> str:
        before, after = (
            self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (self._done, self._done + self._pending)
        )
        return after[len(before) :]

    def _release(self, text: str) -> str:
        text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)]
        starts = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        open_ends = (i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops))
        end = next(open_ends, len(text))
        self._held = text[end:]
        return text[:end]
