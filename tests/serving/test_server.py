"""OpenAI's own client, against a tiny streamed model on loopback."""

import gc
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from unittest import mock

import openai
import pytest
import torch
from bad_requests import ASK, BAD, CHAT, meeting, saying
from servers import anthropic_client, exchange, generated, save_tiny, send, serving, with_command

import torch_tiers as tt
from torch_tiers.chat.reply import Reply
from torch_tiers.cli import main
from torch_tiers.engine.engine import Engine
from torch_tiers.engine.sampler import Sampler
from torch_tiers.engine.sampling import Sampling
from torch_tiers.engine.scheduler import Scheduler
from torch_tiers.engine.sequence import Sequence
from torch_tiers.serving.answers import Answer
from torch_tiers.serving.guard import Guard
from torch_tiers.serving.worker import Worker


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


def test_bad_requests_get_errors_in_openais_shape(client):
    for body, status, words in BAD:
        got, answer = exchange(client, body)
        assert (got, list(answer["error"])) == (status, ["message", "type", "param", "code"])
        assert words in answer["error"]["message"]
    for prompt in ("", [10**6], [-1], ["a", 1], [], ["a"] * 129):
        with pytest.raises(openai.BadRequestError):
            client.completions.create(model="tiny", prompt=prompt)
    with pytest.raises(openai.NotFoundError, match="with --embedding"):
        client.embeddings.create(model="tiny", input="a")
    with pytest.raises(openai.NotFoundError, match="This server has GET"):
        client.files.list()
    idle = {"user": "me", "typical_p": 1, "suffix": None, "functions": [], "max_tokens": 1}
    assert exchange(client, ASK | idle)[0] == 200
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**saying("a" * 256))
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    assert exchange(client, ASK, Host="elsewhere.invalid")[0] == 403
    assert exchange(client, ASK, Origin="http://elsewhere.invalid")[0] == 403


def test_a_key_is_needed_once_set_and_a_stalled_body_is_given_up(model, tokenizer):
    with serving(model, tokenizer, keys=["sesame"], body_s=0.2) as client:
        assert client.models.list().data
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="sesam").models.list()
        assert exchange(client, ASK)[0] == 401
        assert exchange(client, b"", "/health", "GET") == (200, {"status": "ok"})
        # It would hold a place in the queue for as long as its body takes.
        assert exchange(client, b"{", "/health", **{"Content-Length": "9"})[0] == 401
        headers = {"Authorization": "Bearer sesame", "Content-Length": "9"}
        assert exchange(client, b"{", **headers)[0] == 408


def test_each_of_several_keys_has_a_cache_of_its_own(model, tokenizer):
    ask = saying("A long question, which no other test asks of this model.") | {"max_tokens": 1}
    with serving(model, tokenizer, keys=["one", "two"]) as client:
        usages = [
            client.with_options(api_key=key).chat.completions.create(**ask).usage
            for key in ("one", "two", "one")
        ]
        message = anthropic_client(client, api_key="two").messages.create(**ask)
    most = usages[0].prompt_tokens - 1
    assert [each.prompt_tokens_details.cached_tokens for each in usages] == [0, 0, most]
    assert message.usage.cache_read_input_tokens == most


def test_only_the_pages_of_a_named_origin_may_call(folder):
    def ask(client):
        def headers(method, origin, **more):
            with send(client, b"", "/v1/models", method, Origin=origin, **more) as connection:
                response = connection.getresponse()
                return response.status, response.getheader("Access-Control-Allow-Origin")

        first = {"Access-Control-Request-Method": "POST"}
        first["Access-Control-Request-Headers"] = "authorization,content-type"
        return [
            headers(method, origin, **more)
            for origin in ("https://chat.invalid", "https://other.invalid")
            for method, more in (("OPTIONS", first), ("GET", {}))
        ]

    found = with_command(folder, ask, "--cors", "https://Chat.invalid:443/", "--format", "none")
    assert found == [(200, "https://chat.invalid")] * 2 + [(400, None), (403, None)]
    assert main(["serve", str(folder), "--cors", "*"]) == 1


def test_a_full_queue_is_refused_until_a_client_gives_up(model, tokenizer, monkeypatch):
    gate, jobs, add = threading.Event(), set(), Reply.add
    monkeypatch.setattr(
        Reply, "add", lambda job, *rest: (gate.wait(), jobs.add(job), add(job, *rest))[2]
    )
    with serving(model, tokenizer, batch=1, queue=1) as client:
        try:
            first = client.chat.completions.create(**ASK, stream=True)
            # No other request is sent before this one has its place, which is once it is read.
            is_read = threading.Event()
            with (
                mock.patch.object(Guard, "_check_values", lambda *_: is_read.set()),
                send(client, ASK),
            ):
                is_read.wait()
                with pytest.raises(openai.RateLimitError):
                    client.chat.completions.create(**ASK)
            while exchange(client, b"{")[0] == 429:
                time.sleep(0.01)
        finally:
            gate.set()
        assert list(first)[-1].choices[0].finish_reason == "length"
        client.chat.completions.create(**ASK)
    assert len(jobs) == 2


def test_a_fault_of_the_servers_own_is_logged(model, tokenizer, caplog):
    failing = mock.patch("torch_tiers.serving.exchange.Answer", side_effect=KeyError("odd"))
    with failing, serving(model, tokenizer) as client:
        assert exchange(client, ASK)[0] == 500
    assert "KeyError: 'odd'" in caplog.text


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
    environment = os.environ | {"TORCH_TIERS_API_KEY": "open sesame"}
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


@pytest.mark.parametrize(
    ("step", "status"), [("scheduler.Scheduler._compose", 500), ("prefixes.Prefixes.keep", 200)]
)
def test_a_failure_between_passes_does_not_end_the_server(step, status, model, tokenizer):
    with serving(model, tokenizer) as client:
        with mock.patch(f"torch_tiers.engine.{step}", side_effect=MemoryError):
            assert exchange(client, ASK)[0] == status
        assert exchange(client, ASK)[0] == 200


def test_answers_that_cannot_be_let_go_are_ended_without_a_further_request(model):
    engine, listener = Engine.of(model), mock.Mock(**{"add.return_value": False})
    scheduler = Scheduler(engine, 4)
    scheduler.waiting += [
        Sequence([token], 2, engine.sampler([token], Sampling()), listener) for token in (5, 6, 7)
    ]
    # The server stops after a few turns of its loop, and then ends what is left with a 503.
    stop = mock.Mock(**{"is_set.side_effect": [False] * 4 + [True] * 2})
    with mock.patch.object(scheduler.runners, "settle", side_effect=MemoryError):
        Worker(scheduler, 256).run(stop)
    errors = [type(call.args[0]) for call in listener.end.call_args_list]
    assert errors == [type(None), MemoryError, MemoryError]


@pytest.mark.parametrize("body", [ASK, meeting({"enum": [1]}), saying("a" * 256)])
def test_a_request_is_freed_without_the_garbage_collector(model, tokenizer, body):
    answers = weakref.WeakSet()

    def made(*given):
        answers.add(answer := Answer(*given))
        return answer

    gc.disable()
    try:
        with (
            mock.patch("torch_tiers.serving.exchange.Answer", made),
            serving(model, tokenizer) as client,
        ):
            assert exchange(client, body)[0] in (200, 400)
        assert not answers
    finally:
        gc.enable()
