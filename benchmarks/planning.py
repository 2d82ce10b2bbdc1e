"""The seconds that `plan` takes for large models, against another version of the package.

python benchmarks/planning.py OTHER_VENV/bin/python [--json]
"""

import argparse
import tempfile
import time

import transformers
from harness import Row, serve_side, show, take_turns

import torch_tiers as tt

# fmt: off
SHAPES = {
    "Llama 70B": ("LlamaForCausalLM", {
        "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}),
    "Qwen3-30B-A3B": ("Qwen3MoeForCausalLM", {
        "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
        "num_experts_per_tok": 8}),
}
# fmt: on
MOST_ADDED_SECONDS = 1


def seconds_to_plan(class_name, settings, format):
    kind = getattr(transformers, class_name).config_class
    with tempfile.TemporaryDirectory() as folder:
        kind(**settings, dtype="bfloat16", architectures=[class_name]).save_pretrained(folder)
        start = time.perf_counter()
        tt.plan(folder, format=format, ram="8GiB")
        return time.perf_counter() - start


def plans():
    while True:
        yield {
            f"{name} in {format}": seconds_to_plan(*shape, format)
            for name, shape in SHAPES.items()
            for format in ("q4", "auto")
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="an interpreter that has the other version")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    sides = [(plans, {}), (plans, {"python": arguments.python})]
    ours, theirs = take_turns(sides, arguments.rounds)
    most = {name: round(1 + MOST_ADDED_SECONDS / theirs[name], 2) for name in ours}
    show([Row(k, ours[k], "the other", theirs[k], most=most[k]) for k in ours], arguments.json)


if __name__ == "__main__":
    serve_side(globals())
    main()
