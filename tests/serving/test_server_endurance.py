"""The command under many requests, huge ones and long turns."""

import copy
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from bad_requests import ASK, BAD, CHAT, meeting, saying
from servers import exchange, save_tiny, send, server_process, serving
from test_retrieval import save_encoders

import torch_tiers as tt

FUNCTION = {"name": "f", "parameters": {"properties": {"a": {"type": "boolean"}}}, "strict": True}
TREE = {"type": "object", "properties": {"left": {"$ref": "#"}, "right": {"$ref": "#"}}}
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
TURNS = [*CHAT, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "2"}]
BLOCKS = [
    {"type": "tool_result", "tool_use_id": "1", "content": "2"},
    {"type": "text", "text": "a"},
]
SHORT = {"max_tokens": 4}
GOOD = [
    ("/v1/chat/completions", ASK | SHORT | {"n": 2, "logprobs": True, "top_logprobs": 2}),
    ("/v1/chat/completions", meeting(TREE) | {"logit_bias": {"9": 2}, "stop": ["x"]}),
    (
        "/v1/chat/completions",
        SHORT | {"messages": TURNS, "tools": [{"type": "function", "function": FUNCTION}]},
    ),
    ("/v1/completions", SHORT | {"prompt": ["One", [5, 6, 7]], "echo": True, "logprobs": 1}),
    ("/v1/completions", SHORT | {"prompt": "a", "grammar": "root ::= [a-c]+", "seed": 1}),
    (
        "/v1/responses",
        {"input": CHAT, "max_output_tokens": 4, "tools": [FUNCTION | {"type": "function"}]}
        | {"tool_choice": "required", "text": {"format": {"type": "json_object"}}},
    ),
    (
        "/v1/messages",
        SHORT
        | {"messages": [{"role": "user", "content": BLOCKS}], "system": "Be brief."}
        | {"tools": [{"name": "f", "input_schema": TREE}], "tool_choice": {"type": "any"}},
    ),
    ("/v1/messages/count_tokens", {"messages": CHAT}),
    ("/v1/embeddings", {"input": ["One", "Two"], "dimensions": 4}),
    ("/v1/rerank", {"query": "One", "documents": ["Two", "Three"], "top_n": 1}),
    ("/tokenize", {"prompt": "One"}),
    ("/detokenize", {"tokens": [5, 6]}),
]
ODD = [None, True, -1, 0, 2**70, 1e308, "", "\0", "#", "<|im_end|>", [], [[]], {}, {"type": "text"}]


def damaged(body, choices):
    """With one value, at any depth, replaced by an odd one."""
    holder = body = copy.deepcopy(body)
    while True:
        key = choices.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], (dict, list)) and holder[key] and choices.random() < 0.8):
            holder[key] = choices.choice(ODD)
            return body
        holder = holder[key]


def timeless(answer):
    """Without what differs between two answers to one request."""
    if isinstance(answer, dict):
        own = answer.keys() - {"id", "call_id", "created", "created_at", "usage"}
        return {key: timeless(answer[key]) for key in own}
    return [*map(timeless, answer)] if isinstance(answer, list) else answer


def send_slowly(client, path, body):
    data = json.dumps(body).encode()
    with send(client, data[:3], path, **{"Content-Length": str(len(data))}) as connection:
        for start in range(3, len(data), 40):
            time.sleep(0.01)
            connection.send(data[start : start + 40])
        return json.loads(connection.getresponse().read())


def one_request(client, expected, number):
    choices = random.Random(number)
    kind = choices.choices(
        ["good", "slow", "damaged", "bad", "huge", "dropped", "cut"], [5, 1, 7, 3, 1, 2, 1]
    )[0]
    path, body = GOOD[index := choices.randrange(len(GOOD))]
    if kind == "good":
        assert timeless(exchange(client, body, path)[1]) == expected[index]
    elif kind == "slow":
        assert timeless(send_slowly(client, path, body)) == expected[index]
    elif kind == "damaged":
        status, answer = exchange(client, odd := damaged(body, choices), path)
        assert status in (200, 400, 404), (path, odd, answer)
    elif kind == "bad":
        body, status, _ = choices.choice(
            [each for each in BAD if each[1] != 413 and "holds" not in each[2]]
        )
        assert exchange(client, body)[0] == status
    elif kind == "huge":
        body = choices.choice(
            [saying("ab " * 400_000), saying("a" * 2_200_000), {"a": [{}] * 99_999}]
        )
        assert exchange(client, body, path)[0] in (400, 413, 429)
    elif kind == "dropped":
        with send(client, ASK | {"max_tokens": 200, "stream": number % 2 == 0}) as connection:
            connection.getresponse().read(400) if number % 2 == 0 else time.sleep(0.02)
    else:
        with send(client, b'{"mess', path, **{"Content-Length": "99"}):
            pass


@pytest.mark.slow
def test_1000_requests_good_bad_and_dropped_leave_nothing_behind(tmp_path):
    embedder, reranker = save_encoders(tmp_path)
    folder = save_tiny(tmp_path / "llm", max_position_embeddings=512)
    flags = ["--format", "int8", "--dtype", "float32", "--name", "tiny", "--ram", "128MiB"]
    flags += ["--embedding", embedder, "--reranker", reranker, "--temperature", 0]
    with (
        (tmp_path / "log").open("w") as log,
        server_process(folder, *flags, "--quiet", stderr=log) as (client, process, summary),
    ):
        firsts = [exchange(client, body, path) for path, body in GOOD]
        assert [status for status, _ in firsts] == [200] * len(GOOD), firsts
        expected, server = [timeless(answer) for _, answer in firsts], psutil.Process(process.pid)

        def held_after(numbers):
            with ThreadPoolExecutor(6) as pool:
                list(pool.map(lambda number: one_request(client, expected, number), numbers))
            assert exchange(client, ASK)[0] == 200
            return server.memory_info().rss / 2**20, server.num_threads(), server.num_fds()

        before, after = held_after(range(400)), held_after(range(400, 1000))
    print("MiB, threads and files:", before, after, summary)
    assert after[0] < before[0] + 8 and after[1] <= before[1] and after[2] <= before[2] + 2
    assert summary["peak_bytes"] <= summary["ram_budget_bytes"]
    assert (tmp_path / "log").read_text() == ""


@pytest.mark.slow
def test_a_message_of_a_megabyte_is_refused_within_a_small_budget(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = save_tiny(
        tmp_path,
        max_position_embeddings=32768,
        vocab_size=49152,
        hidden_size=1024,
        intermediate_size=2048,
    )
    tt.load_tokenizer(name).save_pretrained(folder)
    flags = ["--format", "q4", "--name", "tiny", "--ram", "128MiB", "--context", 32768]
    flags += ["--batch", 1]
    with server_process(folder, *flags) as (client, _, summary):
        assert exchange(client, ASK)[0] == 200
        for word in "some words ", "x", "-", " ":
            status, answer = exchange(client, saying(word * (1_100_000 // len(word))))
            assert (status, answer["error"]["param"]) == (400, "messages")
    print(summary)
    assert summary["peak_bytes"] <= summary["ram_budget_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_an_agents_second_turn_computes_only_what_is_new(tmp_path, name):
    tokenizer = tt.load_tokenizer("HuggingFaceTB/SmolLM3-3B")
    sizes = {"max_position_embeddings": 8192, "vocab_size": len(tokenizer)}
    folder = save_tiny(tmp_path, name, eos_token_id=tokenizer.eos_token_id, **sizes)
    model = tt.from_pretrained(folder, format="int8", context=8192)
    tools = [
        {
            "type": "function",
            "function": {"name": f"tool_{n}", "description": "It looks a fact up. " * 12},
        }
        for n in range(50)
    ]
    (opening,) = tokenizer.encode("<think>")
    with serving(model, tokenizer, context=8192) as client:
        ask = {"model": "tiny", "tools": tools, "max_tokens": 100}
        first = client.chat.completions.create(**ask, messages=CHAT, logit_bias={opening: 100})
        turns = [
            {"role": "assistant", "content": "Left."},
            {"role": "user", "content": "And then?"},
        ]
        second = client.chat.completions.create(**ask | {"max_tokens": 1}, messages=CHAT + turns)
    reused = second.usage.prompt_tokens_details.cached_tokens
    print(f"It reused {reused} of {second.usage.prompt_tokens}, after {first.usage.prompt_tokens}.")
    assert first.choices[0].message.reasoning_content and first.usage.prompt_tokens > 4000
    # A recurrent layer goes on from the end of the last message, before the assistant's opening.
    assert first.usage.prompt_tokens - reused <= (0 if name == "llama" else 8)
