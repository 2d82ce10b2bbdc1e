"""Decoding while another program keeps a core busy, against decoding alone.

python benchmarks/busy_core.py [--json]
"""

import argparse
import statistics
import subprocess
import sys
from contextlib import closing, contextmanager

from harness import PROMPT_TOKENS, Row, Side, decode, serve_side, show, token_ids

import torch_tiers as tt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def speeds(tokens):
    model = tt.from_pretrained(MODEL, format="q4", progress=False)
    while True:
        yield decode(model, token_ids(PROMPT_TOKENS), tokens)


@contextmanager
def busy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as program:
        try:
            yield
        finally:
            program.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments, alone, beside = parser.parse_args(), [], []
    with closing(Side(speeds, tokens=128)) as side:
        side()
        for _ in range(arguments.rounds):
            alone.append(side())
            with busy_core():
                beside.append(side())
    alone, beside = statistics.median(alone), statistics.median(beside)
    show([Row("135M decode, one core busy", beside, "alone", alone, least=0.4)], arguments.json)


if __name__ == "__main__":
    serve_side(globals())
    main()
