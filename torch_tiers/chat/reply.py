"""One answer that is being written, as text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch_tiers.chat.text import AnswerText
from torch_tiers.engine.engine import Engine


@dataclass(frozen=True)
class End:
    reason: Literal["stop", "length", "cancelled", "failed"]
    error: BaseException | None = None


class Reply:
    """A sequence's listener. It calls `send` with each piece of text, and then with an `End`."""

    def __init__(
        self,
        engine: Engine,
        text: AnswerText,
        most_tokens: int,
        send: Callable[[str | End], object],
    ) -> None:
        self._end_tokens, self._text, self._send = engine.end_tokens, text, send
        self._most_tokens, self._has_stopped = most_tokens, False
        self.tokens: list[int] = []

    def add(self, token: int) -> bool:
        self.tokens.append(token)
        if token not in self._end_tokens and (piece := self._text.add(token)):
            self._send(piece)
        self._has_stopped = token in self._end_tokens or self._text.has_stopped
        return self._has_stopped

    def end(self, error: BaseException | None) -> None:
        if error is not None:
            self._send(End("failed", error))
            return
        if piece := self._text.finish():
            self._send(piece)
        is_full = len(self.tokens) >= self._most_tokens
        self._send(End("stop" if self._has_stopped else "length" if is_full else "cancelled"))


def stop_strings(model: Any) -> Sequence[str]:
    """Those of the model's generation config."""
    found = model.generation_config.stop_strings or ()
    return [found] if isinstance(found, str) else found
