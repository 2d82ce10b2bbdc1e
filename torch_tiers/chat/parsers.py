"""Splits an answer into thoughts, text and calls, with transformers' response parser."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol

from transformers.utils.chat_parsing import ResponseParser

from torch_tiers.chat import markers
from torch_tiers.chat.calls import CallReader, Tools, head_pattern, is_unmarked
from torch_tiers.chat.events import Call, Part, Text, Thought
from torch_tiers.chat.forms import Form

Start = Literal["answer", "thought", "text"]
"""Where a prompt leaves off: before the answer, within a thought, or within text."""


class Parser(Protocol):
    def feed(self, text: str, *, is_over: bool = False) -> list[Part]:
        """What has become certain. A call that is cut off or garbled comes out as text."""


class PlainParser:
    def feed(self, text: str, *, is_over: bool = False) -> list[Part]:
        return [Text(text)] if text else []


class FormParser:
    """transformers' parser finds thoughts and where calls begin, and a `CallReader` their end.

    Their closing marker does not tell that: it may be missing, or stand in an argument.
    """

    def __init__(
        self, form: Form, tools: Tools, special: Collection[str] = (), start: Start = "answer"
    ) -> None:
        """`special` are the tokenizer's special tokens."""
        self._form, self._tools, self._spacing = form, tools, _Spacing()
        self._template = _response_template(form, tools, special)
        self._reader: CallReader | None = None
        self._opening = ""
        """The text by which the reader's calls were recognised."""
        self._start(start)

    def feed(self, text: str, *, is_over: bool = False) -> list[Part]:
        return self._spacing.tidied(self._parts(text, is_over), is_over)

    def _start(self, start: Start) -> None:
        opened = self._form.thought.open if self._form.thought else ""
        prefix = {"answer": "", "thought": opened + " ", "text": "\0"}[start]
        self._parser = ResponseParser(self._template, prefix=prefix)

    def _parts(self, text: str, is_over: bool) -> Iterator[Part]:
        while True:
            if self._reader is None:
                text = yield from self._until_calls(text, is_over)
                if self._reader is None:
                    return
            reader = self._reader
            yield from reader.feed(text, is_over=is_over)
            if reader.rest is None:
                return
            text, self._reader = reader.rest, None
            if not reader.count:
                kept = max(len(self._opening), 1)
                yield Text(text[:kept])
                text = text[kept:]
            self._start("text")

    def _until_calls(self, text: str, is_over: bool) -> Any:
        """Yields thoughts and text, and returns what belongs to calls."""
        events = self._parser.feed(text)
        if is_over or any(event["field"] == "calls" for event in events):
            events += self._parser.finalize()[1]
        for event in events:
            field = event["field"]
            if event["type"] == "region_chunk" and field in ("thought", "text"):
                yield (Thought if field == "thought" else Text)(event["text"])
            elif event["type"] == "region_close" and field == "thought":
                yield Thought("")
            elif event["type"] == "region_close" and field == "calls":
                assert self._form.calls is not None
                self._reader = CallReader(self._form.calls, self._tools)
                self._opening = event["value"][0]
                return "".join(event["value"])
        return ""


def _response_template(form: Form, tools: Tools, special: Collection[str]) -> dict[str, Any]:
    def has_special(marker: str) -> bool:
        return any(token in marker for token in special)

    fields: dict[str, Any] = {"text": {}}
    at_start, frames = r"\A\s*+", list(form.frames)
    if (thought := form.thought) is not None:
        # Text may well speak of `<think>`, but it holds no special token.
        anchor, close = (
            "" if has_special(thought.open) else at_start,
            markers.pattern(thought.close),
        )
        opening = anchor + markers.pattern(thought.open)
        fields["thought"] = {"open_pattern": opening, "close_pattern": close}
        at_start = rf"(?:\A|(?<={close}))\s*+"
        frames += [thought.close] * has_special(thought.close)
    patterns = [*map(markers.pattern, frames)]
    if form.text_start:
        anchor = "" if has_special(form.text_start) else at_start
        patterns.append(anchor + markers.pattern(form.text_start))
    if patterns:
        fields["frame"] = {"open_pattern": markers.either(patterns), "close_pattern": ""}
    if tools and (calls := form.calls) is not None:
        heads = markers.either(
            at_start * is_unmarked(head) + head_pattern(calls, head, tools)
            for head in (calls.head, *calls.other_heads)
        )
        fields["calls"] = {
            "open_pattern": f"(?P<opening>{heads})",
            "content_args": {"strip": False},
            "transform": ["{opening}", "{content}"],
        }
    return {"start_anchor_pattern": r"\A(?<!.)", "fields": fields}


class TemplateParser:
    """For a tokenizer that brings its own response template."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], tools: Tools) -> None:
        self._parser = tokenizer.get_response_parser(prefix=list(prompt), tools=list(tools) or None)
        self._spacing = _Spacing()
        self._unread = ""
        """What has been fed since the last call, or since the last text."""

    def feed(self, text: str, *, is_over: bool = False) -> list[Part]:
        self._unread += text
        parts: list[Part] = []
        if (parser := self._parser) is not None:
            try:
                for event in parser.feed(text) + (parser.finalize()[1] if is_over else []):
                    parts += self._parts(event)
                return self._spacing.tidied(parts, is_over)
            except (ValueError, KeyError, RecursionError):  # A garbled call.
                self._parser = None
        unread, self._unread = self._unread, ""
        return self._spacing.tidied([*parts, Text(unread)], is_over)

    def _parts(self, event: Mapping[str, Any]) -> list[Part]:
        field = event["field"]
        if event["type"] == "region_chunk" and not event["dirty"] and field != "tool_calls":
            self._unread = self._unread.partition(event["text"])[2]
            return [(Text if field == "content" else Thought)(event["text"])]
        if event["type"] == "region_close" and field == "tool_calls":
            found = event["value"] if isinstance(event["value"], list) else [event["value"]]
            calls: list[Part] = [*map(_call, found)]
            self._unread = ""
            return calls
        return []


def _call(call: Any) -> Call:
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call["function"]
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("The call names no function.")
    given = call.get("arguments", call.get("parameters", {}))
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    return Call(call["name"], text)


class _Spacing:
    """Drops the whitespace that only sets thoughts and calls apart from the text."""

    def __init__(self) -> None:
        self._held: dict[type, str] = {Thought: "", Text: ""}
        self._seen: set[type] = set()
        self._has_markers = False

    def tidied(self, parts: Iterable[Part], is_over: bool) -> list[Part]:
        tidy: list[Part] = []
        for part in parts:
            kind = type(part)
            self._has_markers |= kind is not Text
            if isinstance(part, Call):
                self._seen.add(Call)
                tidy.append(part)
                continue
            text = self._held[kind] + part.text
            if kind not in self._seen and self._has_markers:
                text = text.lstrip()
            shown = text.rstrip()
            self._held[kind] = text[len(shown) :]
            if shown:
                self._seen.add(kind)
                tidy.append(type(part)(shown))
        if is_over and self._held[Text] and Call not in self._seen:
            tidy.append(Text(self._held[Text]))
        return tidy
