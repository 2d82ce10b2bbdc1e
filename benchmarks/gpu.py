"""Decode, prefill and a LoRA step on a GPU, beside transformers and accelerate.

    python benchmarks/gpu.py [offloaded] [lora] [resident]

The model has the layers of Llama 3 8B and random weights, so nothing is downloaded. For the first
two parts it has 16 of them, takes 7 GiB on disk and as much RAM, and does not fit the GPU budget
even in q4. For `resident` it has all 32, and transformers needs 16 GiB of the GPU.
"""

import argparse
import functools
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import peft
import torch
import transformers
from harness import Row
from safetensors.torch import save_file

import torch_tiers as tt
from torch_tiers._base.units import MiB, parse_size
from torch_tiers.memory.device import open_device
from torch_tiers.memory.device_link import pinned
from torch_tiers.tiers import machine

LORA_TOKENS = 256
BUS = "Weights sent in decoding, GB/s"
TARGETS = {"Decode, tokens/s": 3, BUS: 0.8, "Resident decode, tokens/s": 1.5}


def write_model(folder, layers, width):
    """One shard a tensor, so that the model never has to fit in RAM."""
    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=40_000,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=max(width // 512, 1),
        dtype="float16",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = transformers.LlamaForCausalLM(config).state_dict()
    torch.manual_seed(0)

    @functools.cache
    def values(shape):
        return (torch.randn(shape) / 50 if len(shape) > 1 else torch.ones(shape)).half()

    for name, tensor in tensors.items():
        save_file({name: values(tensor.shape)}, folder / f"{name}.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def load(side, folder, gpu_bytes, training):
    if side == "transformers":
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    if side == "accelerate":
        limits = {0: gpu_bytes, "cpu": tt.detect().ram_available}
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float16, device_map="auto", max_memory=limits
        )
    options = {"context": LORA_TOKENS, "training": training, "offload_folder": folder}
    return tt.from_pretrained(folder, format=side, gpu=gpu_bytes, **options)


def tokens_per_s(work, tokens, device):
    """`work` is timed until the GPU has finished it."""
    synchronize = torch.get_device_module(device).synchronize

    def timed():
        synchronize(device)
        start = time.perf_counter()
        work()
        synchronize(device)
        return tokens / (time.perf_counter() - start)

    return harness.median(timed)


def peak_mib(device):
    return torch.get_device_module(device).max_memory_allocated(device) / 2**20


def bus_bytes_per_s(device):
    """Of one large copy from pinned RAM."""
    gpu = open_device(torch.device(device))
    source, target = pinned(gpu, 32 * MiB), gpu.allocate(32 * MiB)
    return tokens_per_s(lambda: target.copy_(source, non_blocking=True), source.nbytes, device)


def decoding(model, device, tokens):
    prompt = harness.token_ids(harness.PROMPT_TOKENS).to(device)
    return harness.median(lambda: harness.decode(model, prompt, tokens))


def offloaded(side, folder, gpu_bytes, device, tokens):
    bus_rate = bus_bytes_per_s(device)
    with torch.inference_mode(False):
        model = load(side, folder, gpu_bytes, training=False)
    speed, figures = decoding(model, device, tokens), {}
    if side != "accelerate":
        first = harness.token_ids(1).to(device)
        sent = [(model(first), tt.report(model).bytes_sent)[1] for _ in range(3)]
        figures[BUS] = (sent[2] - sent[1]) * speed / 1e9, bus_rate / 1e9
    text = harness.token_ids(harness.PREFILL_TOKENS).to(device)
    return figures | {
        "Decode, tokens/s": speed,
        "Prefill, tokens/s": tokens_per_s(lambda: model(text), text.numel(), device),
        "Inference, GPU peak in MiB": peak_mib(device),
    }


def resident(side, folder, gpu_bytes, device, tokens):
    with torch.inference_mode(False):
        model = load(side, folder, None, training=False).to(device)
    return {"Resident decode, tokens/s": decoding(model, device, tokens)}


@torch.inference_mode(False)
def lora(side, folder, gpu_bytes, device, tokens):
    model = load(side, folder, gpu_bytes, training=True)
    if side == "accelerate":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    settings = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(model, settings).train()
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, ids = torch.optim.AdamW(adapters), harness.token_ids(LORA_TOKENS).to(device)

    def step():
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    speed = tokens_per_s(step, ids.numel(), device)
    return {"LoRA step, tokens/s": speed, "LoRA step, GPU peak in MiB": peak_mib(device)}


def compare(function, format, options):
    peer = "transformers" if function is resident else "accelerate"
    ours, rows = harness.run_side(function, side=format, **options), []
    if BUS in ours:
        sent, most = ours.pop(BUS)
        rows.append(Row(BUS, sent, "the bus", most, TARGETS[BUS]))
    try:
        theirs = harness.run_side(function, side=peer, **options)
    except subprocess.CalledProcessError:
        print(f"{peer} failed at {function.__name__}, as shown above.", file=sys.stderr)
        theirs = dict.fromkeys(ours, math.nan)
    return rows + [Row(name, ours[name], peer, theirs[name], TARGETS.get(name)) for name in ours]


def main():
    parts = {"offloaded": offloaded, "lora": lora, "resident": resident}
    harness.serve_side(parts)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}")
    parser.add_argument("--gpu", default="1.5GiB", help="the budget of both sides")
    parser.add_argument("--format", default="q4")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=16, help="decoded in each round")
    parser.add_argument("--folder", default=".", help="where the model lies while this runs")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(parts):
        parser.error(f"The parts are {', '.join(parts)}.")
    if not (gpus := machine.find_gpus()):
        parser.error("torch finds no GPU.")
    options = {"gpu_bytes": parse_size(arguments.gpu, "gpu"), "device": str(gpus[0].device)}
    options, rows = options | {"tokens": arguments.tokens}, []
    for part in arguments.parts or parts:
        layers = arguments.layers or (32 if part == "resident" else 16)
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            write_model(Path(folder), layers, arguments.width)
            rows += compare(parts[part], arguments.format, options | {"folder": folder})
    print(gpus[0].name, file=sys.stderr)
    harness.show(rows, arguments.json)


if __name__ == "__main__":
    main()
