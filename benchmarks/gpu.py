"""Decoding at 2,000 tokens of context, prefill and a LoRA step on a GPU, beside the peers.

    python benchmarks/gpu.py [resident] [offloaded] [lora]

The model has the shape of Llama 3 8B and random weights, so nothing is downloaded. In q4 it takes
5 GB of the temporary folder. The peers' models take 16 GB of the GPU.

resident   All on the GPU, beside transformers in bfloat16 and the measured bandwidth.
offloaded  Half in RAM, beside accelerate's offload at the same budget and the measured bus.
lora       Half in RAM, beside transformers all on the GPU: accelerate's offload cannot train.
"""

import argparse
import itertools
import math
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass

import harness
import random_llama
import torch

import torch_tiers as tt
from torch_tiers._base.units import MiB
from torch_tiers.memory.device import open_device
from torch_tiers.memory.device_link import pinned
from torch_tiers.tiers import machine

LORA_TOKENS = 256
ACCELERATE_TOKENS = 2
"""Decoded in each round. Each takes about a second."""
DECODE, PREFILL, LORA = "Decode, tokens/s", "Prefill, tokens/s", "LoRA step, tokens/s"
PEAK, READ, SENT = "GPU peak, MiB", "Read in decoding, GB/s", "Sent in decoding, GB/s"
WITHOUT_CUDNN = "Decode without cuDNN's attention, tokens/s"


@dataclass(frozen=True)
class Setup:
    """What all sides share."""

    device: str
    folder: str
    layers: int
    width: int
    vocabulary: int
    context: int
    tokens: int
    rounds: int

    @property
    def config(self):
        return random_llama.config_of(self.layers, self.width, self.vocabulary)

    @property
    def peer_device(self):
        """accelerate does not know the simulated GPU, so there it runs on the CPU and the disk."""
        return self.device if self.device.startswith("cuda") else "cpu"

    @property
    def inference(self):
        return {"context": self.context + (self.rounds + 1) * (self.tokens + 1)}

    def lengths(self):
        """Of prompts. No key length comes twice, since attention may keep a plan for each."""
        return itertools.count(self.context, self.tokens + 1)

    def ids(self, count):
        return torch.randint(self.vocabulary, (1, count))

    def half_budget(self, options):
        plan = tt.plan(self.folder, gpu="1024GiB", **options)
        return plan.least_gpu_bytes + plan.weight_bytes // 2

    def load(self, options, gpu_bytes=None):
        return tt.from_pretrained(self.folder, gpu=gpu_bytes, progress=False, **options)

    def plain_model(self):
        model = random_llama.fill(random_llama.on_meta(self.config), lambda _: self.device)
        return model.to(self.device)

    def median(self, work):
        """Each figure of `work` over the rounds, after one that warms up."""
        rounds = [work() for _ in range(self.rounds + 1)][1:]
        return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}

    def seconds(self, work):
        """Until the GPU has finished it."""
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize(self.device)
        start = time.perf_counter()
        work()
        synchronize(self.device)
        return time.perf_counter() - start

    def peak(self):
        return {PEAK: torch.get_device_module(self.device).max_memory_allocated(self.device) / MiB}


class SentClock(harness.Clock):
    """Also counts the bytes that are sent to the GPU from the first token on."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def put(self, tokens):
        if len(self.marks) == 1:
            self.before_bytes = tt.report(self.model).bytes_sent
        super().put(tokens)


def check_finite(what, tensors):
    if not all(tensor.cpu().isfinite().all() for tensor in tensors):
        raise FloatingPointError(f"The {what} are not finite.")


@torch.inference_mode()
def generate(model, ids, tokens, clock):
    """The speeds of one `generate` call, and its output, which keeps the KV cache alive."""
    options = {"do_sample": False, "eos_token_id": None, "max_new_tokens": tokens + 1}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    check_finite("logits", output.logits)
    prefill_seconds = clock.marks[1][0] - clock.marks[0][0]
    return {DECODE: clock.tokens / clock.seconds, PREFILL: ids.numel() / prefill_seconds}, output


def our_decoding(setup, model):
    lengths, config = setup.lengths(), setup.config
    token_kv_bytes = 2 * setup.layers * config.num_key_value_heads * config.head_dim * 2
    table_bytes = model.get_input_embeddings().weight.nbytes

    def one_round():
        clock, ids = SentClock(model), setup.ids(next(lengths)).to(setup.device)
        figures, _output = generate(model, ids, setup.tokens, clock)
        report = tt.report(model)
        read_bytes = report.weight_bytes - table_bytes + token_kv_bytes * ids.numel()
        return figures | {
            READ: read_bytes * figures[DECODE] / 1e9,
            SENT: (report.bytes_sent - clock.before_bytes) / clock.seconds / 1e9,
            "Share of the weights on the GPU": report.gpu_bytes / report.weight_bytes,
            "KV cache in pages, MiB": sum(report.kv_cache_bytes.values()) / MiB,
        }

    return setup.median(one_round) | setup.peak()


def peer_decoding(setup, model, lengths, tokens, device):
    return setup.median(
        lambda: generate(model, setup.ids(next(lengths)).to(device), tokens, harness.Clock())[0]
    )


def with_lora(model):
    import peft

    settings = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(model, settings).train()


def lora_steps(setup, model):
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, ids = torch.optim.AdamW(adapters), setup.ids(LORA_TOKENS).to(setup.device)
    before = [adapter.detach().to("cpu", copy=True) for adapter in adapters]

    def step():
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    figures = setup.median(lambda: {LORA: LORA_TOKENS / setup.seconds(step)})
    check_finite("adapters", adapters)
    if any(torch.equal(old, new.cpu()) for old, new in zip(before, adapters, strict=True)):
        raise RuntimeError("The steps have left an adapter as it was.")
    return figures | setup.peak()


# A side loads its model and returns what times it.


def ours_resident(setup):
    model = setup.load(setup.inference | {"policy": tt.KeepOnGpu()})
    return lambda: our_decoding(setup, model)


def paged_resident(setup):
    """A model that is all on the GPU pages its cache only if that has a format."""
    model = setup.load(setup.inference | {"policy": tt.KeepOnGpu(), "kv_format": "fp16"})
    return lambda: our_decoding(setup, model)


def transformers_resident(setup):
    model, lengths = setup.plain_model(), setup.lengths()

    def measure():
        figures = peer_decoding(setup, model, lengths, setup.tokens, setup.device)
        torch.backends.cuda.enable_cudnn_sdp(False)
        without = peer_decoding(setup, model, lengths, setup.tokens, setup.device)
        return figures | {WITHOUT_CUDNN: without[DECODE]} | setup.peak()

    return measure


def ours_offloaded(setup):
    model = setup.load(setup.inference, setup.half_budget(setup.inference))
    return lambda: our_decoding(setup, model)


def accelerate_offloaded(setup):
    """Its budget covers only weights, so it gets more of the GPU than we do."""
    import accelerate

    model, device = random_llama.on_meta(setup.config), setup.peer_device
    model_bytes = sum(parameter.nbytes for parameter in model.parameters())
    budget_bytes = min(setup.half_budget(setup.inference), model_bytes // 2)
    near = "cpu" if device == "cpu" else torch.device(device).index
    limits = {"cpu": 2 * model_bytes} | {near: budget_bytes}
    places = accelerate.infer_auto_device_map(
        model, limits, no_split_module_classes=["LlamaDecoderLayer"]
    )
    held = tuple(f"{module}." for module, place in places.items() if place == near)
    random_llama.fill(model, lambda name: device if name.startswith(held) else "cpu")
    model = accelerate.dispatch_model(
        model, places, offload_dir=f"{setup.folder}/accelerate", skip_keys=["past_key_values"]
    )
    tokens = min(ACCELERATE_TOKENS, setup.tokens)
    return lambda: peer_decoding(setup, model, setup.lengths(), tokens, device) | setup.peak()


def ours_lora(setup):
    options = {"context": LORA_TOKENS, "training": True}
    model = with_lora(setup.load(options, setup.half_budget(options)))
    return lambda: lora_steps(setup, model)


def transformers_lora(setup):
    model = setup.plain_model()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = with_lora(model)
    return lambda: lora_steps(setup, model)


def card(setup):
    """Copies within the GPU, counting bytes read and written, and copies from pinned RAM."""
    gpu, nbytes, copies = open_device(torch.device(setup.device)), 32 * setup.width**2, 8
    source, target, in_ram = gpu.allocate(nbytes), gpu.allocate(nbytes), pinned(gpu, nbytes)
    source.zero_()

    def rate(origin):
        def copy():
            for _ in range(copies):
                target.copy_(origin, non_blocking=True)

        return copies * nbytes / setup.seconds(copy) / 1e9

    return lambda: setup.median(lambda: {READ: 2 * rate(source), SENT: rate(in_ram)})


PARTS = {
    "resident": (ours_resident, paged_resident, transformers_resident, card),
    "offloaded": (ours_offloaded, accelerate_offloaded, card),
    "lora": (ours_lora, transformers_lora),
}
SIDES = {side.__name__: side for sides in PARTS.values() for side in sides}
COMPARISONS = {
    "resident": [
        (DECODE, "transformers_resident", DECODE),
        (DECODE, "transformers_resident", WITHOUT_CUDNN),
        (DECODE, "paged_resident", DECODE),
        (READ, "card", READ),
        (PREFILL, "transformers_resident", PREFILL),
        (PEAK, "transformers_resident", PEAK),
    ],
    "offloaded": [
        (DECODE, "accelerate_offloaded", DECODE),
        (SENT, "card", SENT),
        (PREFILL, "accelerate_offloaded", PREFILL),
        (PEAK, "accelerate_offloaded", PEAK),
    ],
    "lora": [(LORA, "transformers_lora", LORA), (PEAK, "transformers_lora", PEAK)],
}
"""By part: a figure of ours, the side that it is held against, and that side's figure."""


@torch.inference_mode(False)
def stages(side, setup):
    """A side's process stops when it has imported, when it has loaded, and with its figures."""
    setup = Setup(**setup)
    random_llama.on_meta(setup.config)
    yield
    measure = SIDES[side](setup)
    yield
    figures = measure()
    if not all(map(math.isfinite, figures.values())):
        raise FloatingPointError(f"{side} measured {figures}.")
    yield figures


def advance(name, process):
    """The next stage's answer, or False if the side has failed."""
    try:
        return process() or True
    except (subprocess.CalledProcessError, BrokenPipeError):
        print(f"{name} FAILED, as shown above.")
        return False


def advance_together(processes):
    """Those that have reached their next stage."""
    with ThreadPoolExecutor() as pool:
        reached = list(pool.map(advance, processes, processes.values()))
    return dict(itertools.compress(processes.items(), reached))


def run_part(part, processes):
    """Whether every side gave figures. They load together, and each is timed alone."""
    start, figures = time.perf_counter(), {}
    for name, process in advance_together(processes).items():
        print(f"{name}, from {time.perf_counter() - start:.0f} s:", flush=True)
        if own := advance(name, process):
            figures[name] = own
            print("  " + "; ".join(f"{what}: {value:.5g}" for what, value in own.items()))
        process.close()
    ours = figures.get(f"ours_{part}")
    print(f"\n| {part} | Ours | Against | Theirs | Ratio |\n|---|---|---|---|---|")
    for what, peer, theirs in COMPARISONS[part]:
        if ours and peer in figures:
            against = peer.partition("_")[0] + ", no cuDNN" * (theirs == WITHOUT_CUDNN)
            against = against.replace("paged", "ours, cache in pages")
            a, b = ours[what], figures[peer][theirs]
            print(f"| {what} | {a:.5g} | {against} | {b:.5g} | {f'{a / b:.3f}' if b else ''} |")
    print(flush=True)
    return len(figures) == len(PARTS[part])


def main():
    harness.serve_side({"stages": stages})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--format", default="q4")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=128_256)
    parser.add_argument("--context", type=int, default=2000)
    parser.add_argument("--tokens", type=int, default=12, help="decoded in each round")
    parser.add_argument("--rounds", type=int, default=3, help="after one that warms up")
    options = vars(parser.parse_args())
    parts, format = options.pop("parts") or PARTS, options.pop("format")
    if not set(parts) <= set(PARTS):
        parser.error(f"The parts are {', '.join(PARTS)}.")
    if not (gpus := machine.find_gpus()):
        parser.error("torch finds no GPU.")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        setup, start = Setup(str(gpus[0].device), folder, **options), time.perf_counter()

        def started(name):
            side = harness.Side(stages, is_quiet=True, side=name, setup=asdict(setup))
            return stack.enter_context(closing(side))

        waiting = {part: {s.__name__: started(s.__name__) for s in PARTS[part]} for part in parts}
        with ThreadPoolExecutor() as pool:
            ready = pool.map(advance_together, waiting.values())
            random_llama.save_packed(setup.config, format, folder)
        print(f"{gpus[0].name}, {format}, {options}; ready in {time.perf_counter() - start:.0f} s")
        passed = [run_part(part, sides) for part, sides in zip(waiting, ready, strict=True)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
