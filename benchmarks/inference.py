"""torch_tiers beside transformers, bitsandbytes and accelerate: memory, loading and speed.

    python benchmarks/inference.py [--model NAME] [--experts] [--prefill] [--json]

Each side has a process of its own. Speeds are medians, in tokens a second.
"""

import argparse
import hashlib
import os
import tempfile
import time

import torch
import transformers
from harness import (
    PROMPT_TOKENS,
    Row,
    added_mib,
    decode,
    median,
    prefill,
    run_side,
    serve_side,
    show,
    take_turns,
    token_ids,
)

import torch_tiers as tt
from torch_tiers import hardware
from torch_tiers._base.paths import cache_folder
from torch_tiers.integrations.huggingface.source.model_source import Source

DENSE, EXPERTS = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
STORY = "Write a short story about a lighthouse keeper who finds a message in a bottle."


def story_of(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": STORY}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def ours(name, ram_mib, context, folder):
    options = {"format": "q4", "context": context, "offload_folder": folder}
    options["ram"] = ram_mib and f"{ram_mib}MiB"
    story = story_of(name)
    rates = hardware.measure(folder)
    plan = tt.plan(name, **options)  # This also imports the model's code.
    start_bytes, start = hardware.restart_peak(), time.perf_counter()
    model = tt.from_pretrained(name, progress=False, speculate=False, **options)
    found = {"load_s": time.perf_counter() - start, "estimate": plan.tokens_per_s}

    # Experts are picked by the text, so their reads are counted on a real answer.
    read = [tt.report(model).bytes_read]
    for count in (0, 64):
        model.generate(**story, max_new_tokens=count + 1, eos_token_id=None, do_sample=False)
        read.append(tt.report(model).bytes_read)
    found["token_bytes"] = (read[2] - 2 * read[1] + read[0]) / 64
    found["decode"] = median(lambda: decode(model, story.input_ids[:, -PROMPT_TOKENS:]))
    found["logits"] = hashlib.sha256(model(token_ids(32)).logits.float().numpy()).hexdigest()
    prefill(model, context)
    decode(model, token_ids(context - 9), 8)
    found |= {"peak_mib": added_mib(start_bytes), "weight_bytes": plan.weight_bytes}
    return found | {"disk": max(rates.disk_bytes_per_s, hardware.measure(folder).disk_bytes_per_s)}


def prefills(name, kind, folder):
    if kind == "q4":
        model = tt.from_pretrained(name, format=kind, offload_folder=folder, progress=False)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=kind)
    while True:
        yield {"speed": prefill(model)}


def nf4_model(name, dtype):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    loader = transformers.AutoModelForCausalLM
    return loader.from_pretrained(name, dtype=dtype, quantization_config=config)


def accelerate_model(name, dtype, folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, device_map="auto", max_memory={"cpu": "512MiB"}, offload_folder=folder
    )


def peer_dtypes():
    """Those in which a peer may be fastest. It is run in each, and its best counts."""
    is_native = torch.bfloat16 in hardware.fast_half_dtypes()
    return ["bfloat16"] if is_native else ["bfloat16", "float32"]


def nf4(name, dtype):
    start = time.perf_counter()
    model = nf4_model(name, dtype)
    load_s = time.perf_counter() - start
    return {"load_s": load_s, "decode": median(lambda: decode(model, token_ids(PROMPT_TOKENS), 16))}


def offloaded(name, folder, context=None, dtype=None):
    """Ours at a `context`, or accelerate in a `dtype`."""
    if context:
        options = {"format": "q4", "ram": "512MiB", "context": context, "progress": False}
        model = tt.from_pretrained(name, offload_folder=f"{folder}/a", **options)
    else:
        model = accelerate_model(name, dtype, f"{folder}/{dtype}")
    ids = story_of(name).input_ids[:, -PROMPT_TOKENS:]
    while True:
        yield {"speed": decode(model, ids, 32 if context else 6)}


def offloaded_row(name, context, folder):
    kinds = [{"context": context}, *({"dtype": dtype} for dtype in peer_dtypes())]
    sides = [(offloaded, {"name": name, "folder": folder, **kind}) for kind in kinds]
    own, *theirs = (side["speed"] for side in take_turns(sides, 3))
    return Row("Decode at 512 MiB", own, "accelerate", max(theirs), 3)


def prefill_rows(name, folder):
    kinds = "q4", "bfloat16", "float32"
    sides = [(prefills, {"name": name, "kind": kind, "folder": f"{folder}/a"}) for kind in kinds]
    packed, *floats = (side["speed"] for side in take_turns(sides, 3))
    return [Row("Prefill, resident", packed, "transformers, bf16 or fp32", max(floats), 1.25)]


def dense_rows(name, folder):
    first = run_side(ours, name=name, ram_mib=512, context=512, folder=f"{folder}/a")
    tight = run_side(ours, name=name, ram_mib=256, context=256, folder=f"{folder}/b")
    resident = run_side(ours, name=name, ram_mib=None, context=512, folder=f"{folder}/a")
    runs = [run_side(nf4, name=name, dtype=dtype) for dtype in peer_dtypes()]
    four_bit = {"decode": max(r["decode"] for r in runs), "load_s": min(r["load_s"] for r in runs)}
    same = sum(side["logits"] == resident["logits"] for side in (first, tight))
    limit = f"the disk's limit, at {first['disk'] / 1e9:.1f} GB/s"
    return [
        Row("Peak MiB, context 512", first["peak_mib"], "the budget", 512, most=1),
        Row("Peak MiB, context 256", tight["peak_mib"], "the budget", 256, most=1),
        Row("Streamed runs with the resident logits", same, "all", 2, least=1),
        Row(
            "Decode at 512 MiB",
            first["decode"],
            limit,
            first["disk"] / max(first["token_bytes"], 1),
            0.75,
        ),
        offloaded_row(name, 512, folder),
        Row("Decode, resident", resident["decode"], "bitsandbytes NF4", four_bit["decode"], 1.5),
        *prefill_rows(name, folder),
        Row("First load, s", first["load_s"], "bitsandbytes NF4", four_bit["load_s"], most=0.5),
        Row("Later load, s", resident["load_s"], "bitsandbytes NF4", four_bit["load_s"], most=0.1),
        Row("Estimate at 512 MiB", first["estimate"], "measured", first["decode"], 0.7, 1.3),
        Row("Estimate, resident", resident["estimate"], "measured", resident["decode"], 0.7, 1.3),
    ]


def expert_rows(name, folder):
    streamed = run_side(ours, name=name, ram_mib=512, context=256, folder=f"{folder}/a")
    resident = run_side(ours, name=name, ram_mib=None, context=256, folder=f"{folder}/a")
    read_mib, packed_mib = streamed["token_bytes"] / 2**20, streamed["weight_bytes"] / 2**20
    return [
        Row("Peak MiB, context 256", streamed["peak_mib"], "the budget", 512, most=1),
        Row(
            "Streamed runs with the resident logits",
            streamed["logits"] == resident["logits"],
            "all",
            1,
            1,
        ),
        Row("MiB read a token", read_mib, "the packed model", packed_mib, most=1 / 6),
        offloaded_row(name, 256, folder),
        Row("Decode at 512 MiB", streamed["decode"], "ours, resident", resident["decode"]),
    ]


def main():
    serve_side({function.__name__: function for function in (ours, prefills, nf4, offloaded)})
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", help=f"default: {DENSE}, or {EXPERTS} with --experts")
    parser.add_argument("--experts", action="store_true", help="measure a mixture of experts")
    parser.add_argument("--prefill", action="store_true", help="measure prefill alone")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    name = arguments.model or (EXPERTS if arguments.experts else DENSE)
    Source.open(name).weight_files()  # Downloads them, so that no load is timed with that.
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        measure = expert_rows if arguments.experts else dense_rows
        rows = prefill_rows(name, folder) if arguments.prefill else measure(name, folder)
    show(rows, arguments.json)


if __name__ == "__main__":
    main()
