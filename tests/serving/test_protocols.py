"""The real clients of each protocol, against a tiny model."""

import base64
import itertools
import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
import torch
from servers import TEMPLATE, anthropic_client, byte_tokenizer, exchange, save_tiny, send, serving

import torch_tiers as tt
from torch_tiers.chat.refusals import ChatError
from torch_tiers.chat.template import ChatTemplate
from torch_tiers.engine.sampler import Sampler
from torch_tiers.engine.scheduler import Scheduler

CHAT = [{"role": "user", "content": "Hi"}]
THINKING = TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}",
)
CALL = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}


class Light(pydantic.BaseModel, extra="forbid"):
    colour: Literal["red", "green"]
    is_on: bool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny(
        tmp_path_factory.mktemp("tiny"), eos_token_id=2, max_position_embeddings=1024
    )
    options = {"offload_folder": folder / "cache", "dtype": torch.float32}
    return tt.from_pretrained(folder, format="int8", batch=4, context=1024, **options)


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer(THINKING)


@pytest.fixture(scope="module")
def client(model, tokenizer):
    with serving(model, tokenizer, context=1024) as client:
        yield client


@pytest.fixture
def script(tokenizer, monkeypatch):
    """Has every answer be this text, and gives a list of the prompts."""

    def play(text):
        tokens, prompts = tokenizer.encode(f"{text}<|im_end|>"), []
        places = itertools.cycle(range(len(tokens)))

        def choose(_, __, ___, history):
            if not (place := next(places)):
                prompts.append(tokenizer.decode(history()[0]))
            return [tokens[place]]

        monkeypatch.setattr(Sampler, "choose", choose)
        return prompts

    return play


def logprobs_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)


@pytest.mark.parametrize("rows", [512, 3])
def test_echo_gives_the_logprobs_of_the_models_forward(client, model, monkeypatch, rows):
    monkeypatch.setattr(Scheduler, "most_scored_rows", rows)
    prompts = [list(range(10, 160)), list(range(10, 17)), [40], [40, 41]]
    ask = {"model": "tiny", "prompt": prompts, "echo": True, "logprobs": 1}
    found = client.completions.create(**ask, max_tokens=1)
    for ids, choice in zip(prompts, found.choices, strict=True):
        rows = logprobs_of(model, ids)
        expected = [*rows[range(len(ids) - 1), ids[1:]].tolist(), float(rows[-1].max())]
        assert choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
        best = [max(each.values()) for each in choice.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(rows.amax(1).tolist(), abs=1e-4)
    bare = client.completions.create(**ask | {"prompt": "é a"}, max_tokens=0)
    (choice,) = bare.choices
    assert (choice.text, choice.finish_reason, bare.usage.completion_tokens) == ("é a", "length", 0)
    assert choice.logprobs.tokens == ["bytes:\\xc3", "bytes:\\xa9", " ", "a"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2]


def test_a_chats_logprobs_are_the_models_own_under_any_bias(client, model, tokenizer):
    (x,) = tokenizer.encode("x")
    ask = {"model": "tiny", "messages": CHAT, "max_tokens": 3, "logit_bias": {x: 100}}
    ask |= {"logprobs": True, "top_logprobs": 2, "temperature": 0.5}
    (choice,) = client.chat.completions.create(**ask).choices
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    rows = logprobs_of(model, [*ids, x, x])[-3:]
    assert choice.message.content == "xxx"
    for entry, row in zip(choice.logprobs.content, rows, strict=True):
        assert (entry.token, entry.bytes) == ("x", [120])
        found = [each.logprob for each in (entry, *entry.top_logprobs)]
        assert found == pytest.approx([float(row[x]), *row.topk(2).values.tolist()], abs=1e-4)
    chunks = [each.choices[0] for each in client.chat.completions.create(**ask, stream=True)]
    streamed = [entry for each in chunks if each.logprobs for entry in each.logprobs.content]
    assert streamed == choice.logprobs.content


def test_answers_end_when_their_logprobs_reach_the_limit(client, tokenizer, monkeypatch):
    monkeypatch.setattr("torch_tiers.serving.answers.MOST_ANSWER_LOGPROBS", 24)
    ask = {"model": "tiny", "messages": CHAT, "logit_bias": {tokenizer.encode("x")[0]: 100}}
    found = client.chat.completions.create(**ask, n=2, logprobs=True, top_logprobs=3).choices
    assert [(x.message.content, x.finish_reason) for x in found] == [("xxx", "length")] * 2


def test_each_of_n_choices_is_the_answer_of_its_own_seed(client):
    ask = {"model": "tiny", "max_tokens": 6, "temperature": 2}
    alone = [
        client.completions.create(**ask, prompt=prompt, seed=seed).choices[0].text
        for prompt in ("ab", "c")
        for seed in (5, 6, 7)
    ]
    ask |= {"prompt": ["ab", "c"], "seed": 5, "n": 3}
    whole, streamed = client.completions.create(**ask), [""] * 6
    for chunk in client.completions.create(**ask, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [each.text for each in whole.choices] == streamed == alone and len(set(alone)) == 6
    assert whole.usage.prompt_tokens == 3


def test_each_client_gets_a_typed_answer_from_a_model_that_knows_no_json(client):
    ask = {"model": "tiny", "temperature": 1.5}
    chat = ask | {"messages": CHAT, "reasoning_effort": "none"}
    parsed = client.chat.completions.parse(**chat, response_format=Light)
    assert type(parsed.choices[0].message.parsed) is Light
    effort = {"effort": "none"}
    response = client.responses.parse(**ask, input="Hi", text_format=Light, reasoning=effort)
    assert type(response.output_parsed) is Light
    message = anthropic_client(client).messages.parse(
        model="tiny", messages=CHAT, max_tokens=300, output_format=Light
    )
    assert type(message.parsed_output) is Light
    for own, texts in (
        ({"grammar": 'root ::= "yes" | "no"'}, ("yes", "no")),
        ({"json_schema": {"enum": [1, "a"]}}, ("1", '"a"')),
    ):
        (choice,) = client.completions.create(**ask, prompt="Hi", extra_body=own).choices
        assert choice.text in texts and choice.finish_reason == "stop"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "b"}}])
def test_a_call_that_is_demanded_is_made(client, choice):
    tools = [openai.pydantic_function_tool(Light, name=name) for name in "ab"]
    ask = {"model": "tiny", "messages": CHAT, "temperature": 1.5, "reasoning_effort": "none"}
    (made,) = client.chat.completions.parse(
        **ask, tools=tools, tool_choice=choice, parallel_tool_calls=False
    ).choices
    (call,) = made.message.tool_calls
    assert made.finish_reason == "tool_calls" and type(call.function.parsed_arguments) is Light
    assert call.function.name in ("ab" if choice == "required" else "b")


def test_a_response_streams_its_items_and_takes_them_back(client, script):
    prompts = script(f"<think>Hm.</think>Wait.{CALL}")
    ask = {"model": "tiny", "instructions": "Be brief."}
    ask["tools"] = [{"type": "function", "name": "f", "parameters": PARAMETERS, "strict": False}]
    whole = client.responses.create(**ask, input="Hi")
    with client.responses.stream(**ask, input="Hi") as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert "".join(x.delta for x in events if x.type == "response.output_text.delta") == "Wait."
    for response in whole, streamed:
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "Wait.")
        assert (call.name, json.loads(call.arguments)) == ("f", {"a": 1})
    type(whole).model_validate(whole.to_dict())
    result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": "42"}
    cut = client.responses.create(**ask, input=[*CHAT, *whole.output, result], max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert f"<think>Hm.</think>Wait.{CALL}<|im_end|>\n<|im_start|>tool\n42" in prompts[-1]
    assert "system\nBe brief." in prompts[-1]


def test_a_message_streams_its_blocks_and_takes_them_back(client, script):
    prompts, messages = script(f"<think>Hm.</think>Wait.{CALL}"), anthropic_client(client).messages
    ask = {"model": "tiny", "system": "Be brief.", "thinking": {"type": "adaptive"}}
    ask["tools"] = [{"name": "f", "input_schema": PARAMETERS}]
    whole = messages.create(**ask, messages=CHAT, max_tokens=200)
    with messages.stream(**ask, messages=CHAT, max_tokens=200) as stream:
        streamed = stream.get_final_message()
    count = messages.count_tokens(**ask, messages=CHAT).input_tokens
    for message in whole, streamed:
        thought, text, call = message.content
        assert (thought.thinking, text.text, call.name, call.input) == (
            "Hm.",
            "Wait.",
            "f",
            {"a": 1},
        )
        assert message.stop_reason == "tool_use"
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    type(whole).model_validate(whole.to_dict())
    result = {"type": "tool_result", "tool_use_id": whole.content[2].id, "content": "42"}
    turns = [{"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    cut = messages.create(**ask, messages=CHAT + turns, max_tokens=200, stop_sequences=["it"])
    assert (cut.stop_reason, cut.stop_sequence, cut.content[1].text) == (
        "stop_sequence",
        "it",
        "Wa",
    )
    assert f"<think>Hm.</think>Wait.{CALL}<|im_end|>\n<|im_start|>tool\n42" in prompts[-1]
    with pytest.raises(anthropic.BadRequestError) as caught:
        messages.create(**ask, messages=[], max_tokens=1)
    assert caught.value.body["error"]["type"] == "invalid_request_error"


def test_an_assistants_last_message_is_continued(client, script):
    prompts, begun = script(" there"), [*CHAT, {"role": "assistant", "content": "Hello"}]
    own = {"continue_final_message": True}
    chat = client.chat.completions.create(model="tiny", messages=begun, extra_body=own)
    message = anthropic_client(client).messages.create(model="tiny", messages=begun, max_tokens=9)
    assert chat.choices[0].message.content == message.content[0].text == " there"
    assert [prompt.endswith("assistant\nHello") for prompt in prompts] == [True, True]


def test_a_picture_reaches_the_template_as_bytes_and_an_address_is_refused(client, monkeypatch):
    def refuse(_, chat, __):
        raise ChatError(repr(chat.messages[0]["content"]))

    monkeypatch.setattr(ChatTemplate, "prompt", refuse)

    def errors(url, source):
        bodies = {
            "/v1/chat/completions": ("messages", {"type": "image_url", "image_url": {"url": url}}),
            "/v1/responses": ("input", {"type": "input_image", "image_url": url}),
            "/v1/messages": ("messages", {"type": "image", "source": source}),
        }
        for path, (field, part) in bodies.items():
            status, body = exchange(client, {field: [{"role": "user", "content": [part]}]}, path)
            assert status == 400
            yield body["error"]["message"]

    data = base64.b64encode(b"file").decode()
    found = errors(f"data:image/png;base64,{data}", {"type": "base64", "data": data})
    assert list(found) == ["[b'file']"] * 3
    url = f"{client.base_url}cat.png"
    assert all("base64" in each for each in errors(url, {"type": "url", "url": url}))


def test_tokens_are_those_of_the_tokenizer(client, tokenizer):
    ids = tokenizer.encode("é <|im_end|>")
    for field in "prompt", "content":
        assert exchange(client, {field: "é <|im_end|>"}, "/tokenize")[1]["tokens"] == ids
    assert exchange(client, {"tokens": ids}, "/detokenize")[1]["content"] == "é <|im_end|>"
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert exchange(client, {"messages": CHAT}, "/tokenize")[1]["tokens"] == chat
    with send(client, b"", "/health", "GET") as connection:
        assert connection.getresponse().status == 200
