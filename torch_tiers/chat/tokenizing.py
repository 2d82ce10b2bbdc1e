"""Tokenizes a long text in slices, since a tokenizer takes 250 bytes for each character."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch_tiers.chat.refusals import ChatError, PromptTooLong

MOST_CHARACTERS_A_TOKEN = 16
"""On average over a text of more than `_SHORT_CHARACTERS`. Prose has about four."""
_SLICE_CHARACTERS, _SHORT_CHARACTERS = 8192, 32768
# What a careless cut between two slices may add.
_TOKENS_A_CUT = 32
# A cut is tried on so many characters to either side, at so many places in each slice.
_TRIED_CHARACTERS, _TRIED_CUTS = 256, 4
_WORD_START = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")


def check_text(tokenizer: Any, text: str, context: int | None) -> None:
    """Refuses in little memory what is far too long, or what no tokenizer takes."""
    # Python keeps bytes that it cannot decode as surrogates, and JSON may spell them.
    if re.search(r"[\ud800-\udfff]", text):
        raise ChatError("The text has bytes that are not UTF-8. Give it as UTF-8.")
    if len(text) <= _SHORT_CHARACTERS:
        return
    count = 0
    for cuts, start in enumerate(range(0, len(text), _SLICE_CHARACTERS), 1):
        count += len(_whole(tokenizer, text[start : start + _SLICE_CHARACTERS]))
        if context is not None and (least := count - cuts * _TOKENS_A_CUT) >= context:
            raise PromptTooLong(least, context, is_whole=False)
    if len(text) > MOST_CHARACTERS_A_TOKEN * count:
        raise ChatError(
            f"The text has {len(text):,} characters in {count:,} tokens, and a long one may have "
            f"{MOST_CHARACTERS_A_TOKEN} a token. Shorten its runs of one character."
        )


def encode(tokenizer: Any, text: str, *, add_special_tokens: bool = False) -> list[int]:
    """The tokens that the tokenizer gives for the whole text."""
    if len(text) <= _SHORT_CHARACTERS:
        return _whole(tokenizer, text, add_special_tokens)
    ids = [token for piece in _slices(tokenizer, text) for token in _whole(tokenizer, piece)]
    if not add_special_tokens:
        return ids
    plain, framed = _whole(tokenizer, "a"), _whole(tokenizer, "a", True)
    start = framed.index(plain[0])
    return framed[:start] + ids + framed[start + len(plain) :]


def _slices(tokenizer: Any, text: str) -> Iterator[str]:
    """Cut between words, where that is seen to change no token."""
    start = 0
    for near in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
        for found in islice(
            _WORD_START.finditer(text, near, near + _SLICE_CHARACTERS), _TRIED_CUTS
        ):
            at = found.start()
            left, right = text[at - _TRIED_CHARACTERS : at], text[at : at + _TRIED_CHARACTERS]
            if _whole(tokenizer, left) + _whole(tokenizer, right) == _whole(
                tokenizer, left + right
            ):
                yield text[start:at]
                start = at
                break
    yield text[start:]


def _whole(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
