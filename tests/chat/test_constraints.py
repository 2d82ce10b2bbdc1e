"""Random walks under a grammar, whose texts the model's parser and pydantic then judge."""

import json
import random
from typing import Literal

import numpy as np
import pydantic
import pytest
from servers import byte_tokenizer
from test_published_templates import sources, template_of  # noqa: F401

from torch_tiers.chat.call_rules import Function
from torch_tiers.chat.constraints import Constraint, grammar_for
from torch_tiers.chat.events import Call, Text, Thought
from torch_tiers.chat.forms import CallForm, Envelope, Form, Tags, ThoughtForm
from torch_tiers.chat.markers import INDEX, NAME
from torch_tiers.chat.parsers import FormParser
from torch_tiers.chat.prompt import Prompt
from torch_tiers.chat.refusals import ChatError
from torch_tiers.chat.template import Chat
from torch_tiers.engine.grammar.schema import GrammarError
from torch_tiers.engine.grammar.vocabulary import Vocabulary

SPECIAL = "<think>", "</think>", "<|call|>", "<|/call|>", "<|q|>"
THOUGHT = ThoughtForm("<think>", "</think>")
USUAL = Envelope("name", "arguments", f'{{"name": "{NAME}", "arguments": ')
FORMS = {
    "json": CallForm("<tc>\n", "\n</tc>\n<tc>\n", "\n</tc>", envelope=USUAL),
    "list": CallForm("<|call|>[", ", ", "]", envelope=USUAL, other_heads=("<tc>[",)),
    "unmarked": CallForm("", None, "", envelope=USUAL),
    "numbered": CallForm(
        f"<|call|>{NAME}:{INDEX}<|q|>", f"<|/call|><|call|>{NAME}:{INDEX}<|q|>", "<|/call|>"
    ),
    "tags": CallForm(
        f"<|call|><fn={NAME}>",
        f"\n</fn><|/call|>\n<|call|><fn={NAME}>",
        "\n</fn><|/call|>",
        "tags",
        tags=Tags("\n<p=", ">\n", "\n</p>"),
    ),
    "python": CallForm(f"<|call|>[{NAME}(", f"), {NAME}(", ")]<|/call|>", "python"),
    "bare": CallForm(
        f"<|call|>call:{NAME}", f"<|/call|><|call|>call:{NAME}", "<|/call|>", "bare", quote="<|q|>"
    ),
}


class Place(pydantic.BaseModel, extra="forbid", strict=True):
    city: str
    is_near: bool = False


class Trip(pydantic.BaseModel, extra="forbid", strict=True):
    note: str = ""
    by: Literal["rail", "road"]
    days: int | None = None
    stops: list[Place]


TOOLS = [
    {
        "function": {
            "name": name,
            "description": "Goes.",
            "parameters": kind.model_json_schema(),
            "strict": True,
        }
    }
    for name, kind in (("go", Trip), ("go_to", Place))
]
FUNCTIONS = [Function.of(tool["function"]) for tool in TOOLS]
TOKENIZER = byte_tokenizer(special=SPECIAL)
END = TOKENIZER.eos_token_id
VOCABULARY = Vocabulary(TOKENIZER, [END])


def grammar_of(form=None, thinking=None, **constraint):
    prompt = Prompt([], TOKENIZER, frozenset(), form or Form(), thinking)
    return grammar_for(VOCABULARY, prompt, Constraint(**constraint))


def allowed(state):
    state.mask(logits := np.zeros(512, np.float32))
    return set(np.flatnonzero(logits == 0).tolist())


def admits(grammar, text):
    state = grammar.state()
    for token in [*TOKENIZER.encode(text), END]:
        if token not in allowed(state):
            return False
        state.add(token)
    return True


def walk(grammar, form, seed, tokenizer=TOKENIZER, ends=(END,), hidden=()):
    """Random tokens, and now and then as much of a marker as the grammar lets through."""
    words = [*form.markers(), '"', "]", "}", ")", tokenizer.decode(min(ends))]
    words = [tokenizer.encode(word, add_special_tokens=False) for word in words if word]
    state, choices, tokens, wish = grammar.state(), random.Random(seed), [], []
    while not tokens or tokens[-1] not in ends:
        wish = wish or (list(choices.choice(words)) if choices.random() < 0.6 else [])
        options = allowed(state)
        if not wish or wish[0] not in options:
            wish = [choices.choice(sorted(options))]
        state.add(wish[0])
        tokens.append(wish.pop(0))
    return tokenizer.decode([token for token in tokens[:-1] if token not in hidden])


def parts_of(form, text, start="answer"):
    return FormParser(form, TOOLS if form.calls else (), SPECIAL, start).feed(text, is_over=True)


def check_calls(parts, written):
    calls = [part for part in parts if not isinstance(part, Thought)]
    assert calls and all(isinstance(each, Call) for each in calls), written
    for call in calls:
        {"go": Trip, "go_to": Place}[call.name].model_validate_json(call.arguments)


@pytest.mark.parametrize("name", FORMS)
def test_a_demanded_call_is_parsed_and_meets_its_schema(name):
    form = Form(THOUGHT, FORMS[name])
    grammar = grammar_of(form, "optional", functions=FUNCTIONS, must_call=True)
    for seed in range(8):
        parts = parts_of(form, text := walk(grammar, form, seed))
        check_calls(parts, text)


@pytest.mark.slow
def test_published_templates_can_be_held_to_calls_and_to_a_schema(sources):  # noqa: F811
    tools, count = [tool | {"type": "function"} for tool in TOOLS], 0
    for name, source in sources.items():
        template, ends = template_of(source)
        try:
            prompt = template.prompt(Chat([{"role": "user", "content": "Hi"}], tools))
        except ChatError:
            continue
        vocabulary, count = Vocabulary(template.tokenizer, ends), count + 1
        reading = template.tokenizer, {*ends, *prompt.end_tokens}, prompt.hidden
        calling = grammar_for(vocabulary, prompt, Constraint(functions=FUNCTIONS, must_call=True))
        typed = grammar_for(vocabulary, prompt, Constraint(schema=Trip.model_json_schema()))
        for seed in range(3):
            text = walk(calling, prompt.form, seed, *reading)
            check_calls(prompt.parser().feed(text, is_over=True), (name, text))
            parts = prompt.parser().feed(walk(typed, prompt.form, seed, *reading), is_over=True)
            Trip.model_validate_json("".join(x.text for x in parts if isinstance(x, Text)))
    print(count, "templates")
    assert count >= 60


@pytest.mark.parametrize("name", FORMS)
def test_a_strict_tool_leaves_text_free_and_binds_only_calls(name):
    calls = FORMS[name]
    grammar = grammar_of(Form(calls=calls), functions=FUNCTIONS, is_parallel=False)
    right, wrong = (
        {"function": {"name": "go", "arguments": {"by": by, "stops": [{"city": "A"}]}}}
        for by in ("rail", "air")
    )
    assert admits(grammar, "Just {text} < 3.") and admits(grammar, calls.write([right]))
    assert not admits(grammar, calls.write([wrong]))
    assert not admits(grammar, calls.write([right, right]))
    if calls.marker:
        assert admits(grammar, "Wait.\n" + calls.write([right]))
        assert not admits(grammar, "Wait.\n" + calls.write([wrong]))


@pytest.mark.parametrize("thought", [THOUGHT, ThoughtForm("Thought:", "Answer:")])
def test_a_schema_applies_after_the_thinking(thought):
    form = Form(thought)
    grammar = grammar_of(form, "open", schema=Trip.model_json_schema())
    assert admits(grammar, f'No JSON {{ here.\n{thought.close}\n\n{{"by": "rail", "stops": []}}')
    assert not admits(grammar, "Only a thought.")
    for seed in range(8):
        parts = parts_of(form, walk(grammar, form, seed), "thought")
        Trip.model_validate_json("".join(x.text for x in parts if isinstance(x, Text)))


def test_a_thought_is_closed_at_its_budget():
    grammar = grammar_of(Form(THOUGHT), "optional", thought_tokens=5)
    assert admits(grammar, "<think>abcde</think>Any <|q|> text") and admits(grammar, "No thought.")
    assert not admits(grammar, "<think>abcdefg</think>Any")


def test_whitespace_is_bounded_whatever_the_schema_says():
    grammar = grammar_of(schema={"type": "array", "x-guidance": {"whitespace_pattern": " *"}})
    assert admits(grammar, json.dumps([1, {"a": [2]}], indent=4))
    assert not any(admits(grammar, f"[{blank}1]") for blank in ("  ", "\n\n", "\n" + " " * 21))


@pytest.mark.parametrize("name", ["json", "tags", "bare"])
def test_a_keyword_that_cannot_be_kept_fails_only_a_strict_tool(name):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    options = {"form": Form(calls=FORMS[name]), "must_call": True}
    with pytest.raises(GrammarError, match="uniqueItems"):
        grammar_of(functions=[Function("f", schema, is_strict=True)], **options)
    written = FORMS[name].write([{"function": {"name": "f", "arguments": {"a": [1]}}}])
    assert admits(grammar_of(functions=[Function("f", schema)], **options), written)


def random_schema(choices, depth=0):
    keys = "type properties required items anyOf allOf oneOf enum const $ref $defs multipleOf a"
    leaves = [None, True, 0, 2.5, "string", "object", "array", "#", "#/$defs/a", "a", [], {}]
    if depth > 3 or (depth and choices.random() < 0.45):
        return choices.choice(leaves)
    if depth and choices.random() < 0.2:
        return [random_schema(choices, depth + 1) for _ in range(2)]
    return {key: random_schema(choices, depth + 1) for key in choices.sample(keys.split(), 2)}


def test_any_schema_compiles_or_is_refused():
    outcomes = set()
    for seed in range(600):
        choices = random.Random(seed)
        schema = {"type": "object", "properties": {"a": random_schema(choices)}}
        function = Function("f", schema | choices.choice([{}, random_schema(choices)]), seed % 2)
        form = Form(calls=choices.choice(list(FORMS.values())))
        try:
            outcomes.add(bool(grammar_of(form, functions=[function], must_call=True)))
        except GrammarError:
            outcomes.add(False)
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["tags", "bare"])
def test_references_that_multiply_out_are_refused_at_a_limit(name):
    wide = {"anyOf": [{"type": "string"}] * 1000}
    wider = {"anyOf": [{"$ref": "#/$defs/wide"}] * 1000}
    schema = {"type": "object", "properties": {"a": wider}, "$defs": {"wide": wide}}
    with pytest.raises(GrammarError, match="20000 parts"):
        grammar_of(Form(calls=FORMS[name]), functions=[Function("f", schema)], must_call=True)


def test_definitions_count_only_for_the_arguments_that_refer_to_them():
    named = {f"p{index}": {"type": "integer"} for index in range(60)}
    shared = {"n": {"const": 7, "description": "a" * 50_000}}
    schema = {"type": "object", "properties": named | {"n": {"$ref": "#/$defs/n"}}, "$defs": shared}
    form, function = FORMS["python"], Function("f", schema, is_strict=True)
    grammar = grammar_of(Form(calls=form), functions=[function], must_call=True)
    calls = ([{"function": {"name": "f", "arguments": {"p3": 1, "n": n}}}] for n in (7, 8))
    assert [admits(grammar, form.write(each)) for each in calls] == [True, False]
