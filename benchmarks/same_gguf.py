"""One GGUF file in torch_tiers and in llama.cpp: decoding, prefill and the bytes of the weights.

    python benchmarks/same_gguf.py [FILE | --random IQ2_XXS] [--ik LLAMA_BENCH] [--rounds 3]

Without a file, llama.cpp's quantizer makes SmolLM2-1.7B-Instruct in Q4_K_M, once. `--random` gives
that model random blocks of a type instead, since quantizing to it takes long. It is good for
timing, and its answers are noise. `--ik` names ik_llama.cpp's `llama-bench`, which is then the
peer. The sides take turns as in llama.py, and need what that needs.
"""

import argparse
import sys
import time

from harness import (
    PREFILL_TOKENS,
    PROMPT_TOKENS,
    Row,
    generate,
    llama_bench,
    serve_side,
    show,
    take_turns,
    token_ids,
)
from llama import (
    LARGE,
    NEW_TOKENS,
    describe_peer,
    fastest,
    load,
    our_decode,
    peer_decode,
    peer_prefill,
)
from llama_peer import RANDOM_KINDS, gguf_file, random_file, weight_bytes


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


def rows_beside_ik(path, rounds, program):
    peer, name = {"program": program, "path": path}, "ik_llama.cpp"
    sides = [
        (our_decode, {"name": path, "format": None, "past": 1}),
        (llama_bench, peer | {"tokens": NEW_TOKENS}),
    ]
    ours, theirs = take_turns(sides, rounds)
    yield Row(
        "Weights, MiB", ours["bytes"] / 2**20, "The file", weight_bytes(path) / 2**20, most=1.05
    )
    yield Row("Decode", ours["speed"], name, theirs["speed"], 1)
    sides = [
        (our_prefill, {"path": path}),
        (llama_bench, peer | {"tokens": PREFILL_TOKENS, "is_prompt": True}),
    ]
    ours, theirs = take_turns(sides, rounds)
    least = 1.5 if "Q4_K_M" in path else 1
    yield Row(f"Prefill of {PREFILL_TOKENS}", ours["speed"], name, theirs["speed"], least)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?")
    parser.add_argument("--random", type=str.upper, choices=RANDOM_KINDS)
    parser.add_argument("--ik", metavar="LLAMA_BENCH")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if arguments.random:
        print(f"The weights are random blocks of {arguments.random}.", file=sys.stderr)
        path = str(random_file(LARGE, arguments.random))
    else:
        path = arguments.file or str(gguf_file(LARGE, "Q4_K_M"))
    rounds = max(arguments.rounds, 1)
    if arguments.ik:
        show(list(rows_beside_ik(path, rounds, arguments.ik)), arguments.json)
    else:
        print(describe_peer(), file=sys.stderr)
        show(list(rows(path, rounds)), arguments.json)


if __name__ == "__main__":
    serve_side(globals())
    main()
