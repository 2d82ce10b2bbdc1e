"""Seconds from the start of `torch-tiers run` to its first token, beside the imports it needs.

    python benchmarks/starting.py [--model NAME] [--rounds 5] [--json]

Each side is a new process, and they take turns after a round that fills the caches. The silent hub
is a port on this machine that accepts connections and answers none.
"""

import argparse
import compileall
import importlib.util
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

IMPORTS = "import torch; from transformers import LlamaForCausalLM; print(flush=True); input()"


def first_output(arguments, environment):
    """The seconds until a process writes, on the clock and of its CPU time."""
    start = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, *arguments], env=os.environ | environment, **pipes) as child:
        if not child.stdout.read(1):
            raise subprocess.CalledProcessError(child.wait(), arguments)
        seconds = {"clock": time.perf_counter() - start, "cpu": sum(child.cpu_times()[:2])}
        child.kill()
    return seconds


def spread(values):
    return f"{statistics.median(values):5.2f} ({min(values):.2f} to {max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    package = Path(importlib.util.find_spec("torch_tiers").origin).parent
    compileall.compile_dir(package, quiet=1)  # As in an install.
    run = ["-m", "torch_tiers", "run", arguments.model, "-q", "-p", "Why is the sky blue?"]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        sides = {
            "imports": (["-c", IMPORTS], {}),
            "run": (run, {}),
            "run, silent hub": (run, {"HF_ENDPOINT": address, "no_proxy": "127.0.0.1"}),
        }
        first_output(*sides["run"])
        rounds = [{k: first_output(*v) for k, v in sides.items()} for _ in range(arguments.rounds)]
    if arguments.json:
        return print(json.dumps(rounds, indent=2))
    print(f"{'Seconds: median (least to most)':32}{'on the clock':26}of CPU time")
    rows = {name: (name, None) for name in sides}
    rows |= {
        "run, less imports": ("run", "imports"),
        "silent hub, less run": ("run, silent hub", "run"),
    }
    for title, (side, less) in rows.items():
        cells = (
            spread([each[side][kind] - (each[less][kind] if less else 0) for each in rounds])
            for kind in ("clock", "cpu")
        )
        print(f"{title:32}{next(cells):26}{next(cells)}")


if __name__ == "__main__":
    main()
