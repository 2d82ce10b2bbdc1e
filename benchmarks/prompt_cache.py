"""The first token over a long prompt, timed from the request: the first time, and after a restart.

python benchmarks/prompt_cache.py [--model NAME] [--tokens 4000] [--ram SIZE] [--json]
"""

import argparse
import tempfile
import time

from harness import Row, generate, run_side, serve_side, show, token_ids

import torch_tiers as tt
from torch_tiers._base.paths import cache_folder


def first_token(name, tokens, ram, folder):
    options = {"format": "q4", "ram": ram, "context": tokens + 8, "progress": False}
    model = tt.from_pretrained(name, prompt_cache=folder, **options)
    start = time.perf_counter()
    seconds = generate(model, token_ids(tokens), 1).marks[1][0] - start
    return {"seconds": seconds, **tt.report(model).notes["engine"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--ram")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    options = {"name": arguments.model, "tokens": arguments.tokens, "ram": arguments.ram}
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        first, again = (run_side(first_token, folder=folder, **options) for _ in range(2))
    if again["loaded_tokens"] != arguments.tokens - 1:
        raise SystemExit(f"The second process did not find the prompt: {again}")
    row = Row("Seconds after a restart", again["seconds"], "at first", first["seconds"], most=0.05)
    show([row], arguments.json)


if __name__ == "__main__":
    serve_side(globals())
    main()
