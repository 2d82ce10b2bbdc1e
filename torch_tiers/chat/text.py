"""Tokens into text, one at a time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from torch_tiers.chat.detokenizer import Detokenizer


class AnswerText:
    """Gives out only text that no later token can change, and none from a stop string on.

    `after` is the text's start where it goes on from a prompt, since a tokenizer may drop the space
    before a first word. Tokens in `hidden` give no text, but may be part of a stop string.
    """

    def __init__(
        self,
        tokenizer: Any,
        hidden: Collection[int],
        stops: Sequence[str] = (),
        after: Sequence[int] = (),
    ) -> None:
        self._text, self._hidden, self._stops = Detokenizer(tokenizer, after), hidden, stops
        self._held = ""
        self._unshown: set[str] = set()
        """The texts of hidden tokens that have been compared with the stop strings."""
        self.stop: str | None = None
        """The stop string that has been met."""

    @property
    def has_stopped(self) -> bool:
        return self.stop is not None

    def add(self, token: int) -> str:
        if token in self._hidden:
            word = self._text.decode([token]) if self._stops else ""
            if not any(word in stop for stop in self._stops):
                return ""
            self._unshown.add(word)
        text = self._text.add(token)
        return text and self._shown(self._release(text))

    def finish(self) -> str:
        """What was still held back."""
        if self.has_stopped:
            return ""
        return self._shown(self._release(self._text.rest()) + self._held)

    def _shown(self, text: str) -> str:
        for word in self._unshown:
            text = text.replace(word, "")
        return text

    def _release(self, text: str) -> str:
        text = self._held + text
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            (end, self.stop), self._held = min(found), ""
            return text[:end]
        starts = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        open_ends = (i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops))
        end = next(open_ends, len(text))
        self._held = text[end:]
        return text[:end]
