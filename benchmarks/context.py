"""Long contexts: budgets, the speed of chunks, and the KV cache's formats beside llama.cpp's.

    python benchmarks/context.py budget
    python benchmarks/context.py loss --text wikitext-2-test.txt

`loss` and `decode` need a native llama.cpp: see llama_peer.py.
"""

import argparse
import ctypes
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import harness
import torch
import torch.nn.functional as F
import transformers
from harness import Row, run_side, take_turns, token_ids

import torch_tiers as tt
from torch_tiers import hardware

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{n}-Instruct" for n in ("135M", "360M", "1.7B"))
LLAMA_8B = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256},
    "dtype": "bfloat16",
}
MiB = 2**20
GGML_TYPES = {"f16": 1, "q4_0": 2, "q8_0": 8}


def load(name, **options):
    options = {"format": "q4", "gpu": 0} | options
    return tt.from_pretrained(name, progress=False, speculate=False, **options)


def answer(name, tokens, new_tokens, **options):
    """The peak counts from before the load. Planning first imports the model's code."""
    tt.plan(name, **{"format": "q4", "gpu": 0} | options)
    start_bytes, ids = hardware.restart_peak(), token_ids(tokens)
    model, clock = load(name, **options), harness.Clock()
    counts = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    mask = torch.ones_like(ids)
    text = model.generate(ids, attention_mask=mask, do_sample=False, streamer=clock, **counts)
    report = tt.report(model)
    return {
        "text": text[0, tokens:].tolist(),
        "peak": harness.added_mib(start_bytes),
        "read": report.bytes_read / MiB,
        "resident": report.ram_bytes / MiB,
        "prefill_s": clock.marks[1][0] - clock.marks[0][0],
        "token_s": clock.seconds / clock.tokens,
    }


def plans(arguments):
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaConfig(**LLAMA_8B, architectures=["LlamaForCausalLM"]).save_pretrained(
            folder
        )
        options = {"format": "q4", "context": 32768, "gpu": 0, "dtype": arguments.dtype}
        least_bytes = tt.plan(folder, **options).least_ram_bytes
        plan = tt.plan(folder, ram="8.5GiB", kv_format="int8", **options)
    held_bytes = plan.weight_bytes + plan.kv_cache_bytes
    away_bytes = plan.end_disk_bytes + plan.kv_disk_bytes
    yield Row("8B at 32k: least MiB", least_bytes / MiB, "1 GiB", 1024, most=1)
    yield Row(
        "In 8.5 GiB, int8: MiB in RAM", (held_bytes - away_bytes) / MiB, "all", held_bytes / MiB, 1
    )


def budget(arguments):
    options = {"name": SMALL, "tokens": 6000, "new_tokens": 16, "context": 6016}
    tight, roomy = (
        run_side(answer, ram=ram, dtype=arguments.dtype, **options) for ram in ("192MiB", "2GiB")
    )
    same = sum(a == b for a, b in zip(tight["text"], roomy["text"], strict=True))
    yield Row("135M, 6,000 tokens: peak MiB", tight["peak"], "budget", 192, most=1)
    yield Row("The same tokens as resident", same, "all", 16, least=1)
    yield Row("Seconds for the prompt", tight["prefill_s"], "resident", roomy["prefill_s"])
    yield Row("Seconds for a token", tight["token_s"], "resident", roomy["token_s"])


def lending(arguments):
    run = partial(run_side, answer, dtype=arguments.dtype)
    early = run(name=SMALL, tokens=64, new_tokens=32, context=2048, ram="200MiB")
    yield Row("135M in 200 MiB, early: MiB read", early["read"], "1 MiB", 1, most=1e-9)
    options = {"name": LARGE, "new_tokens": 8, "context": 512, "ram": "512MiB"}
    early, full = (run(tokens=tokens, **options) for tokens in (32, 504))
    yield Row("1.7B in 512 MiB, early: weights' MiB", early["resident"], "budget", 512, least=0.7)
    yield Row("At the full context: peak MiB", full["peak"], "budget", 512, most=1)


def prompt_speed(is_whole, is_streamed, tokens=2048, **options):
    policy = tt.OffloadToDisk(0) if is_streamed else None
    model, ids = load(SMALL, context=tokens + 2, policy=policy, **options), token_ids(tokens)
    while True:
        clock = harness.generate(model, ids, 2, prefill_chunk_size=tokens if is_whole else None)
        chunk = tt.report(model).notes["context"]["chunk_tokens"] or tokens
        yield {"speed": tokens / (clock.marks[1][0] - clock.marks[0][0]), "chunk": chunk}


def chunks(arguments):
    """A whole prompt passes the tight budget, so its weights are kept out of RAM by a policy."""
    for name, ram, least in ("resident", "290MiB", 0.9), ("streamed", "128MiB", 0.9):
        options = {"is_streamed": name == "streamed", "dtype": arguments.dtype}
        sides = [
            (prompt_speed, options | {"is_whole": is_whole, "ram": own})
            for is_whole, own in ((False, ram), (True, "2GiB"))
        ]
        ours, whole = take_turns(sides, arguments.rounds)
        label = f"135M, 2,048 tokens, {name}, in chunks of {ours['chunk']:g}: tokens/s"
        yield Row(label, ours["speed"], "whole", whole["speed"], least)


def scaling(arguments):
    """For ten times the tokens, products take 10 times the work and attention 100."""
    options = {"name": SMALL, "new_tokens": 8, "ram": "128MiB", "dtype": arguments.dtype}
    short, long = (run_side(answer, tokens=n, context=n + 8, **options) for n in (800, 8000))
    config = transformers.AutoConfig.from_pretrained(SMALL)
    values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    token_bytes = values * getattr(torch, arguments.dtype).itemsize
    weight_bytes = tt.plan(SMALL, format="q4", gpu=0).weight_bytes
    reads = (weight_bytes + 8000 * token_bytes) / (weight_bytes + 800 * token_bytes)
    yield Row("135M in 128 MiB, 8,000 tokens: peak MiB", long["peak"], "budget", 128, most=1)
    yield Row("The same", long["peak"], "800 tokens", short["peak"], most=1.05)
    yield Row(
        "Seconds for the prompt", long["prefill_s"], "800 tokens", short["prefill_s"], most=100
    )
    yield Row(
        f"Seconds for a token, of {reads:.1f} times the bytes",
        long["token_s"],
        "800 tokens",
        short["token_s"],
    )


def _text_ids(name, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return torch.tensor(tokenizer(Path(text).read_text()[:20_000], verbose=False).input_ids[:2048])


def _losses(ids, logits_with, formats):
    """What each format adds to the first: KL divergence, and cross entropy on the text."""
    base, added = logits_with(formats[0]).log_softmax(-1), {}
    for format in formats[1:]:
        own = logits_with(format).log_softmax(-1)
        pairs = zip(own.split(128), base.split(128), strict=True)
        kl = sum(
            F.kl_div(a.double(), b.double(), reduction="sum", log_target=True) for a, b in pairs
        )
        loss = F.nll_loss(own[:-1], ids[1:]) - F.nll_loss(base[:-1], ids[1:])
        added[format] = float(kl) / len(ids), float(loss)
    return added


def our_losses(name, text):
    ids = _text_ids(name, text)

    def logits_with(kv_format):
        model = load(name, format=None, dtype="float32", context=len(ids), kv_format=kv_format)
        return model(ids[None]).logits[0]

    return _losses(ids, logits_with, [None, "int8", "q4"])


def _peer(name, kind, cache, flash, context, **options):
    import llama_cpp
    import llama_peer

    options |= dict.fromkeys(["n_threads", "n_threads_batch"], torch.get_num_threads())
    options |= dict.fromkeys(["type_k", "type_v"], GGML_TYPES[cache])
    path = str(llama_peer.gguf_file(name, kind))
    return llama_cpp.Llama(path, n_ctx=context, flash_attn=flash, verbose=False, **options)


def their_losses(name, text):
    ids = _text_ids(name, text)

    def logits_with(cache):
        with closing(_peer(name, "F16", cache, True, len(ids), logits_all=True)) as model:
            model.eval(ids.tolist())
            return torch.from_numpy(model.scores[: len(ids)].copy())

    return _losses(ids, logits_with, ["f16", "q8_0", "q4_0"])


def loss(arguments):
    """Each engine has unrounded weights, and is compared with itself over its own float cache."""
    options = {"name": arguments.model, "text": arguments.text}
    ours, theirs = run_side(our_losses, **options), run_side(their_losses, **options)
    for own, other in ("int8", "q8_0"), ("q4", "q4_0"):
        yield Row(f"KL from a cache in {own}", ours[own][0], other, theirs[other][0], most=1)
        yield Row(f"Loss added by {own}", ours[own][1], other, theirs[other][1])


def our_decode(name, tokens, kv_format):
    """The cache is filled with random states, since a prompt would take minutes."""
    model = load(name, context=tokens + 64, kv_format=kv_format)
    cache, config = model(token_ids(1)).cache, model.config
    states = torch.randn(2, 1, config.num_key_value_heads, tokens - 2, config.head_dim)
    for layer in cache.layers:
        layer.update(*states.to(model.dtype))
    while True:
        yield {"speed": harness.decode(model, token_ids(tokens), 32, cache=cache)}
        cache.crop(tokens - 1 - cache.get_seq_length())


def their_decode(name, tokens, cache, flash):
    """Its cache is filled by a prompt whose graph is stopped at the first node."""
    import llama_cpp

    model = _peer(name, "Q4_0", cache, flash, tokens + 64)
    settings = type(model.context_params).from_buffer_copy(model.context_params)
    settings.cb_eval = llama_cpp.ggml_backend_sched_eval_callback(
        lambda _, is_asking, __: is_asking
    )
    idle, ids = llama_cpp.llama_init_from_model(model.model, settings), token_ids(tokens)[0]

    def feed(context, part):
        array = (llama_cpp.llama_token * len(part))(*part.tolist())
        if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(part))):
            raise SystemExit("llama.cpp could not decode.")

    for part in ids.split(settings.n_batch):
        feed(idle, part)
    state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(idle, 0))()
    llama_cpp.llama_state_seq_get_data(idle, state, len(state), 0)
    llama_cpp.llama_free(idle)
    while True:
        llama_cpp.llama_state_seq_set_data(model.ctx, state, len(state), 0)
        start = time.perf_counter()
        for part in ids[:8].split(1):
            feed(model.ctx, part)
        seconds = time.perf_counter() - start
        if (
            llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(model.ctx), 0)
            != tokens + 7
        ):
            raise SystemExit("llama.cpp's cache was not filled.")
        yield {"speed": 8 / seconds}


def decode(arguments):
    options = {"name": arguments.model, "tokens": 8000}
    formats, caches = (
        ["int8", "q4", None],
        [("f16", False), ("f16", True), ("q8_0", True), ("q4_0", True)],
    )
    sides = [(our_decode, options | {"kv_format": each}) for each in formats]
    sides += [(their_decode, options | {"cache": cache, "flash": flash}) for cache, flash in caches]
    speeds = [side["speed"] for side in take_turns(sides, arguments.rounds)]
    best, (cache, flash) = max(zip(speeds[len(formats) :], caches, strict=True))
    peer = f"llama.cpp's fastest: {cache}" + ", flash attention" * flash
    for format, speed in zip(formats, speeds, strict=False):
        name = f"Tokens/s after 8,000, cache in {format or 'floats'}"
        yield Row(name, speed, peer, best, least=1.25 if format == "int8" else None)


if __name__ == "__main__":
    harness.serve_side(globals())
    parts = {
        part.__name__: part for part in (plans, budget, lending, chunks, scaling, loss, decode)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", default=MEDIUM, help="for loss and decode")
    parser.add_argument("--text", help="for loss: a file of at least 2,048 tokens")
    parser.add_argument("--rounds", type=int, default=3, help="for chunks and decode")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="of the activations, but for loss and decode. The wider is harder on a budget",
    )
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if "loss" in arguments.parts and not arguments.text:
        parser.error("loss needs --text")
    harness.show(
        [row for name in arguments.parts for row in parts[name](arguments)], arguments.json
    )
