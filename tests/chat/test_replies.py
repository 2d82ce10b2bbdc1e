"""Thoughts, text, stop strings and tool calls, from tokens that arrive one at a time."""

import json
import random

import pytest
from answers_read import (
    TOOLS,
    assistant,
    chatml,
    events_of,
    joined,
    prompt_of,
    read,
    template_of,
    text_of,
)
from servers import byte_tokenizer

from torch_tiers.chat.events import Call, End, Text, Thought
from torch_tiers.chat.prompt import text_prompt
from torch_tiers.chat.refusals import ChatError
from torch_tiers.chat.values import DEEPEST, Garbled, whole_value

THINK = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
EACH = THINK + "{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}@{% endfor %}"
PAIRS = "{% for k, v in f.arguments.items() %}@{% endfor %}"
RAW = "{{ v if v is string else v | tojson }}"
SPECIAL = (
    "<|call|> <|channel|> <|message|> <|end|> <|start|> <|q|> [TOOL_CALLS] [ARGS] <|tool_call|>"
)
CALLS = {
    "envelope": "<tool_call>{{ f | tojson }}</tool_call>",
    "named": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "tags": "<tool_call>{{ f.name }}"
    + PAIRS.replace("@", "<arg_key>{{ k }}</arg_key><arg_value>" + RAW + "</arg_value>")
    + "</tool_call>",
    "typed tags": '<use name="{{ f.name }}" n="{{ loop.index }}">'
    + PAIRS.replace("@", '<p k="{{ k }}" text="{{ v is string }}">' + RAW + "</p>")
    + "</use>",
    "python": "<run>{{ f.name }}("
    + PAIRS.replace("@", "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}")
    + ")</run>",
    "bare": "<do>{{ f.name }}{{ '{' }}"
    + PAIRS.replace(
        "@",
        "{{ k }}:{{ '<|q|>' + v + '<|q|>' if v is string else v | tojson }}"
        "{{ ',' if not loop.last }}",
    )
    + "}</do>",
}
CHANNELS = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
    "{% endif %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions."
    "{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
    "<|channel|>final<|message|>{{ m.content }}<|im_end|>{% endif %}{% else %}<|message|>"
    "{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
CALL = '{"name": "get_weather", "arguments": {"days": 1}}'
TAGGED = f"<tool_call>{CALL}</tool_call>"
FOUND = "get_weather", {"days": 1}
XML = "<tool_call><function=get_weather>\n<parameter=days>\n1\n</parameter></function></tool_call>"


def showing(kind):
    return template_of(chatml(EACH.replace("@", CALLS[kind])), SPECIAL.split())


def mentioning(words):
    before = "{{ tools | tojson }}{# " + words + " #}"
    return template_of(chatml("{{ m.content }}", before), SPECIAL.split())


def rendered(template, message):
    text = template.tokenizer.apply_chat_template([message], tokenize=False)
    return text.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>\n")


@pytest.mark.parametrize(
    ("written", "stops", "expected", "stop"),
    [
        ("a東<pad>京", [], ["a", "東", "京"], None),
        ("a END b", ["END", "x"], ["a", " "], "END"),
        ("aENo EN", ["END"], ["a", "ENo", " ", "EN"], None),
        ("aaab", ["aab"], ["a"], "aab"),
        ("a<pad>b", ["<pad>"], ["a"], "<pad>"),
        ("a<pad>c<pad>b", ["<pad>b"], ["a", "c"], "<pad>b"),
    ],
)
def test_text_is_given_out_once_it_is_certain(written, stops, expected, stop):
    events = events_of(text_prompt(byte_tokenizer(), "Go"), written, stops=stops)
    assert events == [*map(Text, expected), End("stop", stop=stop)]


@pytest.mark.parametrize(
    ("words", "written", "text", "count"),
    [
        ("<tool_call>", "Sure." + f"<tool_call>\n{CALL}\n</tool_call>\n" * 2, "Sure.", 2),
        ("<tool_call> <function=", XML, "", 1),
        ("<|tool_call|>", f"<|tool_call|>[{CALL}, {CALL}]", "", 2),
        ("<|tool_call|>", '<tool_call>[{"arguments": {"days": 1}, "name": "get_weather"}]', "", 1),
        ("[TOOL_CALLS]", f"[TOOL_CALLS] [{CALL}]", "", 1),
        ("[TOOL_CALLS] [ARGS]", '[TOOL_CALLS]get_weather[ARGS]{"days": 1}' * 2, "", 2),
        ("[TOOL_CALLS] [ARGS]", '[TOOL_CALLS]get_weather[CALL_ID]a1[ARGS]{"days": 1}' * 2, "", 2),
        ('<|start_header_id|> "parameters"', CALL.replace("arguments", "parameters"), "", 1),
    ],
)
def test_calls_are_found_in_the_form_that_a_template_mentions(words, written, text, count):
    prompt = prompt_of(template := mentioning(words))
    assert read(prompt, written) == ("", text, [FOUND] * count)
    for plain in "It is {2} <b>.", '{"name": "Ann", "parameters": {}}':
        assert read(prompt, plain) == ("", plain, [])
    # Its next turn shows the call, though the template renders only `content`.
    shown = text_of(prompt_of(template, assistant([FOUND])))
    assert read(prompt, shown.split("assistant\n")[1].partition("<|im_end|>")[0])[2] == [FOUND]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("<think>\nHm.\n</think>\n\nNo.", ("Hm.", "No.", [])),
        (f"<think>Or {TAGGED}?</think>No.", (f"Or {TAGGED}?", "No.", [])),
        ("<think>Cut o", ("Cut o", "", [])),
        ("Write <think>, and then </think>.", ("", "Write <think>, and then </think>.", [])),
        (f"{TAGGED}\nI removed 3 of 12 files", ("", "I removed 3 of 12 files", [FOUND])),
        (f"<tool_call>{CALL}</tool_", ("", "", [FOUND])),
        (f'{TAGGED}<tool_call>{{"name": "ge', ("", '<tool_call>{"name": "ge', [FOUND])),
        (
            f"<tool_call>{{oops}}</tool_call>{TAGGED}",
            ("", "<tool_call>{oops}</tool_call>", [FOUND]),
        ),
    ],
)
def test_only_the_calls_that_were_made_are_calls(written, expected):
    assert read(prompt_of(showing("envelope")), written) == expected


@pytest.mark.parametrize(
    "call", ['{"name": "ad', "{oops}</tool_call> More.", "[1]</tool_call>", '{"name": "a", "b": 1}']
)
def test_a_garbled_call_is_not_lost(call):
    written = f"So <tool_call>{call}"
    assert read(prompt_of(showing("envelope")), written) == ("", written, [])


def test_a_call_without_a_name_goes_only_to_the_one_tool_that_takes_its_arguments():
    template, written = mentioning("<|tool_call|>"), '<tool_call>[{"arguments": {"days": 1}}]'
    other = {"type": "function", "function": {"name": "ring", "parameters": {"properties": {}}}}
    assert read(prompt_of(template, tools=[other, TOOLS[0]]), written) == ("", "", [FOUND])
    for tools in TOOLS, [other]:
        assert read(prompt_of(template, tools=tools), written) == ("", written, [])


def test_each_part_is_sent_as_soon_as_it_is_certain():
    parser = prompt_of(showing("envelope")).parser()
    pieces = "<think>Hm", "</think>So", f"<tool_call>{CALL}"
    expected = [Thought("Hm")], [Text("So")], [Call("get_weather", '{"days": 1}')]
    assert tuple(map(parser.feed, pieces)) == expected


def test_an_answer_ends_after_the_calls_that_it_may_make():
    events = events_of(prompt_of(showing("envelope")), TAGGED * 2, most_calls=1)
    assert events == [Call("get_weather", '{"days": 1}'), End("tool_calls")]


def test_channels_are_read_with_the_tools_name_on_either_side():
    template = template_of(CHANNELS, SPECIAL.split())
    thought = "<|channel|>analysis<|message|>Pondering.<|end|><|start|>assistant"
    hello = f"{thought}<|channel|>final<|message|>Hello"
    assert read(prompt_of(template, tools=()), hello) == ("Pondering.", "Hello", [])
    for head in (
        " to=functions.get_weather<|channel|>commentary json",
        "<|channel|>commentary to=functions.get_weather <|constrain|>json",
    ):
        written = f'{thought}{head}<|message|>{{"days": 1}}<|call|>Invented'
        assert read(prompt_of(template), written) == ("Pondering.", "", [FOUND])
    # It shows one call a turn, and must not lose a second.
    results = [{"role": "tool", "content": f"R{x}", "tool_call_id": f"call0000{x}"} for x in (1, 0)]
    shown = text_of(prompt_of(template, assistant([FOUND, ("get-time", {})]), *results))
    assert (
        shown.rindex("get_weather")
        < shown.index("R0")
        < shown.rindex("get-time")
        < shown.index("R1")
    )


def test_a_form_that_is_not_understood_is_refused_even_if_it_has_a_known_marker():
    call = "<tool_call>{{ f.name }}" + PAIRS.replace("@", "<{{ k }}>{{ v }}</{{ k }}>")
    for template in template_of(chatml(EACH.replace("@", call))), mentioning("none"):
        with pytest.raises(ChatError, match="no known form") as raised:
            prompt_of(template)
        assert raised.value.field == "tools" and prompt_of(template, tools=()).tokens


def test_a_tokenizers_own_template_gives_the_reasoning_and_the_calls_apart():
    template = mentioning("none")
    fields = {
        "thinking": {"open": "<t>", "close": "</t>"},
        "tool_calls": {"open": "<c>", "close": "</c>", "content": "json", "repeats": True},
        "content": {},
    }
    template.tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    assert read(prompt_of(template), f"<t>Hm</t>No<c>{CALL}</c>") == ("Hm", "No", [FOUND])


BITS = (
    *("a", " ", "\n", "é東😀", '"', "'", "\\", "{", "}", "]", ",", ":", "<", "12", "true", ")"),
    *("</tool_call>", "<tool_call>", "</think>", "</use>", "</run>", "</do>", "[TOOL_CALLS]"),
)


def any_text(rng):
    return "".join(rng.choices(BITS, k=rng.randrange(6)))


def any_value(rng, depth=0):
    kind = rng.randrange(6 if depth < 3 else 4)
    if kind == 4:
        return [any_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 5:
        return {any_text(rng): any_value(rng, depth + 1) for _ in range(rng.randrange(3))}
    return any_text(rng) if kind < 2 else rng.choice([None, True, -7, 2.5e-9, 10**20])


def in_pieces(prompt, written, rng):
    parser, parts = prompt.parser(), []
    while written:
        size = rng.choice([1, 1, 2, 3, 7, 40])
        parts, written = parts + parser.feed(written[:size]), written[size:]
    return joined(parts + parser.feed("", is_over=True))


@pytest.mark.parametrize("rounds", [25, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", CALLS)
def test_fuzzed_answers_are_read_back_and_damaged_ones_alike_in_any_pieces(kind, rounds):
    rng, template = random.Random(kind), showing(kind)
    prompt = prompt_of(template)
    for _ in range(rounds):
        values = {"city": any_text(rng), "days": rng.randrange(99), "hours": [any_value(rng)]}
        calls = [
            (name, dict(rng.sample(sorted(values.items()), rng.randrange(4))))
            for name in rng.choices(["get_weather", "get-time"], k=rng.randrange(3))
        ]
        thought, text = rng.choice(["", "Hm <tool_call> so"]), rng.choice(["", "A < b, {c}"])
        written = rendered(template, assistant(calls, text, thought))
        assert in_pieces(prompt, written, rng) == (thought, text, calls), written

        # One that is cut off has some of its calls, each of them whole.
        found = in_pieces(prompt, cut := written[: rng.randrange(len(written) + 1)], rng)[2]
        assert found == calls[: len(found)], cut

        at = rng.randrange(len(written) + 1)
        damaged = written[:at] + any_text(rng) + written[at + rng.randrange(4) :]
        whole = joined(prompt.parser().feed(damaged, is_over=True))
        assert in_pieces(prompt, damaged, rng) == whole, damaged


def test_values_are_read_as_json_and_python_write_them():
    rng = random.Random(0)
    for _ in range(300):
        value = any_value(rng)
        for text in json.dumps(value), json.dumps(value, ensure_ascii=False, indent=1), repr(value):
            assert whole_value(text) == value
    for text in "[" * (DEEPEST + 2) + "]" * (DEEPEST + 2), "NaN", "1e999", '"\\ud800"', "9" * 5000:
        with pytest.raises(Garbled):
            whole_value(text)
