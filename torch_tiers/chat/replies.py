"""Finds the tool calls and the reasoning in what a chat model writes."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

Delta = dict[str, Any]
"""A part of a message, as OpenAI streams it."""

_NAMED = {"name": "{name}", "arguments": "{content}"}
# By words that a chat template holds: how such models write a call, as a field of transformers'
# response templates. The first that matches counts.
_CALL_FIELDS: dict[tuple[str, ...], dict[str, Any]] = {
    # Qwen3.5, Qwen3-Coder
    ("<tool_call>", "<function="): {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>]+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"(?s)<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"
        },
        "transform": {"type": "function", "function": _NAMED},
    },
    # Hermes, Qwen2.5, Qwen3, SmolLM3, Granite 4
    ("<tool_call>",): {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    # Granite 3
    ("<|tool_call|>",): {"open": "<|tool_call|>", "content": "json"},
    # Mistral, since and before its tokenizer 11
    ("[TOOL_CALLS]", "[ARGS]"): {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        "transform": {"type": "function", "function": _NAMED},
    },
    ("[TOOL_CALLS]",): {"open": "[TOOL_CALLS]", "content": "json"},
    # Llama 3.1 to 3.3
    ("<|start_header_id|>", '"parameters"'): {
        "open_pattern": r'^\s*(?=\{\s*"(?:name|type)")',
        "content": "json",
    },
}


def response_template(tokenizer: Any, tools: Sequence[Any] | None) -> dict[str, Any] | None:
    """The tokenizer's own, or with `tools` the one that its chat template shows."""
    if (own := getattr(tokenizer, "response_template", None)) is not None or not tools:
        return own
    text = tokenizer.get_chat_template(tools=tools)
    for words, field in _CALL_FIELDS.items():
        if "tools" in text and all(word in text for word in words):
            fields = {"tool_calls": field | {"repeats": True}, "content": {"content": "text"}}
            # None of the prompt is part of the answer.
            return {"start_anchor_pattern": r"\Z", "fields": fields}
    return None


def hidden_tokens(tokenizer: Any, template: dict[str, Any] | None) -> frozenset[int]:
    """The special tokens, but for those that the template looks for."""
    words = json.dumps(template, ensure_ascii=False).replace("\\", "") if template else ""
    added = tokenizer.added_tokens_decoder.items()
    return frozenset(key for key, token in added if token.special and token.content not in words)


class ReplyParser:
    """Turns pieces of text into deltas. A call that is cut off or garbled comes out as content."""

    def __init__(
        self, tokenizer: Any, template: dict[str, Any] | None, prompt: Sequence[int], tools: Any
    ) -> None:
        self._parser = None
        if template is not None:
            self._parser = tokenizer.get_response_parser(template, prefix=prompt, tools=tools)
        self._unread = ""
        """What has been fed since the last call, or since the last content."""
        self._calls = 0

    @property
    def has_calls(self) -> bool:
        return self._calls > 0

    def feed(self, text: str | None) -> list[Delta]:
        """None says that the answer is over."""
        self._unread += text or ""
        if (parser := self._parser) is not None:
            try:
                events = parser.finalize()[1] if text is None else parser.feed(text)
                return [delta for event in events for delta in self._deltas(event)]
            except ValueError:
                self._parser = None
        unread, self._unread = self._unread, ""
        return [{"content": unread}] if unread else []

    def _deltas(self, event: dict[str, Any]) -> Iterator[Delta]:
        field = event["field"]
        if event["type"] == "region_chunk" and not event["dirty"] and field != "tool_calls":
            self._unread = self._unread.partition(event["text"])[2]
            if field != "content":
                yield {"reasoning_content": event["text"]}
            elif event["text"].strip() or not self._calls:
                yield {"content": event["text"]}
        elif event["type"] == "region_close" and field == "tool_calls":
            found = event["value"] if isinstance(event["value"], list) else [event["value"]]
            functions, self._unread = list(map(_function, found)), ""
            for function in functions:
                # Mistral's template takes back only ids of nine letters and digits.
                call = {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}
                yield {"tool_calls": [{"index": self._calls, **call}]}
                self._calls += 1


def _function(call: Any) -> dict[str, str]:
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call["function"]
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("The call names no function.")
    given = call.get("arguments", call.get("parameters", {}))
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    return {"name": call["name"], "arguments": text}
