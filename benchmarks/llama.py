"""torch_tiers beside llama.cpp, and streamed decoding beside the disk, as ratios with targets.

    python benchmarks/llama.py [--rows q4 prefill] [--rounds 5] [--json]

Both sides get the same checkpoint, threads and tokens, each in a process of its own. They take
turns, since a shared host's bandwidth drifts, and each figure is the median of its rounds, in
tokens a second. Our decoding is timed inside a real `generate` call.

Needs `gguf`, and a native build: pip install --no-binary llama-cpp-python llama-cpp-python
"""

import argparse
import sys
import time
from functools import partial

import torch
from harness import (
    PREFILL_TOKENS,
    PROMPT_TOKENS,
    Row,
    decode,
    generate,
    serve_side,
    show,
    take_turns,
    token_ids,
)

import torch_tiers as tt
from torch_tiers import hardware, kernels
from torch_tiers._base.units import MiB

LARGE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER_KINDS = {"q4": "Q4_0", "int8": "Q8_0"}
# Which is faster in llama.cpp depends on the CPU and the context, so the better one counts.
ATTENTIONS = {"flash": True, "plain": False}
NEW_TOKENS, STREAMED_TOKENS, LONG_CONTEXT = 32, 12, 2048
BUDGET_BYTES = 512 * MiB
# Where llama.cpp itself reads at this share of the RAM's bandwidth, that is the only yardstick.
SATURATED = 0.85

load = partial(tt.from_pretrained, progress=False, speculate=False)


def our_decode(name, format, past):
    model, ids = load(name, format=format, context=past + 2 * NEW_TOKENS), token_ids(past + 1)
    cache = model(ids[:, :-1], logits_to_keep=1).cache
    while True:
        yield {"speed": decode(model, ids, cache=cache), "bytes": tt.report(model).weight_bytes}
        cache.crop(past - cache.get_seq_length())


def our_prefill():
    model = load(LARGE, format="q4")
    while True:
        start = time.perf_counter()
        generate(model, token_ids(PREFILL_TOKENS), 1)
        yield {"speed": PREFILL_TOKENS / (time.perf_counter() - start)}


def open_peer(path, context, flash):
    import llama_cpp

    threads = torch.get_num_threads()
    options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash}
    return llama_cpp.Llama(path, n_ctx=context, verbose=False, **options)


def likeliest(peer):
    import llama_cpp
    import numpy

    logits = llama_cpp.llama_get_logits_ith(peer.ctx, -1)
    return int(numpy.ctypeslib.as_array(logits, (peer.n_vocab(),)).argmax())


def peer_speed(peer, past):
    peer.n_tokens, start = past, time.perf_counter()
    for _ in range(NEW_TOKENS):
        peer.eval([likeliest(peer)])
    return NEW_TOKENS / (time.perf_counter() - start)


def peer_decode(path, past):
    import llama_cpp

    peers = {kind: open_peer(path, past + 2 * NEW_TOKENS, on) for kind, on in ATTENTIONS.items()}
    for peer in peers.values():
        peer.eval(token_ids(past)[0].tolist())
    nbytes = llama_cpp.llama_model_size(peer.model)
    while True:
        yield {kind: peer_speed(peer, past) for kind, peer in peers.items()} | {"bytes": nbytes}


def peer_prefill(path):
    def speed(peer):
        peer.reset()
        start = time.perf_counter()
        peer.eval(token_ids(PREFILL_TOKENS)[0].tolist())
        likeliest(peer)
        return PREFILL_TOKENS / (time.perf_counter() - start)

    peers = {kind: open_peer(path, 2 * PREFILL_TOKENS, on) for kind, on in ATTENTIONS.items()}
    while True:
        yield {kind: speed(peer) for kind, peer in peers.items()}


def ram():
    while True:
        yield {"speed": hardware.measure_ram()}


def disk(path):
    while True:
        yield {"speed": hardware.measure_disk(path)}


def our_stream(context, batch, prompt_tokens):
    model = load(LARGE, format="q4", ram=BUDGET_BYTES, context=context, batch=batch)
    while True:
        speed = decode(model, token_ids(prompt_tokens, batch), STREAMED_TOKENS)
        yield {"speed": speed, "bytes": tt.report(model).disk_bytes}


def peer_file(name, format):
    from llama_peer import gguf_file

    return str(gguf_file(name, PEER_KINDS[format]))


def fastest(figures):
    return max(map(figures.get, ATTENTIONS))


def resident(name, format, past, label, target, rounds):
    is_bound_by_ram = name == LARGE and past == PROMPT_TOKENS
    sides = [
        (our_decode, {"name": name, "format": format, "past": past}),
        (peer_decode, {"path": peer_file(name, format), "past": past}),
        *[(ram, {})] * is_bound_by_ram,
    ]
    ours, theirs, *reads = take_turns(sides, rounds)
    row = Row(label, ours["speed"], f"llama.cpp {PEER_KINDS[format]}", fastest(theirs), target)
    if not is_bound_by_ram:
        return [row]
    rate = reads[0]["speed"]
    their_share = fastest(theirs) * theirs["bytes"] / rate
    against = f"RAM at {rate / 1e9:.0f} GB/s (llama.cpp: {their_share:.2f})"
    if their_share > SATURATED:
        row.least = None
    return [row, Row(label, ours["speed"], against, rate / ours["bytes"], 0.9)]


def prefill(rounds):
    from llama_peer import gguf_file

    kinds = "Q4_0", "Q4_K_M"
    peers = [(peer_prefill, {"path": str(gguf_file(LARGE, kind))}) for kind in kinds]
    ours, *theirs = take_turns([(our_prefill, {}), *peers], min(rounds, 3))
    speed, kind = max(zip(map(fastest, theirs), kinds, strict=True))
    return [
        Row(f"1.7B q4 prefill of {PREFILL_TOKENS}", ours["speed"], f"llama.cpp {kind}", speed, 2)
    ]


def streamed(rounds):
    path = tt.report(load(LARGE, format="q4", ram=BUDGET_BYTES, context=512)).notes["cache"]["path"]
    options = {"context": 512, "batch": 1, "prompt_tokens": PROMPT_TOKENS}
    ours, limit = take_turns([(our_stream, options), (disk, {"path": path})], rounds)
    against = f"{ours['bytes'] / MiB:.0f} MiB a token at {limit['speed'] / 1e9:.1f} GB/s"
    most = limit["speed"] / ours["bytes"]
    return [Row("1.7B q4 decode in 512 MiB", ours["speed"], against, most, 0.9)]


def batched(rounds):
    options = {"context": 64, "prompt_tokens": 64 - STREAMED_TOKENS - 1}
    sides = [(our_stream, options | {"batch": batch}) for batch in (1, 8)]
    one, eight = take_turns(sides, min(rounds, 3))
    return [Row("The same, batch of 8", eight["speed"], "a batch of 1", one["speed"], 5)]


ROWS = {
    "q4": partial(resident, LARGE, "q4", PROMPT_TOKENS, "1.7B q4 decode", 1.05),
    "int8": partial(resident, LARGE, "int8", PROMPT_TOKENS, "1.7B int8 decode", 1.05),
    "prefill": prefill,
    "long": partial(resident, LARGE, "q4", LONG_CONTEXT, "1.7B q4 decode after 2,048", 0.9),
    "streamed": streamed,
    "batch": batched,
}
WITHOUT_PEER = {"streamed", "batch"}


def describe_peer():
    """Refuses a build that lacks this CPU's vector instructions, as it would be no contest."""
    import llama_cpp

    info = llama_cpp.llama_print_system_info().decode().strip()
    wanted = {"avx2": "AVX2", "avx512_vnni": "AVX512_VNNI", "neon_dot": "DOTPROD"}
    for name in kernels.available_kernels():
        if name in wanted and f"{wanted[name]} = 1" not in info:
            raise SystemExit(f"llama.cpp was built without {wanted[name]}. Build it here.\n{info}")
    return f"llama-cpp-python {llama_cpp.__version__}: {info}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not WITHOUT_PEER.issuperset(arguments.rows):
        print(describe_peer(), file=sys.stderr)
    rounds = max(arguments.rounds, 1)
    show([row for name in arguments.rows for row in ROWS[name](rounds)], arguments.json)


if __name__ == "__main__":
    serve_side(globals())
    main()
