"""Keeps control tokens in a conversation's own text from being obeyed.

The template is rendered a second time, with stand-ins for the characters that begin such tokens.
Tokens that are whole there are the template's, however it has cut and joined the text. The others
are tokenized in two halves. transformers' own option for this misses keys and joined text.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from torch_tiers.chat.refusals import ChatError
from torch_tiers.chat.tokenizing import encode

# Rare ideographs. They have no case, and `repr` leaves them as they are.
_STAND_INS = range(0x3400, 0x4DB0)


def strings_in(value: Any) -> Iterator[str]:
    """Keys too."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for each in value.items() if isinstance(value, Mapping) else value:
            yield from strings_in(each)


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {with_strings(k, change): with_strings(v, change) for k, v in value.items()}
    if isinstance(value, (list, tuple)):
        return [with_strings(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


class ControlTokens:
    """A tokenizer's special tokens, and those other added ones that are in `template`."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._ids = {
            token.content: index
            for index, token in tokenizer.added_tokens_decoder.items()
            if (token.special or token.content in template) and len(token.content.strip()) > 1
        }
        words = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, words)) or "(?!)")
        self._firsts = sorted({word[0] for word in words})
        # A letter or a space has a stand-in only in a whole token, or roles would change too.
        signs = [x for x in self._firsts if not (x.isalnum() or x.isspace() or x == "_")]
        others = (f"(?={re.escape(word)})." for word in words if word[0] not in signs)
        self._starts = re.compile("|".join([*map(re.escape, signs), *others]) or "(?!)", re.DOTALL)

    def rendered(
        self, render: Callable[[Callable[[str], str]], str], inputs: Any
    ) -> tuple[str, list[int]]:
        """The prompt's text, and the places within the control tokens that are only text.

        `render` applies the function that it is given to each string of `inputs`.
        """
        plain, strings = render(str), list(strings_in(inputs))
        if not any(map(self._starts.search, strings)):
            return plain, []
        stand_ins = dict(zip(self._firsts, _unused(plain, *strings), strict=False))
        if len(stand_ins) < len(self._firsts):
            raise ChatError("The text has too many rare characters to be told from the template.")
        masked = render(lambda text: self._starts.sub(lambda match: stand_ins[match[0]], text))
        is_harmless = self._pattern.findall(plain) == self._pattern.findall(masked)
        if is_harmless and not any(map(self._pattern.search, strings)):
            return plain, []
        for stand_in in stand_ins.values():
            masked = masked.replace(_escaped(stand_in), stand_in)
        text = masked.translate({ord(stand_in): first for first, stand_in in stand_ins.items()})
        marks = re.finditer(f"[{''.join(stand_ins.values())}]", masked)
        return text, [x.end() for x in marks if self._pattern.match(text, x.start())]

    def encode(self, text: str, cuts: Sequence[int]) -> list[int]:
        first, *others = (text[a:b] for a, b in pairwise([0, *cuts, len(text)]))
        ids = self._encode(first)
        if not others:
            return ids
        newline = self._encode("\n")
        for piece in others:
            # After a line end, SentencePiece adds no space as it does at the start of a text.
            found = self._encode("\n" + piece)
            ids += (
                found[len(newline) :] if found[: len(newline)] == newline else self._encode(piece)
            )
        control = set(self._ids.values()) - {self._tokenizer.unk_token_id}
        own = sum(len(self._pattern.findall(piece)) for piece in (first, *others))
        if sum(token in control for token in ids) > own:
            raise ChatError("This tokenizer makes control tokens of the text. Leave them out.")
        return ids

    def pieces(self, text: str) -> list[str | int]:
        """Plain text, and the ids of the control tokens between."""
        found = re.split(f"({self._pattern.pattern})", text)
        return [self._ids[x] if at % 2 else x for at, x in enumerate(found) if x]

    def _encode(self, text: str) -> list[int]:
        return encode(self._tokenizer, text)


def _unused(*texts: str) -> Iterator[str]:
    whole = "".join(texts)
    used = {*whole, *re.findall(r"\\u[0-9a-f]{4}", whole)}
    return (x for x in map(chr, _STAND_INS) if x not in used and _escaped(x) not in used)


def _escaped(letter: str) -> str:
    return json.dumps(letter)[1:-1]
