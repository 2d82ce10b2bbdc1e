"""Finds a model's form by rendering made-up answers with its chat template, and comparing them.

A form of calls is kept only if it reads further renderings back to the calls that they came from.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import regex

from torch_tiers.chat import known_forms, markers
from torch_tiers.chat.events import Call, Text
from torch_tiers.chat.forms import CallForm, Envelope, Form, Tags, ThoughtForm
from torch_tiers.chat.history import Habits, Message, arranged
from torch_tiers.chat.markers import ID, INDEX, NAME, atoms, common_end, common_start
from torch_tiers.chat.parsers import FormParser
from torch_tiers.chat.refusals import TemplateRefusal

Render = Callable[..., str]
"""Takes messages and the keywords of `apply_chat_template`. It may raise `TemplateRefusal`."""

_USER, _TEXT, _THOUGHT, _RESULT = "Qquestion", "Qtext", "Qthought", "Qresult"
_NAMES, _IDS = ("qtool_a", "qtool_b"), ("Qcallida1", "Qcallidb2")
_KEYS, _VALUES = ("qkey_a", "qkey_b"), ("Qvalue_a", "Qvalue_b")
_TWO_STRINGS = dict(zip(_KEYS, _VALUES, strict=True))
# A value of each other type, and a pattern for its text.
_SAMPLES = {
    "integer": (7351, "7351"),
    "number": (73.5, r"73\.5"),
    "boolean": (True, "[Tt]rue"),
    "array": ([7351], r"\[\s*7351\s*\]"),
    "object": ({"q": 7351}, r"\{\W*q\W*7351\s*\}"),
    "null": (None, "null|None"),
}
_PROOF = {"a": "two <wörds> & 3", "b": "12", "c": -5, "d": [True, {"e": "f"}], "g": False}
_PROOF_TYPES = {"a": "string", "b": "string", "c": "integer", "d": "array", "g": "boolean"}
_PARAMETERS = {
    "type": "object",
    "properties": {
        key: {"type": kind, "description": "A value."}
        for key, kind in (dict.fromkeys(_KEYS, "string") | _PROOF_TYPES).items()
    },
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": x, "description": "Acts.", "parameters": _PARAMETERS}}
    for x in _NAMES
]


class _Unknown(Exception):
    """The template writes calls in a way that no `CallForm` describes."""


@dataclass(frozen=True)
class Derived:
    form: Form
    habits: Habits
    is_proved: bool
    """Whether the form of calls is the template's own, and not only one that it mentions."""


def derive(
    render: Render, source: str, special: Collection[str], end_tokens: Collection[str]
) -> Derived:
    """`source` is the template's text. `special` and `end_tokens` are the texts of tokens."""
    return _Probe(render, source, special, end_tokens).derived()


class _Probe:
    def __init__(
        self, render: Render, source: str, special: Collection[str], end_tokens: Collection[str]
    ) -> None:
        self._render, self._source, self._special = render, source, special
        self._ends, self._habits = list(end_tokens), Habits()
        self._tools = _TOOLS if self._turn([], tools=_TOOLS) is not None else None
        self._header, self._form, self._text_end = "", Form(), ""

    def derived(self) -> Derived:
        if self._answer(_TEXT) is None:
            self._habits = replace(self._habits, needs_thought=True)
        self._find_thought_and_text()
        is_rendered, calls = self._tools is not None and self._renders_calls(), None
        if is_rendered:
            self._find_ends()
            try:
                calls = self._proved(self._calls())
            except _Unknown:
                calls = None
        elif self._tools is not None:
            calls = known_forms.mentioned_calls(self._source)
        form = known_forms.with_departures(replace(self._form, calls=calls), self._source)
        habits = replace(self._habits, shows_calls=is_rendered)
        self._habits, self._form = habits, form
        if calls is not None:
            habits = replace(
                habits,
                shows_tools=_NAMES[1] in self._render([_question()], tools=_TOOLS),
                shows_results=_RESULT in (self._with_result() or ""),
            )
        return Derived(form, habits, is_rendered and calls is not None)

    def _turn(self, messages: list[Message], **options: Any) -> str | None:
        """What follows the question. None if the template does not take the messages."""
        options = options if "tools" in options else options | {"tools": self._tools}
        # Only a form that is finished may write calls in the template's place.
        calls = None if self._habits.shows_calls else self._form.calls
        try:
            text = self._render(arranged([_question(), *messages], self._habits, calls), **options)
        except TemplateRefusal:
            return None
        return text.rpartition(_USER)[2]

    def _answer(
        self, text: str = "", *arguments: Mapping[str, Any], thought: str = "", **options: Any
    ) -> str | None:
        """With a call for each of `arguments`."""
        return self._turn([_message(text, arguments, thought)], **options)

    def _with_result(self) -> str | None:
        result = {"role": "tool", "content": _RESULT, "tool_call_id": _IDS[0]}
        return self._turn([_message("", [_TWO_STRINGS], ""), result])

    def _find_thought_and_text(self) -> None:
        on, off = ({"enable_thinking": x, "thinking": x} for x in (True, False))
        prompts = [self._turn([], add_generation_prompt=True, **x) or "" for x in (on, off, {})]
        plain = self._answer(_TEXT) or ""
        if _TEXT not in plain:
            plain = prompts[-1] + _TEXT
        before, _, after = plain.partition(_TEXT)
        # A switch may also add to the question, as GLM's `/nothink` does.
        self._header = common_start(before, *(x for x in prompts if common_start(x, before)))
        thought = self._shown_thought(before, prompts[0], on) or self._mentioned_thought()
        if thought is not None and (at := self._header.find(thought.open.strip())) >= 0:
            self._header = self._header[:at]
        self._form, self._text_end = Form(thought), after
        start, end = self._after_thought(before), self._before_end(after).strip()
        # Text that comes with calls may have another marker than an answer.
        aside, found, _ = self._after_thought(self._answer(_TEXT, {}) or "").partition(_TEXT)
        others = [aside] if found and _NAMES[0] not in aside and aside != start else []
        frames = tuple(x for x in (end, *others) if any(token in x for token in self._special))
        self._form = Form(thought, None, start if start.strip() else "", frames)

    def _shown_thought(self, plain: str, prompt: str, on: dict[str, bool]) -> ThoughtForm | None:
        text = self._answer(_TEXT, thought=_THOUGHT, **on) or ""
        if not (found := regex.match(rf"(?s)(.*){_THOUGHT}(.*){_TEXT}", text)):
            return None
        before, close = found.groups()
        opening = before.removeprefix(common_start(before, self._header))
        if not opening.strip():  # The prompt always holds it.
            own = prompt.removeprefix(common_start(prompt, before))
            last = atoms(before.rstrip())[-1:]
            is_own = own.strip() and own.strip() not in close
            opening = own if is_own else "".join(last) + before[len(before.rstrip()) :]
        if not (opening.strip() and close.strip()):
            return None
        # Text may have a marker of its own, which a call after a thought lacks.
        start = plain.removeprefix(self._header)
        if atoms(close.strip())[0] not in atoms(start):
            close = close.removesuffix(start) if start.strip() else close
        elif _THOUGHT in (calling := self._answer("", {}, thought=_THOUGHT, **on) or ""):
            shared = common_start(close, calling.partition(_THOUGHT)[2])
            close = shared if shared.strip() else close
        return ThoughtForm(opening, close)

    def _mentioned_thought(self) -> ThoughtForm | None:
        for thought in known_forms.THOUGHTS:
            words = thought.open.strip(), thought.close
            if any(word in self._source for word in words) or set(words) <= set(self._special):
                return thought
        return None

    def _after_thought(self, text: str) -> str:
        """A turn without its header and its thought, which may be empty or half there."""
        text = text.removeprefix(common_start(text, self._header))
        if (thought := self._form.thought) is not None:
            for part in markers.pattern(thought.open), _THOUGHT, markers.pattern(thought.close):
                text = regex.sub(rf"\A\s*{part}\n*", "", text)
        return text

    def _before_end(self, text: str) -> str:
        return self._split_at_ends(text)[0]

    def _split_at_ends(self, text: str) -> list[str]:
        return regex.split(markers.either(map(regex.escape, self._ends)), text)

    def _renders_calls(self) -> bool:
        """Some templates join the arguments to their text, and so need them as JSON."""
        for wants_json in False, True:
            self._habits = replace(self._habits, wants_json=wants_json)
            if _NAMES[0] in (text := self._answer("", _TWO_STRINGS) or "") and _VALUES[1] in text:
                return True
        self._habits = replace(self._habits, wants_json=False)
        return False

    def _find_ends(self) -> None:
        """A turn with calls may have an end of its own, or end where a result begins."""
        one = self._answer("", _TWO_STRINGS) or ""
        tail, going_on = one.partition(_VALUES[1])[2], self._with_result() or ""
        if self._before_end(tail) != tail:
            return
        found = atoms(tail.strip())[-1:]
        if not self._text_end.strip() and going_on.startswith(one):
            found = atoms(going_on.removeprefix(one).strip())[:1]
        two = self._answer("", _TWO_STRINGS, _TWO_STRINGS) or ""
        within = two.rpartition(_NAMES[1])[0] + one.partition(_VALUES[1])[0]
        within = self._after_thought(within) + "".join(self._form.markers())
        ends = [token for token in found if token in self._special and token not in within]
        self._form = replace(self._form, ends=tuple(ends))
        self._ends += ends

    def _written(self, *arguments: Mapping[str, Any], text: str = "", thought: str = "") -> str:
        """The calls alone, as the model would write them. Empty if the template has none."""
        whole = self._after_thought(self._answer(text, *arguments, thought=thought) or "")
        whole = whole.partition(text)[2] if text else whole.removeprefix(self._form.text_start)
        if (start := whole.rfind(_NAMES[len(arguments) - 1])) < 0:
            return ""
        calls, tail = whole[:start], whole[start:]
        if (cut := self._before_end(tail)) == tail:
            return calls + tail.removesuffix(common_end(tail, self._text_end))
        # A template may add a turn of its own to every conversation.
        for added in self._split_at_ends(self._text_end)[1:]:
            cut = cut.removesuffix(added)
        return calls + cut

    def _calls(self) -> CallForm:
        one = _with_slots(self._written(_TWO_STRINGS))
        form, body = self._body(one)
        head, _, tail = one.partition(body)
        two = _with_slots(self._written(_TWO_STRINGS, _TWO_STRINGS))
        bodies = regex.split(regex.sub(r"\b\d+\b", r"\\d+", regex.escape(body)), two)
        between = bodies[1] if len(bodies) == 3 else None
        others = (
            _with_slots(self._written(_TWO_STRINGS, **given)).partition(body)
            for given in ({"text": _TEXT}, {"thought": _THOUGHT})
        )
        heads = {x[0].strip() for x in others if x[1] and _THOUGHT not in x[0]}
        if (thought := self._form.thought) and head.startswith(thought.close):
            # That has ended an empty text, which a model does not write.
            heads, head = heads | {head}, head.removeprefix(thought.close)
        heads -= {head.strip()}
        envelope = form.envelope
        numbers = [x for x in atoms(head + (envelope.start if envelope else "")) if x.isdecimal()]
        return replace(
            form,
            head=_numbered(head),
            between=between and _numbered(between),
            tail=tail.rstrip(),
            envelope=envelope and replace(envelope, start=_numbered(envelope.start)),
            other_heads=tuple(sorted(map(_numbered, heads))),
            first_index=int(numbers[0]) if numbers else 0,
        )

    def _body(self, call: str) -> tuple[CallForm, str]:
        """How a call's body is written, and that of `call`."""
        (a, b), (x, y), blank = _KEYS, _VALUES, CallForm("", None, "")
        if found := regex.search(rf'\{{\s*"{a}":\s*"{x}",\s*"{b}":\s*"{y}"\s*\}}', call):
            envelope = _envelope(call[: found.start()], call[found.end() :])
            body = found[0].join((envelope.start, envelope.end) if envelope else ("", ""))
            return replace(blank, envelope=envelope), body
        if found := regex.search(rf"""(?<=\(){a}=(["']){x}\1,\s*{b}=\1{y}\1(?=\))""", call):
            return replace(blank, syntax="python"), found[0]
        if found := regex.search(rf"\{{{a}:\s*(\S+?){x}\1,\s*{b}:\s*\1{y}\1\}}", call):
            return replace(blank, syntax="bare", quote=found[1]), found[0]
        if not (found := regex.fullmatch(rf"(?s)(.*){a}(.*){x}(.*){b}\2{y}(.*)", call)):
            raise _Unknown
        head, middle, gap, tail = found.groups()
        before = common_end(head, gap)
        after = common_start(gap := gap.removesuffix(before), tail)
        if not all(map(str.strip, (before, middle, after))):
            raise _Unknown
        typed = {kind: self._middle(kind, tail) or middle for kind in _SAMPLES}
        typed = {kind: text for kind, text in typed.items() if text != middle}
        tags = Tags(before, middle, after, gap.removeprefix(after), typed, "CDATA" in self._source)
        body = call[len(head) - len(before) : len(call) - len(tail) + len(after)]
        return replace(blank, syntax="tags", tags=tags), body

    def _middle(self, kind: str, tail: str) -> str | None:
        """What stands between a key and a value of this type."""
        value, pattern = _SAMPLES[kind]
        text = self._written({_KEYS[0]: value}).partition(_KEYS[0])[2]
        found = regex.fullmatch(rf"(?s)(.*?)(?:{pattern}){regex.escape(tail)}", text)
        return found and found[1]

    def _proved(self, calls: CallForm) -> CallForm:
        cases: list[list[Mapping[str, Any]]] = [[_PROOF]]
        cases += [[_TWO_STRINGS, _PROOF]] * calls.is_parallel
        for case in cases:
            parser = FormParser(replace(self._form, calls=calls), _TOOLS, self._special)
            parts = parser.feed(self._written(*case), is_over=True)
            found = [(x.name, json.loads(x.arguments)) for x in parts if isinstance(x, Call)]
            if found != [*zip(_NAMES, case, strict=False)] or Text in map(type, parts):
                raise _Unknown
        return calls


def _question() -> Message:
    return {"role": "user", "content": _USER}


def _message(text: str, arguments: Sequence[Mapping[str, Any]], thought: str) -> Message:
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": given}}
        for name, call_id, given in zip(_NAMES, _IDS, arguments, strict=False)
    ]
    more = {"tool_calls": calls, "reasoning_content": thought}
    return {"role": "assistant", "content": text} | {k: v for k, v in more.items() if v}


def _with_slots(text: str) -> str:
    return regex.sub("|".join(_IDS), ID, regex.sub("|".join(_NAMES), NAME, text))


def _numbered(marker: str) -> str:
    return "".join(INDEX if atom.isdecimal() else atom for atom in atoms(marker))


def _envelope(before: str, after: str) -> Envelope | None:
    """The JSON object around the arguments, if there is one."""
    pair = r'"[^"]*"\s*:\s*(?:"[^"]*"|\d+)'
    start = regex.search(rf'\{{(?:\s*{pair},)*\s*"(?P<key>[^"]*)"\s*:\s*\Z', before)
    end = regex.match(rf"(?:,\s*{pair})*\s*\}}", after)
    if start is None or end is None:
        return None
    if start["key"] == NAME:
        return Envelope(None, None, start[0], end[0])
    if not (name := regex.search(rf'"([^"]*)"\s*:\s*"{NAME}"', start[0])):
        raise _Unknown
    return Envelope(name[1], start["key"], start[0], end[0])
