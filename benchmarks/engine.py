"""The token loop: beside ik_llama.cpp, with sampling and the like, and on many prompts.

    python benchmarks/engine.py [--llama-bench PATH] [--rows peer features batch] [--rounds 9]

PATH is ik_llama.cpp's `llama-bench`, built natively. Both engines get the same Q4_0 file, which
llama.cpp's quantizer makes once, and decode 128 tokens from an empty cache, without drafts.
The sides take turns. Each figure is the median of its rounds, in tokens a second.
"""

import argparse
import random
import sys
import time

import torch
import transformers
from harness import (
    GRANITE,
    Row,
    added_mib,
    decode,
    llama_bench,
    serve_side,
    show,
    take_turns,
    token_ids,
)
from llama import SMALL, load
from serving import TOPICS, ask, server, user

import torch_tiers as tt
from torch_tiers import hardware

NEW_TOKENS, PROMPTS, BATCH_RAM_MIB = 128, 200, 512
WAYS = {
    "Sampling": {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "A logits processor": {"logits_processor": [lambda ids, scores: scores + 1]},
}


def ours(name, way=None, rank=0, **options):
    model = load(name, **options)
    if rank:
        import peft

        settings = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        with torch.inference_mode(False):
            model = peft.get_peft_model(model, settings).eval()
    while True:
        yield {"speed": decode(model, token_ids(1), NEW_TOKENS, **WAYS.get(way, {}))}


def served():
    with server(SMALL, "--format", "q4", "--no-speculate") as (client, _):
        while True:
            start = time.perf_counter()
            _, usage, first_s = ask(client, [user("Write a long essay on rain.")], NEW_TOKENS + 1)
            yield {"speed": (usage.completion_tokens - 1) / (time.perf_counter() - start - first_s)}


def many_prompts(is_padded):
    tokenizer, choices = tt.load_tokenizer(SMALL), random.Random(0)
    words = [*TOPICS, "the", "of", "and", "old", "new"]
    lengths = [round(choices.lognormvariate(3.8, 0.8)) % 400 + 4 for _ in range(PROMPTS)]
    texts = [" ".join(choices.choices(words, k=length)) for length in lengths]
    tt.plan(SMALL, format="q4")  # It imports the model's code, which is no part of a budget.
    tokenizer.padding_side, start_bytes = "left", hardware.restart_peak()
    model = load(SMALL, format="q4", ram="2GiB" if is_padded else f"{BATCH_RAM_MIB}MiB")
    settings = {"max_new_tokens": 32, "do_sample": False}
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    if is_padded:  # transformers' own loop, which computes the padding too.
        del model.generate
        pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    while True:
        start = time.perf_counter()
        if is_padded:
            pipeline(texts, batch_size=16, eos_token_id=None, **settings)
        else:
            model.generate_batch(tokenizer(texts)["input_ids"], **settings)
        yield {
            "speed": PROMPTS * 32 / (time.perf_counter() - start),
            "peak": added_mib(start_bytes),
        }


def peer(arguments):
    from llama_peer import gguf_file

    if arguments.llama_bench is None:
        sys.exit("The row peer needs --llama-bench.")
    for name, label, least in (SMALL, "135M", 1.25), (GRANITE, "Granite", 1.4):
        path = str(gguf_file(name, "Q4_0"))
        sides = [
            (ours, {"name": path}),
            (llama_bench, {"program": arguments.llama_bench, "path": path, "tokens": NEW_TOKENS}),
        ]
        own, theirs = take_turns(sides, arguments.rounds)
        yield Row(f"{label} decode", own["speed"], "ik_llama.cpp", theirs["speed"], least)


def features(arguments):
    plain = {"name": SMALL, "format": "q4"}
    sides = {way: (ours, plain | {"way": way}) for way in WAYS}
    sides |= {"A rank-16 LoRA": (ours, plain | {"rank": 16}), "Through the server": (served, {})}
    greedy, *others = take_turns([(ours, plain), *sides.values()], arguments.rounds)
    for label, own in zip(sides, others, strict=True):
        yield Row(
            label, own["speed"], "135M, greedy", greedy["speed"], 0.85 if "LoRA" in label else 0.9
        )


def batch(arguments):
    own, padded = take_turns([(many_prompts, {"is_padded": each}) for each in (False, True)], 1)
    yield Row(f"generate_batch, {PROMPTS} prompts", own["speed"], "pipeline", padded["speed"], 1.5)
    yield Row("Its peak, MiB", own["peak"], "the budget", BATCH_RAM_MIB, most=1)


def main():
    parts = {part.__name__: part for part in (peer, features, batch)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llama-bench", metavar="PATH")
    parser.add_argument("--rows", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    show([row for name in arguments.rows for row in parts[name](arguments)], arguments.json)


if __name__ == "__main__":
    serve_side(globals())
    main()
