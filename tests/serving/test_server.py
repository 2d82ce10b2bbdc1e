"""OpenAI's own client, against a tiny streamed model on loopback."""

import gc
import http.client
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import openai
import psutil
import pytest
import torch
from servers import generated, save_tiny, serving

import torch_tiers as tt
from torch_tiers.chat.reply import Reply
from torch_tiers.engine.sampler import Sampler

CHAT = [{"role": "user", "content": "Où est la gare?"}]
ASK = {"model": "tiny", "messages": CHAT, "max_tokens": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), hidden_size=256, intermediate_size=512)


@pytest.fixture(scope="module")
def model(folder):
    options = {"offload_folder": folder / "cache", "policy": tt.OffloadToDisk(0)}
    return tt.from_pretrained(folder, format="int8", batch=4, context=256, **options)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return tt.load_tokenizer(folder)


@pytest.fixture
def client(model, tokenizer):
    with serving(model, tokenizer) as client:
        yield client


def expected(model, tokenizer, messages=CHAT, count=12, **options):
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answer = generated(model, ids, count, **options)
    return tokenizer.decode(answer, skip_special_tokens=True), len(ids), len(answer)


def send(client, body, path="/v1/chat/completions", method="POST", **headers):
    """An open connection whose request has been sent."""
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=120)
    connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), headers)
    return closing(connection)


def exchange(*arguments, **options):
    with send(*arguments, **options) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def test_a_chat_gets_the_text_of_generate_whole_or_streamed(client, model, tokenizer):
    text, *counts = expected(model, tokenizer)
    before_bytes = tt.report(model).bytes_read
    whole = client.chat.completions.create(**ASK)
    assert tt.report(model).bytes_read - before_bytes > 12 * 2**20
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "length")
    assert [whole.usage.prompt_tokens, whole.usage.completion_tokens] == counts
    *chunks, last = client.chat.completions.create(
        **ASK, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert chunks[-1].choices[0].finish_reason == "length" and len(chunks) > 4
    assert last.usage.prompt_tokens_details.cached_tokens == counts[0] - 1
    assert [each.id for each in client.models.list()] == [client.models.retrieve("tiny").id]

    sampled = client.chat.completions.create(**ASK, temperature=2, top_p=0.9, seed=7)
    torch.manual_seed(7)
    same, *_ = expected(model, tokenizer, do_sample=True, temperature=2.0, top_p=0.9)
    assert sampled.choices[0].message.content == same != text


def test_a_completion_goes_on_from_its_prompt_until_a_stop_string(client, model, tokenizer):
    ids = tokenizer.encode("Once upon")
    text = tokenizer.decode(generated(model, ids, 16), skip_special_tokens=True)
    ask = {"model": "tiny", "max_tokens": 16}
    assert client.completions.create(**ask, prompt=ids).choices[0].text == text
    stop = next(letter for letter in text[3:] if letter.isascii())
    chunks = list(client.completions.create(**ask, prompt="Once upon", stop=stop, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_tool_call_reaches_the_client_and_its_result_the_model(client, tokenizer, monkeypatch):
    call = '<tool_call>{"name":"f","arguments":{"a":1}}</tool_call>'
    written, prompts = tokenizer.encode(f"{call}<|im_end|>"), []
    script = itertools.cycle(written)
    monkeypatch.setattr(
        Sampler, "choose", lambda _, __, ___, ids: prompts.append(ids()[0]) or [next(script)]
    )
    tools = [{"type": "function", "function": {"name": "f"}}]
    ask = {"model": "tiny", "tools": tools, "temperature": 1}
    (choice,) = client.chat.completions.create(**ask, messages=CHAT).choices
    (made,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (made.function.name, json.loads(made.function.arguments)) == ("f", {"a": 1})

    messages = [*CHAT, choice.message, {"role": "tool", "tool_call_id": made.id, "content": "42"}]
    client.chat.completions.create(**ask, messages=messages, max_tokens=1)
    assert '"arguments": {"a": 1}}</tool_call><|im_end|>\n<|im_start|>tool\n42' in (
        tokenizer.decode(prompts[-1])
    )


def saying(content):
    return ASK | {"messages": [{"role": "user", "content": content}]}


BAD = [
    (b"{", 400, "Invalid JSON"),
    (b"\xff\xfe", 400, "Invalid JSON"),
    (b"[" * 5000, 400, "Invalid JSON"),
    ([], 400, "The body"),
    (ASK | {"messages": []}, 400, "messages"),
    (ASK | {"messages": [{"role": "king"}]}, 400, "messages.0.role"),
    (ASK | {"model": "../other"}, 404, "only the model 'tiny'"),
    (ASK | {"max_tokens": 0}, 400, "max_tokens"),
    (ASK | {"temperature": float("nan")}, 400, "temperature"),
    (ASK | {"top_p": "high"}, 400, "top_p"),
    (ASK | {"seed": 2**64}, 400, "seed"),
    (ASK | {"stop": [""]}, 400, "stop.0"),
    (ASK | {"chat_template_kwargs": {"chat_template": "Hi"}}, 400, "not permitted"),
    (ASK | {"n": 2}, 400, "n can only be 1"),
    (ASK | {"tool_choice": "required"}, 400, "tool_choice"),
    (ASK | {"response_format": {"type": "json_object"}}, 400, "response_format"),
    (saying("\ud800"), 400, "Invalid JSON"),
    (saying([{"type": "image_url", "image_url": {"url": "cat.png"}}]), 400, "type text"),
    (saying("a" * 256), 400, "context holds 256"),
    (saying("a" * 100_000), 413, "limit of 72"),
]


def test_bad_requests_get_errors_in_openais_shape(client):
    for body, status, words in BAD:
        got, answer = exchange(client, body)
        assert (got, list(answer["error"])) == (status, ["message", "type", "param", "code"])
        assert words in answer["error"]["message"]
    for prompt in ("", [10**6], [-1], ["a", "b"]):
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model="tiny", prompt=prompt)
    with pytest.raises(openai.NotFoundError, match="This server has GET"):
        client.embeddings.create(model="tiny", input="a")
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**saying("a" * 256))
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    assert exchange(client, ASK, Host="elsewhere.invalid")[0] == 403
    assert exchange(client, ASK, Origin="http://elsewhere.invalid")[0] == 403


def test_a_key_is_needed_once_set_and_a_stalled_body_is_given_up(model, tokenizer):
    with serving(model, tokenizer, api_key="sesame", body_s=0.2) as client:
        assert client.models.list().data
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="sesam").models.list()
        assert exchange(client, ASK)[0] == 401
        headers = {"Authorization": "Bearer sesame", "Content-Length": "9"}
        assert exchange(client, b"{", **headers)[0] == 408


def test_a_full_queue_is_refused_until_a_client_gives_up(model, tokenizer, monkeypatch):
    gate, jobs, add = threading.Event(), set(), Reply.add
    monkeypatch.setattr(
        Reply, "add", lambda job, *rest: (gate.wait(), jobs.add(job), add(job, *rest))[2]
    )
    with serving(model, tokenizer, batch=1, queue=1) as client:
        try:
            first, second = (client.chat.completions.create(**ASK, stream=True) for _ in range(2))
            with pytest.raises(openai.RateLimitError):
                client.chat.completions.create(**ASK)
            second.close()
            while exchange(client, b"{")[0] == 429:
                time.sleep(0.01)
        finally:
            gate.set()
        assert list(first)[-1].choices[0].finish_reason == "length"
        client.chat.completions.create(**ASK)
    assert len(jobs) == 2


def test_a_failed_pass_is_an_error_for_its_client_only(client, model):
    with model.register_forward_pre_hook(lambda *_: 1 / 0):
        with pytest.raises(openai.InternalServerError):
            client.chat.completions.create(**ASK)
        with pytest.raises(openai.APIError, match="The model failed"):
            list(client.chat.completions.create(**ASK, stream=True))
    assert client.chat.completions.create(**ASK).usage.completion_tokens == 12


@pytest.mark.slow
def test_the_command_serves_until_it_is_told_to_stop(folder, model, tokenizer):
    flags = ["--format", "int8", "--port", "0", "--name", "tiny", "--context", "256", "--json"]
    command = [sys.executable, "-m", "torch_tiers", "serve", folder, *flags, "--system", "Be kind."]
    environment = os.environ | {"TORCH_TIERS_API_KEY": "sesame"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            assert url.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=url, api_key="sesame") as client:
                answer = client.chat.completions.create(**ASK).choices[0].message.content
                assert exchange(client, ASK)[0] == 401
        finally:
            process.send_signal(signal.SIGTERM)
        summary = json.loads(process.stdout.read())
    assert process.returncode == 0 and 0 < summary["peak_bytes"] <= summary["ram_budget_bytes"]
    assert (
        answer == expected(model, tokenizer, [{"role": "system", "content": "Be kind."}, *CHAT])[0]
    )


@pytest.mark.slow
def test_500_requests_good_bad_and_dropped_leave_nothing_behind(client, model, tokenizer, caplog):
    asks = [saying("Hello " * count) | {"max_tokens": 4} for count in range(1, 9)]
    texts = [expected(model, tokenizer, ask["messages"], 4)[0] for ask in asks]

    def one(number):
        choices = random.Random(number)
        kind, index = choices.choice("ggggbbbdh"), choices.randrange(len(asks))
        if kind == "g":
            assert (
                exchange(client, asks[index])[1]["choices"][0]["message"]["content"] == texts[index]
            )
        elif kind == "b":
            body, status, _ = choices.choice(BAD)
            assert exchange(client, body)[0] == status
        elif kind == "d":
            with send(client, ASK | {"max_tokens": 200, "stream": number % 2 == 0}) as connection:
                connection.getresponse().read(400) if number % 2 == 0 else time.sleep(0.02)
        else:
            with send(client, b'{"mess', **{"Content-Length": "99"}):
                pass

    def held_after(numbers):
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(one, numbers))
        client.chat.completions.create(**ASK)
        gc.collect()
        process = psutil.Process()
        jobs = sum(type(each) is Reply for each in gc.get_objects())
        return process.memory_info().rss / 2**20, process.num_threads(), process.num_fds(), jobs

    before, after = held_after(range(100)), held_after(range(100, 500))
    print("MiB, threads, files and jobs:", before, after)
    assert after[0] < before[0] + 8 and after[1] <= before[1] and after[2] <= before[2] + 1
    assert after[3] <= 4 and not [each for each in caplog.records if each.levelname == "ERROR"]


@pytest.mark.parametrize(
    ("step", "status"), [("scheduler.Scheduler._compose", 500), ("prefixes.Prefixes.keep", 200)]
)
def test_a_failure_between_passes_does_not_end_the_server(step, status, model, tokenizer):
    with serving(model, tokenizer) as client:
        with mock.patch(f"torch_tiers.engine.{step}", side_effect=MemoryError):
            assert exchange(client, ASK)[0] == status
        assert exchange(client, ASK)[0] == 200
