"""Decode and prefill against another version of the package, taking turns.

OMP_PROC_BIND=true python benchmarks/regression.py OTHER_VENV/bin/python [--json]
"""

import argparse

from harness import PROMPT_TOKENS, Row, decode, prefill, serve_side, show, take_turns, token_ids

import torch_tiers as tt

CASES = {
    "135M": ("HuggingFaceTB/SmolLM2-135M-Instruct", None, 64),
    "1.7B": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", None, 16),
    "1.7B in 512 MiB": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "512MiB", 6),
}


def speeds(name, ram, tokens):
    model = tt.from_pretrained(name, format="q4", ram=ram, context=256, progress=False)
    while True:
        decoded = decode(model, token_ids(PROMPT_TOKENS), tokens)
        yield {"decode": decoded, "prefill": prefill(model, 128)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="an interpreter that has the other version")
    parser.add_argument("--rounds", type=int, default=61)
    parser.add_argument("--json", action="store_true")
    arguments, rows = parser.parse_args(), []
    for case, (name, ram, tokens) in CASES.items():
        options = {"name": name, "ram": ram, "tokens": tokens}
        sides = [(speeds, options), (speeds, {**options, "python": arguments.python})]
        ours, theirs = take_turns(sides, arguments.rounds, list)
        for job in ours:
            # The round of the median ratio, since a shared host drifts by more than is sought.
            pairs = sorted(zip(ours[job], theirs[job], strict=True), key=lambda x: x[0] / x[1])
            own, other = pairs[len(pairs) // 2]
            rows.append(Row(f"{case} {job}", own, "the other", other, least=0.97))
    show(rows, arguments.json)


if __name__ == "__main__":
    serve_side(globals())
    main()
