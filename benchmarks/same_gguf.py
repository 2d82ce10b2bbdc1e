"""One GGUF file in torch_tiers and in llama.cpp: decoding, prefill and the bytes of the weights.

    python benchmarks/same_gguf.py [FILE] [--rounds 3] [--json]

Without a file, llama.cpp's quantizer makes SmolLM2-1.7B-Instruct in Q4_K_M, once. The sides take
turns as in llama.py, and need what that needs.
"""

import argparse
import sys
import time

from harness import (
    PREFILL_TOKENS,
    PROMPT_TOKENS,
    Row,
    generate,
    serve_side,
    show,
    take_turns,
    token_ids,
)
from llama import LARGE, describe_peer, fastest, load, our_decode, peer_decode, peer_prefill
from llama_peer import gguf_file


def our_prefill(path):
    model = load(path, context=2 * PREFILL_TOKENS)
    while True:
        start = time.perf_counter()
        generate(model, token_ids(PREFILL_TOKENS), 1)
        yield {"speed": PREFILL_TOKENS / (time.perf_counter() - start)}


def rows(path, rounds):
    sides = [
        (our_decode, {"name": path, "format": None, "past": PROMPT_TOKENS}),
        (peer_decode, {"path": path, "past": PROMPT_TOKENS}),
    ]
    ours, theirs = take_turns(sides, rounds)
    yield Row(
        "Weights, MiB", ours["bytes"] / 2**20, "llama.cpp", theirs["bytes"] / 2**20, most=1.05
    )
    yield Row("Decode", ours["speed"], "llama.cpp", fastest(theirs), 1.1)
    sides = [(side, {"path": path}) for side in (our_prefill, peer_prefill)]
    ours, theirs = take_turns(sides, rounds)
    yield Row(f"Prefill of {PREFILL_TOKENS}", ours["speed"], "llama.cpp", fastest(theirs), 1.5)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    print(describe_peer(), file=sys.stderr)
    path = arguments.file or str(gguf_file(LARGE, "Q4_K_M"))
    show(list(rows(path, max(arguments.rounds, 1))), arguments.json)


if __name__ == "__main__":
    serve_side(globals())
    main()
