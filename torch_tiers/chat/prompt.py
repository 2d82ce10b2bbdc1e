"""A prompt's tokens, with what it takes to read and to constrain their answer."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch_tiers.chat.forms import Form
from torch_tiers.chat.parsers import Parser, PlainParser
from torch_tiers.chat.refusals import ChatError, PromptTooLong
from torch_tiers.engine import sequence
from torch_tiers.engine.sampler import Sampler

# A tokenizer takes 250 bytes for each character, so a long text is first counted in slices.
_SLICE_CHARACTERS = 8192
# What a cut between two slices may add.
_TOKENS_A_CUT = 32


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
        text = tokenizer.encode(text, verbose=False)
    check_fit(len(text), context)
    return Prompt(list(text), tokenizer, hidden_tokens(tokenizer), is_continued=True)


def hidden_tokens(tokenizer: Any, markers: Iterable[str] = ()) -> frozenset[int]:
    """The special tokens, but for those that are part of a marker."""
    words, added = "\0".join(markers), tokenizer.added_tokens_decoder.items()
    return frozenset(key for key, token in added if token.special and token.content not in words)


def check_fit(tokens: int, context: int | None) -> None:
    if context is not None and tokens >= context:
        raise PromptTooLong(tokens, context)


def check_text(tokenizer: Any, text: str, context: int | None) -> None:
    """Refuses in little memory what is far too long, or what no tokenizer takes."""
    # Python keeps bytes that it cannot decode as surrogates, and JSON may spell them.
    if re.search(r"[\ud800-\udfff]", text):
        raise ChatError("The text has bytes that are not UTF-8. Give it as UTF-8.")
    if context is None or len(text) <= max(context, 4 * _SLICE_CHARACTERS):
        return
    count = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        piece = text[start : start + _SLICE_CHARACTERS]
        count += len(tokenizer.encode(piece, add_special_tokens=False, verbose=False))
        if (count := count - _TOKENS_A_CUT) >= context:
            raise PromptTooLong(count, context, is_whole=False)
