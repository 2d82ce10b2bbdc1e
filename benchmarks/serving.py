"""`torch-tiers serve` under OpenAI's client: eight clients beside one, and a second turn.

    python benchmarks/serving.py [--model NAME] [--ram 512MiB] [--json]

The server is a process of its own on loopback. A rate counts from sending the requests to the end
of the last answer, so it includes the prompts.
"""

import argparse
import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
from harness import Row, show, unbind

import torch_tiers as tt

TOPICS = "rain", "bread", "trains", "bees", "chess", "glass", "tides", "maps"


@contextmanager
def server(model, *flags):
    """Gives a client, and a dictionary that gets the server's last words."""
    command, sizes = [sys.executable, "-m", "torch_tiers", "serve", model, *flags], {}
    command += ["--name", "model", "--port", "0", "--json"]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, preexec_fn=unbind
    ) as process:
        try:
            if not (line := process.stdout.readline()):
                sys.exit(process.wait())
            yield openai.OpenAI(base_url=json.loads(line)["url"], api_key="-", max_retries=0), sizes
        finally:
            process.send_signal(signal.SIGTERM)
        sizes.update(json.loads(process.stdout.read()))


def ask(client, messages, tokens):
    """The answer, its usage, and the seconds until its first text."""
    start, first_s, text = time.perf_counter(), None, ""
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": tokens}
    for chunk in client.chat.completions.create(model="model", messages=messages, **options):
        if chunk.choices and chunk.choices[0].delta.content:
            first_s = first_s or time.perf_counter() - start
            text += chunk.choices[0].delta.content
    return text, chunk.usage, first_s


def user(text):
    return {"role": "user", "content": text}


def tokens_per_s(client, topics, tokens):
    def one(topic):
        return ask(client, [user(f"Write a long essay on {topic}.")], tokens)[1].completion_tokens

    start = time.perf_counter()
    with ThreadPoolExecutor(len(topics)) as pool:
        return sum(pool.map(one, topics)) / (time.perf_counter() - start)


def two_turns(client, tokenizer, history):
    """The seconds until the first token of each."""
    notes = " ".join(f"Note {i} is about {TOPICS[i % 8]}." for i in range(history))
    messages = [user(tokenizer.decode(tokenizer.encode(notes, verbose=False)[:history]))]
    text, _, first_s = ask(client, messages, 8)
    messages += [{"role": "assistant", "content": text}, user("What is note 3 about?")]
    _, usage, second_s = ask(client, messages, 8)
    reused = usage.prompt_tokens_details.cached_tokens
    print(f"The second turn reused {reused} of {usage.prompt_tokens} tokens.", file=sys.stderr)
    return first_s, second_s


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--ram", default="512MiB")
    parser.add_argument("--kv-format", default="int8", help="or none")
    parser.add_argument("--tokens", type=int, default=48, help="in each answer")
    parser.add_argument("--history", type=int, default=1000, help="tokens")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()

    flags = ["--format", "q4", "--ram", arguments.ram, "--context", str(arguments.history + 128)]
    flags += ["--no-speculate", "--temperature", "0"]
    flags += ["--kv-format", arguments.kv_format] * (arguments.kv_format != "none")
    tokenizer = tt.load_tokenizer(arguments.model)
    with server(arguments.model, *flags) as (client, sizes):
        tokens_per_s(client, ["warmth"], 2)
        alone = tokens_per_s(client, ["snow"], arguments.tokens)
        together = tokens_per_s(client, TOPICS, arguments.tokens)
        first_s, second_s = two_turns(client, tokenizer, arguments.history)
    peak_mib, budget_mib = (sizes[key] / 2**20 for key in ("peak_bytes", "ram_budget_bytes"))
    rows = [
        Row("Eight clients, tokens/s", together, "one client", alone, least=4),
        Row("First token of a second turn, s", second_s, "the first turn", first_s, most=0.2),
        Row("Peak memory, MiB", peak_mib, "the budget", budget_mib, most=1),
    ]
    show(rows, arguments.json)


if __name__ == "__main__":
    main()
