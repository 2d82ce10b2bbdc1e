"""torch_tiers beside llama.cpp, and streamed decoding beside the disk, as ratios with targets.

    OMP_PROC_BIND=true python benchmarks/llama.py [--rows q4 prefill] [--rounds 5] [--json]

Both sides get the same checkpoint, threads and tokens. They take turns in one process, since a
shared host's bandwidth drifts, and each figure is the median of its rounds. Our decoding is timed
inside a real `generate` call, from its first token to its last.

Needs `gguf`, and a native build: pip install --no-binary llama-cpp-python llama-cpp-python
"""

import argparse
import functools
import gc
import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass

import torch
import transformers
from rich.console import Console
from rich.table import Table

import torch_tiers as tt
from torch_tiers import hardware, kernels
from torch_tiers.memory.disk import DiskFile, pages
from torch_tiers.units import MiB

LARGE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER_KINDS = {"q4": "Q4_0", "int8": "Q8_0"}
PROMPT_TOKENS, NEW_TOKENS, PREFILL_TOKENS, LONG_CONTEXT = 16, 32, 256, 2048
BUDGET_BYTES, READ_BYTES = 512 * MiB, 4 * MiB
# Where llama.cpp itself reads at this share of the RAM's bandwidth, that becomes the yardstick.
SATURATED, SATURATED_TARGET = 0.85, 0.9
CHATS = (
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Give me three tips for a job interview.",
    "Write a short story about a lighthouse keeper.",
    "Explain the difference between a virus and a bacterium.",
)


@dataclass
class Row:
    """Speeds are in tokens a second."""

    name: str
    ours: float
    against: str
    theirs: float
    target: float | None
    note: str = ""

    @property
    def ratio(self):
        return self.ours / self.theirs


class Clock:
    """A streamer for `generate`, which hands it the prompt and then each step's tokens."""

    def __init__(self):
        self.marks = []

    def put(self, tokens):
        self.marks.append((time.perf_counter(), tokens.numel()))

    def end(self):
        self.tokens = sum(count for _, count in self.marks[2:])
        self.seconds = self.marks[-1][0] - self.marks[1][0]


def token_ids(count, batch=1):
    return torch.randint(100, 40_000, (batch, count), generator=torch.Generator().manual_seed(0))


def generate(model, ids, new_tokens, **options):
    clock, mask = Clock(), torch.ones_like(ids)
    options |= {"do_sample": False, "max_new_tokens": new_tokens, "streamer": clock}
    with torch.inference_mode():
        model.generate(ids, attention_mask=mask, **options)
    return clock


def decode(model, ids, new_tokens=NEW_TOKENS, **options):
    clock = generate(model, ids, new_tokens + 1, eos_token_id=None, **options)
    return clock.tokens / clock.seconds


def medians(works, rounds):
    """Runs the works turn about, after one round that warms them up."""
    results = [{name: work() for name, work in works.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(result[name] for result in results[1:]) for name in works}


def load(name, format, **options):
    gc.collect()
    return tt.from_pretrained(name, format=format, progress=False, **options)


class Peer:
    """llama.cpp with its defaults, as `llama-cli` has them."""

    def __init__(self, name, format, context=512, flash=True):
        import llama_cpp
        from llama_peer import gguf_file

        self.path, threads = gguf_file(name, PEER_KINDS[format]), torch.get_num_threads()
        self.llama = llama_cpp.Llama(
            str(self.path),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            verbose=False,
        )
        self.close = self.llama.close
        self.logits = functools.partial(llama_cpp.llama_get_logits_ith, self.llama.ctx, -1)

    def prefill(self, ids):
        self.llama.reset()
        start = time.perf_counter()
        self.llama.eval(ids[0].tolist())
        self.logits()
        return ids.numel() / (time.perf_counter() - start)

    def decode(self, past):
        """Greedy decoding that goes on from the first `past` tokens of the last prefill."""
        import numpy

        self.llama.n_tokens, shape = past, (self.llama.n_vocab(),)
        start = time.perf_counter()
        for _ in range(NEW_TOKENS):
            self.llama.eval([int(numpy.ctypeslib.as_array(self.logits(), shape).argmax())])
        return NEW_TOKENS / (time.perf_counter() - start)


def resident_decode(name, format, label, target, rounds):
    from llama_peer import weight_bytes

    model, ids = load(name, format), token_ids(PROMPT_TOKENS)
    with closing(Peer(name, format)) as peer:
        peer.prefill(ids)
        works = {"ours": lambda: decode(model, ids), "theirs": lambda: peer.decode(PROMPT_TOKENS)}
        speeds = medians(works | {"ram": hardware.measure_ram} if name == LARGE else works, rounds)
    against = f"llama.cpp {PEER_KINDS[format]}"
    row = Row(f"{label} {format} decode", speeds["ours"], against, speeds["theirs"], target)
    if name != LARGE:
        return [row]
    limit = speeds["ram"] / tt.report(model).weight_bytes
    their_share = speeds["theirs"] * weight_bytes(peer.path) / speeds["ram"]
    row.note = (
        f"RAM reads {speeds['ram'] / 1e9:.1f} GB/s: "
        f"ours {row.ours / limit:.0%} of that, llama.cpp {their_share:.0%}"
    )
    if their_share <= SATURATED:
        return [row]
    row.target = None
    return [row, Row(row.name, row.ours, "the RAM's limit", limit, SATURATED_TARGET)]


def prefill(rounds):
    model, ids = load(LARGE, "q4"), token_ids(PREFILL_TOKENS)

    def ours():
        start = time.perf_counter()
        generate(model, ids, 1)
        return PREFILL_TOKENS / (time.perf_counter() - start)

    with closing(Peer(LARGE, "q4")) as peer:
        speeds = medians({"ours": ours, "theirs": lambda: peer.prefill(ids)}, rounds)
    target = 1.5 if "vnni" in kernels.kernel_name() else 1.1
    name = f"1.7B q4 prefill of {PREFILL_TOKENS}"
    return [Row(name, speeds["ours"], "llama.cpp Q4_0", speeds["theirs"], target)]


def long_context(rounds):
    context = LONG_CONTEXT + 2 * NEW_TOKENS
    model, ids = load(LARGE, "q4", context=context), token_ids(LONG_CONTEXT + 1)
    with torch.inference_mode():
        cache = model(ids[:, :-1], logits_to_keep=1).cache

    def ours():
        cache.crop(LONG_CONTEXT - cache.get_seq_length())
        return decode(model, ids, cache=cache)

    # Which of its two kinds of attention is faster depends on the CPU, so both run.
    with (
        closing(Peer(LARGE, "q4", context, flash=True)) as flash,
        closing(Peer(LARGE, "q4", context, flash=False)) as plain,
    ):
        works = {"ours": ours}
        for kind, peer in ("on", flash), ("off", plain):
            peer.prefill(ids[:, :-1])
            works[kind] = functools.partial(peer.decode, LONG_CONTEXT)
        speeds = medians(works, rounds)
    kind = max("on", "off", key=speeds.get)
    name, note = f"1.7B q4 decode after {LONG_CONTEXT}", f"its flash attention {kind}"
    return [Row(name, speeds["ours"], "llama.cpp Q4_0", speeds[kind], 0.9, note)]


def disk_rate(path, lanes):
    """Bytes a second of direct reads into huge pages, `lanes` at a time, and nothing else."""
    file = DiskFile(path)
    extent, offsets = file.extent(0, file.size), range(0, file.size - READ_BYTES, READ_BYTES)

    def read(lane):
        for offset in offsets[lane::lanes]:
            extent.read(offset, offset + READ_BYTES, lambda _: buffers[lane])

    buffers = [pages(READ_BYTES).fill_(1) for _ in range(lanes)]
    start = time.perf_counter()
    with ThreadPoolExecutor(lanes) as threads:
        list(threads.map(read, range(lanes)))
    return len(offsets) * READ_BYTES / (time.perf_counter() - start)


def streamed(rounds):
    model, ids = load(LARGE, "q4", ram=BUDGET_BYTES, context=512), token_ids(PROMPT_TOKENS)
    path = tt.report(model).notes["cache"]["path"]
    works = {lanes: functools.partial(disk_rate, path, lanes) for lanes in (2, 4)}
    speeds = medians(works | {"ours": lambda: decode(model, ids, 12)}, rounds)
    rate, nbytes = max(map(speeds.get, works)), tt.report(model).disk_bytes
    limit, note = rate / nbytes, f"{nbytes / MiB:.0f} MiB a token at {rate / 1e9:.2f} GB/s"
    return [Row("1.7B q4 decode in 512 MiB", speeds["ours"], "the disk's limit", limit, 0.85, note)]


def batched(rounds):
    works = {}
    for batch in 1, 8:
        model = load(LARGE, "q4", ram=BUDGET_BYTES, context=64, batch=batch)
        works[batch] = functools.partial(decode, model, token_ids(64 - 13, batch), 12)
    speeds = medians(works, min(rounds, 3))
    return [Row("The same, batch of 8", speeds[8], "a batch of 1", speeds[1], 5)]


def drafted(_rounds):
    """The draft takes its share of the budget as under `torch-tiers run --draft`."""
    context, tokenizer = 128, transformers.AutoTokenizer.from_pretrained(LARGE)
    plan = tt.plan(SMALL, format="q4", context=context)
    left_bytes = BUDGET_BYTES - plan.weight_bytes - plan.kv_cache_bytes - 8 * MiB
    draft = load(SMALL, "q4", context=context)
    sides = {
        "alone": (load(LARGE, "q4", ram=BUDGET_BYTES, context=context), None),
        "drafted": (load(LARGE, "q4", ram=left_bytes, context=context), draft),
    }
    clocks = {side: [] for side in sides}
    for chat in CHATS:
        turns = [{"role": "user", "content": chat}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        for side, (model, assistant) in sides.items():
            clocks[side].append(generate(model, ids.input_ids, 48, assistant_model=assistant))
    speeds = {
        side: sum(clock.tokens for clock in own) / sum(clock.seconds for clock in own)
        for side, own in clocks.items()
    }
    passes = sum(len(clock.marks) - 2 for clock in clocks["drafted"])
    note = f"{sum(clock.tokens for clock in clocks['drafted']) / passes:.1f} tokens a pass"
    return [
        Row("The same, 135M as draft", speeds["drafted"], "no draft", speeds["alone"], 1.5, note)
    ]


ROWS = {
    "q4": functools.partial(resident_decode, LARGE, "q4", "1.7B", 1.05),
    "int8": functools.partial(resident_decode, LARGE, "int8", "1.7B", 1.05),
    "prefill": prefill,
    "small": functools.partial(resident_decode, SMALL, "q4", "135M", 0.9),
    "long": long_context,
    "streamed": streamed,
    "batch": batched,
    "draft": drafted,
}
WITHOUT_PEER = {"streamed", "batch", "draft"}


def describe_peer():
    """Refuses a build that lacks this CPU's vector instructions, as it would be no contest."""
    import llama_cpp

    info = llama_cpp.llama_print_system_info().decode().strip()
    wanted = {"avx2": "AVX2", "avx512_vnni": "AVX512_VNNI", "neon_dot": "DOTPROD"}
    for name in kernels.available_kernels():
        if name in wanted and f"{wanted[name]} = 1" not in info:
            raise SystemExit(f"llama.cpp was built without {wanted[name]}. Build it here.\n{info}")
    return f"llama-cpp-python {llama_cpp.__version__}: {info}"


def show(rows, machine):
    table = Table("", "Ours, tok/s", "Against", "tok/s", "Ratio", "Target", "Met", "Note")
    for row in rows:
        met = "" if row.target is None else "yes" if row.ratio >= row.target else "NO"
        figures = f"{row.theirs:.1f}", f"{row.ratio:.2f}", str(row.target or ""), met
        table.add_row(row.name, f"{row.ours:.1f}", row.against, *figures, row.note)
    console = Console(width=None if sys.stdout.isatty() else 170)
    console.print(table)
    for name, value in machine.items():
        console.print(f"{name}: {value}", highlight=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    machine = {
        "cpu": tt.detect().cpu_name,
        "threads": torch.get_num_threads(),
        "kernels": kernels.kernel_name(),
        "load before": round(os.getloadavg()[0], 2),
    }
    if not WITHOUT_PEER.issuperset(arguments.rows):
        machine["peer"] = describe_peer()
    rows = []
    for name in arguments.rows:
        print(f"Timing {name}", file=sys.stderr)
        rows += ROWS[name](max(arguments.rounds, 1))
    if arguments.json:
        print(json.dumps(machine | {"rows": [asdict(r) | {"ratio": r.ratio} for r in rows]}))
    else:
        show(rows, machine)


if __name__ == "__main__":
    main()
