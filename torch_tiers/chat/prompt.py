"""A prompt's tokens, with what it takes to read and to constrain their answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch_tiers.chat.forms import Form
from torch_tiers.chat.parsers import Parser, PlainParser
from torch_tiers.chat.refusals import PromptTooLong
from torch_tiers.chat.tokenizing import check_text, encode
from torch_tiers.engine import sequence
from torch_tiers.engine.sampler import Sampler


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    tokenizer: Any = field(repr=False)
    hidden: frozenset[int] = field(repr=False)
    """The special tokens that give no text."""
    form: Form = field(default_factory=Form)
    """It has calls only if there are tools."""
    thinking: Literal["open", "optional"] | None = None
    """Whether the answer starts within a thought, or may start with one."""
    is_continued: bool = False
    """Whether the answer goes on from the prompt's text, and not from a marker."""
    end_tokens: frozenset[int] = frozenset()
    """These end the answer, as the model's own do."""
    parser: Callable[[], Parser] = PlainParser
    pieces: Callable[[str], list[str | int]] = lambda text: [text]
    """Cuts a marker of the form into plain text and the ids of control tokens."""
    prefill: Callable[[Any, sequence.Sequence], None] | None = None
    """For pictures. It is given the engine, and the sequence whose cache it is to fill."""

    def sequence(
        self, most_tokens: int, sampler: Sampler, reply: Any, owner: str = ""
    ) -> sequence.Sequence:
        """For an answer of up to `most_tokens`, whose listener is `reply`."""
        made = sequence.Sequence(self.tokens, len(self.tokens) + most_tokens, sampler, reply, owner)
        if (prefill := self.prefill) is not None:
            made.stop_sharing()  # The tokens of any two pictures are the same.
            made.prefill = lambda own: prefill(reply.engine, own)
        return made


def text_prompt(tokenizer: Any, text: str | Sequence[int], context: int | None = None) -> Prompt:
    """One that the model goes on from. It has no template, so control tokens are the caller's."""
    if isinstance(text, str):
        check_text(tokenizer, text, context)
        text = encode(tokenizer, text, add_special_tokens=True)
    check_fit(len(text), context)
    return Prompt(list(text), tokenizer, hidden_tokens(tokenizer), is_continued=True)


def hidden_tokens(tokenizer: Any, markers: Iterable[str] = ()) -> frozenset[int]:
    """The special tokens, but for those that are part of a marker."""
    words, added = "\0".join(markers), tokenizer.added_tokens_decoder.items()
    return frozenset(key for key, token in added if token.special and token.content not in words)


def check_fit(tokens: int, context: int | None) -> None:
    if context is not None and tokens >= context:
        raise PromptTooLong(tokens, context)
