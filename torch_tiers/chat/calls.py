"""Reads tool calls in a model's form, from text that is still arriving."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import regex

from torch_tiers.chat import markers
from torch_tiers.chat.events import Call
from torch_tiers.chat.forms import CallForm, Envelope, Tags, json_type
from torch_tiers.chat.values import Cursor, Garbled, Reading, read_items, read_value, whole_value

Tools = Sequence[Mapping[str, Any]]
# Models mix these up, whichever their template has.
_ARGUMENT_KEYS = "arguments", "parameters"


def is_unmarked(head: str) -> bool:
    """Such a head counts only at the start of an answer, and with a tool that was offered."""
    return head.lstrip(" \n[")[:1] in ("", *markers.SLOTS)


def head_pattern(form: CallForm, head: str, tools: Tools) -> str:
    offered = markers.either(regex.escape(tool["function"]["name"]) for tool in tools)
    names = offered if is_unmarked(head) else markers.ANY_NAME
    if form.envelope is None:
        return markers.pattern(head, names)
    # Models write a list where their template has none, and the other way round.
    return markers.pattern(head.rstrip(" \n["), names) + r"\s*+\[?\s*+(?=\{)"


class CallReader:
    """Takes an answer from where its calls begin, until `rest` says what follows them."""

    def __init__(self, form: CallForm, tools: Tools) -> None:
        self._form, self._tools, self._cursor = form, tools, Cursor()
        self._schemas = {x["function"]["name"]: x["function"].get("parameters") for x in tools}
        self._found: list[Call] = []
        self._reading = self._read()
        self.count = 0
        self.rest: str | None = None

    def feed(self, text: str, *, is_over: bool = False) -> list[Call]:
        self._cursor.text += text
        self._cursor.is_over = is_over
        if next(self._reading, "done"):
            self.rest = self._cursor.text[self._cursor.at :]
        found, self._found = self._found, []
        return found

    def _read(self) -> Reading[None]:
        form, cursor, end = self._form, self._cursor, 0
        heads = (head_pattern(form, x, self._tools) for x in (form.head, *form.other_heads))
        pattern = markers.either(heads)
        # What is garbled stays in the rest, and so comes out as text.
        with suppress(Garbled):
            while head := (yield from cursor.take(pattern)):
                call = yield from self._call(head.groupdict().get("name"))
                self._found.append(call)
                self.count, end, pattern = self.count + 1, cursor.at, self._between()
        cursor.at = end
        if self.count:
            yield from self._tail()

    def _between(self) -> str:
        form = self._form
        if form.envelope is None:
            return markers.either([markers.pattern(form.between)] if form.between else [])
        own = [r"\]?\s*+" + head_pattern(form, form.between, self._tools)] if form.between else []
        return markers.either([*own, r"[,;]?\s*+(?=\{)"])

    def _tail(self) -> Reading[None]:
        """Any of it may be missing, and the answer may end within it."""
        form, cursor = self._form, self._cursor
        tail = form.tail
        if form.envelope is not None:
            yield from cursor.take(r"\]")
            tail = tail.lstrip(" \n]")
        for atom in markers.atoms(tail):
            if not atom.isspace() and not (yield from cursor.take(regex.escape(atom))):
                if cursor.is_over and atom.startswith(cursor.text[cursor.at :].strip()):
                    cursor.at = len(cursor.text)
                return

    def _call(self, name: str | None) -> Reading[Call]:
        form, cursor = self._form, self._cursor
        if form.tags is not None:
            arguments = yield from self._tagged(form.tags, self._schemas.get(name))
        elif form.syntax == "python":
            arguments = dict((yield from read_items(cursor, r"(?=\))", self._keyword)))
        else:
            arguments = yield from read_value(cursor, form.quote)
        if form.envelope is not None:
            name, arguments = self._opened(form.envelope, arguments)
        if not (isinstance(name, str) and name and isinstance(arguments, dict)):
            raise Garbled("A call has a name and an object of arguments.")
        return Call(name, json.dumps(arguments, ensure_ascii=False))

    def _opened(self, envelope: Envelope, call: dict[str, Any]) -> tuple[Any, Any]:
        if envelope.name_key is None:
            return next(iter(call.items())) if len(call) == 1 else (None, None)
        if isinstance(call.get("function"), dict):
            call = call["function"]
        name = call.get(envelope.name_key)
        key = next((x for x in (envelope.arguments_key, *_ARGUMENT_KEYS) if x in call), None)
        if is_unmarked(self._form.head) and not (key and name in list(self._schemas)):
            raise Garbled("It is an answer in JSON.")
        if key is None:
            # Other keys may be the arguments, which a call without any would lose.
            is_bare = call.keys() <= {envelope.name_key, "type", "id"}
            return name, {} if is_bare else None
        given = whole_value(call[key]) if isinstance(call[key], str) else call[key]
        if call.keys() == {key} and isinstance(given, dict):
            # Small models leave the name out. The arguments tell it, if only one tool takes them.
            fitting = [name for name, schema in self._schemas.items() if _takes(schema, given)]
            name = fitting[0] if len(fitting) == 1 else None
        return name, {} if given is None else given

    def _keyword(self) -> Reading[tuple[str, Any]]:
        key = yield from self._cursor.expect(r"(?P<key>[\w.-]++)\s*+=")
        return key["key"], (yield from read_value(self._cursor))

    def _tagged(self, tags: Tags, schema: Any) -> Reading[dict[str, Any]]:
        cursor, arguments = self._cursor, dict[str, Any]()
        before = markers.pattern(tags.before)
        further = markers.pattern(tags.separator + tags.before)
        closer = markers.pattern(self._form.closer)
        typed = markers.either(map(markers.pattern, tags.typed_middles.values()))
        middle = rf"\s*+(?:(?P<string>{markers.pattern(tags.middle)})|{typed})"
        # A value may hold any of these markers, but not the end of one and the start of the next.
        after = rf"{markers.pattern(tags.after)}(?=\s*+(?:{further}|{closer}))"
        while not (yield from cursor.peek(closer)):
            yield from cursor.expect(further if arguments else before)
            key = yield from cursor.expect(rf"(?P<key>[^<>\n]+?){middle}")
            text = _trimmed((yield from cursor.until(after)), tags)
            if not tags.typed_middles:
                kinds = set(_types(_property(schema, key["key"]), schema))
            else:
                kinds = {"string"} if key["string"] else set()
            arguments[key["key"]] = _typed(text, kinds, is_no_string=not key["string"])
        return arguments


def _trimmed(text: str, tags: Tags) -> str:
    """Without the whitespace that belongs to the tags."""
    text = text.removeprefix(tags.middle[len(tags.middle.rstrip()) :])
    text = text.removesuffix(tags.after[: -len(tags.after.lstrip())])
    if tags.has_cdata and text.startswith("<![CDATA[") and text.endswith("]]>"):
        return text.removeprefix("<![CDATA[").removesuffix("]]>")
    return text


def _typed(text: str, kinds: set[str], *, is_no_string: bool) -> Any:
    """An unquoted value is a string, unless `kinds` allow what else it reads as."""
    if kinds == {"string"}:
        return text
    try:
        value = whole_value(text)
    except Garbled:
        if is_no_string:
            raise
        return text
    kind = json_type(value)
    fits = kind in kinds or (kind == "integer" and "number" in kinds)
    return value if "string" not in kinds or (fits and kind != "string") else text


def _takes(schema: Any, arguments: dict[str, Any]) -> bool:
    required = _listed(schema.get("required")) if isinstance(schema, dict) else []
    are_known = all(_property(schema, key) is not None for key in arguments)
    return are_known and all(key in list(arguments) for key in required)


def _property(schema: Any, key: str) -> Any:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties.get(key) if isinstance(properties, dict) else None


def _types(schema: Any, root: Any) -> Iterator[str]:
    """The JSON types that a schema names. It comes from a client, and so may be anything."""
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield from (kind for kind in _listed(schema.get("type")) if isinstance(kind, str))
        yield from map(json_type, _listed(schema.get("enum")) + _listed(schema.get("const")))
        for key in "anyOf", "oneOf", "allOf":
            waiting += _listed(schema.get(key))
        if isinstance(path := schema.get("$ref"), str):
            target = root
            for step in path.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            waiting.append(target)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
