"""Puts a conversation's messages in the shape that one chat template can show."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torch_tiers.chat.calls import Tools
from torch_tiers.chat.forms import CallForm

Message = dict[str, Any]
# Templates differ in which of these they read.
_THOUGHT_KEYS = "reasoning_content", "thinking", "reasoning"


@dataclass(frozen=True)
class Habits:
    """What a template does with the parts of a conversation."""

    shows_tools: bool = True
    shows_calls: bool = True
    shows_results: bool = True
    wants_json: bool = False
    """Whether it takes a call's arguments as text."""
    needs_thought: bool = False
    """Whether it refuses an answer without one, even an empty one."""


def arranged(messages: Sequence[Message], habits: Habits, form: CallForm | None) -> list[Message]:
    """Whatever the template would leave out becomes text, in the model's `form`."""
    if form is not None and not form.is_parallel:
        messages = list(_one_call_a_turn(messages))
    names, result = dict[Any, str](), []
    for given in messages:
        message = {key: value for key, value in given.items() if value is not None}
        message.setdefault("content", "")
        calls = message.pop("tool_calls", None) or []
        names |= {call.get("id"): call["function"]["name"] for call in calls}
        if message["role"] == "tool":
            if message.get("tool_call_id") in names:
                message.setdefault("name", names[message.get("tool_call_id")])
            message["role"] = "tool" if habits.shows_results else "user"
        thought = message.pop("reasoning_content", "")
        if thought or (habits.needs_thought and message["role"] == "assistant"):
            message |= dict.fromkeys(_THOUGHT_KEYS, thought)
        if calls and form is not None and not habits.shows_calls:
            message["content"] = "\n".join(filter(None, [message["content"], form.write(calls)]))
        elif calls:
            message["tool_calls"] = [_call(call, habits.wants_json) for call in calls]
        result.append(message)
    return result


def with_tools(messages: Sequence[Message], tools: Tools, form: CallForm) -> list[Message]:
    """For a template that shows calls, and leaves it to a system message to list the tools."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    call = {"id": "call00000", "function": {"name": "name", "arguments": {"key": "value"}}}
    text = f"You can call these tools:\n{listed}\n\nWrite a call as:\n{form.write([call])}"
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def with_all_fields(tool: Mapping[str, Any]) -> Message:
    """OpenAI requires only a name, but some templates fail on what is left out."""
    function = {"description": "", "parameters": {}, **tool["function"]}
    function["parameters"] = {"type": "object", "properties": {}, **function["parameters"]}
    return {**tool, "function": function}


def _call(call: Message, wants_json: bool) -> Message:
    function = call["function"]
    if wants_json:
        function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    return call | {"type": "function", "function": function}


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call is followed by its result, which has its id or else is the next."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls") or ()) < 2:
            yield message
            continue
        results = list(takewhile(lambda each: each["role"] == "tool", messages[at:]))
        at += len(results)
        order = {call.get("id"): index for index, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        for index, call in enumerate(calls):
            yield ({"role": "assistant"} if index else message) | {"tool_calls": [call]}
            yield from results[index : index + 1 if index + 1 < len(calls) else None]
