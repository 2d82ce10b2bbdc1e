"""One answer that is being written."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal

from torch_tiers.chat.text import AnswerText
from torch_tiers.serving.sampling import Sampler


@dataclass(frozen=True)
class End:
    reason: Literal["stop", "length", "failed", "shutdown"]


@dataclass(eq=False)
class Job:
    """The engine's thread calls `send` with each piece of text, and then with an `End`."""

    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    text: AnswerText
    send: Callable[[str | End], object]
    answer: list[int] = field(default_factory=list)
    reused_tokens: int = 0
    """Those of the prompt that the cache already held."""
    is_over: bool = False
    """Any thread may set it."""

    def add(self, token: int, end_tokens: Collection[int]) -> None:
        self.answer.append(token)
        if token not in end_tokens and (piece := self.text.add(token)):
            self.send(piece)
        has_stopped = token in end_tokens or self.text.has_stopped
        if has_stopped or len(self.answer) == self.max_tokens:
            if piece := self.text.finish():
                self.send(piece)
            self.end(End("stop" if has_stopped else "length"))

    def end(self, end: End) -> None:
        if not self.is_over:
            self.is_over = True
            self.send(end)
