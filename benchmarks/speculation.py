"""Decoding with drafts, as a multiple of the same budget with `speculate=False`.

    python benchmarks/speculation.py [--rows streamed resident mixture clients] [--temperature 0.7]

Each prompt is asked once, after one other that warms the sides up, so no side has seen its answer.
The sides take turns, and must write the same tokens. Speeds are in tokens a second, from the first
token to the last.
"""

import argparse
import random
import statistics
import sys

import torch
from harness import GRANITE, Row, Watch, added_mib, run_side, serve_side, show, take_turns
from llama import LARGE, SMALL, disk
from serving import TOPICS, server, tokens_per_s

import torch_tiers as tt
from torch_tiers import hardware

BUDGET_MIB = 512
CODE = """def load_orders(path, limit=100):
    orders = []
    with open(path) as file:
        for line in file:
            name, price, count = line.strip().split(",")
            orders.append({"name": name, "total": float(price) * int(count)})
    orders.sort(key=lambda order: order["total"], reverse=True)
    return orders[:limit]"""
WARMING = "What is a good way to spend a rainy afternoon?"
TASKS = {
    "chat": ["Why is the sky blue?", "Give me three tips for a job interview."],
    "code": ["Write a Python function that merges two sorted lists."],
    "sums": ["A shop sells pens at $3 and books at $12. Ann buys 7 pens and 4 books. What is due?"],
    "edit": [f"Rename `limit` to `most`. Answer with the whole function only.\n\n{CODE}"],
    "random": [None],
}
# By task, the least multiples of greedy decoding.
LEAST = {
    "512 MiB": {"chat": 1.15, "code": 1.3, "sums": 1.6, "edit": 4},
    "512 MiB with the 135M": {"chat": 2, "code": 3, "sums": 3, "edit": 4},
    "Resident": {"chat": 0.98, "code": 1.05, "sums": 1.15, "edit": 2},
}
STREAMED = {"name": LARGE, "ram": f"{BUDGET_MIB}MiB"}
ROWS = {
    "streamed": (STREAMED, {"512 MiB": {}, "512 MiB with the 135M": {"draft": SMALL}}),
    "resident": ({"name": LARGE}, {"Resident": {}}),
    "mixture": (STREAMED | {"name": GRANITE}, {"Granite in 512 MiB": {}}),
}


def answers(name, prompts, tokens, temperature, **options):
    tokenizer, options = tt.load_tokenizer(name), options | {"format": "q4", "context": 512}
    tt.plan(name, **options)  # It imports the model's code, which is no part of a budget.
    start_bytes = hardware.restart_peak()
    model = tt.from_pretrained(name, progress=False, **options)
    for prompt in prompts:
        settings = {"do_sample": True, "temperature": temperature} if temperature else {}
        if prompt is None:  # Nothing can guess these.
            prompt, settings = WARMING, {"do_sample": True, "temperature": 100.0, "top_k": 0}
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
        )
        clock, before = Watch(model), tt.report(model).notes.get("engine", {}).get("passes", 0)
        torch.manual_seed(random.Random(prompt).getrandbits(32))
        ids = model.generate(
            **inputs, max_new_tokens=tokens, streamer=clock, **{"do_sample": False} | settings
        )
        yield {
            "ids": ids.tolist(),
            "tokens": clock.tokens,
            "seconds": clock.seconds,
            "passes": tt.report(model).notes["engine"]["passes"] - before - 1,
            "peak": added_mib(start_bytes),
            "read": tt.report(model).bytes_read - clock.before,
            "path": tt.report(model).notes["cache"]["path"],
        }


def measure(shared, ways, arguments):
    asked = [(task, prompt) for task in arguments.tasks for prompt in TASKS[task]]
    shared = shared | {"tokens": arguments.tokens, "temperature": arguments.temperature}
    shared["prompts"] = [WARMING, *(prompt for _, prompt in asked)]
    sides = [(answers, shared | own) for own in ({"speculate": False}, *ways.values())]
    if is_dense_stream := shared.items() >= STREAMED.items():
        path = run_side(answers, **shared | {"tokens": 2})["path"]
        sides.append((disk, {"path": path}))
    plain, *others = take_turns(sides, len(asked), list)
    bare = others.pop()["speed"] if is_dense_stream else None

    def total(side, key, task):
        return sum(x for x, (own, _) in zip(side[key], asked, strict=True) if own == task)

    for way, side in zip(ways, others, strict=True):
        if side["ids"] != plain["ids"]:
            sys.exit(f"{way} wrote other tokens than speculate=False.")
        for task in arguments.tasks:
            tokens, least = total(side, "tokens", task), LEAST.get(way, {}).get(task, 0.97)
            least = min(least, 1 + 0.75 * (least - 1)) if arguments.temperature else least
            label = f"{way}, {task}: {tokens / total(side, 'passes', task):.1f} tokens a pass"
            ours, theirs = (tokens / total(each, "seconds", task) for each in (side, plain))
            yield Row(label, ours, "speculate=False", theirs, least)
        if "ram" in shared:
            yield Row(f"{way}, peak MiB", max(side["peak"]), "the budget", BUDGET_MIB, most=1)
    if bare and "chat" in arguments.tasks:
        for way, side in ("Without drafts", plain), ("A chat with drafts", others[0]):
            rate = total(side, "read", "chat") / total(side, "seconds", "chat")
            yield Row(
                f"{way}, GB/s", rate / 1e9, "a bare reader", statistics.median(bare) / 1e9, 0.9
            )


def clients(flags):
    with server(LARGE, "--format", "q4", "--ram", STREAMED["ram"], *flags) as (client, _):
        for ending in "for children", "in Asia", "in art", "long ago":
            yield {"speed": tokens_per_s(client, [f"{each} {ending}" for each in TOPICS], 32)}


def eight_clients():
    flags = ["--context", "256"]
    ours, theirs = take_turns(
        [(clients, {"flags": flags + own}) for own in ([], ["--no-speculate"])], 3
    )
    yield Row("512 MiB, eight clients", ours["speed"], "--no-speculate", theirs["speed"], 0.97)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, "clients"], default=[*ROWS, "clients"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--tokens", type=int, default=96, help="at most, in each answer")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.rows:
        rows += measure(*ROWS[name], arguments) if name in ROWS else eight_clients()
    show(rows, arguments.json)


if __name__ == "__main__":
    serve_side(globals())
    main()
