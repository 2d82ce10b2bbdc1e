"""Decode, prefill and a LoRA step on a GPU that is too small, beside accelerate's offload.

    python benchmarks/gpu.py

The model has the layers of Llama 3 8B and random weights, so nothing is downloaded. By default it
takes 7 GiB on disk and as much RAM, and does not fit the GPU budget even in q4.
"""

import argparse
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
from torch_tiers._base.units import parse_size

LORA_TOKENS = 256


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
    for name, tensor in tensors.items():
        values = torch.randn(tensor.shape) / 50 if tensor.ndim > 1 else torch.ones(tensor.shape)
        save_file({name: values.half()}, folder / f"{name}.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def load(side, folder, gpu_bytes, training):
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


def inference(side, folder, gpu_bytes, device, new_tokens=32):
    with torch.inference_mode(False):
        model = load(side, folder, gpu_bytes, training=False)
    prompt = harness.token_ids(harness.PROMPT_TOKENS).to(device)
    text = harness.token_ids(harness.PREFILL_TOKENS).to(device)
    return {
        "Decode, tokens/s": harness.median(lambda: harness.decode(model, prompt, new_tokens)),
        "Prefill, tokens/s": tokens_per_s(lambda: model(text), text.numel(), device),
        "Inference, GPU peak in MiB": peak_mib(device),
    }


@torch.inference_mode(False)
def lora(side, folder, gpu_bytes, device):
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
    ours = harness.run_side(function, side=format, **options)
    try:
        theirs = harness.run_side(function, side="accelerate", **options)
    except subprocess.CalledProcessError:
        print(f"accelerate failed at {function.__name__}, as shown above.", file=sys.stderr)
        theirs = dict.fromkeys(ours, math.nan)
    least = {"Decode, tokens/s": 3}
    return [Row(name, ours[name], "accelerate", theirs[name], least.get(name)) for name in ours]


def main():
    harness.serve_side({"inference": inference, "lora": lora})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", default="1.5GiB", help="the budget of both sides")
    parser.add_argument("--format", default="q4")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--folder", default=".", help="where the model lies while this runs")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device.")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        write_model(Path(folder), arguments.layers, arguments.width)
        gpu_bytes = parse_size(arguments.gpu, "gpu")
        options = {"folder": folder, "gpu_bytes": gpu_bytes, "device": "cuda:0"}
        rows = [row for f in (inference, lora) for row in compare(f, arguments.format, options)]
    print(torch.cuda.get_device_name(0), file=sys.stderr)
    harness.show(rows, arguments.json)


if __name__ == "__main__":
    main()
