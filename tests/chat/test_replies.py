"""Text, stop strings and tool calls, from tokens that arrive one at a time."""

import json

import pytest
from servers import byte_tokenizer

from torch_tiers.chat.replies import ReplyParser, hidden_tokens, response_template
from torch_tiers.chat.text import AnswerText

TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}},
    }
]
CALL = '{"name": "add", "arguments": {"a": 1}}'
XML = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"


def pieces(tokenizer, written, stops=(), template=None):
    text = AnswerText(tokenizer, hidden_tokens(tokenizer, template), stops)
    given = [text.add(token) for token in tokenizer.encode(written) if not text.has_stopped]
    return list(filter(None, [*given, text.finish()]))


def reply(words, written, own=None):
    tokenizer = byte_tokenizer(f"tools {words}", ["[TOOL_CALLS]", "[ARGS]", "<|tool_call|>"])
    tokenizer.response_template = own
    template = response_template(tokenizer, TOOLS)
    parser = ReplyParser(tokenizer, template, tokenizer.encode(f"Write {words} bot:"), TOOLS)
    texts = [*pieces(tokenizer, written, template=template), None]
    deltas = [delta for text in texts for delta in parser.feed(text)]
    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    content, reasoning = (
        "".join(delta.get(key, "") for delta in deltas) for key in ("content", "reasoning_content")
    )
    return content, reasoning, [(call["name"], json.loads(call["arguments"])) for call in calls]


@pytest.mark.parametrize(
    ("written", "stops", "expected"),
    [
        ("a東<pad>京", [], ["a", "東", "京"]),
        ("a END b", ["END", "x"], ["a", " "]),
        ("aENo EN", ["END"], ["a", "ENo", " ", "EN"]),
        ("aaab", ["aab"], ["a"]),
    ],
)
def test_text_is_given_out_once_it_is_certain(written, stops, expected):
    assert pieces(byte_tokenizer(), written, stops) == expected


@pytest.mark.parametrize(
    ("words", "written", "content", "count"),
    [
        ("<tool_call>", "Sure." + f"<tool_call>\n{CALL}\n</tool_call>\n" * 2, "Sure.", 2),
        ("<tool_call> <function=", XML, "", 1),
        ("<|tool_call|>", f"<|tool_call|>[{CALL}, {CALL}]", "", 2),
        ("[TOOL_CALLS]", f"[TOOL_CALLS] [{CALL}]", "", 1),
        ("[TOOL_CALLS] [ARGS]", '[TOOL_CALLS]add[ARGS]{"a": 1}' * 2, "", 2),
        ('<|start_header_id|> "parameters"', '{"name": "add", "parameters": {"a": 1}}', "", 1),
    ],
)
def test_calls_are_found_in_the_form_that_the_chat_template_shows(words, written, content, count):
    assert reply(words, written) == (content, "", [("add", {"a": 1})] * count)
    assert reply(words, "It is {2} <b>.") == ("It is {2} <b>.", "", [])


@pytest.mark.parametrize("call", ['{"name": "ad', "{oops}</tool_call> More.", "[1]</tool_call>"])
def test_a_garbled_call_is_not_lost(call):
    assert reply("<tool_call>", f"So <tool_call>{call}") == (f"So <tool_call>{call}", "", [])


def test_a_tokenizers_own_template_gives_the_reasoning_apart():
    fields = {"thinking": {"open": "<t>", "close": "</t>"}, "content": {}}
    assert reply("", "<t>Hm</t>No", {"start_anchor": "bot:", "fields": fields}) == ("No", "Hm", [])
