"""A model's form: how it writes thoughts, text and tool calls."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import regex

from torch_tiers.chat.events import new_call_id
from torch_tiers.chat.markers import ID, INDEX, NAME, SLOTS, common_start

Syntax = Literal["json", "tags", "python", "bare"]
_JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def json_type(value: Any) -> str:
    return _JSON_TYPES[type(value)]


@dataclass(frozen=True)
class ThoughtForm:
    open: str
    close: str


@dataclass(frozen=True)
class Tags:
    """An argument is `before`, its key, a middle, its value and `after`. Strings are unquoted."""

    before: str
    middle: str
    after: str
    separator: str = ""
    typed_middles: Mapping[str, str] = field(default_factory=dict)
    """By JSON type, where it is another than a string's."""
    has_cdata: bool = False
    """Whether a string may stand in XML's `<![CDATA[...]]>`."""

    def around(self, key: str, kind: str) -> tuple[str, str]:
        """What precedes and what follows a value of this JSON type."""
        return self.before + key + self.typed_middles.get(kind, self.middle), self.after


@dataclass(frozen=True)
class Envelope:
    """A call is one JSON object that holds the name and the arguments, in any order."""

    name_key: str | None
    """None if the name is the key of the arguments."""
    arguments_key: str | None
    start: str
    """Its usual text up to the arguments."""
    end: str = "}"


@dataclass(frozen=True)
class CallForm:
    """Calls are `head`, a body, then `between` and a body for each further one, and `tail`.

    A body is the `envelope` if there is one, and else the arguments alone.
    """

    head: str
    between: str | None
    """None if an answer has only one call."""
    tail: str
    syntax: Syntax = "json"
    envelope: Envelope | None = None
    tags: Tags | None = None
    quote: str = '"'
    """Stands on both sides of a string in the `bare` syntax."""
    other_heads: tuple[str, ...] = ()
    """The model may also begin with these, as after text or a thought."""
    first_index: int = 0

    @property
    def is_parallel(self) -> bool:
        return self.between is not None

    @property
    def marker(self) -> str:
        """The text with which calls begin, whichever tool is called."""
        return regex.split(f"[{''.join(SLOTS)}]", self.head)[0].strip()

    @property
    def closer(self) -> str:
        """What follows each body."""
        return self.tail if self.between is None else common_start(self.between, self.tail)

    def first(self, name: str, call_id: str | None = None) -> str:
        """The text up to the arguments of the first call."""
        return self._filled(self.head + self._start, name, 0, call_id)

    def next(self, name: str, index: int, call_id: str | None = None) -> str:
        """From the end of one call's arguments to those of the call with this index."""
        between = self.tail + self.head if self.between is None else self.between
        return self._filled(self._end + between + self._start, name, index, call_id)

    @property
    def last(self) -> str:
        """What follows the arguments of the last call."""
        return self._filled(self._end + self.tail, "", 0, None)

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """OpenAI's `tool_calls`, as the model would have written them."""
        parts = []
        for index, call in enumerate(calls):
            name, call_id = call["function"]["name"], call.get("id")
            parts.append(self.next(name, index, call_id) if index else self.first(name, call_id))
            parts.append(self._arguments(call["function"]["arguments"]))
        return "".join(parts) + self.last

    def markers(self) -> Iterator[str]:
        yield from (self.head, self.between or "", self.tail, self.quote, *self.other_heads)
        if (tags := self.tags) is not None:
            yield from (tags.before, tags.middle, tags.after, tags.separator)
            yield from tags.typed_middles.values()

    @property
    def _start(self) -> str:
        return self.envelope.start if self.envelope else ""

    @property
    def _end(self) -> str:
        return self.envelope.end if self.envelope else ""

    def _filled(self, text: str, name: str, index: int, call_id: str | None) -> str:
        values = {NAME: name, ID: call_id or new_call_id(), INDEX: str(self.first_index + index)}
        return text.translate(str.maketrans(values))

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if (tags := self.tags) is not None:
            return tags.separator.join(
                (value if isinstance(value, str) else _json(value)).join(
                    tags.around(key, json_type(value))
                )
                for key, value in arguments.items()
            )
        if self.syntax == "python":
            return ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())
        return self._bare(arguments) if self.syntax == "bare" else _json(arguments)

    def _bare(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{self._bare(x)}" for key, x in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(self._bare, value))}]"
        return self.quote + value + self.quote if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Form:
    thought: ThoughtForm | None = None
    calls: CallForm | None = None
    text_start: str = ""
    """What the model writes before the text of its answer."""
    frames: tuple[str, ...] = ()
    """Further markers around text, which mean nothing to a reader."""
    ends: tuple[str, ...] = ()
    """Special tokens that end a turn with calls. A generation config may lack them."""

    def markers(self) -> list[str]:
        thought = [self.thought.open, self.thought.close] if self.thought else []
        calls = self.calls.markers() if self.calls else ()
        return [*thought, *calls, self.text_start, *self.frames]
