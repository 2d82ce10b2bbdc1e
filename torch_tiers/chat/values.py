"""Reads JSON and its dialects from text that is still arriving.

Each reader is a generator, which yields when it needs more text. So nothing is read twice.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Generator
from typing import Any, TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]

DEEPEST = 64
"""How far the lists and objects of a call's arguments may nest."""
_CONSTANTS = {"True": True, "False": False, "None": None}
_ESCAPES = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t", strict=True))


class Garbled(ValueError):
    """The text is not what the form says, or has ended too soon."""


class Cursor:
    def __init__(self, text: str = "", *, is_over: bool = False) -> None:
        self.text, self.at, self.is_over = text, 0, is_over

    def take(self, pattern: str, *, grows: bool = False) -> Reading[Any]:
        """The match that comes next after any whitespace, or None.

        `grows` says that more text could make a match longer.
        """
        compiled = regex.compile(rf"\s*+(?:{pattern})", regex.DOTALL)
        while match := compiled.match(self.text, self.at, partial=not self.is_over):
            if self.is_over or not (match.partial or (grows and match.end() == len(self.text))):
                self.at = match.end()
                return match
            yield
        return None

    def expect(self, pattern: str, *, grows: bool = False) -> Reading[Any]:
        if (match := (yield from self.take(pattern, grows=grows))) is None:
            raise Garbled(pattern)
        return match

    def peek(self, pattern: str) -> Reading[bool]:
        at = self.at
        match = yield from self.take(pattern)
        self.at = at
        return match is not None

    def until(self, pattern: str) -> Reading[str]:
        """The text before the next match, which is taken too."""
        compiled, start = regex.compile(pattern, regex.DOTALL), self.at
        while True:
            match = compiled.search(self.text, start, partial=not self.is_over)
            if match is not None and not match.partial:
                before, self.at = self.text[self.at : match.start()], match.end()
                return before
            if self.is_over:
                raise Garbled(pattern)
            start = len(self.text) if match is None else match.start()
            yield


def read_value(cursor: Cursor, quote: str = '"', depth: int = 0) -> Reading[Any]:
    """JSON, or Python's literals. With another `quote`, keys need none and nothing is escaped."""
    if depth > DEEPEST:
        raise Garbled("It nests too deeply.")
    if quote != '"' and (yield from cursor.take(regex.escape(quote))):
        return (yield from cursor.until(regex.escape(quote)))
    if (yield from cursor.take(r"\{")):
        return dict((yield from read_items(cursor, r"\}", lambda: _pair(cursor, quote, depth))))
    if (yield from cursor.take(r"\[")):
        return (yield from read_items(cursor, r"\]", lambda: read_value(cursor, quote, depth + 1)))
    if mark := (yield from cursor.take("(?P<mark>[\"'])")):
        return (yield from _string(cursor, mark["mark"]))
    word = (yield from cursor.expect(r"(?P<word>[\w.+-]++)", grows=True))["word"]
    try:
        value = _CONSTANTS[word] if word in _CONSTANTS else json.loads(word)
    except ValueError as error:
        raise Garbled(word) from error
    if isinstance(value, float) and not math.isfinite(value):
        raise Garbled(word)
    return value


def read_items(cursor: Cursor, close: str, item: Callable[[], Reading[T]]) -> Reading[list[T]]:
    """Items with commas between them, and then `close`."""
    items = []
    while not (yield from cursor.take(close)):
        items.append((yield from item()))
        if not (yield from cursor.take(",")):
            yield from cursor.expect(close)
            break
    return items


def whole_value(text: str) -> Any:
    """Raises `Garbled` unless all of `text` is one value."""
    cursor = Cursor(text, is_over=True)
    try:
        next(read_value(cursor))
    except StopIteration as done:
        if not text[cursor.at :].strip():
            return done.value
    raise Garbled(text)


def _pair(cursor: Cursor, quote: str, depth: int) -> Reading[tuple[str, Any]]:
    if quote == '"' or (yield from cursor.peek(f"{regex.escape(quote)}|[\"']")):
        key = yield from read_value(cursor, quote, depth + 1)
    else:
        key = (yield from cursor.expect(r"(?P<key>[^:,{}]++)", grows=True))["key"].rstrip()
    if not isinstance(key, str):
        raise Garbled("A key is no string.")
    yield from cursor.expect(":")
    return key, (yield from read_value(cursor, quote, depth + 1))


def _string(cursor: Cursor, mark: str) -> Reading[str]:
    body = ""
    while True:
        body += yield from cursor.until(mark)
        if (len(body) - len(body.rstrip("\\"))) % 2 == 0:
            break
        body += mark
    text = regex.sub(r"(?s)\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", _unescaped, body)
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError as error:
        raise Garbled("A string has half of a character.") from error


def _unescaped(match: Any) -> str:
    """An unknown escape keeps its backslash, as in Python."""
    return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPES.get(match[1], match[0])
