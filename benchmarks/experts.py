"""Mixtures of experts beside llama.cpp, the disk, LRU and the plan's own forecast.

    python benchmarks/experts.py [--rows resident streamed large dense] [--rounds 3] [--json]

`large` writes a random model with the blocks of Qwen3-30B-A3B: 19 GB in the cache folder.
`resident` needs llama.cpp, as llama.py does. Run `torch-tiers detect --measure` first.
"""

import argparse
import itertools
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from expert_cache import MODEL, heat, reads, routing
from harness import (
    PREFILL_TOKENS,
    PROMPT_TOKENS,
    Row,
    Watch,
    generate,
    run_side,
    serve_side,
    show,
    take_turns,
    token_ids,
)
from llama import LARGE, disk, fastest, our_decode, peer_decode, peer_file, peer_prefill
from safetensors.torch import save_file

import torch_tiers as tt
from torch_tiers import hardware
from torch_tiers._base.paths import cache_folder
from torch_tiers._base.units import MiB

CONTEXT = 128
CHATS = (
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Give me three tips for a job interview.",
    "Write a short story about a lighthouse keeper.",
    "Explain the difference between a virus and a bacterium.",
)


def prompts(name):
    if name not in (MODEL, LARGE):
        return (token_ids(PROMPT_TOKENS) + step for step in itertools.count())
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = (f"Question: {chat}\nAnswer:" for chat in itertools.cycle(CHATS))
    return (tokenizer(text, return_tensors="pt").input_ids for text in texts)


def largest_file(folder):
    """A folder that `tt.save` wrote is read in place."""
    return str(max(Path(folder).iterdir(), key=lambda path: path.stat().st_size))


def answers(name, ram_mib, tokens):
    options = {"format": "q4", "ram": ram_mib and ram_mib * MiB, "context": CONTEXT}
    planned, inputs = tt.plan(name, **options).tokens_per_s, prompts(name)
    start_bytes = hardware.restart_peak()
    model = tt.from_pretrained(name, progress=False, speculate=False, **options)
    # A random model would repeat one token, and so pick the same experts for ever.
    varied = {} if name in (MODEL, LARGE) else {"repetition_penalty": 100.0}
    for ids in inputs:
        watch = Watch(model)
        lengths = {"max_new_tokens": tokens + 1, "eos_token_id": None}
        ids = model.generate(ids, streamer=watch, do_sample=False, **lengths, **varied)
        report = tt.report(model)
        yield {
            "seconds": watch.seconds / tokens,
            "read": (report.bytes_read - watch.before) / tokens,
            "peak": (hardware.peak_resident_bytes() - start_bytes) / MiB,
            "planned": planned,
            "on_disk": report.disk_bytes,
            "ids": ids[0].tolist(),
            "path": report.notes.get("cache", {}).get("path") or largest_file(name),
        }


def lru_bytes(texts, tokens, on_disk):
    """What the better kind of LRU reads for each new token, with the same experts' share held."""
    model = tt.from_pretrained(MODEL, format="q4", progress=False)
    total = sum(weight.nbytes for weight in model.parameters() if weight.ndim == 3)
    table = model.get_input_embeddings().weight
    on_disk -= 0 if table is model.get_output_embeddings().weight else table.nbytes
    parts = [routing(model, torch.tensor([ids[:-1]]))[0] for ids in texts]
    used, ends = np.concatenate(parts), np.cumsum(list(map(len, parts)))[1:]
    share, ranks = 1 - on_disk / total, heat(used, 0.49)

    def missed(end, **how):
        return reads(used[:end], ranks[:end], share, **how) * used[:end].sum()

    counts = (
        sum(
            missed(end, across_layers=kind) - missed(end - tokens, across_layers=kind)
            for end in ends
        )
        for kind in (False, True)
    )
    return min(counts) * total / used[0].size / tokens / len(ends)


def our_prefill():
    model = tt.from_pretrained(MODEL, format="q4", progress=False)
    while True:
        start = time.perf_counter()
        generate(model, token_ids(PREFILL_TOKENS), 1)
        yield {"speed": PREFILL_TOKENS / (time.perf_counter() - start)}


def resident(rounds):
    path, past = peer_file(MODEL, "q4"), {"past": PROMPT_TOKENS}
    sides = [
        (our_decode, {"name": MODEL, "format": "q4"} | past),
        (peer_decode, {"path": path} | past),
    ]
    ours, theirs = take_turns(sides, rounds)
    rows = [Row("Granite decode", ours["speed"], "llama.cpp Q4_0", fastest(theirs), 1.1)]
    ours, theirs = take_turns([(our_prefill, {}), (peer_prefill, {"path": path})], rounds)
    return [*rows, Row("Granite prefill", ours["speed"], "llama.cpp Q4_0", fastest(theirs), 2)]


def streamed(label, name, budgets, tokens, rounds):
    # The first load converts, and that is under the budget too.
    first = run_side(answers, name=name, ram_mib=budgets[0], tokens=1)
    sides = [
        (answers, {"name": name, "ram_mib": mib, "tokens": tokens}) for mib in (None, *budgets)
    ]
    whole, *parts, limit = take_turns([*sides, (disk, {"path": first["path"]})], rounds, list)
    rate, resident_s = np.median(limit["speed"]), np.mean(whole["seconds"])
    rows = [Row(f"{label}, first load's peak", first["peak"], "MiB", budgets[0], most=1)]
    for mib, side in zip((None, *budgets), (whole, *parts), strict=True):
        title = f"{label} in {mib} MiB" if mib else label
        seconds, read = np.mean(side["seconds"]), np.mean(side["read"])
        if side["ids"] != whole["ids"]:
            raise SystemExit(f"{title} gives other tokens than the resident model.")
        rows.append(
            Row(f"{title}, plan's speed", side["planned"][0], "measured", 1 / seconds, 0.75, 1.25)
        )
        if mib is None:
            continue
        reading = f"{read / MiB:.0f} MiB at {rate / 1e9:.1f} GB/s"
        if name == LARGE:
            rows.append(Row(f"{title}, tokens/s", 1 / seconds, reading, rate / read, 0.9))
        else:
            bound_ms = 1e3 * (resident_s + read / rate)
            rows.append(
                Row(f"{title}, ms", 1e3 * seconds, f"resident + {reading}", bound_ms, most=1.15)
            )
        rows.append(Row(f"{title}, peak", max(side["peak"]), "MiB", mib, most=1))
        if name == MODEL:
            texts = [side["ids"][-1], *side["ids"]]  # The first only warms the cache.
            lru = run_side(lru_bytes, texts=texts, tokens=tokens, on_disk=side["on_disk"][-1])
            rows.append(Row(f"{title}, MiB read", read / MiB, "LRU", lru / MiB, most=1))
    return rows


def large_model():
    """12 blocks of 128 experts. All have the same experts' values, and routers of their own."""
    folder = cache_folder() / "benchmarks" / "qwen3-30b-blocks"
    if (folder / "config.json").exists():
        return str(folder)
    sizes = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4}
    sizes |= {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=12, norm_topk_prob=True, **sizes)
    with torch.device("meta"):
        shapes = transformers.Qwen3MoeForCausalLM(config).state_dict()
    folder.mkdir(parents=True, exist_ok=True)
    noise, files = torch.randn(max(t.numel() for t in shapes.values())).bfloat16(), {}
    for index, (name, tensor) in enumerate(shapes.items()):
        start = index * 4096 if tensor.numel() < 1 << 24 else 0
        values = noise[start : start + tensor.numel()].view(tensor.shape)
        scale = 1 if "embed" in name else 0.02
        files[name] = f"{index}.safetensors"
        save_file(
            {name: values * scale if values.ndim > 1 else values * 0 + 1}, folder / files[name]
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config.architectures = ["Qwen3MoeForCausalLM"]
    config.save_pretrained(folder)
    return str(folder)


ROWS = {
    "resident": resident,
    "streamed": partial(streamed, "Granite", MODEL, (512, 256), 64),
    "large": lambda rounds: streamed("Qwen3-30B's blocks", large_model(), (1024,), 32, rounds),
    "dense": partial(streamed, "Dense 1.7B", LARGE, (512,), 12),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    show([row for name in arguments.rows for row in ROWS[name](arguments.rounds)], arguments.json)


if __name__ == "__main__":
    serve_side(globals())
    main()
